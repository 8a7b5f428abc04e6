"""Tokenise any corpus into MDS."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus.copies import named_as_given
from neurons.corpus.corpus import refuse_short, require_room, require_usable, room_in, set_aside_if_stray
from neurons.corpus.document import Document
from neurons.corpus.finding import find_corpus, require_most_read
from neurons.corpus.formats.mds_writer import MdsWriter
from neurons.corpus.kinds import MDS_INDEX
from neurons.corpus.reader import read_documents
from neurons.corpus.sources import warn_of_skipped
from neurons.corpus.tokens import NOTE, CorpusTokenizer, load_codec, note
from protocol.errors import InputError
from protocol.storage import write_atomic
from utils.progress import ProgressBar

UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Prepared:
    documents: int
    short_documents: int
    tokens: int
    shards: int
    shard_bytes: int
    tokenizer: str
    encoding: str


def prepare(settings: Dataset, output: Path, encoding: str) -> Prepared:
    found = find_corpus(settings)
    codec = load_codec(settings.tokenizer)
    if len(codec.tokens) > (room := int(np.iinfo(encoding).max) + 1):
        raise InputError(
            f"--encoding {encoding} holds {room:,} ids, and the vocabulary of {codec.name} has "
            f"{len(codec.tokens):,}. Use uint32."
        )

    def documents() -> Iterator[Document]:
        count, most = 0, room_in(found.sources)
        for source in list(found.sources):
            with set_aside_if_stray(source, found), named_as_given(source.path):
                for document, where, _ in read_documents(source, settings):
                    require_room(source.path, count := count + 1, most)
                    if document.is_short:
                        refuse_short(settings, where)
                    yield document

    with _claimed(output):
        # Reading is far quicker than tokenising, so a first pass finds a broken line early.
        count = short = tokens = altered = 0
        prompts = False
        with ProgressBar() as bar:
            for document in documents():
                count, short = count + 1, short + document.is_short
                prompts |= document.prompt_chars > 0
                bar.update(count, f"Checking document {count:,}")
        require_most_read(found)
        require_usable(settings, found, count, short)
        warn_of_skipped(found.skipped)
        writer = MdsWriter(output, encoding, prompts=prompts)
        with ProgressBar(count) as bar:
            for done, document in enumerate(documents(), 1):
                ids = codec.encode(document.text)
                writer.add(ids, _prompt_tokens(codec, document, ids))
                tokens, altered = tokens + len(ids), altered + (codec.text(ids) != document.text)
                bar.update(done, f"Tokenising document {done:,}/{count:,}")
        write_atomic(output / NOTE, note(codec))
        writer.finish()
    if altered:
        logger.warning(
            "{} does not keep all of the text: {:,} documents read back changed.", codec.name, altered
        )
    size = sum(shard.raw_data.bytes for shard in writer.shards)
    return Prepared(count, short, tokens, len(writer.shards), size, codec.name, encoding)


def _prompt_tokens(codec: CorpusTokenizer, document: Document, ids: list[int]) -> int:
    """A token that reaches into the response belongs to the response."""
    prompt = codec.encode(document.text[: document.prompt_chars])
    return next(
        (at for at, pair in enumerate(zip(prompt, ids, strict=False)) if pair[0] != pair[1]), len(prompt)
    )


@contextlib.contextmanager
def _claimed(output: Path) -> Iterator[None]:
    """An empty folder, or one that a killed run left. A failure takes away all that was written."""
    marker, existed = output / UNFINISHED, output.exists()
    resumable = marker.exists() and not (output / MDS_INDEX).exists()
    if existed and not resumable and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} already exists. The last argument, OUT, must be a new or empty folder.")

    def clear() -> None:
        for pattern in (MDS_INDEX, NOTE, "shard.*.mds", ".shard.*.tmp"):
            for path in output.glob(pattern):
                path.unlink()

    lock = FileLock(marker, timeout=0)
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing {output}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}.") from error
    try:
        clear()
        yield
    except BaseException:
        clear()
        raise
    finally:
        marker.unlink(missing_ok=True)
        lock.release()
        if not existed and not any(output.iterdir()):
            output.rmdir()
