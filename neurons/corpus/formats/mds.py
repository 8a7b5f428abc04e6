"""MosaicML's MDS, version 2: an index.json, and shards of [count][offsets][settings][samples]."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from neurons.corpus.files import read_bytes
from neurons.corpus.kinds import MDS_INDEX
from neurons.corpus.record import Record, Unreadable, make_record
from neurons.corpus.text import MAX_LINE_CHARS
from protocol.errors import InputError

VERSION = 2
PROMPT_COLUMN = "prompt_tokens"  # our own: how many of a sample's tokens are its prompt
MAX_SAMPLE_BYTES = 8 * MAX_LINE_CHARS
INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
# An `ndarray` column that names no type gives it in each value's first byte: the bits, plus the kind.
TYPE_CODES = {
    bits + at: f"{kind}{bits}" for bits in (8, 16, 32, 64) for at, kind in enumerate(["uint", "int", "float"])
}


class ShardFile(BaseModel):
    basename: str
    bytes: int
    hashes: dict[str, str] = {}


class Shard(BaseModel):
    column_encodings: list[str]
    column_names: list[str]
    column_sizes: list[Annotated[int, Field(ge=0)] | None]
    compression: str | None = None
    format: str = "mds"
    hashes: list[str] = []
    raw_data: ShardFile
    samples: Annotated[int, Field(ge=0)]
    size_limit: int | None = None
    version: int = VERSION
    zip_data: ShardFile | None = None


def read_mds(folder: Path) -> Iterator[Record]:
    """Samples in order. Integer arrays come as arrays and `bytes` as bytes; nothing is ever unpickled."""
    number = 0
    for shard in _read_index(folder / MDS_INDEX):
        path = _shard_path(folder, shard)
        try:
            for sample in _samples(path, shard):
                yield make_record(_columns(sample, shard), f"{folder}, sample {number}")
                number += 1
        except (ValueError, struct.error) as error:
            raise InputError(f"{path} is damaged: {error}. Copy it again.") from error


def _read_index(path: Path) -> list[Shard]:
    try:
        index = json.loads(path.read_bytes())
        if index["version"] != VERSION:
            raise InputError(
                f"{path} is MDS version {index['version']}, and logitnet reads version {VERSION}."
            )
        if other := {shard["format"] for shard in index["shards"]} - {"mds"}:
            raise InputError(f"{path} lists {other.pop()} shards, not MDS. Write them with MDSWriter.")
        return [Shard.model_validate(shard) for shard in index["shards"]]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not an MDS index. Copy it again.") from error


def _shard_path(folder: Path, shard: Shard) -> Path:
    names = [file.basename for file in (shard.raw_data, shard.zip_data) if file]
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{folder / MDS_INDEX} names a shard outside its folder: {name}.")
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if not path:
        raise InputError(f"the shard {folder / names[-1]} is missing. Copy the whole folder.")
    if path != folder / names[0] and not (shard.compression or "").startswith(("gz", "zstd", "bz2")):
        raise InputError(f"{path} is compressed with {shard.compression}; only gz, bz2 and zstd are read.")
    return path


def _samples(path: Path, shard: Shard) -> Iterator[bytes]:
    chunks, buffer = read_bytes(path), bytearray()

    def take(size: int) -> bytes:
        if not 0 <= size <= MAX_SAMPLE_BYTES:
            raise ValueError(f"it gives a size of {size:,} bytes, and the cap is {MAX_SAMPLE_BYTES:,}")
        while len(buffer) < size:
            if (chunk := next(chunks, None)) is None:
                raise ValueError("it is cut short")
            buffer.extend(chunk)
        data = bytes(buffer[:size])
        del buffer[:size]
        return data

    (count,) = struct.unpack("<I", take(4))
    if count != shard.samples:
        raise ValueError(f"it holds {count:,} samples, and the index says {shard.samples:,}")
    offsets = np.frombuffer(take(4 * (count + 1)), "<u4").astype(np.int64)
    take(int(offsets[0]) - 4 * (count + 2))
    for size in np.diff(offsets):
        yield take(int(size))
    if buffer or any(chunks):  # reading to the end also checks a compressed shard's checksum
        raise ValueError("it goes on after its last sample")


def _columns(sample: bytes, shard: Shard) -> dict[str, Any]:
    varying = shard.column_sizes.count(None)
    sizes, at = iter(struct.unpack_from(f"<{varying}I", sample)), 4 * varying
    values = {}
    for name, encoding, fixed in zip(
        shard.column_names, shard.column_encodings, shard.column_sizes, strict=True
    ):
        size = next(sizes) if fixed is None else fixed
        try:
            values[name] = _decode(sample[at : at + size], encoding)
        except (ValueError, IndexError, RecursionError) as error:
            values[name] = Unreadable(f"the column {name!r} ({encoding}) cannot be read: {error}.")
        at += size
    if at != len(sample):
        raise ValueError("a sample's columns do not add up to its size")
    return values


def _decode(data: bytes, encoding: str) -> Any:
    kind, *details = encoding.split(":")
    if kind == "bytes":
        return data
    if kind == "str":
        return data.decode()
    if kind == "json":
        return json.loads(data)
    if kind == "ndarray":
        return _array(data, *details[:2])
    if kind == "int" or kind in INTEGERS:
        return int.from_bytes(data, "little", signed=kind[0] == "i")
    if kind == "pkl":
        raise ValueError("it is a pickle, which could run code. Write it as an integer ndarray or as str")
    raise ValueError("it holds neither text nor token ids")


def _array(data: bytes, name: str = "", shape: str = "") -> Any:
    if not name:
        name, data = TYPE_CODES.get(data[0], "an unknown type"), data[1:]
    if name not in INTEGERS:
        raise ValueError(f"token ids must be integers, not {name}. Write them as ndarray:uint32")
    if shape:
        sides = [int(side) for side in shape.split(",")]
    else:
        rank, width = data[0] >> 2, 1 << (data[0] & 3)
        sides, data = np.frombuffer(data, f"<u{width}", rank, 1).tolist(), data[1 + rank * width :]
    dtype = np.dtype(name).newbyteorder("<")
    if len(data) != math.prod(sides) * dtype.itemsize:
        raise ValueError(f"a byte length of {len(data):,} does not fit {name} of shape {sides}")
    return np.frombuffer(data, dtype)
