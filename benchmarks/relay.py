"""What a relay costs: a comparison's speed through one, and its memory as connections come and go."""

import argparse
import asyncio
import contextlib
import time

import psutil
from loguru import logger

from benchmarks.harness import data_file, interleave, machine, print_table, ratio
from benchmarks.processes import python, scratch_home
from neurons.compare import compare
from neurons.config.common import Wallet
from neurons.node.wallet import open_hotkey
from protocol import Dendrite, Endpoint, Hotkey
from protocol.rpc.transport import Credentials
from protocol.rpc.tunnel import Tunnel
from tests.network import serving
from tests.peers import Honest

AT_ONCE = 20


def relay(hotkeys):
    flags = "--relay.port=0", "--relay.allow", *(hotkey.address for hotkey in hotkeys)
    return python("-m", "neurons.cli", "logitnet", "relay", *flags)


def speed(options):
    """One server scores the same rows, over TLS both ways: through the relay, and at its own port."""
    buyer, vendor = open_hotkey(Wallet()), open_hotkey(Wallet(), "vendor")
    flags = f"--neuron.allow={buyer.address}", "--neuron.quota_bytes=1000000000", "--wallet.hotkey=vendor"
    with (
        relay([vendor]) as middle,
        python(
            "-m", "neurons.cli", "core_server", options.model, f"--axon.relay={middle.address}", *flags
        ) as server,
    ):
        [port] = {each.laddr.port for each in psutil.Process(server.pid).net_connections() if not each.raddr}

        def bytes_a_second(address):
            began, dataset = time.perf_counter(), {"reuse": True, "seed": 0}
            result = compare(
                f"{vendor.address}@{address}", options.text, max_bytes=options.bytes, dataset=dataset
            )
            [entrant] = result.entrants
            assert entrant.status == "ok"
            return entrant.shown / (time.perf_counter() - began)

        ways = {
            "relay": lambda: bytes_a_second(server.address),
            "direct": lambda: bytes_a_second(f"127.0.0.1:{port}"),
        }
        speeds = interleave(ways, options.rounds)
    print_table(["model", "speed through a relay, to direct"], [(options.model, ratio(*speeds.values()))])


async def memory(options):
    """Each connection is a TLS handshake and a signed greeting, with the next of the servers."""
    hotkeys = [Hotkey.generate() for _ in range(options.servers)]
    async with contextlib.AsyncExitStack() as stack:
        middle, endpoints = stack.enter_context(relay(hotkeys)), []
        process = psutil.Process(middle.pid)

        def row(moment):
            return moment, f"{process.memory_info().rss / 2**20:.1f}", process.num_fds()

        async def call(number):
            async with Dendrite(timeout=60).connect(endpoints[number % len(endpoints)]):
                pass

        rows = [row("at the start")]
        for hotkey in hotkeys:
            credentials = Credentials.generate(hotkey.address)
            server = await stack.enter_async_context(serving(Honest(), hotkey, credentials=credentials))
            await stack.enter_async_context(
                Tunnel(middle.address, hotkey, server.endpoint.address).kept_open()
            )
            endpoints.append(Endpoint(middle.address, hotkey.address, credentials.certificate))
        rows.append(row(f"with {len(hotkeys)} idle servers"))
        for turn in range(1, 4):
            for first in range(0, options.connections, AT_ONCE):
                await asyncio.gather(*map(call, range(first, min(first + AT_ONCE, options.connections))))
            await asyncio.sleep(1)  # for the last to close
            rows.append(row(f"after {turn * options.connections:,} connections"))
    print_table(["the relay", "resident MiB", "open files"], rows)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.relay", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", default="prose.txt")
    parser.add_argument("--bytes", type=int, default=33_000, help="shown in each comparison")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--servers", type=int, default=100)
    parser.add_argument("--connections", type=int, default=1_000, help="in each of three turns")
    options = parser.parse_args()
    print(machine())
    logger.remove()
    with scratch_home():
        if "speed" in options.parts:
            options.text = data_file(options.text)
            speed(options)
        if "memory" in options.parts:
            asyncio.run(memory(options))


if __name__ == "__main__":
    main()
