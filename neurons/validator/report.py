"""The JSON report: the scoreboard as everything else sees it. Unknown values are None."""

import itertools
import math
import time
from typing import Any

from neurons.config.validator import ValidatorNeuron
from neurons.validator.next_board import NextStanding, pair_key
from neurons.validator.saved import REPORT_FORMAT
from neurons.validator.scoreboard import Scoreboard
from neurons.validator.scoring import LOSSES
from neurons.validator.stream_board import StreamStanding

Report = dict[str, Any]


GONE_STEPS = 50  # how long a peer that left during this run stays listed
SYNERGY_PEERS = 16


def weights(board: Scoreboard, neuron: ValidatorNeuron) -> dict[str, float]:
    if neuron.rule == "next":
        return board.next.weights(board.registered)
    return board.stream.weights(board.registered, neuron.champion_share)


def build_report(board: Scoreboard, neuron: ValidatorNeuron, first_step: int, **facts: Any) -> Report:
    """`first_step` is the first of this run; `facts` are further top-level keys."""
    shares, since = weights(board, neuron), max(first_step, board.step - GONE_STEPS)
    peers: list[dict[str, Any]] = [
        _entry(board, hotkey, neuron) | {"weight": shares.get(hotkey, 0.0)}
        for hotkey, peer in board.peers.items()
        if peer.last_seen >= since
    ]
    peers.sort(key=_by_bpb if neuron.rule == "stream" else _by_shapley)
    for above, peer in itertools.pairwise(peers if neuron.rule == "stream" else []):
        if above["status"] == peer["status"] == "ok" and None not in (above["bpb"], peer["bpb"]):
            peer["tied_with_above"] = peer["bpb"] - above["bpb"] < math.hypot(above["bpb_ci"], peer["bpb_ci"])
    return {
        "format": REPORT_FORMAT,
        "step": board.step,
        "rule": neuron.rule,
        "time": time.time(),
        **facts,
        "champion": board.stream.champion if neuron.rule == "stream" else None,
        "claimant": next(iter(board.stream.claims), None) if neuron.rule == "stream" else None,
        "token_bytes": board.stream.token_bytes,
        "champion_share": neuron.champion_share,
        "reference": {"model": board.stream.reference or None, "bpb": board.stream.reference_bpb},
        "peers": [{"rank": rank, **peer} for rank, peer in enumerate(peers, 1)],
        "synergy": _synergy(board, [peer["hotkey"] for peer in peers[:SYNERGY_PEERS]]),
    }


def _entry(board: Scoreboard, hotkey: str, neuron: ValidatorNeuron) -> dict[str, Any]:
    peer = board.peers[hotkey]
    forward = board.next.peers.get(hotkey) or NextStanding()
    stream = board.stream.peers.get(hotkey) or StreamStanding()
    if neuron.rule == "stream":
        failure, earned = stream.failure, stream.value
        other = forward.failure if neuron.asks("next") or neuron.asks("lm") else None
    else:
        failure, earned = forward.failure, forward.earned
        other = stream.failure if neuron.asks("stream") else None
    status, detail = "ok" if earned.mass else "new", None
    if peer.last_seen < board.step:
        status, detail = "gone", "it has stopped, or its record has expired"
    elif failure:
        status, detail = failure.kind, failure.detail
    elif other:
        name = "TextCausalLMNext/TextCausalLM" if neuron.rule == "stream" else "TextCausalLMStream"
        detail = f"{name}, which sets no weight: {other.kind}: {other.detail}"
    return {
        "uid": peer.uid,
        "hotkey": hotkey,
        "model": peer.model,
        "status": status,
        "detail": detail,
        "updates": peer.updates,
        "failures": dict(peer.failures),
        "missed": peer.missed.mean,
        "warmth": earned.mass,
        "bpb": board.stream.bpb(hotkey),
        "bpb_ci": stream.excess.interval,
        "tied_with_above": False,
        "champion": neuron.rule == "stream" and hotkey == board.stream.champion,
        "answers": stream.answers,
        "value": stream.value.total if stream.value.mass else None,
        "title": stream.title.total if stream.title.mass else None,
        "streamTime": stream.seconds.mean,
        **{name: forward.loss(name) for name in LOSSES},
        "nSyn": forward.synergy,
        "nShap": forward.shapley,
        "nShap!": forward.earned.total if forward.earned.mass else None,
        "nTime": forward.seconds.mean,
    }


def _by_bpb(peer: dict[str, Any]) -> tuple[float, ...]:
    bpb = math.inf if peer["bpb"] is None else peer["bpb"]
    return {"ok": 0, "new": 1, "gone": 3}.get(peer["status"], 2), bpb, peer["uid"]


def _by_shapley(peer: dict[str, Any]) -> tuple[float, ...]:
    return peer["status"] == "gone", -(peer["nShap!"] or 0), peer["uid"]


def _synergy(board: Scoreboard, hotkeys: list[str]) -> dict[str, Any]:
    pairs = [[board.next.pairs.get(pair_key(first, second)) for second in hotkeys] for first in hotkeys]
    return {"hotkeys": hotkeys, "matrix": [[pair.synergy if pair else None for pair in row] for row in pairs]}
