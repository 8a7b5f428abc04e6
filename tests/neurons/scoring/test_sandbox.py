"""Cutting spans into declared tokens, in and out of the sandbox."""

import asyncio
import random

import psutil
import pytest

from neurons.scoring.sandbox import SandboxedSegmenter
from protocol.synapse import Vocabulary
from protocol.vocab.segment import LACKING, Segmenter
from tests.peers import HOSTILE_TOKENIZERS, Honest, with_tokenizer
from tests.support import SMOLLM2


def spelled(vocabulary, pieces):
    return [None if token == LACKING else vocabulary.tokens[token] for token, _ in pieces]


def test_whatever_the_hints_the_pieces_join_to_the_span():
    vocabulary = Vocabulary((b"", b"a", b"b", b"ab", b"ab", b"abc", b"ca"))
    for seed in range(500):
        dice = random.Random(seed)
        span = bytes(dice.choices(b"abcd", k=dice.randint(1, 12)))
        hints = [tuple(dice.randint(-3, 13) for _ in range(3)) for _ in range(dice.randint(0, 12))]
        at = 0
        for token, length in Segmenter(vocabulary).cut(span, hints):
            assert (
                length == 1 if token == LACKING else vocabulary.tokens[token] == span[at : at + length] != b""
            )
            at += length
        assert at == len(span)


async def cut(vocabulary, context, span):
    segmenter = SandboxedSegmenter(vocabulary)
    (pieces,) = await segmenter.cut([(context, span, False)])
    await segmenter.rest()
    return pieces


@pytest.mark.parametrize(
    ("name", "span", "expected"),
    [
        ("google-t5/t5-small", " Paris\nand Rome", [b" Paris", None, b"and", b" Rome"]),
        ("google-t5/t5-small", "ian food", [b"i", b"an", b" food"]),
        (SMOLLM2, " odd\x04 unbelievable", [b" odd", None, b" unbelie", b"vable"]),
    ],
)
async def test_only_the_piece_that_fails_is_repaired(name, span, expected):
    from neurons.model.transformers.checkpoint import read_tokenizer

    vocabulary = read_tokenizer(name, False).vocabulary
    pieces = spelled(vocabulary, await cut(vocabulary, "The capital of Canad", span))
    assert pieces == expected


@pytest.mark.parametrize("name", HOSTILE_TOKENIZERS)
async def test_a_hostile_tokenizer_is_killed_and_not_run_again_soon(name):
    vocabulary = with_tokenizer(Honest(), **HOSTILE_TOKENIZERS[name]).vocabulary
    segmenter, span = SandboxedSegmenter(vocabulary), " the quick brown fox" * 10
    before = set(psutil.Process().children())
    pieces = await segmenter.cut([("Once", span, False)] * 16)
    assert pieces[0] == Segmenter(vocabulary).cut(span.encode())
    await segmenter.cut([("Once", "x", False)])
    assert segmenter._failures == 1
    assert set(psutil.Process().children()) <= before


async def test_a_cancelled_question_does_not_answer_the_next():
    server = Honest()
    segmenter = SandboxedSegmenter(server.vocabulary)
    await segmenter.cut([("a", " b", False)])
    task = asyncio.create_task(segmenter.cut([("first", " question" * 100, False)] * 50))
    await asyncio.sleep(0)
    task.cancel()
    (pieces,) = await segmenter.cut([("the", " statement is", False)])
    assert [token for token, _ in pieces] == server.tokenizer.encode(" statement is")
    await segmenter.rest()
