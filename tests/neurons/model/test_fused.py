"""The fused step and its paged cache, against one plain pass of transformers."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from neurons.config.common import Compute
from neurons.model.backend import Step
from neurons.model.loading import load_model
from neurons.model.transformers import half_weights, kernels, loading, tuning
from neurons.model.transformers.fused import architectures, cache, decoder
from protocol.errors import InputError
from tests.support import ROOT
from utils.jobs import finish

SHORT_ROW = 96
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0, "original_max_position_embeddings": 128}
FUSED = {
    "llama": ("llama", {}),
    "llama with biases and yarn": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 48}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def saved(folder, kind, dtype=torch.float32, **options):
    """A random model whose attention matters, and whose norms and biases are not the identity."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=257, max_position_embeddings=256, bos_token_id=0, eos_token_id=0, **sizes | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.08 if weight.ndim > 1 else 0.2)
    model.to(dtype).save_pretrained(folder)
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    transformers.GPT2Tokenizer({piece: at for at, piece in enumerate(pieces)}, []).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )


def served(folder, precision="float32"):
    return load_model(str(folder), Compute(device="cpu", precision=precision))


def worst_error(model, plain, callers, seed=0):
    """Nats, over streams of ragged rows that step together and end at different times."""
    random = np.random.default_rng(seed)
    texts = [[random.integers(1, 257, n + random.integers(2, 40)).tolist() for n in rows] for rows in callers]
    expected = [[plain(torch.tensor([row])).logits[0].log_softmax(-1) for row in rows] for rows in texts]
    live = [list(enumerate(rows)) for rows in callers]
    decoders = [
        finish(model.prefill([texts[caller][row][:length] for row, length in rows], 128))
        for caller, rows in enumerate(live)
    ]
    worst = 0.0
    while any(live):
        steps = []
        for caller, rows in enumerate(live):
            found = decoders[caller].logits.log_softmax(-1) if rows else []
            for (row, length), logs in zip(rows, found, strict=True):
                worst = np.maximum(worst, float((logs - expected[caller][row][length - 1]).abs().mean()))
            keep = np.array([length + 1 < len(texts[caller][row]) for row, length in rows])
            tokens = np.array([texts[caller][row][length] for row, length in rows])
            live[caller] = [(row, length + 1) for (row, length), kept in zip(rows, keep, strict=True) if kept]
            steps += [Step(decoders[caller], tokens, keep)] if keep.any() else []
        if steps:
            model.step_together(steps)
    return worst


@pytest.mark.parametrize("name", FUSED)
def test_streams_that_step_together_predict_as_a_plain_pass_does(tmp_path, name, monkeypatch):
    monkeypatch.setattr(cache, "FIRST_PAGES", 2)  # so that the cache grows under open rows
    monkeypatch.setattr(decoder, "SHORT_ROW", SHORT_ROW)
    plain = saved(tmp_path, FUSED[name][0], **FUSED[name][1])
    model = served(tmp_path)
    assert model.shares_steps and model.tuning.cache == "float32"
    model.runner.slice_tokens = 50  # so that a context is cut between slices
    callers = [[1, 31, 32], [33], [70, SHORT_ROW + 1, 5, 150, SHORT_ROW], [SHORT_ROW + 9]]
    assert worst_error(model, plain, callers) < 1e-4


@pytest.mark.parametrize("name", FUSED)
def test_whole_rows_are_predicted_as_by_a_plain_pass_whichever_step_reads_them(tmp_path, name, monkeypatch):
    monkeypatch.setattr(decoder, "SHORT_ROW", SHORT_ROW)
    plain, model = saved(tmp_path, FUSED[name][0], **FUSED[name][1]), served(tmp_path)
    model.runner.slice_tokens = 70
    random, keeps = np.random.default_rng(0), [1, 32, 5, 1, 96, 20, 150, 2]
    rows = [random.integers(1, 257, length).tolist() for length in (1, 32, 33, 64, 96, 97, 150, 3)]
    logits = [plain(torch.tensor([row])).logits[0, -keep:] for row, keep in zip(rows, keeps, strict=True)]
    found = np.full((sum(keeps), 257), np.nan)
    finish(model.predict(rows, keeps, lambda places, some: found.__setitem__(places, some.log_softmax(-1))))
    assert np.abs(found - torch.cat(logits).log_softmax(-1).numpy()).max() < 1e-3


def test_a_half_precision_cache_is_kept_where_it_costs_nothing(tmp_path):
    plain = saved(tmp_path, "llama")
    model = served(tmp_path, "auto")
    assert model.tuning.cache == "float16"
    assert model.cache_bytes_per_token == 2 * 2 * 2 * 32 * 2  # layers, keys and values, heads, size, bytes
    assert worst_error(model, plain, [[1, 40], [9]]) < 0.01


def test_keys_that_half_precision_would_spoil_get_a_float32_cache(tmp_path):
    plain = saved(tmp_path, "gpt2")
    plain.transformer.h[0].attn.c_attn.bias[128:256] = 3_000  # softmax ignores what all keys share
    plain.save_pretrained(tmp_path)
    model = served(tmp_path, "auto")
    assert model.tuning.cache == "float32" and worst_error(model, plain, [[3, 40]]) < 0.01


@pytest.mark.parametrize(
    ("kind", "options"), [("mistral", {"sliding_window": 200}), ("llama", {"hidden_act": "gelu"})]
)
def test_a_relative_that_differs_keeps_its_own_step(tmp_path, kind, options):
    plain = saved(tmp_path, kind, **options)
    model = served(tmp_path)
    assert not model.shares_steps and worst_error(model, plain, [[3, 20]]) < 1e-4


