"""A repository on the model hub. What is downloaded already is found with no request."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    try_to_load_from_cache,
)

from protocol.errors import InputError

SHOWN_FILES = 6
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None  # a branch, a tag or a commit

    @classmethod
    def parse(cls, typed: str) -> "Repository":
        """From NAME or NAME@REVISION."""
        name, at, revision = typed.partition("@")
        if at and not revision:
            raise InputError(f"{typed} names no revision. Give a branch, a tag or a commit after the @.")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def cached(self, file: str) -> Path | None:
        return Path(path) if isinstance(path := self._in_cache(file), str) else None

    def _in_cache(self, file: str) -> object:
        """Its path, a mark that the hub lacks it, or None if the hub was never asked."""
        try:
            return try_to_load_from_cache(self.name, file, revision=self.revision)
        except ValueError:
            raise InputError(f"{str(self)!r} is neither a folder nor a model's name on the hub.") from None

    def fetch(self, file: str) -> Path | None:
        """The file, downloaded if need be. None if the hub does not find it; `absence` can say why."""
        if path := self.cached(file):
            return path
        if self._in_cache(file) and _COMMIT.fullmatch(self.revision or ""):
            return None  # a commit never gains a file
        try:
            # With no network, a download logs five more tries over half a minute; this fails at once.
            with suppress(errors.HfHubHTTPError):
                get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision))
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the hub passes on its HTTP client's errors, which share no base
            if isinstance(error, errors.GatedRepoError):
                cause = "is gated. Accept its terms on the hub, then run `hf auth login`"
            elif _status(error) in (401, 403, 404):
                return None
            elif constants.HF_HUB_OFFLINE:
                cause = "is not downloaded yet, and HF_HUB_OFFLINE forbids the network"
            elif isinstance(error, OSError) and error.filename:
                cause = f"cannot be saved in {error.filename}: {error.strerror}"
            else:
                cause = "is not downloaded yet, and the model hub cannot be reached. Check the network"
            raise InputError(f"{self} {cause}.") from error

    def pinned(self, file: str) -> "Repository | None":
        """This repository at the commit that `file` comes from, so that all files are of one state."""
        path = self.fetch(file)
        return Repository(self.name, path.parents[file.count("/")].name) if path else None

    def absence(self, file: str) -> InputError:
        """Why the hub did not find `file`."""
        files = self.files()
        if files is not None:
            return InputError(f"{self} has no {file}.{gguf_advice(self.name, files)}")
        if self.revision and Repository(self.name).files() is not None:
            return InputError(f"{self.name} has no revision {self.revision}. Give a branch, tag or commit.")
        return InputError(
            f"{self} is neither a folder nor a model on the hub. Check the name, or run `hf auth login`."
        )

    def files(self) -> list[str] | None:
        """None if the hub does not list them."""
        try:
            listed = model_info(self.name, revision=self.revision).siblings
        except Exception:  # noqa: BLE001 - as in `fetch`
            return None
        return [file.rfilename for file in listed or []]


def gguf_advice(place: str, files: Iterable[str]) -> str:
    """A sentence that says how to name the GGUF files among these, if there are any."""
    found = sorted(file for file in files if file.lower().endswith(".gguf"))
    if not found:
        return ""
    shown = ", ".join(found[:SHOWN_FILES]) + ", …" * (len(found) > SHOWN_FILES)
    return f" Name one of its GGUF files ({shown}), as in {place.rstrip('/')}/{found[0]}"


def _status(error: Exception) -> int | None:
    answers = [getattr(link, "response", None) for link in (error, error.__cause__)]
    return next((answer.status_code for answer in answers if answer is not None), None)
