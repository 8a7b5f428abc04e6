"""Ragged rows, long rows and many architectures, against plain transformers."""

import numpy as np
import pytest
import torch

from neurons.server.responder import top_k
from tests.direct import FAMILIES, Pair, byte_model, pair
from tests.support import GPT2
from utils.jobs import finish

CONTEXTS = ["Hello there, my friend", "x", "The quick brown fox jumps over the lazy dog"]
SPANS = [" and more words", " é!", " ok then"]
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "gpt_neox": {"intermediate_size": 32},  # attention and MLP side by side
    "qwen3": LLAMA,
    "gemma2": LLAMA | {"sliding_window": 8},  # caps its logits, and forgets old keys
    "cohere": LLAMA,  # scales its logits
    "qwen3_moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bloom": {},  # takes no position ids
    "falcon": {},  # has linear layers of its own
    "mamba": {},  # has no attention, and reads some weights itself
    "rwkv": {},  # ignores the mask
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
}


def log_probabilities(model, rows):
    found = np.empty((len(rows), len(model.tokenizer.tokens)))

    def use(places, logits):
        found[places] = logits.log_softmax(-1).numpy()

    finish(model.predict([model.begin(row) for row in rows], [1] * len(rows), use))
    return found


@pytest.mark.parametrize("name", FAMILIES)
def test_left_padding_does_not_change_a_rows_prediction(name):
    served, row, longer = pair(name), list(range(20, 27)), list(range(40, 57))
    assert served.model.runner.groups([len(row), len(longer)]) == [[1, 0]]
    beside = log_probabilities(served.model, [row, longer])[0]
    np.testing.assert_allclose(beside, log_probabilities(served.model, [row])[0], atol=1e-4)
    np.testing.assert_allclose(beside, served.direct(served.tokenizer.bos + row)[-1], atol=1e-4)


@pytest.mark.parametrize(("name", "count"), [("gpt2", 0), ("opt", 1), ("biogpt", 1)])
def test_a_row_has_one_bos_only_where_the_model_expects_it(name, count):
    served, text = pair(name), "The capital of France is Paris"
    ids, own = served.tokenizer.hf.encode(text), served.tokenizer.encode(text)
    assert served.model.begin(own) == ids and len(ids) == len(own) + count
    expected = served.plain(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    [losses] = served.model.token_losses([own[: 1 - count]], [own[1 - count :]])
    assert losses.mean() == pytest.approx(expected, abs=1e-3)  # transformers counts spare rows too


def test_the_bos_stays_when_the_oldest_tokens_go():
    served, row = pair("opt"), list(range(300, 600))
    expected = served.direct(served.tokenizer.bos + row[-255:])[-1]
    np.testing.assert_allclose(log_probabilities(served.model, [row])[0], expected, atol=1e-4)


def test_every_token_of_a_long_row_is_predicted_from_at_least_half_a_window(tmp_path):
    served = Pair(byte_model(tmp_path, max_position_embeddings=8))
    row = served.tokenizer.encode("The keeper rowed out on Thursday")
    [losses] = served.model.token_losses([row[:1]], [row[1:]])
    for at, loss in enumerate(losses, 1):
        allowed = [-served.direct(row[:at][-n:])[-1, row[at]] for n in range(5, 9)]
        assert np.isclose(allowed, loss, atol=1e-4).any()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_any_architecture_is_exact_whole_in_slices_and_with_its_layers_swapped(tmp_path, kind):
    folder = byte_model(tmp_path, kind, **ARCHITECTURES[kind])
    served = Pair(folder)
    served.assert_exact(CONTEXTS, SPANS, 1e-3)
    served.model.runner.slice_tokens = 20
    served.assert_exact(CONTEXTS, SPANS, 1e-3)
    Pair(folder, "float16").assert_exact(CONTEXTS, SPANS, 0.03)


@pytest.mark.slow
def test_a_real_model_as_tuned_here_is_within_a_hundredth_of_a_nat():
    served = Pair(GPT2, "auto")
    text = (
        "It was late in the autumn when the surveyors reached the pass, and the first snow had fallen. " * 2
    )
    ids = served.tokenizer.encode(
        text + "They camped beside a lake that no map showed, and waited for supplies."
    )
    [losses] = served.model.token_losses([ids[:1]], [ids[1:]])
    assert losses.mean() == pytest.approx(served.direct_losses(ids[:1], ids[1:]).mean(), abs=0.01)
    assert served.model.tuning.kernels and served.model.tuning.trim


@pytest.mark.parametrize(
    ("part", "error"),
    [
        ("model", torch.OutOfMemoryError()),
        ("head", RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")),
    ],
)
def test_running_out_of_memory_loses_nothing_and_slows_no_later_request(tmp_path, part, error):
    served = Pair(byte_model(tmp_path))
    sizes = []

    def limit(_, arguments, options):
        sizes.append(options["input_ids"].numel() if part == "model" else len(arguments[0]))
        if sizes[-1] > most:
            raise error

    getattr(served.model.runner, part).register_forward_pre_hook(limit, with_kwargs=True)
    most = 12
    served.assert_exact(CONTEXTS, SPANS)
    assert max(sizes) > most
    most = 1_000
    served.model.token_losses([[5]], [[70] * 200])
    assert sizes[-1] == 200


def test_a_device_with_no_memory_at_all_is_an_error_and_not_a_loop(tmp_path):
    model = Pair(byte_model(tmp_path)).model

    def refuse(*_):
        raise torch.OutOfMemoryError

    model.runner.model.register_forward_pre_hook(refuse)
    with pytest.raises(torch.OutOfMemoryError):
        model.token_losses([[5, 6]], [[7]])


@pytest.mark.parametrize("k", [1, 7, 512, 4_096, 50_257])
def test_two_stage_top_k_finds_what_torch_finds(k):
    values = torch.randn(3, 50_257, generator=torch.Generator().manual_seed(k))
    values[1, -1], values[2] = 9, values[2].round()  # the best past the last whole group; and ties
    found, columns = top_k(values, k)
    assert torch.equal(found.sort(descending=True).values, values.topk(k).values)
    assert torch.equal(values.gather(1, columns), found)
    assert all(len(set(row)) == k for row in columns.tolist())
