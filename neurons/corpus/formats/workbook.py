"""An Excel workbook, each of whose visible sheets is a table."""

import contextlib
import os
import re
import tempfile
import warnings
from array import array
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from loguru import logger

from neurons.corpus.fields import USUAL_NAMES
from neurons.corpus.files import damaged, open_zip
from neurons.corpus.formats.table import SAMPLE_ROWS, Cells, find_header, table_records
from neurons.corpus.record import Record, field_name

MAX_ROWS = 1 << 20  # Excel's own


class SharedStrings:
    """Excel keeps all of a workbook's text in one list, which openpyxl would hold in memory."""

    def __init__(self, source: IO[bytes], spool: IO[bytes]) -> None:
        self._spool, self._ends = spool, array("Q", [0])
        events = ElementTree.iterparse(source, ("start", "end"))
        _, root = next(events)
        for event, item in events:
            if event == "end" and item.tag.endswith("}si"):
                text = "".join(run.text or "" for run in item.findall("{*}t") + item.findall("{*}r/{*}t"))
                self._ends.append(self._ends[-1] + spool.write(text.encode()))
                root.clear()
        spool.flush()

    def __getitem__(self, index: int) -> str:
        start, end = self._ends[index], self._ends[index + 1]
        return os.pread(self._spool.fileno(), end - start, start).decode()


def read_workbook(path: Path, asked: Collection[str]) -> Iterator[Record]:
    """Of several sheets, those whose header names the text; if none does, all."""
    from openpyxl.reader.excel import ExcelReader

    with open_zip(path) as archive, tempfile.TemporaryFile() as spool:
        with _reading(path):
            reader: Any = ExcelReader(archive.fp, read_only=True, data_only=True, keep_links=False)
            for name in (name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")):
                reader.shared_strings = SharedStrings(archive.open(name), spool)
            reader.read_strings = lambda: None
            reader.read()
        sheets = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet: rows for sheet in sheets if (rows := list(islice(_rows(path, sheet), SAMPLE_ROWS)))}
        headers = {sheet: find_header(rows, asked)[0].cells for sheet, rows in samples.items()}
        wanted = set(asked) or USUAL_NAMES
        named = [sheet for sheet, header in headers.items() if wanted.intersection(map(field_name, header))]
        for sheet in headers:
            if sheet in named or not named:
                yield from table_records(f"{path}, sheet {sheet.title} row", _rows(path, sheet), asked)
            else:
                logger.warning("{}: the sheet {!r} is left out, since it names no text.", path, sheet.title)


def _rows(path: Path, sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record them wrongly
    rows, width = enumerate(islice(sheet.iter_rows(values_only=True), MAX_ROWS), 1), 0
    while True:
        with _reading(path):
            batch = list(islice(rows, SAMPLE_ROWS))
        if not batch:
            return
        if not width and any(any(values) for _, values in batch):  # cells further right have no header
            width = max(len(values) for _, values in batch)
        for at, values in batch:
            texts = ("" if value is None else unescape(str(value)) for value in values[:width])
            cells = [re.sub("\r\n?", "\n", text) for text in texts] + [""] * (width - len(values))
            if (row := Cells(at, cells)).width:
                yield row


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and the like that openpyxl drops
            yield
    except Exception as error:  # openpyxl passes on whatever its parts raise
        raise damaged(path, error) from error
