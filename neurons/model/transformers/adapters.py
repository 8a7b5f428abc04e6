"""A peft adapter, merged into the weights of its base."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from neurons.model.failures import explained
from neurons.model.transformers.location import ADAPTER_CONFIG, WEIGHTS, Location
from protocol.errors import InputError

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These take part of the base's weights into the adapter, by chance or by data that is not saved.
UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga")
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)


class Adapter:
    def __init__(self, location: Location, config_file: Path) -> None:
        self.name = location.name
        self.config_file = config_file
        self.folder = Location(location.name, config_file.parent)
        with explained(self.name, ADAPTER_CONFIG):
            stated = json.loads(config_file.read_bytes())
            base, revision = stated.get("base_model_name_or_path"), stated.get("revision")
        if stated.get("task_type") not in (None, "CAUSAL_LM"):
            raise InputError(f"{self.name} is an adapter for {stated['task_type']}, not for CAUSAL_LM.")
        if str(start := stated.get("init_lora_weights")).startswith(UNREPEATABLE_STARTS):
            raise InputError(
                f"{self.name} was begun with {start}, which changed its base in a way that its files cannot "
                "restore. Save it merged, or with peft's path_initial_model_for_weight_conversion."
            )
        self.base: str | None = (
            f"{base}@{revision}" if base and revision and not Path(base).is_dir() else base
        )
        if not location.on_disk(*ADAPTER_WEIGHTS):
            for file in TOKENIZER_FILES:  # first, so that weights on disk mean a whole download
                location.fetch(file)
        weights = location.on_disk(*ADAPTER_WEIGHTS) or next(
            filter(None, map(location.fetch, ADAPTER_WEIGHTS)), None
        )
        if not weights:
            raise InputError(f"the adapter {self.name} has no {ADAPTER_WEIGHTS[0]}.")
        self.source = location.commit or weights

    @classmethod
    def at(cls, location: Location) -> "Adapter | None":
        find = location.on_disk if location.on_disk(*WEIGHTS) else location.fetch
        config_file = find(ADAPTER_CONFIG)
        return cls(location, config_file) if config_file else None

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.folder.on_disk("tokenizer_config.json", "tokenizer.json"))

    def merge_into(self, model: Any, base: str) -> Any:
        """`model` with the adapter in its weights. Every weight of the adapter must find its place."""
        import peft  # slow, and most models need none of it

        folder = str(self.config_file.parent)
        with explained(self.name, "adapter"), warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_pretrained(folder)
            kind = config.peft_type.value  # type: ignore[union-attr]
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise InputError(f"{self.name} is a {kind} adapter, which cannot be merged into weights.")
            _grow_embeddings(model, peft.load_peft_weights(folder, device="cpu"))
            try:
                adapted = peft.PeftModel.from_pretrained(
                    model, folder, torch_device="cpu", strict_adapter_check="error"
                )
            except (RuntimeError, ValueError) as error:
                detail = " ".join(str(error).split())[:200]
                raise InputError(
                    f"the adapter {self.name} does not fit {base} ({detail}). "
                    "Name the model that it was trained on with --neuron.base_model."
                ) from error
            _untie(model)
            return adapted.merge_and_unload().requires_grad_(True).eval()


def _grow_embeddings(model: Any, saved: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole of its embeddings."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    whole = (f"{name}.weight", f"{name}.base_layer.weight")
    for key, weight in saved.items():
        if key.endswith(whole) and len(weight) != len(embeddings.weight):
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _untie(model: Any) -> None:
    """Merging into a weight that the embeddings and the output layer share would change them both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not any(hasattr(layer, "base_layer") for layer in ends):
        return
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
