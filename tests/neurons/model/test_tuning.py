"""Which speed-ups are kept, what they cost in accuracy, and when they are measured again."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from loguru import logger
from transformers.activations import NewGELUActivation

from neurons.cli import command_class
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.model.transformers import kernels, tuning
from neurons.model.transformers.layers import Layer, SigmoidGelu
from neurons.model.transformers.probe import TEXT
from protocol.errors import InputError
from protocol.formats import Format
from tests.direct import Pair, byte_model, edit_weights
from tests.vendors import write_text
from utils.jobs import finish

CONTEXTS = ["Hello there, my friend", "x", "The quick brown fox jumps over the lazy dog"]
SPANS = [" and more words", " é!", " ok then"]


@pytest.fixture
def folder(tmp_path):
    """The narrowest model that is worth tuning, with weights of a trained model's size."""

    def shrink(weights):
        for weight in weights.values():
            weight /= 5 if weight.ndim > 1 else 1

    return edit_weights(byte_model(tmp_path / "model", hidden_size=tuning.LEAST_WIDTH), shrink)


@pytest.fixture
def timings(monkeypatch):
    """A machine whose kernels take the seconds given. Returns a list that grows with each measurement."""
    measured = []

    def pretend(seconds):
        offered = [kernels.KERNELS[name] for name in seconds]
        monkeypatch.setattr(tuning, "candidates", lambda *_: offered)
        monkeypatch.setattr(tuning, "time_kernels", lambda *_: measured.append(1) or seconds)
        return measured

    return pretend


def divergence(served):
    """Mean KL divergence from float32 on the probe text."""
    ids, found = served.tokenizer.encode(TEXT)[:256], []
    job = served.model.predict([ids], [len(ids)], lambda _, logits: found.append(logits.log_softmax(-1)))
    finish(job)
    expected = served.direct(ids)
    return (np.exp(expected) * (expected - torch.cat(found).numpy())).sum(-1).mean()


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_each_kernel_multiplies_to_its_own_precision(name):
    kernel, generator = kernels.KERNELS[name], torch.Generator().manual_seed(0)
    if not kernels._works(kernel, torch.device("cpu")):
        pytest.skip(f"this CPU has no {name}")
    weight, bias, x = (torch.randn(shape, generator=generator) for shape in ((70, 100), (70,), (3, 5, 100)))
    found, expected = (
        Layer("any", weight.T.contiguous().T, bias).prepare(replace(kernel, panel=3_200))(x),
        x.double() @ weight.T.double() + bias,
    )
    assert found.dtype == torch.float32
    assert (found - expected).abs().max() < (0.3 if "bfloat16" in name else 0.04 if kernel.rounds else 1e-4)


def test_the_faster_gelu_is_the_same_function():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])])
    torch.testing.assert_close(SigmoidGelu()(x), NewGELUActivation()(x))


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [
        ({"float32": 1, "float16": 0.7, "bfloat16": 0.4}, "float16"),
        ({"float32": 1, "float16": 0.7, "bfloat16": 3}, "float16"),
        ({"float32": 1, "float16": 0.99, "bfloat16": 3}, "float32"),
    ],
)
def test_auto_keeps_the_fastest_kernel_and_says_so(folder, timings, seconds, chosen):
    timings(seconds)
    served, lines = Pair(folder, "auto"), []
    sink = logger.add(lines.append)
    assert served.model.precision == chosen
    logger.remove(sink)
    assert f"uses {chosen} in the linear layers" in "".join(lines)
    assert divergence(served) < 1e-4


