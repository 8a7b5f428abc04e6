"""From a hub name or a folder to a tokenizer, a plain model for training, or a tuned one for inference."""

from typing import Any

import torch

from neurons.config.common import Compute
from neurons.model.language_model import LanguageModel
from neurons.model.network import Network
from neurons.model.sources import read_config, read_tokenizer, read_weights
from neurons.model.tokenizer import Tokenizer
from protocol.errors import InputError


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    return read_tokenizer(name, trust_remote_code)


def load_pretrained(name: str, compute: Compute) -> tuple[Any, Tokenizer]:
    """A plain transformers model in float32, on the device asked for."""
    device = pick_device(compute.device)
    model, tokenizer = _read(name, compute, dtype=torch.float32)
    return model.to(device), tokenizer


def load_model(name: str, compute: Compute) -> LanguageModel:
    model, tokenizer = load_pretrained(name, compute)
    return LanguageModel(Network(model, len(tokenizer.tokens)), tokenizer)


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
