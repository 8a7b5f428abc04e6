"""Streams of different callers in one batch, over gRPC, against plain transformers."""

import asyncio

import numpy as np
import pytest
import torch

from neurons.engine import scheduler
from neurons.scoring.stream import BitCounter, play
from protocol import Dendrite, FailureKind, QueryError
from tests.direct import Pair, byte_model
from tests.network import model_service, serving

CALLERS = [
    {"The tide": " was out at noon", "A": " gull"},
    {"One, two, three": ", four and five"},
    {"So": " it goes" * 9, "No": " more", "Yes": " and no"},
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Pair(byte_model(folder, hidden_size=128, max_position_embeddings=96))


@pytest.fixture
def batches(served, monkeypatch):
    """The number of streams in each batch. The server waits for all, however slow this machine is."""
    sizes, step_together = [], served.model.step_together
    monkeypatch.setattr(scheduler, "GATHER_SHARE", 1e6)
    monkeypatch.setattr(
        served.model, "step_together", lambda steps: (sizes.append(len(steps)), step_together(steps))
    )
    return sizes


async def nats(server, tokenizer, rows, opened):
    counter = BitCounter([tokenizer.cut(context, span) for context, span in rows.items()])
    async with Dendrite().connect(server.endpoint) as line, line.stream(tokenizer.vocabulary) as stream:
        await opened.wait()
        await play(stream, tokenizer.vocabulary, list(rows), counter)
    return counter.bits * np.log(2)


async def together(served, callers):
    opened = asyncio.Barrier(len(callers))
    with model_service(served.model) as service:
        async with serving(service) as server:
            calls = [nats(server, served.tokenizer, rows, opened) for rows in callers]
            return await asyncio.gather(*calls, return_exceptions=True)


def plain_nats(served, rows):
    encode, bos = served.tokenizer.encode, served.tokenizer.bos
    return [served.direct_losses(bos + encode(context), encode(span)).sum() for context, span in rows.items()]


async def test_callers_share_steps_and_each_gets_its_own_losses(served, batches):
    for rows, found in zip(CALLERS, await together(served, CALLERS), strict=True):
        np.testing.assert_allclose(found, plain_nats(served, rows), rtol=2e-3)
    assert max(batches) == len(CALLERS)


async def test_a_stream_that_outgrows_the_window_holds_up_no_other(served, batches):
    long, short = await together(served, [{"a" * 90: "bcd" * 8}, CALLERS[0]])
    assert np.isfinite(long).all()
    np.testing.assert_allclose(short, plain_nats(served, CALLERS[0]), rtol=2e-3)


async def test_a_nan_fails_only_the_stream_that_met_it(served, batches):
    [token] = served.tokenizer.encode("#")
    hook = served.model.runner.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, rows: torch.where(ids[0][..., None] == token, torch.nan, rows)
    )
    with hook:
        spoiled, clean = await together(served, [{"A": " long wait # and more"}, CALLERS[2]])
    assert isinstance(spoiled, QueryError) and spoiled.kind is FailureKind.NAN
    np.testing.assert_allclose(clean, plain_nats(served, CALLERS[2]), rtol=2e-3)
    assert max(batches) == 2
