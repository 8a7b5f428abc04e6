"""A file's bytes, whatever its compression, within stated caps."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from protocol.errors import InputError

CHUNK_BYTES = 1 << 20
FREE_EXPANSION_BYTES = 32 << 20
MAX_ZSTD_WINDOW = 1 << 31  # as from `zstd --long=31`; only as much memory is used as there is text
MAX_EXPANSION = 200  # text shrinks 3 to 10 times
COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
}
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, zipfile.BadZipFile, OSError)
LFS_POINTER = b"version https://git-lfs"
OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also what holds an encrypted .docx or .xlsx


def suffix_of(path: Path) -> str:
    """In lower case, and without that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """What goes wrong in reading or decompressing it becomes an InputError."""
    try:
        with path.open("rb") as file:
            if file.peek().startswith(LFS_POINTER):
                raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            yield file
    except DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0].rstrip(".")[:100]
    return InputError(f"{path} is damaged or cut short ({cause}). Copy it again.")


def read_bytes(path: Path) -> Iterator[bytes]:
    """The content in pieces. Compression is known by its magic number, whatever the name says."""
    with opened(path) as file:
        total = 0
        for chunk in _decompressed(file):
            total += len(chunk)
            check_expansion(path, total, file.tell())
            yield chunk


@contextlib.contextmanager
def seekable(path: Path) -> Iterator[IO[bytes]]:
    """The content, for a format that is read from its end."""
    with opened(path) as file:
        if path.suffix.lower() not in COMPRESSED:
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(read_bytes(path))
            unpacked.seek(0)
            yield unpacked


@contextlib.contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """An archive or an Office file. `zipfile` gives no more of a member than its header declares."""
    with seekable(path) as file:
        if file.read(4) == OLD_OFFICE:
            raise InputError(
                f"{path} is encrypted, or in Office's old format. Save it again with no password."
            )
        try:
            with zipfile.ZipFile(file) as archive:
                if any(member.flag_bits & 1 for member in archive.filelist):
                    raise InputError(f"{path} is encrypted. Unpack it first.")
                check_expansion(path, sum(each.file_size for each in archive.filelist), path.stat().st_size)
                yield archive
        except (NotImplementedError, UnicodeError) as error:  # of a method of compression, or a member's name
            raise damaged(path, error) from error


def check_expansion(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > FREE_EXPANSION_BYTES + MAX_EXPANSION * packed:
        raise InputError(
            f"{path} decompresses to over {MAX_EXPANSION} times its size, which is the cap. "
            "If it is real text, store it uncompressed."
        )


def _decompressed(file: io.BufferedReader) -> Iterator[bytes]:
    magic = file.peek()
    if magic.startswith((zstandard.FRAME_HEADER, b"\x50\x2a\x4d\x18")):  # pzstd's first frame
        return _unzstd(file)
    unpack = next((unpack for mark, unpack in UNPACKERS.items() if re.match(mark, magic)), None)
    stream = unpack(file) if unpack else file
    return iter(lambda: stream.read(CHUNK_BYTES), b"")


def _unzstd(file: IO[bytes]) -> Iterator[bytes]:
    # zstandard's stream_reader ends quietly on a file that is cut short. This way says so, but has no
    # limit on its output: 4 bytes can give 128 KiB, so it is fed little at a time.
    context = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW)
    frame, output = None, bytearray()
    while data := file.read(512):
        while data:
            frame = frame or context.decompressobj()
            output += frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if len(output) >= CHUNK_BYTES:
            yield bytes(output)
            output.clear()
    if frame:
        raise EOFError("it ends inside a frame")
    yield bytes(output)
