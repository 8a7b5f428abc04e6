"""Computing in float32 with weights that stay in the half precision that they were saved in."""

import copy
from typing import Any

import torch
from torch import nn

from neurons.model.transformers.kernels import PLAIN
from neurons.model.transformers.layers import LINEAR, Layer

HALVES = (torch.float16, torch.bfloat16)
LEAST_WEIGHTS = 1 << 18  # smaller layers, such as routers, are often read by the model itself


def widen_arithmetic(model: Any) -> None:
    """Linear layers widen their weights as they use them, and embeddings their rows. All else is cast.

    The narrow weights become buffers, so that the model takes its dtype from the others.
    """
    narrow = set()
    _remake_constants(model)
    model.float32 = nn.Parameter(torch.empty(0, device=model.device))  # OLMo would have no others
    for name, module in _narrow_layers(model).items():
        if module.weight.dtype in HALVES:
            weight = module.weight.data
            del module.weight
            module.register_buffer("weight", weight)
            narrow.add(id(weight))
            if type(module) is nn.Embedding:
                module.register_forward_hook(lambda _, __, rows: rows.float())
            else:
                module.forward = Layer.of(name, module).imitate(PLAIN)
    for tensor in [*model.parameters(), *model.buffers()]:
        if id(tensor) not in narrow and tensor.dtype in HALVES:
            tensor.data = tensor.data.float()


def widened_bytes(model: Any) -> int:
    """What its weights will take after `widen_arithmetic`."""
    narrow = {id(module.weight) for module in _narrow_layers(model).values()}
    return sum(
        each.nbytes * (1 + (each.dtype in HALVES and id(each) not in narrow)) for each in model.parameters()
    )


def narrow_weights(model: Any) -> None:
    """Round a float32 model's large layers to float16, which keeps more of an adapter than bfloat16."""
    for module in _narrow_layers(model).values():
        module.weight.data = module.weight.data.half()


def _remake_constants(model: Any) -> None:
    """Those that are computed at load, such as Gemma's scale, were rounded to the dtype of the weights."""
    saved = model.state_dict()
    rounded = [name for name, value in model.named_buffers() if value.dtype in HALVES and name not in saved]
    if not rounded:
        return
    config = copy.deepcopy(model.config)
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = torch.float32
    with torch.device("meta"):
        shell = type(model)(config)
    for name in rounded:
        owner, _, leaf = name.rpartition(".")
        setattr(shell.get_submodule(owner), leaf, model.get_buffer(name).to(shell.get_buffer(name).dtype))
    shell.initialize_weights()
    for name in rounded:
        model.get_buffer(name).data = shell.get_buffer(name).to(model.get_buffer(name).device)


def _narrow_layers(model: Any) -> dict[str, Any]:
    """Those whose weights may stay in half precision. State-space layers multiply by theirs themselves."""
    modules = [] if getattr(model, "_is_stateful", False) else model.named_modules()
    kinds = (*LINEAR, nn.Embedding)
    return {
        name: each for name, each in modules if type(each) in kinds and each.weight.numel() >= LEAST_WEIGHTS
    }
