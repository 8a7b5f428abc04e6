"""How often a comparison names the wrong winner, where a few rows are of another kind than the rest.

The real sampler, referee and tally run on real text. The entrants are byte-pair models: one knows only the
prose, and the other gives up a little on prose to know the rare kind too.
"""

import argparse
import asyncio
import copy
import inspect
import math
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from loguru import logger

from benchmarks import processes
from benchmarks.harness import data_file, print_table
from neurons.compare.pace import Pace, ServerLoad
from neurons.compare.referee import Referee
from neurons.config.dataset import DomainDataset
from neurons.report.comparison import METHOD, Party, PoolTerms, Score, Terms
from neurons.sampling.filling import RowRequest
from neurons.sampling.pools import Pool, Pools, Spending
from neurons.sampling.sampler import Sampler
from protocol import Hotkey
from protocol.rpc.receipts import to_microbits

CONTEXT, SPAN, TEXT_BYTES, MOST_ROWS = 32, 224, 900_000, 1_024
SHARES = (0.002, 0.005, 0.01, 0.02, 0.05)
GIVEN_UP = 0.004  # of its probability, by the model that knows both kinds


def kinds():
    paragraphs = data_file("multilingual.txt").read_text().split("\n\n")
    is_latin = [len(each.encode()) < 1.3 * len(each) for each in paragraphs]
    return {
        "other scripts": "\n".join(
            each for each, latin in zip(paragraphs, is_latin, strict=True) if not latin
        ),
        "Latin letters": "\n".join(each for each, latin in zip(paragraphs, is_latin, strict=True) if latin),
        "Python": inspect.getsource(argparse),
        "plays": data_file("shakespeare.txt").read_text(),
    }


def byte_pairs(text):
    data, counts = np.frombuffer(text.encode(), np.uint8), np.full((256, 256), 0.01)
    np.add.at(counts, (data[:-1], data[1:]), 1)
    return counts / counts.sum(1, keepdims=True)


def costs(model, rows):
    spans = (
        np.frombuffer((row.context[-1] + row.span).encode(), np.uint8)[-len(row.span.encode()) - 1 :]
        for row in rows
    )
    return np.array([-np.log2(model[span[:-1], span[1:]]).sum() for span in spans])


def pool_of(prose, other, share):
    """With no blank lines, so that every row is of the usual size."""
    rare = other.encode()[: round(share * TEXT_BYTES)].decode(errors="ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"prose": prose[: TEXT_BYTES - len(rare.encode())], "rare": rare}.items():
            Path(folder, f"{name}.txt").write_text(
                "\n".join(line for line in text.splitlines() if line.strip())
            )
        with Sampler(DomainDataset(path=[folder], seed=0), spends=False, reuse=False) as sampler:
            return Pool(sampler.domains[""], RowRequest(0, 0, 1, CONTEXT, SPAN))


class Entrant:
    allowance = math.inf

    def __init__(self, name, bits, load):
        self.party, self.shown, self._bits, self._load = Party(name=name, model=name), 0, bits, load

    async def score(self, terms, number, rows, progress):
        """As a server might, it makes the next width depend on its bits."""
        microbits = to_microbits(self._bits[row.context, row.span] for row in rows)
        self._load.seconds_a_byte = 0.02 / 2 ** (sum(microbits) % 5)
        return Score(microbits=microbits), []


def watch(pool, first, second, runs, width=None):
    """The true gap; and the shares of runs that name a wrong winner, and in which an interval ever misses."""
    rows, dice, hotkey = (
        [row for stratum in pool._strata for row in stratum],
        random.Random(0),
        Hotkey.generate(),
    )
    truth = (second - first).sum() / sum(len(row.span.encode()) for row in rows)
    paid = [
        dict(zip(((row.context, row.span) for row in rows), bits, strict=True)) for bits in (first, second)
    ]
    load = ServerLoad(1 << 30, 1 << 30, 4, 0, 0)
    entrants = [Entrant(name, bits, load) for name, bits in zip("ab", paid, strict=True)]
    terms = Terms(
        **{"referee": hotkey.address, "began": "", "nonce": "", "domains": [], "method": METHOD},
        **{
            "margin": 0.002,
            "confidence": 0.95,
            "max_bytes": MOST_ROWS * (CONTEXT + SPAN),
            "max_seconds": None,
        },
        **{"context_bytes": CONTEXT, "span_bytes": SPAN, "entrants": [each.party for each in entrants]},
        pools={
            "": PoolTerms(
                sources=[], rows=pool.rows, shares=pool.shares, whole=True, near_copies=0, unanswered=0
            )
        },
    )
    wrong = missed = 0
    for _ in range(runs):
        fresh, looks = copy.copy(pool), []
        fresh._strata = [dice.sample(stratum, len(stratum)) for stratum in pool._strata]
        load.round_trip = dice.choice([0, 0.1])
        pace = Pace(width, [load], CONTEXT + SPAN)
        referee = Referee(
            terms,
            hotkey,
            entrants,
            Pools({"": fresh}, Spending(None, reuse=False)),
            None,
            pace,
            keeps_costs=False,
        )
        asyncio.run(referee.run(lambda result, _, looks=looks: looks.append(result.pairs[0])))
        gaps = [(look.gap if look.first == "a" else -look.gap, look) for look in looks if look.rows >= 128]
        missed += any(abs(gap - truth) > look.gap_ci for gap, look in gaps)
        wrong += any(look.verdict in ("better", "worse") and gap * truth < 1e-12 for gap, look in gaps)
    return truth, wrong / runs, missed / runs


def cell(prose, other, share, runs, width=None):
    pool, narrow = pool_of(prose, other, share), byte_pairs(prose)
    rows, broad = (
        [row for stratum in pool._strata for row in stratum],
        (1 - GIVEN_UP) * narrow + GIVEN_UP * byte_pairs(other),
    )
    return watch(pool, costs(narrow, rows), costs(broad, rows), runs, width)


def equals(prose, other, runs, width=None):
    """Each is fitted to half of the paragraphs, and the small gap that is left between them is taken out."""
    pool, paragraphs = pool_of(prose, other, 0.01), prose.split("\n\n")
    rows = [row for stratum in pool._strata for row in stratum]
    first, second = (costs(byte_pairs("\n".join(paragraphs[at::2])), rows) for at in (0, 1))
    sizes = np.array([len(row.span.encode()) for row in rows])
    return watch(pool, first, second - sizes * (second - first).sum() / sizes.sum(), runs, width)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.strata", description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rows", type=int, help="in a challenge; left out, the width changes")
    options, prose = parser.parse_args(), data_file("prose.txt").read_text()
    logger.remove()

    def lines():
        for name, other in kinds().items():
            found = [cell(prose, other, share, options.runs, options.rows) for share in SHARES]
            found.append(equals(prose, other, options.runs, options.rows))
            yield name, *(f"{gap:+z.4f}: {wrong:.1%}, {missed:.1%}" for gap, wrong, missed in found)

    print(
        "Each cell: the true gap, how often a wrong winner is named, and how often an interval ever misses."
    )
    with processes.scratch_home(), patch("neurons.compare.referee.signed_text", lambda _: b""):  # for speed
        print_table(["rare kind", *(f"{share:.1%}" for share in SHARES), "equal models"], lines())


if __name__ == "__main__":
    main()
