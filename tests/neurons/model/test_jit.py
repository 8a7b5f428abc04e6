"""The compiled kernels, against torch in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

from neurons.model.jit.attention import PAGE, Shape
from neurons.model.jit.int16 import Int16Linear
from neurons.model.jit.llama import add_and_normalise, swiglu
from neurons.model.transformers.fused.cache import PagedAttention, PagedCache


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_near(found, x, weight, bias):
    """Within a few roundings, as a share of the lengths of the two vectors."""
    bound = 8e-5 * x.double().norm(dim=-1, keepdim=True) * weight.double().norm(dim=-1) + 1e-6
    assert ((found - (x.double() @ weight.double().T + bias)).abs() <= bound).all()


@pytest.mark.parametrize("lanes", [8, 16])
def test_integers_multiply_matrices_of_any_shape(lanes):
    for rows, inputs, outputs in np.random.default_rng(0).integers(1, [12, 200, 70], (60, 3)).tolist():
        x, weight, bias = torch.randn(inputs, rows).T, torch.randn(outputs, inputs), torch.randn(outputs)
        assert_near(Int16Linear(weight.shape, [(weight, bias)], lanes)(x), x, weight, bias)


def test_panels_make_one_layer():
    x, weight, bias = torch.randn(2, 3, 40), torch.randn(99, 40), torch.randn(99)
    layer = Int16Linear(weight.shape, zip(weight.split([64, 32, 3]), bias.split([64, 32, 3]), strict=True))
    assert_near(layer(x), x, weight, bias)
    assert layer(x[:0]).shape == (0, 3, 99)


@pytest.mark.parametrize("inputs", [1, 2, 3, 4, 5, 576, 28_672])
def test_no_sum_overflows_where_a_row_meets_itself(inputs):
    rows = torch.cat([torch.ones(1, inputs), torch.eye(1, inputs), torch.rand(6, inputs)])
    x = torch.cat([rows * 1e6, rows * -1e-6, rows * 0])
    expected = x.double() @ rows.double().T
    torch.testing.assert_close(Int16Linear.of(rows, None)(x).double(), expected, rtol=0.01, atol=1e-12)


def test_a_row_gets_the_same_bits_beside_any_others():
    x, layer = (
        torch.randn(9, 333) * torch.logspace(-3, 3, 9)[:, None],
        Int16Linear.of(torch.randn(50, 333), None),
    )
    assert torch.equal(layer(x), torch.stack([layer(row) for row in x]))


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_number_spoils_its_own_row_or_column_alone(broken):
    x, weight = torch.randn(5, 30), torch.randn(20, 30)
    x[1, 7] = weight[3, 29] = broken
    assert torch.equal(Int16Linear.of(weight, None)(x).isfinite(), (x @ weight.T).isfinite())


@pytest.mark.parametrize("x", [torch.ones(2, 29), torch.ones(2, 30, device="meta")])
def test_an_input_of_another_width_or_place_is_refused(x):
    with pytest.raises(RuntimeError, match=r"float32 \(2, 30\) on the CPU got"):
        Int16Linear.of(torch.ones(4, 30), None)(x)


@pytest.mark.parametrize("width", [7, 96])
def test_a_llamas_small_operators_are_torchs(width):
    x, change, weight = torch.randn(5, width), torch.randn(5, width), torch.randn(width)
    total = x + change
    torch.testing.assert_close(
        add_and_normalise(x, change, weight, 0.1), rms_norm(total, [width], weight, 0.1)
    )
    assert torch.equal(x, total)
    gate = x * torch.tensor([[0], [1], [30], [1e4], [torch.nan]])
    torch.testing.assert_close(swiglu(torch.cat([gate, change], 1)), silu(gate) * change, equal_nan=True)


def attend(shape, dtype, joined):
    """All the tokens of one text at once, on pages that are out of order and full of NaN."""
    cache = PagedCache(shape, dtype)
    pages = [cache.allocate() for _ in range(8)][::-2]
    with torch.inference_mode():
        cache.blocks[:, :8] = torch.nan
    positions = np.arange(len(joined))
    return PagedAttention(cache, [pages[: at // PAGE + 1] for at in positions], positions)(1, joined)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 64), (14, 2, 20), (3, 1, 7)])
def test_paged_attention_is_causal_attention(dtype, heads, kv_heads, size):
    joined = torch.randn(3 * PAGE + 5, heads + 2 * kv_heads, size)
    joined[::3, :heads] *= 30  # scores far past where exp overflows
    queries, keys, values = joined.transpose(0, 1).split([heads, kv_heads, kv_heads])
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.double(),
        keys.to(dtype).double(),
        values.to(dtype).double(),
        is_causal=True,
        scale=1,
        enable_gqa=True,
    )
    found = attend(Shape(2, heads, kv_heads, size), dtype, joined)
    torch.testing.assert_close(found.double(), expected.transpose(0, 1).flatten(1), rtol=0, atol=3e-4)


@pytest.mark.parametrize("part", [1, 2])
def test_a_nan_among_keys_or_values_shows_in_later_tokens_alone(part):
    joined = torch.randn(70, 3, 8)
    joined[40, part, 0] = torch.nan
    assert (
        attend(Shape(2, 1, 1, 8), torch.float16, joined).isnan().any(1).tolist() == [False] * 40 + [True] * 30
    )