@pytest.mark.parametrize("fault", [lambda both: both.chunk(2, 1)[0].relu(), None])
def test_a_fused_step_that_disagrees_with_the_model_or_raises_is_not_used(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(architectures, "swiglu", fault)
    plain = saved(tmp_path, "llama")
    model = served(tmp_path)
    assert not model.shares_steps and worst_error(model, plain, [[3, 20]]) < 1e-4


def test_a_fused_step_that_takes_a_long_rows_cache_wrongly_is_not_used(tmp_path, monkeypatch):
    store = cache.PagedCache.store
    monkeypatch.setattr(cache.PagedCache, "store", lambda own, keys, values: store(own, values, keys))
    saved(tmp_path, "llama")
    assert not served(tmp_path).shares_steps


def test_pages_are_used_again_with_no_trace_and_go_with_the_last_decoder(tmp_path):
    def caches():
        return [each for each in gc.get_objects() if type(each) is cache.PagedCache]

    others = caches()  # of earlier tests, and held so that none is collected meanwhile
    plain = saved(tmp_path, "llama")
    model = served(tmp_path)
    lasting, brief = (finish(model.prefill([[7] * length], 256)) for length in (1, 200))
    pages = list(brief.pages[0])
    with torch.inference_mode():
        brief.cache.blocks[:, pages] = torch.nan
    del brief
    assert sorted(lasting.cache.free) == sorted(pages)
    assert worst_error(model, plain, [[2, 3]]) < 1e-4
    del lasting
    assert len(caches()) == len(others)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mamba"])
def test_a_large_model_is_read_in_its_saved_precision_and_computes_in_float32(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(loading, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(half_weights, "LEAST_WEIGHTS", 0)
    plain = saved(tmp_path, kind, torch.bfloat16, hidden_size=256 if kind == "gemma2" else 128)
    model = served(tmp_path)
    assert worst_error(model, plain, [[3, 20]]) < 1e-3
    if kind in ("llama", "gpt2"):
        assert model.runner.model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_weights_that_a_kernel_uses_where_they_lie_are_not_released(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(half_weights, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(tuning, "candidates", lambda *_: [kernels.BFLOAT16])
    plain = saved(tmp_path, "llama", torch.bfloat16)
    assert worst_error(served(tmp_path, "bfloat16"), plain, [[3, 20]]) < 0.05


def test_running_out_of_memory_while_tuning_costs_only_the_speed(tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("MPS backend out of memory")

    plain = saved(tmp_path, "llama")
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "time_kernels", exhausted)
        assert worst_error(served(tmp_path, "auto"), plain, [[3, 20]]) < 1e-4
    monkeypatch.setattr(tuning, "pack_kernels", exhausted)
    with pytest.raises(InputError, match="does not fit in the memory of cpu"):
        served(tmp_path, "auto")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prctl")
def test_a_process_that_may_not_compile_serves_a_model_that_was_tuned_by_one_that_may(tmp_path):
    saved(tmp_path, "llama")
    assert served(tmp_path).shares_steps
    code = """
import ctypes, sys
from tests.neurons.model.test_fused import served
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, which systemd's MemoryDenyWriteExecute sets
    sys.exit(77)
print(served(sys.argv[1]).shares_steps)
"""
    denied = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, cwd=ROOT)
    if denied.returncode == 77:
        pytest.skip("this kernel cannot forbid executable memory")
    assert denied.stdout == "False\n" and "runs more slowly" in denied.stderr, denied.stderr


@pytest.mark.slow
def test_the_step_is_fused_where_torchs_openmp_is_not_global_as_on_arm_and_macos(tmp_path):
    saved(tmp_path, "llama")
    code = """
import ctypes, sys
ctypes.RTLD_GLOBAL = ctypes.RTLD_LOCAL
from tests.neurons.model.test_fused import served
print(hasattr(ctypes.CDLL(None), "GOMP_parallel"), served(sys.argv[1]).shares_steps)
"""
    hidden = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, cwd=ROOT)
    assert hidden.stdout == "False True\n", hidden.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's heap")
@pytest.mark.parametrize("kernel", [kernels.INT16, kernels.HALF_WEIGHTS], ids=lambda kernel: kernel.name)
def test_packing_large_layers_keeps_little_beside_their_two_bytes_a_weight(kernel):
    if kernel not in kernels.candidates(torch.device("cpu"), "auto"):
        pytest.skip(f"this CPU has no {kernel.name}")
    code = """
import psutil, sys, torch
from concurrent.futures import ThreadPoolExecutor
from neurons.model.transformers.kernels import KERNELS
from neurons.model.transformers.layers import Layer
torch.set_num_threads(1)
shapes = (3_072, 2_048), (2_048, 2_048), (16_384, 2_048), (2_048, 8_192)
layers = [Layer("each", torch.randn(shape).bfloat16(), None) for shape in shapes] * 6
first = layers[0].prepare(KERNELS[sys.argv[1]])
before = psutil.Process().memory_info().rss
with ThreadPoolExecutor(2) as pool:
    packed = list(pool.map(lambda layer: layer.prepare(KERNELS[sys.argv[1]]), layers))
print((psutil.Process().memory_info().rss - before) / sum(layer.weight.numel() for layer in layers))
"""
    assert float(subprocess.check_output([sys.executable, "-c", code, kernel.name], cwd=ROOT)) < 2.4
