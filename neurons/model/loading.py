"""From a hub name or a folder to a plain model for training, or a tuned one for inference."""

import gc
from importlib.util import find_spec
from typing import Any

import torch
from loguru import logger
from transformers import AutoModelForCausalLM

from neurons.config.common import Compute
from neurons.model import memory
from neurons.model.choice_cache import choice_file, read_choices, write_choices
from neurons.model.language_model import LanguageModel
from neurons.model.layers import Layer, linear_layers
from neurons.model.network import Network
from neurons.model.probe import TEXT
from neurons.model.sources import read_config, read_tokenizer, read_weights
from neurons.model.tokenizer import Tokenizer
from neurons.model.tuning import LOSS_BUDGET, Choices, apply, choose, worth_measuring
from protocol.errors import InputError

FREE_SHARE = 0.85  # of a GPU's free memory, the most that weights may take


def load_pretrained(name: str, compute: Compute) -> tuple[Any, Tokenizer]:
    """A plain transformers model in float32, on the device asked for."""
    device = pick_device(compute.device)
    model, tokenizer = _read(name, compute, dtype=torch.float32)
    return model.to(device), tokenizer


def load_model(name: str, compute: Compute) -> LanguageModel:
    """A model for inference, with the speed-ups that suit it and this machine."""
    device = pick_device(compute.device)
    precision = "half" if compute.autocast and compute.precision == "auto" else compute.precision
    with memory.loading():
        if device.type == "cuda" and (options := _too_large(name, compute, device)):
            logger.warning(f"{name} is too large for one GPU in float32, so its precision goes unchecked.")
            model, tokenizer = _read(name, compute, **options)
            return LanguageModel(Network(model, len(tokenizer.tokens)), tokenizer, Choices())
        model, tokenizer = load_pretrained(name, compute)
        network = Network(model, len(tokenizer.tokens))
        layers = linear_layers(network)
        choices = _choices(name, network, layers, tokenizer, precision)
        apply(network, layers, choices)
        return LanguageModel(network, tokenizer, choices)


def _choices(
    name: str, network: Network, layers: list[Layer], tokenizer: Tokenizer, precision: str
) -> Choices:
    if not worth_measuring(layers, precision):
        return Choices()
    path = choice_file(network, precision)
    choices = read_choices(path)
    if choices is None:
        logger.info(f"Measuring which speed-ups suit {name} on this machine; this is done once.")
        choices = choose(network, layers, precision, tokenizer.bos + tokenizer.encode(TEXT))
        write_choices(path, choices)
        gc.collect()  # the modules that were tried hold whole copies of the weights
    logger.info(f"{name} uses {choices}.")
    if choices.loss >= LOSS_BUDGET:
        logger.warning(f"{precision} makes {name} measurably worse. --neuron.precision auto would not.")
    return choices


def _too_large(name: str, compute: Compute, device: torch.device) -> dict[str, Any]:
    """Options that spread a model over the GPUs, if one has no room for it in float32 and half together."""
    config = read_config(name, compute.trust_remote_code)
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(config, trust_remote_code=compute.trust_remote_code)
    if shell.num_parameters() * (4 + 2) < FREE_SHARE * torch.cuda.mem_get_info(device)[0]:
        return {}
    if find_spec("accelerate") is None:
        raise InputError(f"{name} is too large for one GPU in float32. Add the extra: ./run install gpu")
    half = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return {
        "dtype": half if compute.precision == "auto" else compute.precision,
        "device_map": "auto" if device.index is None else {"": device.index},
    }


def pick_device(asked: str) -> torch.device:
    present = (
        ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
        if torch.cuda.is_available()
        else []
    )
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if asked != "auto" and asked not in present:
        raise InputError(f"--neuron.device {asked}: this machine's torch has only {', '.join(present)}.")
    return torch.device(present[0] if asked == "auto" else asked)


def _read(name: str, compute: Compute, **options: Any) -> tuple[Any, Tokenizer]:
    read_config(name, compute.trust_remote_code)
    tokenizer = read_tokenizer(name, compute.trust_remote_code)
    model = read_weights(name, compute.trust_remote_code, **options)
    rows = model.get_input_embeddings().weight.shape[0]
    if any(tokenizer.tokens[rows:]) or any(token >= rows for token in [*tokenizer.bos, tokenizer.eos or 0]):
        raise InputError(
            f"the tokenizer of {name} has {len(tokenizer.tokens):,} tokens, but its model knows {rows:,}. "
            "Save the model with its own tokenizer."
        )
    return model, tokenizer
