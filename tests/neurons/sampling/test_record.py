"""One record for a home: whoever sends, and however the text is cut, nothing goes twice."""

import asyncio
import contextlib
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neurons.check.trial import draw_challenge
from neurons.commands.check import Check
from neurons.compare.pace import Width
from neurons.config.dataset import ValidatorDataset
from neurons.sampling.filling import RowRequest
from neurons.sampling.pools import Pool, Pools, Spending
from neurons.sampling.sampler import Sampler
from neurons.sampling.supply import OutOfText
from protocol.errors import InputError


def corpus(dice, size):
    """Paragraphs from a few words to a page, in which any few words stand only once."""
    words, paragraphs = (f"{dice.choice('bdfg')}{number:x}" for number in range(10**6)), []
    while sum(map(len, paragraphs)) < size:
        lines = [
            " ".join(next(words) for _ in range(dice.randint(3, 14)))
            for _ in range(dice.choice([1, 1, 2, 5, 30]))
        ]
        paragraphs.append(
            " " * dice.choice([0, 0, 4]) + "\n".join(lines) + dice.choice(["\n\n", "\n\n\n", " \n \n"])
        )
    return "".join(paragraphs)


def send(sender, path, split, context, span, folder):
    dataset = ValidatorDataset(path=[path], split=split)
    with contextlib.suppress(OutOfText, InputError):
        if sender == "check":
            flags = [f"--dataset.path={path}", f"--dataset.split={split}", "--dataset.batch_size=4"]
            flags += [f"--stream.context_bytes={context}", f"--stream.span_bytes={span}"]
            return asyncio.run(draw_challenge(Check.parse(flags), spends=True)).rows
        with Sampler(dataset, None if sender == "compare" else folder / sender, reuse=False) as sampler:
            if sender == "compare":
                pool = Pool(sampler.domains[""], RowRequest(0, 0, 1, context, span))
                return Pools({"": pool}, Spending(sampler.record, reuse=False)).deal(Width(16, 10**6))
            return sampler.draw(RowRequest(0, 0, 12, context, span)).rows
    return []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_validators_comparisons_and_checks_send_under_a_hundredth_twice(seed, home, tmp_path):
    dice, senders = random.Random(seed), ["compare", "check", "one validator", "another"]
    text, rows = corpus(dice, 120_000), []
    with ThreadPoolExecutor(2) as at_once:
        for turn in range(16):
            (path := tmp_path / f"{dice.randrange(turn + 1)}.txt").write_text(text)
            plans = [
                (
                    sender,
                    path,
                    dice.choice(["file", "paragraph"]),
                    dice.choice([16, 96]),
                    dice.choice([64, 224, 896]),
                    home,
                )
                for sender in dice.sample(senders, 2)
            ]
            rows += [row for sent in at_once.map(lambda plan: send(*plan), plans) for row in sent]
    seen, spans, again = np.zeros(len(text), bool), 0, 0
    for row in rows:
        start = text.index(row.context + row.span)
        middle, end = start + len(row.context), start + row.size
        spans, again = spans + end - middle, again + seen[middle:end].sum()
        seen[start:end] = True
    assert seen.mean() > 0.5 and again < 0.01 * spans
    assert (home / "sent.sqlite").stat().st_size < seen.sum()


@pytest.mark.slow
def test_text_that_goes_round_again_leaves_the_record_as_it_was(home, tmp_path):
    (path := tmp_path / "text.txt").write_text(corpus(random.Random(0), 20_000))
    counts = {}
    with Sampler(ValidatorDataset(path=[path]), tmp_path, reuse=True) as sampler:
        while sampler.stats().epoch < 12:
            sampler.draw(RowRequest(0, 0, 16, 96, 224))
            with contextlib.closing(sqlite3.connect(home / "sent.sqlite")) as record:
                [(counts[sampler.stats().epoch],)] = record.execute("SELECT count(*) FROM sent")
    assert counts[11] < 1.05 * counts[5] < 2 * counts[1]
    assert send("compare", path, "file", 96, 224, home) == []
