"""One decoding step of each architecture, in as few operators as it can be, on the model's own layers.

A Llama's projections that share an input are joined first: one wide product is quicker than several.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from neurons.model.jit.attention import Shape
from neurons.model.jit.llama import add_and_normalise, rotate, swiglu
from neurons.model.memory import give_back
from neurons.model.transformers.fused.cache import PagedAttention

LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the text


@dataclass(frozen=True)
class Architecture:
    shape: Shape
    # From the model, and each row's token and position, to the states that the output layer reads.
    step: Callable[[Any, Tensor, Tensor, PagedAttention], Tensor]


def is_llama(model: Any) -> bool:
    """Whether it is transformers' own Llama, or a relative with the same blocks and no sliding window."""
    config = model.config
    return (
        _is_stock(model)
        and config.model_type in LLAMAS
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in FIXED_ROPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and getattr(config, "sliding_window", None) is None
    )


def architecture_of(model: Any) -> Architecture | None:
    """A Llama's projections must have been joined."""
    config = model.config
    if is_llama(model) and hasattr(attention := model.model.layers[0].self_attn, "qkv_proj"):
        heads = config.num_attention_heads, config.num_key_value_heads
        return Architecture(Shape(len(model.model.layers), *heads, attention.head_dim), _llama)
    if _is_stock(model) and config.model_type == "gpt2":
        heads = config.n_head, config.n_head
        return Architecture(Shape(config.n_layer, *heads, config.n_embd // config.n_head), _gpt2)
    return None


def _is_stock(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.models.") and not hasattr(model, "hf_quantizer")


def _llama(model: Any, tokens: Tensor, positions: Tensor, attend: PagedAttention) -> Tensor:
    body, shape, epsilon = model.model, attend.shape, model.config.rms_norm_eps
    norms_heads, keys = model.config.model_type == "qwen3", slice(shape.heads, shape.heads + shape.kv_heads)
    change = body.embed_tokens(tokens)
    x, (cos, sin) = torch.zeros_like(change), body.rotary_emb(change, positions[:, None])
    for at, block in enumerate(body.layers):
        attention, mlp = block.self_attn, block.mlp
        normed = add_and_normalise(x, change, block.input_layernorm.weight, epsilon)
        joined = attention.qkv_proj.multiply(normed).view(-1, shape.all_heads, shape.head_size)
        if norms_heads:
            joined[:, : shape.heads] = attention.q_norm(joined[:, : shape.heads])
            joined[:, keys] = attention.k_norm(joined[:, keys])
        rotate(joined, cos, sin, shape, attention.scaling)
        change = attention.o_proj.multiply(attend(at, joined))
        normed = add_and_normalise(x, change, block.post_attention_layernorm.weight, epsilon)
        change = mlp.down_proj.multiply(swiglu(mlp.gate_up_proj.multiply(normed)))
    return add_and_normalise(x, change, body.norm.weight, epsilon)


def _gpt2(model: Any, tokens: Tensor, positions: Tensor, attend: PagedAttention) -> Tensor:
    body = model.transformer
    x: Tensor = body.wte(tokens) + body.wpe(positions)
    for at, block in enumerate(body.h):
        attention, mlp = block.attn, block.mlp
        joined = attention.c_attn.multiply(_layer_norm(x, block.ln_1)).view(len(x), -1, attention.head_dim)
        joined[:, : attention.num_heads] *= attention.scaling
        x += attention.c_proj.multiply(attend(at, joined))
        x += mlp.c_proj.multiply(mlp.act.forward(mlp.c_fc.multiply(_layer_norm(x, block.ln_2))))
    return _layer_norm(x, body.ln_f)


def _layer_norm(x: Tensor, norm: Any) -> Tensor:
    return layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


JOINED = {
    ("self_attn", "qkv_proj"): ("q_proj", "k_proj", "v_proj"),
    ("mlp", "gate_up_proj"): ("gate_proj", "up_proj"),
}


class _Product(threading.local):
    """Stands in for the joined layers, which their block calls in order with one input."""

    def __init__(self, owner: nn.Module, name: str, widths: list[int]) -> None:
        self._owner, self._name, self._widths = owner, name, widths
        self._parts: list[Tensor] = []

    def part(self, x: Tensor, first: bool) -> Tensor:
        if first:
            self._parts = list(getattr(self._owner, self._name)(x).split(self._widths, -1))
        return self._parts.pop(0)


class _Part(nn.Module):
    def __init__(self, product: _Product, first: bool) -> None:
        super().__init__()
        self._product, self._first = product, first

    def forward(self, x: Tensor) -> Tensor:
        return self._product.part(x, self._first)


@torch.no_grad()
def join_projections(model: Any) -> None:
    """In place, and only for inference on a CPU. Any other model is left as it is."""
    if model.device.type != "cpu" or not is_llama(model):
        return
    for block in model.model.layers:
        for (owner_name, name), parts in JOINED.items():
            owner = getattr(block, owner_name)
            layers = [getattr(owner, part) for part in parts]
            setattr(owner, name, _joined(layers))
            product = _Product(owner, name, [layer.out_features for layer in layers])
            for part, layer in zip(parts, layers, strict=True):
                setattr(owner, part, _Part(product, part == parts[0]))
                give_back(layer.weight)


def _joined(layers: list[nn.Linear]) -> nn.Linear:
    weight = torch.cat([layer.weight for layer in layers])
    joined = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    joined.weight = nn.Parameter(weight)
    if layers[0].bias is not None:
        joined.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return joined
