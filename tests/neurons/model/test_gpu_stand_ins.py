"""The paths for GPUs and Macs, on a CPU that stands in for them."""

import asyncio
import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import peft
import pytest
import torch

from benchmarks.architectures import build
from neurons.commands.core_server import CoreServer
from neurons.config.common import Compute
from neurons.engine.scheduler import cache_limit
from neurons.model.backend import Step
from neurons.model.devices import free_bytes
from neurons.model.loading import load_model
from neurons.model.transformers import backend, half_weights, kernels, layers, loading, tuning
from neurons.model.transformers.checkpoint import Checkpoint
from neurons.model.transformers.probe import TEXT
from neurons.model.transformers.runner import ModelRunner
from protocol.errors import InputError
from tests.direct import Pair, byte_model, edit_weights, stream_nats
from tests.network import model_service
from tests.support import ROOT
from utils.jobs import finish

CONTEXTS, SPANS = ["Hello there, my friend", "x", "The quick brown fox"], [" and more words", " é!", " ok"]


@pytest.fixture
def gpus(monkeypatch):
    """Call it with the bytes that each has free. Every model counts as large."""
    monkeypatch.setattr(loading, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(half_weights, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(loading, "join_projections", lambda _: None)
    monkeypatch.setattr(backend.FusedRunner, "of", lambda *_: None)
    monkeypatch.setattr(
        tuning, "candidates", lambda _, asked: kernels.candidates(torch.device("meta"), asked)
    )
    monkeypatch.setattr(kernels, "_works", lambda *_: True)

    def pretend(free=1 << 30, count=1):
        for module in (loading, layers, backend):
            monkeypatch.setattr(module, "free_bytes", lambda _: int(free))
        monkeypatch.setattr(loading, "gpus_named", lambda device: [device] * count)

    return pretend


@pytest.fixture
def llama(tmp_path):
    """In bfloat16, with weights of a trained model's size. Gives its folder and their bytes."""
    folder = byte_model(tmp_path / "model", "llama", hidden_size=128, intermediate_size=256)
    edit_weights(folder, lambda weights: [weight.div_(5) for weight in weights.values() if weight.ndim > 1])
    plain = Pair(folder).plain.bfloat16()
    plain.save_pretrained(folder)
    return folder, 2 * plain.num_parameters()


def with_adapter(base, folder):
    """Its update is too small for bfloat16 to hold."""
    torch.manual_seed(0)
    model = peft.get_peft_model(Pair(base).plain, peft.LoraConfig(target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(folder)
    served = Pair(folder, "auto")
    served.plain = model
    return served


def divergence(served):
    ids, found = served.tokenizer.encode(TEXT)[:256], []
    finish(
        served.model.predict(
            [ids], [len(ids)], lambda _, logits: found.append(logits.double().log_softmax(-1))
        )
    )
    expected = torch.tensor(served.direct(ids)).double().log_softmax(-1)
    return float((expected.exp() * (expected - torch.cat(found))).sum(-1).mean())


def test_a_model_that_fits_only_in_16_bits_keeps_the_arithmetic_of_auto(gpus, llama):
    folder, size = llama
    gpus(1.5 * size)
    served = Pair(folder, "auto")
    assert served.model.precision == "float16" and served.model.runner.model.dtype == torch.float32
    assert (
        0 < served.model.precision_loss == pytest.approx(divergence(served), rel=0.3)
        and divergence(served) < 1e-4
    )


def test_an_adapter_is_merged_in_float32_and_what_rounding_then_costs_is_recorded(
    gpus, llama, tmp_path, logged
):
    gpus(1.5 * llama[1])
    served = with_adapter(llama[0], tmp_path / "adapter")
    assert (
        served.model.precision_loss == pytest.approx(divergence(served), rel=0.3)
        and divergence(served) < 1e-5
    )
    assert served.model.runner.model.get_input_embeddings().weight.dtype == torch.float16
    assert "has float16 weights" in logged[0]
    with pytest.raises(InputError, match="does not fit"):
        load_model(str(served.name), Compute(precision="float32"))


@pytest.mark.slow
def test_a_model_is_spread_over_gpus_or_wholly_halved_only_if_it_must_be(gpus, llama, monkeypatch, logged):
    (folder, size), maps, read = llama, [], Checkpoint.read
    monkeypatch.setattr(
        Checkpoint, "read", lambda own, **o: (maps.append(o.get("device_map")), read(own, **o))[1]
    )
    for free, count, placed in [(2 * size, 2, None), (size, 2, "auto")]:
        gpus(free, count)
        Pair(folder).assert_exact(CONTEXTS, SPANS, 1e-3)
        assert maps[-1] == placed
    gpus(size)
    with pytest.raises(InputError, match=r"does not fit .*--neuron\.precision bfloat16"):
        load_model(str(folder), Compute())
    Pair(folder, "bfloat16").assert_exact(CONTEXTS, SPANS, 0.1)
    assert "wholly in bfloat16" in logged[0] and not torch.backends.cuda.cudnn_sdp_enabled()


class OnLastGpu(torch.Tensor):
    """It cannot meet another tensor until it is moved."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu or (function is torch.Tensor.to and type(args[1]) is torch.device):
            return args[0].as_subclass(torch.Tensor)
        if any(type(each) is torch.Tensor for each in args):
            raise RuntimeError("Expected all tensors to be on the same device")
        return super().__torch_function__(function, types, args, kwargs)


def spread(folder):
    """With accelerate's habits: the output layer's logits stay where it is, and the model's come back."""
    model = Pair(folder).plain
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.as_subclass(OnLastGpu))
    model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output.logits.to(model.device))
    )
    return model


def test_an_output_layer_on_another_gpu_gives_its_logits_on_the_first(llama):
    served = Pair(llama[0])
    runner = ModelRunner(spread(llama[0]), len(served.tokenizer.tokens))
    assert runner.plain_cache and runner.pads and type(runner.head) is torch.nn.Linear
    served.model = backend.TransformersBackend(runner, served.tokenizer, tuning.Tuning())
    served.assert_exact(CONTEXTS, SPANS)


@pytest.mark.parametrize("kind", [RuntimeError, torch.AcceleratorError])
def test_a_devices_error_is_named_and_not_taken_for_a_disagreement(llama, monkeypatch, kind):
    def fail(*_):
        raise kind("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(ModelRunner, "logits", fail)
    with pytest.raises(InputError, match=r"fails.*: CUDA error: an illegal memory access"):
        load_model(str(llama[0]), Compute())


def test_only_the_code_of_the_revision_named_is_run(gpus, tmp_path, hub, monkeypatch):
    from tests.neurons.model.test_faulty_models import homemade

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for revision in ("v1", "main"):
        (folder := tmp_path / revision).mkdir()
        homemade(folder, "attention_mask=None")
        hub.push("lab/own", folder, revision)
    (tmp_path / "main" / "homemade.py").write_text("raise SystemExit('the code of main')")
    gpus(200_000, 2)
    assert load_model("lab/own@v1", Compute(trust_remote_code=True)).known_ids == 260
    assert not [path for path in hub.requests if "/main" in path]


@pytest.mark.parametrize("adapted", [False, True])
def test_the_first_start_frees_the_loaded_weights_with_no_help_from_the_collector(
    gpus, llama, tmp_path, monkeypatch, adapted
):
    name = with_adapter(llama[0], tmp_path / "adapter").name if adapted else llama[0]
    loaded, choose, timed = [], loading.choose, tuning.time_kernels

    def watch(runner, found, *rest):
        loaded.extend(weakref.ref(layer.weight.untyped_storage()) for layer in found)
        return choose(runner, found, *rest)

    gpus()
    monkeypatch.setattr(loading, "choose", watch)
    # Where bfloat16 is the faster, it rightly uses these weights where they lie.
    monkeypatch.setattr(tuning, "time_kernels", lambda *args: timed(*args) | {kernels.FLOAT16.name: 0})
    gc.disable()
    try:
        model = load_model(str(name), Compute(autocast=True))
        assert model.tuning.kernels and len(loaded) == 15 and not any(each() is not None for each in loaded)
    finally:
        gc.enable()


@pytest.mark.parametrize(("free", "casts"), [(1 << 30, False), (0, True)])
def test_without_fbgemm_half_weights_are_widened_once_if_there_is_room(llama, monkeypatch, free, casts):
    monkeypatch.setattr(loading, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(half_weights, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(kernels, "_works", lambda *_: False)
    monkeypatch.setattr(layers, "free_bytes", lambda _: free)
    served, widened, imitate = Pair(llama[0], "auto"), [], kernels.Kernel.imitate
    assert served.model.precision == "float32"
    monkeypatch.setattr(kernels.Kernel, "imitate", lambda *args: (widened.append(1), imitate(*args))[1])
    served.assert_exact(CONTEXTS, SPANS, 2e-3)
    assert bool(widened) == casts


def test_the_cache_may_take_most_of_a_gpus_free_memory_or_what_the_flag_says(gpus, llama, monkeypatch):
    assert cache_limit(Pair(llama[0]).model) == 2 << 30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (58 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 18 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 16 << 30)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        gpus(free_bytes(torch.device("cuda")))
    assert cache_limit(Pair(llama[0]).model) == 42 << 30

    limits = []
    monkeypatch.setattr(
        "neurons.server.serve.serve", lambda service, *_: limits.append(service.scheduler.limit)
    )
    monkeypatch.setattr("neurons.commands.core_server.run_until_stopped", lambda _: None)
    CoreServer.parse([str(llama[0]), "--axon.port=0", "--neuron.cache_bytes=1.5GB"]).run()
    assert limits == [1_500_000_000]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "deepseek_v3", "qwen3 with a window"])
async def test_open_streams_step_together_and_each_gets_what_it_gets_alone(gpus, tmp_path, kind):
    gpus()
    build(kind, tmp_path)
    served, passes = Pair(tmp_path), []
    model, width = served.model, served.tokenizer.vocabulary.width
    assert model.shares_steps
    step = model.step_together
    model.step_together = lambda steps: (passes.append(len(steps)), step(steps))
    streams = [(CONTEXTS[at:], [served.tokenizer.encode(span) for span in SPANS[at:]]) for at in (0, 0, 1)]
    with model_service(model) as service:
        found = await asyncio.gather(*(stream_nats(service.stream(a, 0), b, width) for a, b in streams))
    for (contexts, targets), nats in zip(streams, found, strict=True):
        for context, target, own in zip(contexts, targets, nats, strict=True):
            expected = served.direct_losses(served.tokenizer.encode(context), target)
            np.testing.assert_allclose(own, expected, atol=2e-3, rtol=2e-3)
    assert max(passes) > 1


def test_growing_streams_meet_few_shapes_and_a_long_row_does_not_pad_many_short_ones(gpus, llama):
    gpus()
    model, shapes = Pair(llama[0]).model, []
    short, long = (finish(model.prefill(rows, 256)) for rows in ([[7]] * 32, [[7] * 150]))
    model.runner.model.register_forward_pre_hook(
        lambda _, __, given: shapes.append(tuple(given["attention_mask"].shape)), with_kwargs=True
    )

    def step(ends):
        keep = np.arange(len(short.logits)) >= ends
        model.step_together([Step(short, keep * 9, keep), Step(long, np.array([9]), np.array([True]))])

    model.runner.slice_tokens = 8_192
    for turn in range(60):
        step(turn % 2)
    assert len(shapes) == 60 and len(set(shapes)) <= 10
    model.runner.slice_tokens = 100
    step(0)
    assert shapes[-2:] == [(1, 256), (2, 64)]


@pytest.mark.slow
def test_the_benchmark_for_gpus_runs_on_a_cpu_with_no_network(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    line = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--rounds=1"]
    done = subprocess.run(line, cwd=ROOT, env=offline, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| tiny |") == 2, done.stdout + done.stderr
