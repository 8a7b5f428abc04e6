"""From a hub name or a folder to a plain model for training, or a tuned one for inference."""

from contextlib import suppress
from typing import Any

import torch
from loguru import logger
from transformers import AutoModelForCausalLM

from neurons.config.common import Compute
from neurons.model.backend import LOSS_BUDGET
from neurons.model.devices import is_out_of_memory, pick_device
from neurons.model.transformers.backend import TransformersBackend
from neurons.model.transformers.checkpoint import Checkpoint
from neurons.model.transformers.fused.architectures import join_projections
from neurons.model.transformers.half_weights import widen_arithmetic
from neurons.model.transformers.layers import linear_layers
from neurons.model.transformers.probe import TEXT
from neurons.model.transformers.runner import ModelRunner
from neurons.model.transformers.tokenizer import HubTokenizer
from neurons.model.transformers.traits import known_ids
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
    name, device = checkpoint.name, pick_device(compute.device)
    precision = compute.arithmetic
    if device.type == "cuda" and (options := _too_large(checkpoint, compute, device)):
        logger.warning(f"{name} is too large for one GPU in float32, so its precision goes unchecked.")
        model, tokenizer = _read(checkpoint, **options)
        return TransformersBackend(ModelRunner(model, len(tokenizer.tokens)), tokenizer, Tuning())
    try:
        runner, tokenizer = _runner(checkpoint, device)
        tuning = _tuning_for(name, runner, tokenizer, precision)
        apply(runner, tuning)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Use a quantised GGUF file, or another --neuron.device."
        raise InputError(f"{name} does not fit in the memory of {device}. {advice}") from error
    return TransformersBackend(runner, tokenizer, tuning)


def _runner(checkpoint: Checkpoint, device: torch.device) -> tuple[ModelRunner, HubTokenizer]:
    """It computes in float32. A large model's weights stay as they were saved, if it can work so."""

    def read(dtype: torch.dtype | str) -> tuple[ModelRunner, HubTokenizer]:
        model, tokenizer = _read(checkpoint, dtype=dtype)
        join_projections(model.to(device))
        widen_arithmetic(model)
        return ModelRunner(model, len(tokenizer.tokens)), tokenizer

    if _rough_size(checkpoint.config()) > LARGE_WEIGHTS:
        with suppress(InputError):  # as from a model that multiplies by a layer's weights itself
            return read("auto")
    return read(torch.float32)


def _rough_size(config: Any) -> int:
    names = ("num_hidden_layers", "hidden_size", "vocab_size")
    layers, width, tokens = (getattr(config.get_text_config(), name, None) or 0 for name in names)
    return 12 * layers * width**2 + tokens * width


def _tuning_for(name: str, runner: ModelRunner, tokenizer: HubTokenizer, precision: str) -> Tuning:
    layers = linear_layers(runner)
    if not worth_measuring(layers, precision):
        return Tuning()
    path = tuning_file(runner, precision)
    tuning = read_tuning(path)
    if tuning is None:
        logger.info(f"Measuring which speed-ups suit {name} on this machine; this is done once.")
        try:
            tuning = choose(runner, layers, precision, tokenizer.bos + tokenizer.encode(TEXT))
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


def _too_large(checkpoint: Checkpoint, compute: Compute, device: torch.device) -> dict[str, Any]:
    """Options that spread a model over the GPUs, if one has no room for it in float32 and half together."""
    config = checkpoint.config()
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(config, trust_remote_code=compute.trust_remote_code)
    if shell.num_parameters() * (4 + 2) < FREE_SHARE * torch.cuda.mem_get_info(device)[0]:
        return {}
    half = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return {
        "dtype": half if compute.precision == "auto" else compute.precision,
        "device_map": "auto" if device.index is None else {"": device.index},
    }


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
