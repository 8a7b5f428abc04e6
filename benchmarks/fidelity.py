"""How far gpt2's nvLoss and sLoss, at the default top-k, lie from plain transformers on the same rows."""

import argparse
import asyncio

import numpy as np

from benchmarks import examining, processes
from benchmarks.harness import data_file, print_table
from tests.plain import Direct
from tests.support import GPT2

ROWS = 20


async def measure(server, text, steps, block):
    direct, scored, exact = Direct(GPT2), [], []
    flags = [f"--dataset.batch_size={ROWS}", f"--dataset.block_size={block}", "--dendrite.timeout=800"]
    async with examining.validator(text, "--neuron.rule=next", "--neuron.synapses=next,lm", *flags) as (
        examiner,
        draw,
    ):
        for _ in range(steps):
            (challenge,) = await draw(1)
            losses = (await examiner.examine(server.endpoint, challenge)).forward.losses
            rows = np.hstack([challenge.query.tokens, challenge.held[:, :1]])
            nats = np.array([direct.nats(row) for row in rows])
            scored.append([losses["nvLoss"], losses["sLoss"]])
            exact.append([nats[:, -1].mean(), nats[:, :-1].mean()])
    return np.mean(scored, 0), np.mean(exact, 0)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fidelity", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--block", type=int, default=32, help="standard tokens in a row")
    options = parser.parse_args()
    steps = -(-options.rows // ROWS)
    with processes.scratch_home(), processes.server(GPT2) as server:
        scored, exact = asyncio.run(measure(server, options.text, steps, options.block))
    print_table(
        [f"{steps * ROWS:,} rows of {options.block} tokens", "over gRPC", "transformers", "difference"],
        [
            (name, f"{ours:.4f}", f"{truth:.4f}", f"{ours / truth - 1:+.2%}")
            for name, ours, truth in zip(["nvLoss", "sLoss"], scored, exact, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
