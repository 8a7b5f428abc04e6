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


def write_pdf(path, pages, *, encrypted=False):
    """From the format's description. A page is its lines, or None for one that is only a picture."""
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>")
    for lines in pages:
        shown = "".join(f"<{line.encode('cp1252').hex()}>' " for line in lines or [])
        drawn = f"BT /F 9 Tf 11 TL 40 800 Td {shown}ET" if lines else "BI /W 1 /H 1 /BPC 8 /CS/G ID x EI"
        page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<<{page}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream")
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'1' * 64}>/U<{'2' * 64}>>>/ID[<01><01>]" * encrypted
    with path.open("w", encoding="ascii", newline="") as file:
        at, index = file.write("%PDF-1.4\n"), ["0000000000 65535 f \n"]
        for number, body in enumerate(objects, 1):
            index.append(f"{at:010} 00000 n \n")
            at += file.write(f"{number} 0 obj\n{body}\nendobj\n")
        file.write(f"xref\n0 {len(index)}\n{''.join(index)}")
        file.write(f"trailer<</Size {len(index)}/Root 1 0 R{lock}>>\nstartxref\n{at}\n%%EOF\n")
    return path
