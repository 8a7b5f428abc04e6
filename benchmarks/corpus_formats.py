"""The peak memory and the time of indexing, in each format, from one corpus to one ten times its size."""

import argparse
import bz2
import json
import lzma
import random
import re
import textwrap
import zipfile
from html import escape
from itertools import islice
from pathlib import Path

import docx
import pyarrow
import xlsxwriter

from benchmarks.harness import data_file, machine, print_table
from benchmarks.processes import python, scratch_home
from tests.neurons.corpus.samples import write_pdf

INDEX = """
import sys, time
from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
began = time.process_time()
corpus = open_corpus(Dataset(path=[sys.argv[1]]))
print("ready", time.process_time() - began, corpus.bytes, flush=True)
input()
"""


def batches(items, size):
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def write_arrow(folder, texts):
    table = pyarrow.table({"text": texts})
    with pyarrow.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1_000)


def write_zip(folder, texts):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jsonl", json_lines(texts))


def write_html(folder, texts):
    for at, page in enumerate(batches(texts, 100)):
        (folder / f"{at}.html").write_text("".join(f"<p>{escape(text)}</p>" for text in page), "utf-8")


def write_pdfs(folder, texts):
    lines = (line.encode("ascii", "ignore").decode() for text in texts for line in textwrap.wrap(text, 90))
    for at, pages in enumerate(batches(batches(lines, 50), 1_000)):
        write_pdf(folder / f"{at}.pdf", pages)


def write_docx(folder, texts):
    document = docx.Document()
    last = document.add_paragraph()
    for text in texts:
        last.insert_paragraph_before(text)
    document.save(folder / "a.docx")


def write_xlsx(folder, texts):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:  # which shares its strings, as Excel does
        book.add_worksheet().write_column(0, 0, ["text", *texts])


WRITERS = {
    "Arrow": write_arrow,
    ".xz": lambda folder, texts: (folder / "a.jsonl.xz").write_bytes(
        lzma.compress(json_lines(texts), preset=0)
    ),
    ".bz2": lambda folder, texts: (folder / "a.jsonl.bz2").write_bytes(bz2.compress(json_lines(texts))),
    ".zip": write_zip,
    "HTML": write_html,
    "PDF": write_pdfs,
    ".docx": write_docx,
    ".xlsx": write_xlsx,
}


def index(folder: Path, write, sentences: list[str], megabytes: int) -> tuple[float, float]:
    """The peak memory in MiB, and the CPU's seconds."""
    dice, texts, size = random.Random(0), [], 0
    while size < megabytes * 1e6:
        texts.append(" ".join(dice.choices(sentences, k=8)))
        size += len(texts[-1])
    folder.mkdir()
    write(folder, texts)
    with python("-c", INDEX, folder) as child:
        _, seconds, read = child.line.split()
        if abs(int(read) / size - 1) > 0.03:
            raise SystemExit(f"{folder.name}: {read} bytes were read, of {size}.")
        return child.peak_mib, float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus_formats", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt", help="its sentences fill the corpora")
    parser.add_argument("--megabytes", type=int, default=10, help="of the smaller corpus")
    flags = parser.parse_args()
    sentences = re.split(r"(?<=[.!?]) ", " ".join(flags.text.read_text(encoding="utf-8").split()))
    print(machine())
    rows = []
    for name, write in WRITERS.items():
        with scratch_home() as home:
            sizes = flags.megabytes, 10 * flags.megabytes
            small, large = (index(home / str(size), write, sentences, size) for size in sizes)
        rows.append([name, f"{small[0]:.0f}", f"{large[0]:.0f}", f"{large[1] / small[1]:.1f}"])
    print_table(["Format", "Peak memory, MiB", "At ten times the size", "Ratio of CPU time"], rows)


if __name__ == "__main__":
    main()
