"""A data set on the hub, named as hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import functools
import glob
import json
import logging
import re
import shutil
from collections import defaultdict
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import (
    RepoFile,
    constants,
    dataset_info,
    errors,
    hf_hub_download,
    list_repo_tree,
    try_to_load_from_cache,
)
from loguru import logger

from neurons.corpus.copies import cache_folder, key_of
from neurons.corpus.kinds import MDS_INDEX, METADATA, README, RECORDS, kind_of
from protocol.errors import InputError
from protocol.storage import write_atomic
from utils.log import many

NAME = re.compile(
    r"(?P<stem>hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?)(/(?P<path>.*))?"
)
SPLIT = re.compile(
    r"(.*?(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z]))", re.IGNORECASE
)
MDS_FILE = re.compile(rf"(.*/)?({MDS_INDEX}|logitnet\.json|[^/]*\.mds(\.\w+)?)")
SHOWN_CHOICES = 12
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Snapshot:
    commit: str
    public: bool
    files: list[str]  # on this machine


@functools.cache  # so that a run stays at one commit
def download(name: str) -> Snapshot:
    """The files that the name picks. With no network, those that it picked the last time."""
    if not (parts := NAME.fullmatch(name)):
        raise InputError(
            f"{name} is not a data set's name. Write hf://datasets/OWNER/NAME[@REVISION][/PATH]."
        )
    note = cache_folder("hub-v1") / f"{key_of((constants.ENDPOINT, name))}.json"
    logging.getLogger("huggingface_hub.file_download").setLevel(logging.ERROR)  # it logs each try
    repository, info = parts["repository"], None
    try:
        revision = parts["revision"] and unquote(parts["revision"])
        info = dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS)
        tree = list_repo_tree(repository, recursive=True, revision=info.sha, repo_type="dataset")
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        configs = info.card_data.get("configs") if info.card_data else None
        files = _choose(parts["stem"], parts["path"] or "", sorted(sizes), configs or [])
        snapshot = Snapshot(str(info.sha), not info.private, _fetch(repository, str(info.sha), files, sizes))
    except InputError:
        raise
    except Exception as error:  # the hub passes on its HTTP client's errors, which share no base
        if not info and _status(error) >= 500 and (earlier := _earlier(note)):
            logger.warning("The hub cannot be reached, so {} is read as it was last downloaded.", name)
            return earlier
        raise InputError(f"{parts['stem']} {_cause(error, began=bool(info))}.") from error
    write_atomic(note, json.dumps(asdict(snapshot)).encode())
    return snapshot


def _choose(stem: str, path: str, files: list[str], configs: list[Any]) -> list[str]:
    """All that a glob matches. A folder, or the whole, must hold only one split of one configuration."""
    if path in files:
        return [path]
    is_glob = glob.escape(path) != path
    files = [file for file in files if _matches(file, path or "*") and "/." not in f"/{file}"]
    about = [file for file in files if any(each.fullmatch(Path(file).name) for each in (README, METADATA))]
    files = [file for file in files if file not in about and not file.endswith("state.json")]
    known = [file for file in files if kind_of(Path(file)) or MDS_FILE.fullmatch(file)]
    data = [file for file in known if kind_of(Path(file)) in (*RECORDS, "zip", None)]
    data = data or [file for file in known if kind_of(Path(file)) != "code"]
    if is_glob and files:
        return files if re.search(r"\.\w+$", path) or not known else known
    if not data:
        advice = "Check the path" if path else "Try its Parquet copy, by adding @refs/convert/parquet"
        raise InputError(f"{stem} has no data files{f' in {path}' * bool(path)}. {advice}.")
    choices = _declared(configs, known) or _by_name(data, path)
    if len(choices) > 1:
        shown = "; ".join(list(choices)[:SHOWN_CHOICES]) + "; …" * (len(choices) > SHOWN_CHOICES)
        example = next(iter(choices)).split()[0]
        raise InputError(
            f"{stem} has {len(choices)} splits or configurations: {shown}. "
            f"Name one, as in '{stem}/{example}'."
        )
    return next(iter(choices.values()))


def _matches(file: str, pattern: str) -> bool:
    """As in the hub's own globs, `*` reaches into folders."""
    pattern = pattern.removeprefix("./").replace("**/", "*").rstrip("/")
    return fnmatchcase(file, pattern) or fnmatchcase(file, f"{pattern}/*")


def _declared(configs: list[Any], files: list[str]) -> dict[str, list[str]]:
    """The files of each split in the data set's card, under its globs and its name."""
    choices = {}
    for config in configs:
        splits = config.get("data_files") or []
        if isinstance(splits, str) or all(isinstance(split, str) for split in splits):
            splits = [{"split": "train", "path": splits}]
        for split in splits:
            globs = [split["path"]] if isinstance(split["path"], str) else split["path"]
            globs = [str(Path(config.get("data_dir") or "", each)) for each in globs]
            if picked := [file for file in files if any(_matches(file, each) for each in globs)]:
                choices[f"{' + '.join(globs)} ({config.get('config_name')}, {split['split']})"] = picked
    return choices


def _by_name(files: list[str], under: str) -> dict[str, list[str]]:
    """With no card, a word in a file's path tells its split. Each format is a choice of its own."""
    choices = defaultdict(list)
    for file in files:
        split = SPLIT.match(file[len(under) :])
        start = file[: len(under)] + split[1] if split else file[: file.rfind("/") + 1]
        end = Path(file).suffix if kind_of(Path(file)) in RECORDS and not MDS_FILE.fullmatch(file) else ""
        choices[f"{start}*{end}" if split or end else f"{under}*"].append(file)
    return choices


def _fetch(repository: str, commit: str, files: list[str], sizes: dict[str, int]) -> list[str]:
    (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    cached = functools.partial(try_to_load_from_cache, repository, revision=commit, repo_type="dataset")
    if new := [file for file in files if not isinstance(cached(file), str)]:
        size = sum(sizes[file] for file in new)
        what = f"{many(len(new), 'file')} of {repository}, {size / 1e6:,.1f} MB"
        if size > shutil.disk_usage(cache).free:
            raise InputError(f"there is no room in {cache} for {what}. Pick fewer with a glob.")
        logger.info("Downloading {}.", what)
    return [hf_hub_download(repository, file, revision=commit, repo_type="dataset") for file in files]


def _earlier(note: Path) -> Snapshot | None:
    try:
        snapshot = Snapshot(**json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return snapshot if all(Path(file).exists() for file in snapshot.files) else None


def _status(error: Exception) -> int:
    """The hub's answer, or 599 if it gave none."""
    answers = [getattr(link, "response", None) for link in (error, error.__cause__)]
    return next((answer.status_code for answer in answers if answer is not None), 599)


def _cause(error: Exception, *, began: bool) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "names a revision that the data set does not have. Give a branch, a tag or a commit"
    if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "is not on the hub, or is private. Check the name, or run `hf auth login` or set HF_TOKEN"
    if constants.HF_HUB_OFFLINE:
        return "is not downloaded yet, and HF_HUB_OFFLINE forbids the network"
    if isinstance(error, OSError) and error.strerror and began:
        return f"cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}"
    if began:
        return "could not be downloaded whole. Run the command again: the files that arrived are kept"
    return "is not downloaded yet, and the hub cannot be reached. Check the network"
