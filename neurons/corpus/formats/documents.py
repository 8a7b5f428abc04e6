"""The main text of web pages, PDFs and Word files, as paragraphs."""

import codecs
import contextlib
import re
import zlib
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from neurons.corpus.files import CHUNK_BYTES, check_expansion, damaged, open_zip, read_bytes, seekable
from neurons.corpus.formats.plain import Piece
from neurons.corpus.text import MAX_LINE_CHARS, read_text, too_long
from protocol.errors import InputError

CHARSET = re.compile(rb"""<meta[^>]{1,200}charset\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
NOT_TEXT = """
    head, script, style, noscript, template, svg, iframe, object, button, select, textarea, nav, aside,
    footer, dialog, [hidden], [aria-hidden=true], [role=navigation], [role=banner], [role=contentinfo],
    [role=search], [role=complementary], [style*="display:none"], [style*="display: none"], .headerlink,
    rt, rp, .sr-only, header:not(main header, article header, section header, :has(h1)),
    :is(#nav, .nav, .navbar, #navigation, .navigation, #menu, .menu, #sidebar, .sidebar, .breadcrumb,
        .breadcrumbs, #footer, .footer, #toc, .toc, .cookie-banner, #cookie-banner
    ):is(div, ul, ol, table):not(:has(h1, main, article))
"""
BLOCKS = """
    address article blockquote body caption dd details div dl dt figcaption figure form h1 h2 h3 h4 h5 h6
    header hr li main ol p pre section summary table tr ul
"""
BLOCK_TAGS = frozenset(BLOCKS.split())
PERMALINKS = ("#", "¶", "§")
SPACES = re.compile(r"[ \t\n\f]+")
NESTING = re.compile(r"<(/?)(?:div|section|article|blockquote|ul|ol|dl|table)\b", re.IGNORECASE)
MAX_TAGS = 400_000
MAX_DEPTH = 1_000  # the time to parse a page grows with its square
DEFLATED = re.compile(rb"stream\r?\n(?=[\x48\x58\x68\x78])")
MAX_PAGES = 5_000
PAGES_BETWEEN_OPENINGS = 200  # PDFium keeps all that it has parsed
WORD_UNSEEN = ("Fallback", "moveFrom", "del", "pPr")  # a second copy, what was taken out, tab stops
WORD_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}


class NoText(InputError):
    """A file that is sound, but whose text cannot be had."""


def read_html(path: Path, encoding: str | None) -> Iterator[Piece]:
    """What is in <main>, if the page has one. A block that is nothing but links is navigation too."""
    from selectolax.lexbor import LexborHTMLParser

    source = ""
    for piece in read_text(path, _declared_encoding(path) or encoding):
        if len(source := source + piece) > MAX_LINE_CHARS or source.count("<") > MAX_TAGS:
            raise InputError(f"{path} is over the cap of {MAX_LINE_CHARS:,} characters or {MAX_TAGS:,} tags.")
    if max(accumulate(-1 if ends else 1 for ends in NESTING.findall(source)), default=0) > MAX_DEPTH:
        raise InputError(f"{path} is nested over the cap of {MAX_DEPTH:,} levels.")
    page = LexborHTMLParser(source)
    for node in page.css(NOT_TEXT):
        node.decompose(recursive=False)
    root = page.css_first("main, [role=main]") or page.body
    if "<script" in source and not (root and root.text(strip=True)):
        raise NoText(f"{path} is a page with scripts and no text. Save it from a browser once it has loaded.")
    for number, block in enumerate(_blocks(root), 1):
        text = "".join(words for words, _ in block)
        if any(within == "pre" for _, within in block):
            yield text.replace("\0", "\n").strip("\n"), f"paragraph {number}"
        elif any(within != "a" and any(map(str.isalnum, words)) for words, within in block):
            yield re.sub(" ?\0 ?", "\n", SPACES.sub(" ", text)).strip(), f"paragraph {number}"


def _blocks(root: Any) -> Iterator[list[tuple[str, str]]]:
    """Each block's runs of text, with whether they are within "a" or "pre". A line break is \\0."""
    block: list[tuple[str, str]] = []
    ahead: list[tuple[Any, str]] = [(None, ""), (root, "")]  # None ends a block
    while ahead:
        node, within = ahead.pop()
        if node is None or (node.tag in BLOCK_TAGS and within != "pre"):
            yield from [block] if block else []
            block = []
            ahead += [(None, "")] * (node is not None)
        if node is not None:
            if words := node.text_content or {"br": "\0", "td": " ", "th": " "}.get(node.tag):
                block += [(words, within)] * (within != "a" or words not in PERMALINKS)
            if node.tag == "pre" or (node.tag == "a" and not within and "href" in node.attributes):
                within = node.tag
            ahead += [(child, within) for child in reversed(list(node.iter(include_text=True)))]


def _declared_encoding(path: Path) -> str | None:
    """As in a browser, Latin-1 means cp1252. A claim of UTF-8 leaves the flag its say."""
    with contextlib.suppress(LookupError):
        if found := CHARSET.search(next(read_bytes(path), b""), 0, 4096):
            name = codecs.lookup(found[1].decode()).name
            "".encode(name)  # not the likes of base64
            return None if name.startswith("utf") else "cp1252" if name in ("iso8859-1", "ascii") else name
    return None


def read_pdf(path: Path) -> Iterator[Piece]:
    """A PDF marks no paragraphs, so a page stands for one."""
    import pypdfium2 as pdfium

    pictures = 0
    with seekable(path) as file:
        try:
            with pdfium.PdfDocument(file) as pdf:
                pages = len(pdf)
            if pages > MAX_PAGES:
                raise InputError(f"{path} has {pages:,} pages, and the cap is {MAX_PAGES:,}. Split it.")
            _check_streams(path, file)
            for first in range(0, pages, PAGES_BETWEEN_OPENINGS):
                with pdfium.PdfDocument(file) as pdf:
                    for at in range(first, min(pages, first + PAGES_BETWEEN_OPENINGS)):
                        with contextlib.closing(pdf[at]) as page:
                            text = page.get_textpage().get_text_range()
                            # The mark is where a word was hyphenated at the end of a line.
                            lines = map(str.rstrip, text.replace("\ufffe", "").splitlines())
                            text = "\n".join(filter(None, lines))
                            images = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
                            pictures += not text or (len(text.split()) < 10 and any(True for _ in images))
                        yield text, f"page {at + 1}"
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise NoText(f"{path} is an encrypted PDF. Save it with no password.") from None
            raise damaged(path, error) from None
    if pictures > pages / 2:
        raise NoText(
            f"{path} is a scanned PDF, with no text on {pictures:,} of {pages:,} pages. Run OCR on it."
        )


def _check_streams(path: Path, file: IO[bytes]) -> None:
    """PDFium unpacks a stream whole, however large it is."""
    size = path.stat().st_size
    file.seek(0)
    chunks = enumerate(iter(lambda: file.read(CHUNK_BYTES), b""))
    for start in [at * CHUNK_BYTES + each.end() for at, chunk in chunks for each in DEFLATED.finditer(chunk)]:
        file.seek(start)
        stream, total = zlib.decompressobj(), 0
        with contextlib.suppress(zlib.error):
            while not stream.eof and (data := file.read(1 << 14)):
                check_expansion(path, total := total + len(stream.decompress(data)), size)


def read_docx(path: Path) -> Iterator[Piece]:
    """The body, with its tables and text boxes, as it stands with all changes accepted."""
    with open_zip(path) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"word/document\d*\.xml", name)]
        if not names:
            raise InputError(f"{path} is damaged, or is not a Word file: it has no word/document.xml.")
        within: list[ElementTree.Element] = []
        paragraphs = [[""]]  # those that are open
        number = size = unseen = 0
        is_hidden = False
        try:
            for event, element in ElementTree.iterparse(archive.open(names[0]), ("start", "end")):
                tag, begins = element.tag.rpartition("}")[2], event == "start"
                if tag in ("r", "vanish"):  # a run, and the property that hides it
                    is_hidden = tag == "vanish" and {"0", "false", "off"}.isdisjoint(element.attrib.values())
                if tag in WORD_UNSEEN:
                    unseen += 1 if begins else -1
                if begins:
                    within.append(element)
                    paragraphs += [[]] * (tag == "p")
                    if len(within) > MAX_DEPTH:
                        raise ElementTree.ParseError("it is nested too deeply")
                    continue
                within.pop()
                if within:
                    del within[-1][:]  # so that memory holds one branch
                if tag == "p":
                    size = 0
                    yield "".join(paragraphs.pop()), f"paragraph {(number := number + 1)}"
                elif not (unseen or is_hidden) and (
                    words := element.text if tag == "t" else WORD_MARKS.get(tag)
                ):
                    paragraphs[-1].append(words)
                    if (size := size + len(words)) > MAX_LINE_CHARS:
                        raise too_long(f"{path}, paragraph {number + 1}")
        except ElementTree.ParseError as error:
            raise damaged(path, error) from None
