"""The server CPU seconds that each rule needs to tell gpt2 from distilgpt2.

That is variance ÷ squared mean gap × seconds: the time until the gap is one standard error wide. Each rule
asks only its own synapse. Flags that this does not know go to the validator, to try other row sizes.
"""

import argparse
import asyncio
import os

import numpy as np

from benchmarks import examining, processes
from benchmarks.harness import data_file, machine, print_table
from tests.support import DISTILGPT2, GPT2

PATIENT = ["--dendrite.timeout=800", "--stream.timeout=800"]
RESAMPLES = 2_000


async def measure(rule, servers, steps, text, flags):
    """Each row's (amount, size) for both servers, as [rows, 2, 2], and their CPU seconds for a row each."""
    rows = []
    line = [f"--neuron.rule={rule}", f"--neuron.synapses={rule}", *PATIENT, *flags]
    async with examining.validator(text, *line) as (examiner, draw):
        for step in range(-1, steps):
            if step == 0:  # the step before warms up, and fetches the tokenizers
                rows, began = [], sum(server.cpu_seconds for server in servers)
            pairs = zip(servers, await draw(len(servers)), strict=True)
            outcomes = [await examiner.examine(server.endpoint, challenge) for server, challenge in pairs]
            if failures := [f for o in outcomes if (f := o.forward_failure or o.stream_failure)]:
                raise SystemExit(f"a server failed: {failures[0]}")
            rows += list(np.transpose([amounts(outcome) for outcome in outcomes], (2, 0, 1)))
    return np.array(rows), (sum(server.cpu_seconds for server in servers) - began) / len(rows)


def amounts(outcome):
    if stream := outcome.stream:
        return stream.bits - stream.reference, stream.sizes
    return -np.log(outcome.forward.next_token), np.ones(len(outcome.forward.next_token))


def gap_and_variance(rows):
    """The variance is that of one pair of rows. Under `next` they are the same row, which cancels noise."""
    amount, size = rows[..., 0], rows[..., 1]
    rates = amount.sum(0) / size.sum(0)
    residuals = (amount - rates * size) / size.mean(0)
    return rates[1] - rates[0], np.var(residuals[:, 1] - residuals[:, 0], ddof=1)


def needed(rows, seconds):
    gap, variance = gap_and_variance(rows)
    return variance / gap**2 * seconds


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--next-steps", type=int, default=64)
    parser.add_argument("--stream-steps", type=int, default=24)
    options, flags = parser.parse_known_args()
    print(machine())
    os.environ["OMP_NUM_THREADS"] = "1"  # for the servers, so that no time goes to threads that spin
    table, resampled, dice = [], {}, np.random.default_rng(0)
    with processes.scratch_home(), processes.server(GPT2) as better, processes.server(DISTILGPT2) as worse:
        for rule, steps in {"next": options.next_steps, "stream": options.stream_steps}.items():
            rows, seconds = asyncio.run(measure(rule, [better, worse], steps, options.text, flags))
            resampled[rule] = np.array(
                [needed(dice.choice(rows, len(rows)), seconds) for _ in range(RESAMPLES)]
            )
            gap, variance = gap_and_variance(rows)
            table.append((rule, len(rows), gap, variance**0.5, seconds, needed(rows, seconds)))
    print_table(
        [
            "rule",
            "rows",
            "gap",
            "deviation of a row",
            "CPU seconds a row, both servers",
            "CPU seconds needed",
        ],
        [(rule, count, *(f"{value:.3f}" for value in values)) for rule, count, *values in table],
    )
    low, high = np.percentile(resampled["next"] / resampled["stream"], [2.5, 97.5])
    print(
        f"\nstream needs {table[0][-1] / table[1][-1]:.1f}× fewer (95% by resampling: {low:.1f}–{high:.1f})"
    )


if __name__ == "__main__":
    main()
