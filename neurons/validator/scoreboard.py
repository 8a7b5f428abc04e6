"""All that a validator knows of its peers, by hotkey, and the file that keeps it."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger
from pydantic import ConfigDict, TypeAdapter, with_config

from neurons.validator.averages import Ema
from neurons.validator.next_board import NextBoard
from neurons.validator.outcome import Failure
from neurons.validator.stream_board import StreamBoard
from protocol.errors import InputError
from protocol.metagraph import Neuron
from protocol.storage import write_atomic

FORMAT = 1
FILES = ("scoreboard.json", "scoreboard.backup.json")
MAX_ABSENT = 256


@dataclass
class Peer:
    uid: int
    model: str
    last_seen: int  # the last step in which it was registered
    updates: int = 0  # steps in which it was asked
    failures: dict[str, int] = field(default_factory=dict)  # of the rule's synapse, by kind
    missed: Ema = field(default_factory=Ema)  # its mean is the share of recent steps that failed


@with_config(ConfigDict(allow_inf_nan=False, extra="forbid"))
@dataclass
class Scoreboard:
    format: int = FORMAT
    step: int = 0
    peers: dict[str, Peer] = field(default_factory=dict)
    next: NextBoard = field(default_factory=NextBoard)
    stream: StreamBoard = field(default_factory=StreamBoard)

    def begin_step(self, servers: Iterable[Neuron]) -> None:
        self.step += 1
        known = len(self.peers)
        for server in servers:
            peer = self.peers.setdefault(server.hotkey, Peer(server.uid, server.model, self.step))
            peer.uid, peer.model, peer.last_seen = server.uid, server.model, self.step
        # Only a newcomer pushes an absent peer out, so churn is bounded and an outage loses nothing.
        absent = [hotkey for hotkey, peer in self.peers.items() if peer.last_seen < self.step]
        if (count := min(len(self.peers) - known, len(absent) - MAX_ABSENT)) > 0:
            leaving = set(sorted(absent, key=lambda hotkey: self.peers[hotkey].updates)[:count])
            self.peers = {hotkey: peer for hotkey, peer in self.peers.items() if hotkey not in leaving}
            self.next.forget(leaving)
            self.stream.forget(leaving)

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
    data = _ADAPTER.dump_json(board)
    for name in FILES:
        write_atomic(folder / name, data)


def load(folder: Path, *, restart: bool = False) -> Scoreboard:
    """The first of the two copies that is whole. A file that is not used is kept under another name."""
    for path in (folder / name for name in FILES if (folder / name).exists()):
        if restart:
            logger.info(f"Starting afresh; {path.name} is kept as {_set_aside(path, 'old')}")
            continue
        data = path.read_bytes()
        try:
            saved = json.loads(data)
            if (version := saved["format"]) > FORMAT:
                raise InputError(f"{path} has format {version}. Upgrade logitnet, or pass --neuron.restart.")
            if saved.keys() != vars(Scoreboard()).keys():
                raise ValueError("a part is missing")
            board = _ADAPTER.validate_json(data)
        except (ValueError, KeyError, TypeError, RecursionError):
            logger.error(f"{path.name} is damaged, and is kept as {_set_aside(path, 'damaged')}")
            continue
        logger.info(f"Resuming from step {board.step} of {path}")
        return board
    return Scoreboard()


def _set_aside(path: Path, reason: str) -> Path:
    return path.rename(path.with_name(f"{path.name}.{reason}-{time.time_ns() // 1_000_000}"))
