"""Web pages, PDFs, Word files and workbooks."""

import os
import sys
import zipfile
import zlib

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
from protocol.errors import InputError
from tests.neurons.corpus.samples import logged, texts, write_pdf, write_text

PARAGRAPHS = ["The old mill", "It stood at the bend & it was naïve.", "One line\nand another"]
BODY = """<h1>The old mill</h1><p>It stood at the <a href="b">bend</a>
    &amp; it <b>wa</b>s na&iuml;ve.<!-- a remark --></p><div>One line <br> and another</div>"""
AROUND = """<!DOCTYPE html><html><head><title>The site</title><style>p {color: red}</style></head><body>
    <header>Our fine site</header><nav>Go to <a href="/">the start</a></nav><script>var page = 1;</script>
    <div class="sidebar">Also on this site</div><ul><li><a href="a">Products</a> | <a href="b">Us</a></ul>
    %s<p hidden>Not shown</p><footer>All rights reserved</footer></body></html>"""


@pytest.mark.parametrize("page", [BODY, AROUND % BODY, AROUND % f"<p>Sign up now</p><main>{BODY}</main>"])
def test_a_page_gives_its_main_text_however_it_is_found(tmp_path, page):
    (folder := tmp_path / "site").mkdir()
    (folder / "a.html").write_text(page)
    (folder / "a.js").write_text("var words = 'none of these';\n" * 100)
    assert texts(folder) == texts(folder / "a.html") == texts(folder / "*.html") == PARAGRAPHS
    assert texts(folder, split="file") == ["\n\n".join(PARAGRAPHS)]


def test_a_page_keeps_its_code_and_its_rows_and_is_read_in_the_encoding_that_it_declares(tmp_path):
    page = '<meta charset="iso-8859-1"><pre>if a:\n    b = “é”\n</pre><table><tr><td>To<td>be<tr><td>or not'
    (tmp_path / "a.htm").write_bytes(page.encode("cp1252"))
    assert texts(tmp_path / "a.htm") == ["if a:\n    b = “é”", "To be", "or not"]


def test_a_pdf_gives_its_pages(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [None, *(text.split("\n") for text in PARAGRAPHS)])
    assert texts(path) == PARAGRAPHS


@pytest.mark.parametrize(
    ("pages", "encrypted", "cause"),
    [([["A cover"], None, None], False, "scanned PDF"), ([["Some words"]], True, "encrypted PDF")],
)
def test_a_pdf_whose_text_cannot_be_had_is_named_as_such(tmp_path, pages, encrypted, cause):
    folder = write_text(tmp_path / "all/a.txt", ["Some words"] * 500).parent
    path = write_pdf(folder / "b.pdf", pages, encrypted=encrypted)
    corpus = open_corpus(Dataset(path=[folder]))
    assert len(corpus) == 500 and cause in corpus.skipped[path]
    write_text(folder / "a.txt", ["Some words"])
    for given in (path, folder):
        with pytest.raises(InputError, match=cause):
            texts(given)


def test_a_pdf_of_too_many_pages_is_refused(tmp_path):
    with pytest.raises(InputError, match="has 10,000 pages, and the cap is 5,000"):
        texts(write_pdf(tmp_path / "a.pdf", [["Some words"]] * 10_000))


def test_a_pdf_or_a_page_that_would_take_all_memory_or_time_is_refused(tmp_path):
    with write_pdf(tmp_path / "a.pdf", [["Some words"]]).open("ab") as file:
        file.write(b"stream\n" + zlib.compress(bytes(50 << 20)) + b"\nendstream")
    with pytest.raises(InputError, match="over 200 times its size"):
        texts(tmp_path / "a.pdf")
    (tmp_path / "a.html").write_text("<div>" * 100_000)
    with pytest.raises(InputError, match="cap of 1,000 levels"):
        texts(tmp_path / "a.html")


def word_file(path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "On every page"
    document.add_heading(PARAGRAPHS[0])
    document.add_paragraph()
    paragraph = document.add_paragraph("It stood at ", "List Bullet")
    paragraph.paragraph_format.tab_stops.add_tab_stop(100)
    for change in [
        "<w:del %s><w:r><w:delText>a</w:delText></w:r></w:del>",
        "<w:ins %s><w:r><w:t>the</w:t></w:r></w:ins>",
    ]:
        paragraph._p.append(parse_xml(change % nsdecls("w")))
    paragraph.add_run(" bend & it was naïve.").bold = True
    document.add_table(1, 2).cell(0, 1).text = PARAGRAPHS[2]
    document.save(path)
    return path


def test_a_word_file_gives_its_body_with_its_tables_and_its_changes_accepted(tmp_path):
    word_file(tmp_path / "a.docx")
    (tmp_path / "~$a.docx").write_text("Word's lock")
    assert texts(tmp_path) == PARAGRAPHS


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_the_sheets_that_hold_text(tmp_path):
    first = [["Notes of May"], [], ["ID", "Text", "Remark"], [1, PARAGRAPHS[0]], [], [2, PARAGRAPHS[1], "ok"]]
    second = [["text"], ["One line_x000D_\nand another"]]
    path = workbook(tmp_path / "a.xlsx", about=[["Made by us"]], may=first, june=second, hidden=second)
    with logged() as lines:
        assert texts(path) == PARAGRAPHS
    assert "'about' is left out" in lines[0]


@pytest.mark.parametrize("suffix", ["pdf", "docx", "xlsx"])
def test_a_damaged_document_is_named(tmp_path, suffix):
    write = {"pdf": lambda path: write_pdf(path, [["a b"]]), "docx": word_file}
    path = write.get(suffix, lambda path: workbook(path, a=[["text"], ["a b"]]))(tmp_path / f"a.{suffix}")
    os.truncate(path, path.stat().st_size // 8)
    with pytest.raises(InputError, match=f"a.{suffix} is damaged"):
        texts(path)
    if suffix != "pdf":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("word/document.xml", "<document><p>")
        with pytest.raises(InputError, match="is damaged"):
            texts(path)
        path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(500))
        with pytest.raises(InputError, match="is encrypted"):
            texts(path)


def test_without_the_extra_one_line_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    path = write_pdf(tmp_path / "a.pdf", [["Some words"]])
    for given in (path, tmp_path):
        with pytest.raises(InputError, match=r"^[^\n]*\./run install documents[^\n]*$"):
            texts(given)


def test_hidden_words_and_reading_aids_are_not_text(tmp_path):
    paragraph = (document := docx.Document()).add_paragraph("Seen ")
    paragraph.add_run("secret ").font.hidden = True
    paragraph.add_run("words").font.hidden = False
    document.save(tmp_path / "a.docx")
    (tmp_path / "b.html").write_text("<p><ruby>漢字<rp>(</rp><rt>かんじ</rt></ruby>です", encoding="utf-8")
    assert texts(tmp_path / "a.docx", tmp_path / "b.html") == ["Seen words", "漢字です"]


def test_a_page_that_is_only_a_script_is_reported_and_not_read_as_empty(tmp_path):
    write_text(tmp_path / "kb" / "a.txt", PARAGRAPHS)
    (page := tmp_path / "kb" / "app.html").write_text("<div id=root></div><script>go()</script>")
    assert "scripts and no text" in open_corpus(Dataset(path=[page.parent])).skipped[page]
