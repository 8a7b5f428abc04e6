"""Reading a transformers model's files, with one clear line for each way that fails."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from neurons.config.common import Compute
from neurons.model.failures import explained, first_line
from neurons.model.hub import gguf_advice
from neurons.model.names import local_path
from neurons.model.transformers.adapters import TOKENIZER_FILES, Adapter
from neurons.model.transformers.location import ADAPTER_CONFIG, CONFIG, WEIGHTS, Location, locate
from neurons.model.transformers.tokenizer import HubTokenizer
from protocol.errors import InputError
from utils.log import listed

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


class Checkpoint:
    """The files of a transformers model, or of an adapter and its base, wherever they lie."""

    def __init__(self, name: str, compute: Compute) -> None:
        self.name = name  # as typed
        self._trusted, self._bos = compute.trust_remote_code, compute.bos
        path = local_path(name)
        # A folder that holds both a model and an adapter is named by the configuration that is meant.
        self._meant = path.name if path and path.name in (CONFIG, ADAPTER_CONFIG) else None
        self._base = Location(name, path.parent) if path and self._meant else locate(name)
        self.commit = self._base.commit
        self.adapters: list[Adapter] = []  # in the order in which they are merged
        if self._meant != CONFIG:
            self._find_base(compute.base_model)

    @property
    def base(self) -> str | None:
        """The model under the adapters, with its commit. None if there is no adapter."""
        if not self.adapters:
            return None
        return str(self._base.place) if self._base.commit else self._base.name

    @property
    def sources(self) -> list[str | Path]:
        """The commit or the weight files of the base, and then of each adapter."""
        base = [self._base.commit] if self._base.commit else _weight_files(self._base)
        return [*base, *(adapter.source for adapter in self.adapters)]

    def config(self) -> Any:
        return _read_config(self._base, self._trusted)

    def read(self, **options: Any) -> tuple[Any, HubTokenizer]:
        """The model and its tokenizer. `options` are those of `from_pretrained`."""
        config = self.config()
        if own := [adapter.location for adapter in self.adapters if adapter.has_tokenizer]:
            tokenizer = _read_tokenizer(own[-1], self._trusted, config=config)
        else:
            tokenizer = _read_tokenizer(self._base, self._trusted)
        tokenizer.choose_bos(self._bos)
        if self.adapters and options.get("dtype") == "auto":
            options["dtype"] = torch.float32  # half precision would round a small update away
        with ExitStack() as stack:
            base = self._base
            if isinstance(base.place, Path) and (beside := base.on_disk(ADAPTER_CONFIG)):
                # Or transformers would attach the adapter itself, unmerged and unchecked.
                base = stack.enter_context(base.without(beside))
            else:
                _warn_of_unread_files(base)
            model = _read_weights(base, self._auto_class(config), self._trusted, **options)
        for adapter in self.adapters:
            model = adapter.merge_into(model, self._base.name)
            logger.info(f"Merged the adapter {adapter.name} into {self.base}.")
        return model, tokenizer

    def _auto_class(self, config: Any) -> Any:
        """A multimodal model is read whole if it has no class for text, or if an adapter's keys need that."""
        whole = not _has_text_class(config) or any(adapter.is_multimodal for adapter in self.adapters)
        if whole and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _find_base(self, named: str | None) -> None:
        """Follow adapters down to a model with weights of its own."""
        while adapter := Adapter.at(self._base):
            if any(adapter.config_file.samefile(other.config_file) for other in self.adapters):
                raise InputError(f"the adapter {adapter.name} is its own base. Give --neuron.base_model.")
            self.adapters.insert(0, adapter)
            if not named and not self._base.commit and self._base.on_disk(*WEIGHTS):
                if self._meant and len(self.adapters) == 1:
                    return
                raise InputError(
                    f"{adapter.name} holds both a model and an adapter. If that is merged in already, name "
                    f"{Path(adapter.name, CONFIG)}; to apply it to the model, name {adapter.config_file}."
                )
            base, named = named or adapter.base, None
            if not base:
                raise InputError(f"the adapter {adapter.name} names no base. Give --neuron.base_model.")
            try:
                self._base = locate(base)
            except InputError as error:
                advice = "Say where the base is with --neuron.base_model."
                raise InputError(
                    f"the adapter {adapter.name} needs its base, but {error} {advice}"
                ) from error


