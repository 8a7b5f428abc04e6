"""From a hub name or a folder to a plain model for training, or a tuned one for inference."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from neurons.config.common import Compute
from neurons.model.backend import LOSS_BUDGET
from neurons.model.devices import free_bytes, gpus_named, is_device_error, is_out_of_memory, pick_device
from neurons.model.failures import first_line
from neurons.model.jit.compiler import can_compile
from neurons.model.transformers.backend import TransformersBackend
from neurons.model.transformers.checkpoint import Checkpoint
from neurons.model.transformers.fused.architectures import join_projections
from neurons.model.transformers.half_weights import narrow_weights, widen_arithmetic, widened_bytes
from neurons.model.transformers.layers import linear_layers
from neurons.model.transformers.probe import Probe, probe_ids
from neurons.model.transformers.runner import ModelRunner
from neurons.model.transformers.tokenizer import HubTokenizer
from neurons.model.transformers.traits import known_ids, window_of
from neurons.model.transformers.tuning import (
    Tuning,
    apply,
    choose,
    read_tuning,
    tuning_file,
    worth_measuring,
    write_tuning,
)
from protocol.errors import InputError

LARGE_WEIGHTS = 300_000_000
FREE_SHARE = 0.85  # of a GPU's free memory, the most that weights may take


def load_pretrained(name: str, compute: Compute) -> tuple[Any, HubTokenizer]:
    """A plain transformers model in float32, on the device asked for."""
    device = pick_device(compute.device)
    model, tokenizer = _read(Checkpoint(name, compute), dtype=torch.float32)
    return model.to(device), tokenizer


def load_tuned(checkpoint: Checkpoint, compute: Compute) -> TransformersBackend:
    """A model for inference, with the speed-ups that suit it and this machine."""
    name, device, precision = checkpoint.name, pick_device(compute.device), compute.arithmetic
    try:
        runner, tokenizer, exact = _runner(checkpoint, device, precision)
        tuning = _tuning_for(name, runner, tokenizer, precision)
        apply(runner, tuning)
        if exact is not None:
            tuning = replace(tuning, loss=Probe(runner, probe_ids(tokenizer), exact).loss())
            logger.warning(
                f"To fit {device}, {name} has float16 weights: {tuning.loss:.5f} nats a token lost."
            )
        return TransformersBackend(runner, tokenizer, tuning)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            lower = "auto" if precision == "float32" else "bfloat16"
            advice = f"Try --neuron.precision {lower}, a quantised GGUF file, or another --neuron.device."
            raise InputError(f"{name} does not fit in the memory of {device}. {advice}") from error
        if is_device_error(error):
            raise InputError(f"{device} fails to run {name}: {first_line(error)}.") from error
        raise


def _runner(
    checkpoint: Checkpoint, device: torch.device, precision: str
) -> tuple[ModelRunner, HubTokenizer, Tensor | None]:
    """It computes in float32. A large model's weights stay as they were saved, if it can work so.

    If they had to be rounded to fit, it also gives the predictions that they made for the probe text.
    """

    def read(dtype: torch.dtype | str) -> tuple[ModelRunner, HubTokenizer, Tensor | None]:
        (model, tokenizer), exact = _read(checkpoint, dtype=dtype), None
        rounds = model.dtype == torch.float32 and precision != "float32"
        if rounds and not (_fits(model, [device]) or _fits(model, gpus_named(device))):
            exact = _probe_predictions(model, tokenizer)
            narrow_weights(model)
        if _fits(model, [device]):
            model.to(device)
        elif exact is None and _fits(model, gpus_named(device)):
            del model
            model, _ = _read(checkpoint, dtype=dtype, device_map="auto")
        elif precision in ("bfloat16", "float16"):
            del model
            return _wholly_half(checkpoint, device, precision), tokenizer, None
        else:
            raise MemoryError
        join_projections(model)
        widen_arithmetic(model)
        return ModelRunner(model, len(tokenizer.tokens)), tokenizer, exact

    if _rough_size(checkpoint.config()) > LARGE_WEIGHTS:
        with suppress(InputError):  # as from a model that multiplies by a layer's weights itself
            return read("auto")
    return read(torch.float32)


def _wholly_half(checkpoint: Checkpoint, device: torch.device, precision: str) -> ModelRunner:
    logger.warning(f"To fit, {checkpoint.name} computes wholly in {precision}; its loss is not known.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length of row
    places = "auto" if device.index is None else device
    model, tokenizer = _read(checkpoint, dtype=precision, device_map=places)
    return ModelRunner(model, len(tokenizer.tokens))


@torch.no_grad()
def _probe_predictions(model: Any, tokenizer: HubTokenizer) -> Tensor:
    logits: Tensor = model(input_ids=torch.tensor([probe_ids(tokenizer)[: window_of(model)]])).logits
    return logits[0, :, : len(tokenizer.tokens)].log_softmax(-1)


def _fits(model: Any, devices: list[torch.device]) -> bool:
    free = [count for count in map(free_bytes, devices) if count is not None]
    return not free or widened_bytes(model) < FREE_SHARE * sum(free)


def _rough_size(config: Any) -> int:
    names = ("num_hidden_layers", "hidden_size", "vocab_size")
    layers, width, tokens = (getattr(config.get_text_config(), name, None) or 0 for name in names)
    return 12 * layers * width**2 + tokens * width


def _tuning_for(name: str, runner: ModelRunner, tokenizer: HubTokenizer, precision: str) -> Tuning:
    layers = linear_layers(runner)
    if not worth_measuring(layers, precision):
        return Tuning()
    if runner.device.type == "cpu" and not can_compile():
        logger.warning(
            f"{name} runs more slowly: this process may not compile kernels, or torch has no OpenMP."
        )
    path = tuning_file(runner, precision)
    tuning = read_tuning(path)
    if tuning is None:
        logger.info(f"Measuring which speed-ups suit {name} on this machine; this is done once.")
        try:
            tuning = choose(runner, layers, precision, probe_ids(tokenizer))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            logger.warning(f"There is too little memory to measure speed-ups, so {name} runs without them.")
            return Tuning()
        write_tuning(path, tuning)
    logger.info(f"{name} uses {tuning}.")
    if tuning.loss >= LOSS_BUDGET:
        logger.warning(f"{precision} makes {name} measurably worse. --neuron.precision auto would not.")
    return tuning


def _read(checkpoint: Checkpoint, **options: Any) -> tuple[Any, HubTokenizer]:
    name = checkpoint.name
    model, tokenizer = checkpoint.read(**options)
    rows = known_ids(model)
    if any(tokenizer.tokens[rows:]) or any(token >= rows for token in [*tokenizer.bos, tokenizer.start]):
        raise InputError(
            f"the tokenizer of {name} has {len(tokenizer.tokens):,} tokens, but its model knows {rows:,}. "
            "Save the model with its own tokenizer."
        )
    return model, tokenizer
