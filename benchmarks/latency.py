"""A default TextCausalLMStream challenge to gpt2, with and without round-trip delay added on loopback."""

import argparse
import asyncio

from benchmarks import examining, processes
from benchmarks.harness import data_file, machine, print_table
from neurons.config.validator import StreamSettings
from tests.distance import delayed
from tests.support import GPT2


async def measure(server, text, round_trip):
    async with examining.validator(text, "--neuron.synapses=stream") as (examiner, draw):
        (challenge,) = await draw(1)
        async with delayed(server.endpoint, round_trip / 2) as far:
            outcomes = [await examiner.examine(endpoint, challenge) for endpoint in (server.endpoint, far)]
    return [o.stream_failure.kind if o.stream_failure else f"{o.stream.seconds:.1f}" for o in outcomes]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.latency", description=__doc__)
    parser.add_argument("texts", nargs="*", default=["prose.txt", "multilingual.txt"])
    parser.add_argument("--milliseconds", type=float, default=100)
    options = parser.parse_args()
    print(f"{machine()}; the timeout is {StreamSettings().timeout:g} s")
    with processes.scratch_home(), processes.server(GPT2) as server:
        print_table(
            ["text", "seconds on loopback", f"with {options.milliseconds:g} ms of round trip"],
            (
                (name, *asyncio.run(measure(server, data_file(name), options.milliseconds / 1000)))
                for name in options.texts
            ),
        )


if __name__ == "__main__":
    main()
