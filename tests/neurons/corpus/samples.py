"""Small corpora whose text is easy to follow."""

import contextlib
import json
import random
import struct

from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus


def texts(*paths, **settings):
    return [document.text for document in open_corpus(Dataset(path=list(paths), **settings))]


@contextlib.contextmanager
def logged():
    lines = []
    sink = logger.add(lambda line: lines.append(line.record["message"]))
    try:
        yield lines
    finally:
        logger.remove(sink)


def numbered(label, documents, words):
    """Documents in which no word occurs twice, so that any repeat shows."""
    pad = random.Random(label)
    return [
        " ".join(f"{label}{document}w{word}{'x' * pad.randrange(4)}." for word in range(words))
        for document in range(documents)
    ]


def write_text(path, documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{document}\n\n" for document in documents), encoding="utf-8")
    return path


def write_mds(folder, columns, samples):
    """One shard, straight from the format's description. A sample is each column's encoded bytes."""
    folder.mkdir()
    blobs = [b"".join([*(struct.pack("<I", len(value)) for value in sample), *sample]) for sample in samples]
    offsets = [4 * (len(blobs) + 2) + sum(map(len, blobs[:at])) for at in range(len(blobs) + 1)]
    data = struct.pack(f"<{len(blobs) + 2}I", len(blobs), *offsets) + b"".join(blobs)
    (folder / "shard.00000.mds").write_bytes(data)
    shard = {
        "column_names": list(columns),
        "column_encodings": list(columns.values()),
        "column_sizes": [None] * len(columns),
        "format": "mds",
        "raw_data": {"basename": "shard.00000.mds", "bytes": len(data)},
        "samples": len(blobs),
    }
    (folder / "index.json").write_text(json.dumps({"shards": [shard], "version": 2}))
    return folder
