"""A peft adapter, merged into the weights of its base."""

import json
import re
import warnings
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from neurons.model.failures import explained
from neurons.model.transformers.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, Location
from protocol.errors import InputError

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
    "chat_template.jinja",
)


class Adapter:
    def __init__(self, location: Location, config_file: Path) -> None:
        self.name, self.location, self.config_file = location.name, location, config_file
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
        weights = location.on_disk(*ADAPTER_WEIGHTS)
        # peft downloads the weights alone. With no network, what lies beside them must do.
        with suppress(InputError) if weights else nullcontext():
            for file in TOKENIZER_FILES:
                location.fetch(file)
        weights = weights or next(filter(None, map(location.fetch, ADAPTER_WEIGHTS)), None)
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
        return bool(self.location.on_disk("tokenizer_config.json", "tokenizer.json"))

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained through a class that holds the language model beside others."""
        return any(".language_model." in key or ".text_model." in key for key in self._shapes)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        import peft

        with explained(self.name, "adapter"):
            saved = peft.load_peft_weights(str(self.config_file.parent), device="cpu")
        return {key: weight.shape for key, weight in saved.items()}

    def merge_into(self, model: Any, base: str) -> Any:
        """`model` with the adapter in its weights. Every weight of the adapter must find its place."""
        import peft  # slow, and most models need none of it

        folder = str(self.config_file.parent)
        with explained(self.name, "adapter"), warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_pretrained(folder)
            kind = config.peft_type.value  # type: ignore[union-attr]
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise InputError(f"{self.name} is a {kind} adapter, which cannot be merged into weights.")
            self._resize_embeddings(model)
            renamed = getattr(model, "_checkpoint_conversion_mapping", {}) | _second_copies(model)
            try:
                adapted = peft.PeftModel.from_pretrained(
                    model, folder, torch_device="cpu", key_mapping=renamed, strict_adapter_check="error"
                )
            except (RuntimeError, ValueError) as error:
                detail = " ".join(str(error).split())[:200]
                raise InputError(
                    f"the adapter {self.name} does not fit {base} ({detail}). "
                    "Name the model that it was trained on with --neuron.base_model."
                ) from error
            _untie(model)
            return adapted.merge_and_unload().requires_grad_(True).eval()

    def _resize_embeddings(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds its embeddings, or its output layer, whole."""
        names, known = _end_names(model), len(model.get_input_embeddings().weight)
        saved = {
            name: shape[0]
            for key, shape in self._shapes.items()
            for name in names
            if re.search(rf"\.{name}(\.token_adapter)?(\.base_layer)?\.weight$", key)
        }
        if (size := max(saved.values(), default=known)) == known:
            return
        model.resize_token_embeddings(size, mean_resizing=False)
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        for weight in (*embeddings.parameters(), *head.parameters()):
            weight.data[known:] = weight.data[:known].mean(0)  # as transformers does, but with no noise
        if size > known and head.weight is not embeddings.weight and (lacking := {*names} - {*saved}):
            logger.warning(
                f"{self.name} lacks its added tokens' rows of {lacking.pop()}. They are taken to be the mean "
                "of the others, as transformers begins them."
            )


def _end_names(model: Any) -> list[str]:
    """Those of the embeddings and the output layer."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def _second_copies(model: Any) -> dict[str, str]:
    """Beside embeddings that have grown, peft saves what was trained again, under keys that it refuses."""
    embeddings, head = (f"{name}.token_adapter.trainable_tokens_delta" for name in _end_names(model))
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return {r"\.modules_to_save\.": "."} | ({head: embeddings} if tied else {})


def _untie(model: Any) -> None:
    """Merging into a weight that the embeddings and the output layer share would change them both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not any(hasattr(layer, "base_layer") for layer in ends):
        return
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
