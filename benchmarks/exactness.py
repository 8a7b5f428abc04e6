"""The bits of a default TextCausalLMStream challenge, over gRPC, against those of plain transformers."""

import argparse
import asyncio

import numpy as np

from benchmarks import examining, processes
from benchmarks.harness import data_file, print_table
from tests.plain import Direct
from tests.support import GPT2, PYTHIA, SMOLLM2


async def measure(server, direct, text):
    flags = ["--neuron.synapses=stream", "--stream.timeout=800"]
    async with examining.validator(text, *flags) as (examiner, draw):
        (challenge,) = await draw(1)
        bits = (await examiner.examine(server.endpoint, challenge)).stream.bits
    exact = np.array([direct.bits(row.context, row.span) for row in challenge.rows])
    known = ~np.isnan(exact)
    bits, exact = bits[known], exact[known]
    worst = np.abs(bits / exact - 1).max()
    return f"{known.sum()} of {len(known)}", f"{bits.sum() / exact.sum() - 1:+.4%}", f"{worst:.4%}"


def rows(models, texts):
    for model in models:
        direct = Direct(model)
        with processes.scratch_home(), processes.server(model) as server:
            for text in texts:
                yield model, text, *asyncio.run(measure(server, direct, data_file(text)))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.exactness", description=__doc__)
    parser.add_argument("models", nargs="*", default=[GPT2, SMOLLM2, PYTHIA])
    parser.add_argument("--texts", nargs="+", default=["prose.txt", "multilingual.txt"])
    options = parser.parse_args()
    header = ["model", "text", "rows compared", "difference", "in the worst row"]
    print_table(header, rows(options.models, options.texts))


if __name__ == "__main__":
    main()
