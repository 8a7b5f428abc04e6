"""The server's side of TextCausalLMStream, against plain transformers."""

import numpy as np
import pytest

from neurons.engine.scheduler import HEADROOM
from tests.direct import FAMILIES, Pair, byte_model, pair
from tests.network import model_service
from tests.support import PYTHIA

CONTEXTS = [
    "The capital of France is",
    "A",
    "One, two, three, four, five, six, seven, eight and nine",
    "So it",
]
SPANS = [" Paris", " long way to go, and the road is bad", " ten", " is in the capital of"]


@pytest.mark.parametrize("name", [*FAMILIES, PYTHIA])
def test_ragged_rows_that_end_at_different_times_get_their_exact_losses(name):
    pair(name).assert_exact(CONTEXTS, SPANS, tolerance=5e-3 if name == PYTHIA else 1e-4)


@pytest.mark.parametrize("name", FAMILIES)
async def test_every_message_is_a_distribution_even_with_no_context(name):
    vocabulary = pair(name).tokenizer.vocabulary
    with model_service(pair(name).model) as service:
        stream = service.stream(["", "a b"], 0)
        first, last = await stream.start(), await stream.within(np.array([vocabulary.buckets - 1, 0]))
    for message in (first, last):
        np.testing.assert_allclose(np.exp(message.astype(float)).sum(1), 1, atol=5e-3)
    assert np.isfinite(last[0]).sum() == len(vocabulary.tokens) - (vocabulary.buckets - 1) * vocabulary.width


def test_a_span_longer_than_the_room_set_aside_stays_exact(tmp_path):
    Pair(byte_model(tmp_path)).assert_exact(
        ["a", "abc", "ab"], ["xy" * HEADROOM + "z", "q" * (HEADROOM + 2), "r"]
    )


@pytest.mark.slow
def test_a_stream_that_outgrows_the_window_goes_on_from_its_newest_tokens(tmp_path):
    served = Pair(byte_model(tmp_path, max_position_embeddings=32))
    context, span = "The keeper rowed out", " on Thursday and was home before the storm."
    ids, targets = served.tokenizer.encode(context), served.tokenizer.encode(span)
    [nats] = served.streamed([context], [targets])
    for at, (target, found) in enumerate(zip(targets, nats, strict=True)):
        history = ids + targets[:at]
        allowed = [len(history)] if len(history) <= 32 else range(16, 33)
        assert any(
            found == pytest.approx(-served.direct(history[-n:])[-1, target], rel=1e-3) for n in allowed
        )
