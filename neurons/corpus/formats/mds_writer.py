"""Write token ids as MDS shards."""

import json
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neurons.corpus.formats.mds import PROMPT_COLUMN, VERSION, Shard, ShardFile
from neurons.corpus.kinds import MDS_INDEX
from protocol.storage import write_atomic

SHARD_BYTES = 64 << 20


class MdsWriter:
    """A writer that holds one shard in memory. The folder is no corpus until `finish` indexes it."""

    def __init__(self, folder: Path, encoding: str, *, prompts: bool) -> None:
        self._folder, self._prompts = folder, prompts
        self._dtype = np.dtype(encoding).newbyteorder("<")
        # The format keeps columns in the order of their names.
        columns = [(PROMPT_COLUMN, "uint32", 4)] * prompts + [("tokens", f"ndarray:{encoding}", None)]
        names, encodings, sizes = map(list, zip(*columns, strict=True))
        self._settings: dict[str, object] = {
            "column_encodings": encodings,
            "column_names": names,
            "column_sizes": sizes,
        }
        self._settings |= {"compression": None, "format": "mds", "hashes": []}
        self._settings |= {"size_limit": SHARD_BYTES, "version": VERSION}
        self._header = json.dumps(self._settings).encode()
        self._data, self._offsets = bytearray(), [0]
        self.shards: list[Shard] = []

    def add(self, ids: Sequence[int], prompt_tokens: int) -> None:
        width = next(code for code in range(3) if len(ids) < 256 ** (1 << code))
        array = bytes([1 << 2 | width]) + len(ids).to_bytes(1 << width, "little")  # one dimension, its length
        array += np.array(ids, self._dtype).tobytes()
        sample = struct.pack("<I", len(array)) + struct.pack("<I", prompt_tokens) * self._prompts + array
        if self._data and self._front(len(self._offsets)) + len(self._data) + len(sample) > SHARD_BYTES:
            self._flush()
        self._data += sample
        self._offsets.append(len(self._data))

    def finish(self) -> None:
        self._flush()
        index = {"shards": [shard.model_dump() for shard in self.shards], "version": VERSION}
        write_atomic(self._folder / MDS_INDEX, json.dumps(index).encode())

    def _front(self, samples: int) -> int:
        return 4 * (samples + 2) + len(self._header)

    def _flush(self) -> None:
        samples = len(self._offsets) - 1
        offsets = (np.array(self._offsets) + self._front(samples)).astype("<u4")
        shard = b"".join([struct.pack("<I", samples), offsets.tobytes(), self._header, self._data])
        file = ShardFile(basename=f"shard.{len(self.shards):05}.mds", bytes=len(shard))
        write_atomic(self._folder / file.basename, shard)
        self.shards.append(Shard.model_validate(self._settings | {"raw_data": file, "samples": samples}))
        self._data, self._offsets = bytearray(), [0]
