"""From what a user names as a model to its back end. Nothing heavy is imported until it is needed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from loguru import logger

from neurons.config.common import Compute
from neurons.model import memory
from neurons.model.names import kind_of
from protocol.errors import InputError

if TYPE_CHECKING:
    from neurons.model.backend import Backend


def load_model(name: str, compute: Compute) -> "Backend":
    if "://" in name:
        raise InputError(f"{name} is a link. The hub's models are OWNER/NAME, or OWNER/NAME/FILE.gguf.")
    load = {"transformers": _transformers, "gguf": _gguf, "python": _python}[kind_of(name)]
    with memory.loading():
        model = load(name, compute)
    if compute.base_model and not model.base:
        logger.info(f"{name} is no adapter, so --neuron.base_model does not apply to it.")
    asks = compute.autocast or ("precision" in compute.model_fields_set and compute.precision != "auto")
    if asks and load is not _transformers:
        logger.info(f"{name} runs as its file has it, whatever precision is asked.")
    return model


def _transformers(name: str, compute: Compute) -> "Backend":
    from neurons.model.transformers.checkpoint import Checkpoint
    from neurons.model.transformers.loading import load_tuned

    checkpoint = Checkpoint(name, compute)
    model = load_tuned(checkpoint, compute)
    model.commit, model.base, model.sources = checkpoint.commit, checkpoint.base, checkpoint.sources
    return model


def _gguf(name: str, compute: Compute) -> "Backend":
    if find_spec("llama_cpp") is None:
        raise InputError(f"{name} is a GGUF file, which needs llama.cpp. Add the extra: ./run install gguf")
    from neurons.model.gguf.loading import load_gguf

    model = load_gguf(name, compute)
    model.tokenizer.choose_bos(compute.bos)
    return model


def _python(name: str, compute: Compute) -> "Backend":
    from neurons.model.python.loading import load_predictor

    model = load_predictor(name)
    model.tokenizer.choose_bos(compute.bos)
    return model
