"""All that a validator knows of its peers, by hotkey, and the file that keeps it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger
from pydantic import ConfigDict, TypeAdapter, with_config

from neurons.scoring.averages import Ema, squared_weights
from neurons.scoring.outcome import Failure
from neurons.validator.next_board import NextBoard
from neurons.validator.reference_average import POOL_ALPHA
from neurons.validator.stream_board import StreamBoard
from protocol.formats import Damaged, Format
from protocol.network.metagraph import Neuron
from protocol.storage import set_aside, write_atomic

FILES = ("scoreboard.json", "scoreboard.backup.json")
MAX_ABSENT = 256


def _add_duels_and_domains(saved: dict[str, Any]) -> None:
    """From format 1, whose figures become those of the unnamed domain."""
    stream, saved["domains"] = saved["stream"], [""]
    for peer in stream["peers"].values():
        level = {name: peer.pop(name) for name in ("excess", "finished")}
        peer["levels"] = {"": level} if level["excess"]["mass"] else {}
        # The value was an average of N(L) and zeros. The lapses say how much of it was zeros.
        value, lapses = peer.pop("value"), peer["lapses"]
        answered = min(value["mass"], max(0.0, lapses["mass"] - lapses["total"]))
        peer["record"] = {"total": answered if value["total"] else 0.0, "mass": value["mass"]}
    claims = {hotkey: steps for hotkey, steps in stream.pop("claims").items() if hotkey in stream["peers"]}
    stream["title"] = {"champion": stream.pop("champion"), "claims": claims}
    bits, sizes = stream.pop("pooled_bits"), stream["pooled_bytes"]
    stream["pools"] = {}
    if sizes["mass"]:
        # As if every step had the same bytes. Their scatter is known from the next step on.
        squared_sizes = sizes["total"] / sizes["mass"] * squared_weights(sizes["mass"], POOL_ALPHA)
        stream["pools"][""] = {"bits": bits, "sizes": dict(sizes), "squared_sizes": squared_sizes}


def _add_recent_rows(saved: dict[str, Any]) -> None:
    """From format 2."""
    for peer in saved["stream"]["peers"].values():
        for level in peer["levels"].values():
            level["recent"] = {}


FORMAT = Format([_add_duels_and_domains, _add_recent_rows])


@dataclass
class PeerAttendance:
    uid: int
    model: str
    last_seen: int  # the last step in which it was registered
    updates: int = 0  # steps in which it was asked
    failures: dict[str, int] = field(default_factory=dict)  # of the rule's synapse, by kind
    missed: Ema = field(default_factory=Ema)  # its mean is the share of recent steps that failed


@with_config(ConfigDict(allow_inf_nan=False, extra="forbid"))
@dataclass
class Scoreboard:
    step: int = 0
    domains: list[str] = field(default_factory=lambda: [""])  # that the figures come from, sorted
    peers: dict[str, PeerAttendance] = field(default_factory=dict)
    next: NextBoard = field(default_factory=NextBoard)
    stream: StreamBoard = field(default_factory=StreamBoard)

    def begin_step(self, servers: Iterable[Neuron]) -> None:
        self.step += 1
        known = len(self.peers)
        for server in servers:
            peer = self.peers.setdefault(server.hotkey, PeerAttendance(server.uid, server.model, self.step))
            peer.uid, peer.model, peer.last_seen = server.uid, server.model, self.step
        # Only a newcomer pushes an absent peer out, so churn is bounded and an outage loses nothing.
        absent = [hotkey for hotkey, peer in self.peers.items() if peer.last_seen < self.step]
        if (count := min(len(self.peers) - known, len(absent) - MAX_ABSENT)) > 0:
            leaving = set(sorted(absent, key=lambda hotkey: self.peers[hotkey].updates)[:count])
            self.peers = {hotkey: peer for hotkey, peer in self.peers.items() if hotkey not in leaving}
            self.next.forget(leaving)
            self.stream.forget(leaving)

    def use_text(self, domains: list[str]) -> bool:
        """Start the figures again, on other text. True if there were any."""
        measured = bool(self.stream.pools) or any(peer.losses for peer in self.next.peers.values())
        self.domains = domains
        self.stream.restart_levels()
        self.next.restart_losses()
        return measured

    @property
    def registered(self) -> set[str]:
        return {hotkey for hotkey, peer in self.peers.items() if peer.last_seen == self.step}

    def count(self, failures: Mapping[str, Failure | None]) -> None:
        """Note that these peers were asked, and how that went."""
        for hotkey, failure in failures.items():
            peer = self.peers[hotkey]
            peer.updates += 1
            peer.missed.add(float(failure is not None))
            if failure:
                peer.failures[failure.kind] = peer.failures.get(failure.kind, 0) + 1


_ADAPTER = TypeAdapter(Scoreboard)


def save(board: Scoreboard, folder: Path) -> None:
    data = FORMAT.encode(_ADAPTER.dump_python(board, mode="json"), separators=(",", ":"))
    for name in FILES:
        write_atomic(folder / name, data)


def load(folder: Path, *, restart: bool = False) -> Scoreboard:
    """The first of the two copies that is whole. A file that is not used is kept under another name."""
    for path in (folder / name for name in FILES if (folder / name).exists()):
        if restart:
            logger.info(f"Starting afresh; {path.name} is kept as {set_aside(path, 'old')}")
            continue
        try:
            board = FORMAT.read(path, _board)
        except Damaged:
            logger.error(f"{path.name} is damaged, and is kept as {set_aside(path)}")
            continue
        logger.info(f"Resuming from step {board.step} of {path}")
        return board
    return Scoreboard()


def _board(saved: dict[str, Any]) -> Scoreboard:
    return _ADAPTER.validate_python({part: saved[part] for part in vars(Scoreboard())})
