"""A transformers model's traits: its ids, window and switches, the layers that it calls, and its cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from protocol.errors import InputError
from protocol.synapse import MAX_ROW_TOKENS

_WINDOWS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
    "max_target_positions",
)
# Past these lengths a model disagrees with itself.
_AGREES_UP_TO = {
    "doge": ["keep_window_size"],  # it keeps the best keys, and breaks their ties by the row's length
    "moshi": ["sliding_window"],  # its cache forgets what its mask does not hide
    "reformer": ["local_attn_chunk_length", "lsh_attn_chunk_length"],  # it hashes the whole row at random
}
_COUNTS_COLUMNS = ("floor_scale", "log_scaling_n_floor")


def embeddings_of(model: Any) -> Tensor:
    """The table of input embeddings. A custom class need not say which it is."""
    with suppress(AttributeError, NotImplementedError):
        weight: Tensor = model.get_input_embeddings().weight
        return weight
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if not tables:
        raise InputError(f"{type(model).__name__} has no embeddings. Give it a get_input_embeddings method.")
    return next((table for table in tables if len(table) == size), tables[0])


def known_ids(model: Any) -> int:
    return len(embeddings_of(model))


def window_of(model: Any) -> int:
    """The most tokens that a model reads at once."""
    stated = (getattr(model.config.get_text_config(), name, None) for name in _WINDOWS)
    window = next((value for value in stated if isinstance(value, int) and value > 1), MAX_ROW_TOKENS)
    for name in _AGREES_UP_TO.get(model.config.model_type, ()):
        window = min(window, getattr(model.config, name) or window)
    for name, module in model.named_modules():
        # RoBERTa's kind count positions from just past the id of the padding.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            window = min(window, module.num_embeddings - module.padding_idx - 1)
    return window


def switch_of(model: Any) -> int | None:
    """The length past which every position of a row is computed differently, as under LongRoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for options in [rope, *rope.values()]:  # one for the model, or one for each kind of layer
        if isinstance(options, dict) and (options.get("rope_type") == "longrope" or "long_mscale" in options):
            return int(options["original_max_position_embeddings"])
    return None


def padding_limit_of(model: Any) -> int | None:
    """The columns from which padding changes a row: Llama 4 scales attention by column, not by position."""
    stated = (getattr(model.config.get_text_config(), name, None) for name in _COUNTS_COLUMNS)
    return next((int(value) for value in stated if value), None)


@dataclass(frozen=True)
class LayerCall:
    name: str
    module: nn.Module
    last: Tensor  # its output for the last position
    late: bool


@contextmanager
def watching(model: nn.Module, is_late: Callable[[], bool] = bool) -> Iterator[list[LayerCall]]:
    """Record each call of a linear layer, in order, with what `is_late` says just after it."""
    calls: list[LayerCall] = []

    def record(name: str, module: nn.Module, _: object, output: Tensor) -> None:
        calls.append(LayerCall(name, module, output.flatten()[-output.shape[-1] :].clone(), is_late()))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls


def cache_bytes(cache: object) -> int:
    """The bytes of every tensor in a cache of any kind."""
    total, left, seen = 0, [cache], set()
    while left:
        part = left.pop()
        if id(part) in seen or callable(part):
            continue
        seen.add(id(part))
        if isinstance(part, Tensor):
            total += part.nbytes
        elif isinstance(part, list | tuple):
            left += part
        else:
            left += (part if isinstance(part, Mapping) else getattr(part, "__dict__", {})).values()
    return total
