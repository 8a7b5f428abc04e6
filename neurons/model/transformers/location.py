"""Where the files of a transformers model or an adapter lie: a folder, or one commit on the hub."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from loguru import logger

from neurons.model.hub import Repository, gguf_advice
from neurons.model.names import kind_of, local_path
from protocol.errors import InputError

T = TypeVar("T")

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# In the order in which transformers looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Location:
    name: str  # as typed
    place: Path | Repository

    @property
    def commit(self) -> str | None:
        return self.place.revision if isinstance(self.place, Repository) else None

    def on_disk(self, *files: str) -> Path | None:
        """The first of these files that is in the folder, or is downloaded."""
        place = self.place
        paths = (place.cached(file) if isinstance(place, Repository) else place / file for file in files)
        return next((path for path in paths if path and path.exists()), None)

    def fetch(self, file: str) -> Path | None:
        return self.place.fetch(file) if isinstance(self.place, Repository) else self.on_disk(file)

    def require_weights(self) -> None:
        """Many repositories hold a config.json beside GGUF files alone."""
        if self.on_disk(*WEIGHTS):
            return
        if isinstance(self.place, Path):
            place, files = self.name, [file.name for file in self.place.iterdir()]
        else:
            place, files = self.place.name, self.place.files() or []
        advice = gguf_advice(place, files)
        if advice and set(files).isdisjoint(WEIGHTS):
            raise InputError(f"{self.name} has no weights that transformers reads.{advice}")

    def load(self, from_pretrained: Callable[..., T], **options: Any) -> T:
        """A model that is downloaded starts with no request to the hub."""
        if isinstance(self.place, Path):
            return from_pretrained(str(self.place), **options)
        options["revision"] = self.commit
        if self.on_disk(*WEIGHTS, *ADAPTER_WEIGHTS):
            try:
                return from_pretrained(self.place.name, local_files_only=True, **options)
            except OSError:
                logger.debug(f"Some files of {self.name} are not downloaded yet.")
        return from_pretrained(self.place.name, **options)

    @contextmanager
    def without(self, file: Path) -> Iterator["Location"]:
        """A folder of links to the files that lie beside this one."""
        with tempfile.TemporaryDirectory() as links:
            for other in file.parent.iterdir():
                if other != file:
                    Path(links, other.name).symlink_to(other.absolute())
            yield Location(self.name, Path(links))


def locate(name: str) -> Location:
    path = local_path(name)
    if path and path.is_dir():
        return Location(name, path)
    if kind_of(name) != "transformers":
        raise InputError(f"{name} is a file of GGUF or Python, and only a transformers model will do here.")
    if path:
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json.")
    repository = Repository.parse(name)
    if local_path(repository.name):
        raise InputError(f"{repository.name} is on this machine, and only a model on the hub has revisions.")
    if name.startswith((".", "/", "~")) or repository.name.count("/") > 1:
        raise InputError(f"the model folder {name} does not exist.")
    markers = sorted([CONFIG, ADAPTER_CONFIG], key=lambda file: not repository.cached(file))
    for marker in markers:
        if pinned := repository.pinned(marker):
            return Location(name, pinned)
    raise repository.absence(CONFIG)
