"""From the name of a GGUF file, on this machine or on the hub, to its back end."""

import re
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from neurons.config.common import Compute
from neurons.model.failures import explained
from neurons.model.gguf.backend import GgufBackend
from neurons.model.gguf.llama import LlamaModel, gpu_free_bytes
from neurons.model.gguf.tokenizer import GgufTokenizer
from neurons.model.gguf.trial import require_sound
from neurons.model.hub import Repository
from neurons.model.names import local_path
from protocol.errors import InputError
from protocol.storage import user_path

_ALL_LAYERS = -1

_SIZES = {" - Small": "_S", " - Medium": "_M", " - Large": "_L"}


def load_gguf(name: str, compute: Compute) -> GgufBackend:
    placement = _placement(compute.device)
    file = find_gguf(name)
    path = file.parts[0]  # llama.cpp finds the others beside it
    require_sound(name, path)
    with explained(name, "weights"):
        model = LlamaModel(path, **placement)
        tokenizer = GgufTokenizer(name, path, model)
        backend = GgufBackend(model, tokenizer, _quantisation(model))
    backend.commit = file.commit
    if placement["n_gpu_layers"] and (free := gpu_free_bytes()):
        backend.gpu_bytes = free[placement["main_gpu"]] if "main_gpu" in placement else sum(free)
    backend.sources = [file.commit] if file.commit else file.parts
    return backend


def _placement(device: str) -> dict[str, int]:
    """llama.cpp's settings for --neuron.device. It has its own GPU support, apart from torch's."""
    has_gpu = llama_cpp.llama_supports_gpu_offload()
    if device == "cpu" or (device == "auto" and not has_gpu):
        return {"n_gpu_layers": 0}
    if not has_gpu:
        raise InputError(f"--neuron.device {device}: this llama.cpp finds no GPU, or was built without one.")
    index = device.partition(":")[2]
    one_gpu = {"split_mode": llama_cpp.LLAMA_SPLIT_MODE_NONE, "main_gpu": int(index)} if index else {}
    return {"n_gpu_layers": _ALL_LAYERS, **one_gpu}


def _quantisation(model: LlamaModel) -> str:
    """As file names give it, such as Q4_K_M."""
    described = llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(model.pointer)) or b"unknown"
    name = described.decode().removeprefix("(guessed) ").removeprefix("all ")
    for words, suffix in _SIZES.items():
        name = name.replace(words, suffix)
    return name


_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    parts: list[Path]
    commit: str | None = None


def find_gguf(name: str) -> GgufFile:
    """From a path, or OWNER/REPOSITORY/FILE.gguf[@REVISION]."""
    if path := local_path(name):
        parts = [path.with_name(part) for part in _parts(path.name)]
        if lacking := [part for part in parts if not part.is_file()]:
            raise InputError(f"{name} is split in {len(parts)} files, and {lacking[0].name} is missing.")
        return GgufFile(parts)
    typed = Repository.parse(name)
    words = typed.name.split("/", 2)
    if local_path(typed.name):
        raise InputError(f"{typed.name} is on this machine, and only a model on the hub has revisions.")
    if name.startswith((".", "/", "~")) or len(words) < 3 or user_path(typed.name).parent.is_dir():
        raise InputError(f"the file {name} does not exist. One on the hub is OWNER/REPOSITORY/FILE.gguf.")
    return _download(Repository("/".join(words[:2]), typed.revision), _parts(words[2]))


def _download(repository: Repository, parts: list[str]) -> GgufFile:
    pinned = repository.pinned(parts[0])
    if not pinned:
        raise repository.absence(parts[0])
    paths = []
    for part in parts:
        path = pinned.fetch(part)
        if not path:
            raise repository.absence(part)
        paths.append(path)
    return GgufFile(paths, pinned.revision)


def _parts(file: str) -> list[str]:
    """Every part of a split file, from the name of any one."""
    split = _SPLIT.fullmatch(file)
    count = int(split[2]) if split else 0
    if not split or not count:
        return [file]
    return [f"{split[1]}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]
