"""The GPU's paths. These skip without one."""

import numpy as np
import pytest
import torch

from tests.direct import Pair, dense, pair
from tests.support import GPT2, PYTHIA

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CONTEXTS = ["The capital of France is", "A", "One, two, three, four, five, six, seven, eight and nine"]
SPANS = [" Paris", " long way to go, and the road is bad", " and ten"]


@pytest.mark.parametrize("name", [GPT2, PYTHIA])
def test_a_gpu_in_float32_answers_as_a_cpu_does(name):
    served = Pair(name, "float32", "cuda")
    served.assert_exact(CONTEXTS, SPANS, 0.01)
    found, expected = (
        dense(side.ask(CONTEXTS[2] + " photographers", 64, 4_096)) for side in (served, pair(name))
    )
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_auto_takes_half_precision_and_fused_attention_within_the_budget():
    served = Pair(GPT2, "auto", "cuda")
    assert "float16" in served.model.precision and served.model.tuning.loss < 0.01
    assert served.model.runner.model.config._attn_implementation == "sdpa"
    served.assert_exact(CONTEXTS, SPANS, 0.15)


def test_a_batch_too_large_for_the_memory_left_is_still_answered():
    served = Pair(GPT2, "float32", "cuda")
    rows = np.random.default_rng(0).integers(50_000, size=(64, 128))
    expected = np.sort(served.ask(rows, 8, 8).lm.probabilities)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (200 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(np.sort(served.ask(rows, 8, 8).lm.probabilities), expected, atol=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert served.model.runner.slice_tokens == 8_192