def read_tokenizer(name: str, trust_remote_code: bool) -> HubTokenizer:
    return _read_tokenizer(locate(name), trust_remote_code)


def _read_tokenizer(location: Location, trusted: bool, **options: Any) -> HubTokenizer:
    def read(source: str, **where: Any) -> HubTokenizer:
        # mistral-common's class, which transformers prefers where it is installed, has no tokenizer.json.
        hf = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=trusted, mistral_format=False, **options, **where
        )
        # With no files to read, transformers makes a tokenizer of the special tokens alone.
        if len(hf) <= len(hf.added_tokens_decoder) + 1:
            raise FileNotFoundError("it has no tokenizer.json and no vocabulary files")
        return HubTokenizer(hf)

    _quieten()
    with explained(location.name, "tokenizer"):
        try:
            return location.load(read)
        except Exception as error:  # tokenizers raises nothing narrower
            blamed = location.on_disk("tokenizer.json")
            if not blamed:
                raise
            for file in TOKENIZER_FILES:
                location.fetch(file)
            with location.without(blamed) as others:
                try:
                    tokenizer = others.load(read)
                except FileNotFoundError:
                    raise ValueError(f"tokenizer.json is damaged ({first_line(error)})") from error
            logger.warning(
                f"The tokenizer.json of {location.name} failed to load ({first_line(error)}); "
                "falling back to the slow tokenizer's vocabulary files."
            )
            return tokenizer


def _read_config(location: Location, trusted: bool) -> Any:
    """The model's configuration, if it is that of a causal LM."""
    name = location.name
    if isinstance(location.place, Path) and not location.on_disk(CONFIG):
        advice = gguf_advice(name, (file.name for file in location.place.iterdir()))
        raise InputError(f"the folder {name} holds no model: it has no config.json.{advice}")
    _quieten()
    with explained(name, "configuration"):
        config = location.load(transformers.AutoConfig.from_pretrained, trust_remote_code=trusted)
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}) and trusted:
        return config
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder model"
    elif masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        kind = "an encoder-only model"
    elif not (_has_text_class(config) or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        kind = "another kind of model"
    else:
        location.require_weights()
        return config
    raise InputError(f"{name} is {kind} ({config.model_type}), not a causal language model such as gpt2.")


def _has_text_class(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _read_weights(location: Location, auto_class: Any, trusted: bool, **options: Any) -> Any:
    name = location.name
    if location.commit and not location.on_disk(*WEIGHTS):
        logger.info(f"Downloading {name}; this is done once.")
    with explained(name, "weights"):
        loaded: Any = location.load(
            auto_class.from_pretrained,
            trust_remote_code=trusted,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **options,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of the weights that its config.json needs: {missing[0]}."
        )
    if wrong := sorted(report["mismatched_keys"]):
        raise InputError(
            f"{len(wrong)} weights of {name} do not have the shapes in its config.json: {wrong[0][0]}."
        )
    if unused := sorted(report["unexpected_keys"]):
        logger.warning(f"{name} has weights that its config.json has no use for: {listed(unused)}.")
    return model.eval()


def _weight_files(location: Location) -> list[Path]:
    """Those that transformers reads: one, or the shards that an index lists."""
    first = location.on_disk(*WEIGHTS)
    if not first or first.suffix != ".json":
        return [first] if first else []
    with explained(location.name, "weights"):
        return sorted({first.parent / name for name in json.loads(first.read_bytes())["weight_map"].values()})


def _warn_of_unread_files(location: Location) -> None:
    """A second save into one folder, or an adapter that lost its config, leaves weights that are not read."""
    first = location.on_disk(*WEIGHTS)
    if location.commit or not first:
        return
    present = {file.name for pattern in _WEIGHT_FILES for file in first.parent.glob(pattern)}
    if unread := sorted(present - {file.name for file in _weight_files(location)}):
        logger.warning(f"{location.name} is read from {first.name}, so these go unused: {listed(unread)}.")


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(_no_bar)


def _no_bar(factory: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Silence transformers' own progress bars. Downloads use the hub's, which stay."""
    return factory(*args, **options | {"disable": True})
