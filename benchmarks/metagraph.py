"""The cost of a metagraph refresh and of consensus, at 256 and 2,560 neurons.

Sixteen of the neurons are validators, each with a weight on every server, so the data grows tenfold.
The DHT rows need the extra [swarm]; they read from a real peer on loopback.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Spread, interleave, machine, print_table, ratio, timed
from protocol.identity import Hotkey
from protocol.network import records
from protocol.network.charter import Charter
from protocol.network.consensus import yuma
from protocol.network.metagraph import build_metagraph
from protocol.registry.base import parse
from protocol.registry.sqlite import SqliteRegistry
from protocol.rpc.transport import Credentials

SIZES = (256, 2_560)
VALIDATORS = 16

Contenders = dict[str, Callable[[], float]]


def populate(neurons: int, weights: np.ndarray) -> tuple[Charter, list[bytes]]:
    keys = [Hotkey.generate() for _ in range(neurons)]
    validators, servers = keys[:VALIDATORS], keys[VALIDATORS:]
    charter = Charter.found(Hotkey.generate(), name="bench", stakes={key.address: 1.0 for key in validators})
    now = time.time()
    common = {"network": charter.network, "registered": 0.0, "time": now, "expires": now + 900}
    server = {
        "model": "gpt2",
        "address": "203.0.113.7:8091",
        "certificate": Credentials.generate().certificate,
    }
    signed = [charter.encode(), *(records.sign(key, kind="server", **common, **server) for key in servers)]
    for key, row in zip(validators, weights.tolist(), strict=True):
        given = dict(zip((server.address for server in servers), row, strict=True))
        signed.append(records.sign(key, kind="validator", **common))
        signed.append(records.sign(key, kind="weights", weights=given, **common))
    return charter, signed


def local_contenders(
    path: Path, charter: Charter, signed: list[bytes], stack: contextlib.ExitStack
) -> Contenders:
    warm = stack.enter_context(SqliteRegistry(path, charter.network, needs_work=True))
    warm.merge((parse(data), data) for data in signed)

    def refresh(registry: SqliteRegistry) -> None:
        assert len(build_metagraph(registry.snapshot(), time.time()).neurons) == len(signed) - 1 - VALIDATORS

    def first_refresh() -> None:
        with SqliteRegistry(path, charter.network, needs_work=True) as registry:
            refresh(registry)

    return {
        "refresh, every record new": timed(first_refresh, time.process_time),
        "refresh, no record new": timed(lambda: refresh(warm), time.process_time),
    }


def dht_contenders(charter: Charter, signed: list[bytes], stack: contextlib.ExitStack) -> Contenders:
    from protocol.registry.node import DhtNode
    from protocol.registry.store import RecordStore

    run = stack.enter_context(asyncio.Runner()).run

    def start() -> Any:
        node = run(DhtNode.start(RecordStore(charter)))
        stack.callback(lambda: run(node.p2p.shutdown()))
        return node

    holder, reader = start(), start()
    assert all(map(holder.shelf.add, signed))
    run(reader.meet(str(run(holder.p2p.get_visible_maddrs())[0])))

    def read(*, empty: bool) -> None:
        if empty:
            reader.shelf.__init__(charter)
        run(reader.sync())
        assert len(reader.shelf.unsaved) == len(signed)

    # Wall time: the two daemons work in processes of their own.
    return {
        "DHT read, every record new": timed(lambda: read(empty=True)),
        "DHT read, no record new": timed(lambda: read(empty=False)),
    }


def contenders(neurons: int, folder: Path, stack: contextlib.ExitStack) -> tuple[int, Contenders]:
    weights = np.random.default_rng(0).random((VALIDATORS, neurons - VALIDATORS))
    charter, signed = populate(neurons, weights)
    stake, ignored = np.ones(VALIDATORS), np.zeros(weights.shape, bool)
    found = {"consensus": timed(lambda: yuma(stake, weights, ignored), time.process_time)}
    found |= local_contenders(folder / f"{neurons}.sqlite", charter, signed, stack)
    if importlib.util.find_spec("hivemind"):
        found |= dht_contenders(charter, signed, stack)
    return sum(map(len, signed)), found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    print(machine())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (few_bytes, few), (many_bytes, many) = (contenders(size, Path(folder), stack) for size in SIZES)
        rows: list[list[object]] = [
            [
                "records, kB",
                f"{few_bytes / 1e3:,.0f}",
                f"{many_bytes / 1e3:,.0f}",
                f"{many_bytes / few_bytes:.1f}",
            ]
        ]
        for name in few:
            times = interleave({"few": few[name], "many": many[name]}, rounds)
            medians = [f"{Spread.of(times[size]).median * 1e3:.2f}" for size in ("few", "many")]
            rows.append([f"{name}, ms", *medians, f"{ratio(times['many'], times['few']):.1f}"])
    print_table(["", *(f"{size:,} neurons" for size in SIZES), "growth"], rows)


if __name__ == "__main__":
    main()