def test_layers_that_rounding_would_harm_stay_in_float32(folder, timings):
    def shift_keys(
        weights,
    ):  # softmax ignores what all keys share, and bfloat16 has no digits left for the rest
        weights["transformer.h.0.attn.c_attn.bias"][128:256] = 4_000
        weights["transformer.h.0.attn.c_attn.weight"] *= 4

    edit_weights(folder, shift_keys)
    timings({"float32": 1, "bfloat16": 0.4})
    half = load_model(str(folder), Compute(device="cpu", autocast=True))
    assert half.precision == "mostly bfloat16" and half.tuning.kernels["attn.c_attn"] == "float32"

    timings({"bfloat16": 0.4})
    forced, warnings = Pair(folder, "bfloat16"), []
    sink = logger.add(warnings.append, level="WARNING")
    assert divergence(forced) > 0.01
    logger.remove(sink)
    assert "measurably worse" in "".join(warnings)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("auto", 0.01), ("float16", 0.01), ("bfloat16", 0.05)]
)
def test_each_precision_answers_ragged_rows_on_this_machine(folder, precision, tolerance):
    served = Pair(folder, precision)
    assert served.model.tuning.trim and (precision == "auto" or precision in served.model.precision)
    served.assert_exact(CONTEXTS, SPANS, tolerance)
    assert served.model.runner.logits(torch.ones(2, 128)).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_saved_in_half_precision_run_in_float32(tmp_path, dtype):
    Pair(byte_model(tmp_path)).plain.to(dtype).save_pretrained(tmp_path / "half")
    (tmp_path / "half" / "tokenizer_config.json").write_bytes(
        (tmp_path / "tokenizer_config.json").read_bytes()
    )
    served = Pair(tmp_path / "half", "auto")
    assert served.model.precision == "float32"
    served.assert_exact(CONTEXTS, SPANS)


def test_autocast_asks_for_half_precision(folder):
    precision = load_model(str(folder), Compute(device="cpu", autocast=True)).precision
    assert precision in ("float32 with float16 weights", "bfloat16", "int16")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "compare"])
def test_autocast_changes_what_a_command_measures(folder, tmp_path, capsys, command):
    write_text(text := tmp_path / "text.txt")
    text.write_text(text.read_text()[: 7_000 if command == "compare" else 600])
    rows = ["--dataset.reuse", "--dataset.seed=1", "--stream.span_bytes=64", "--stream.context_bytes=16"]
    line = [str(folder), f"--dataset.path={text}", "--json", *rows * (command == "compare")]

    def bpb(*flags):
        command_class(f"logitnet {command}").parse([*line, *flags]).run()
        result = json.loads(capsys.readouterr().out)
        return result.get("entrants", [result])[0]["bpb"]

    exact = bpb("--neuron.precision=float32")
    assert (
        exact
        == bpb("--neuron.precision=float32")
        != bpb("--neuron.autocast")
        == pytest.approx(exact, abs=0.01)
    )
    with pytest.raises(InputError, match="autocast asks for half precision"):
        bpb("--neuron.autocast", "--neuron.precision=float32")


def test_choices_are_measured_once_for_each_model_machine_and_format(folder, timings, monkeypatch):
    measured = timings({"float32": 1, "float16": 0.5})
    first = Pair(folder, "auto").model.tuning
    assert Pair(folder, "auto").model.tuning == first and len(measured) == 1
    changes = [
        lambda: edit_weights(folder, lambda weights: weights["transformer.h.1.mlp.c_fc.weight"].mul_(1.01)),
        lambda: monkeypatch.setattr(tuning, "_cpu", lambda: "another CPU"),
        lambda: monkeypatch.setattr(tuning, "FORMAT", Format([dict.clear] * 9)),
    ]
    for count, change in enumerate(changes, 2):
        change()
        assert Pair(folder, "auto").model.tuning.kernels and len(measured) == count


@pytest.mark.slow
def test_a_damaged_or_newer_cache_is_measured_again(folder, timings, home):
    measured = timings({"float32": 1, "float16": 0.5})
    first = Pair(folder, "auto").model.tuning
    [file] = (home / "tuning").iterdir()
    whole = json.loads(file.read_text())
    wrong = [{}, [], None, whole | {"format": 99}, whole | {"kernels": {"mlp.c_fc": "int1"}}]
    for count, text in enumerate(["", file.read_text()[:40], *map(json.dumps, wrong)], 2):
        file.write_text(text)
        assert Pair(folder, "auto").model.tuning == first and len(measured) == count
    assert json.loads(file.read_text()) == whole


def test_a_home_that_cannot_be_written_costs_only_the_cache(folder, home):
    home.mkdir(exist_ok=True)
    (home / "tuning").write_text("not a folder")
    assert Pair(folder, "auto").model.tuning.kernels


def test_new_weights_get_the_same_speed_ups_and_are_left_whole(folder):
    served = Pair(folder, "float16")
    with torch.no_grad():
        served.plain.transformer.h[0].mlp.c_fc.weight.mul_(3)
    before = {name: weight.clone() for name, weight in served.plain.state_dict().items()}
    served.model = served.model.with_weights(served.plain)
    torch.testing.assert_close(served.plain.state_dict(), before, rtol=0, atol=0)
    served.assert_exact(CONTEXTS, SPANS, 0.02)
