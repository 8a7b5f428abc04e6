"""Names and sentences that may quote a peer, as a page or a terminal shows them."""

import textwrap
import unicodedata
from collections.abc import Iterable

import jinja2
from rich.console import Console
from rich.text import Text

from utils.log import printable

SHORT_CHARS = 24
LABEL_CHARS = 48
WIDEST = 110

FILLERS = "\u115f\u1160\u2800\u3164\uffa0"  # letters and symbols by category, but drawn as nothing


def full_name(model: str) -> str:
    """As written, unless none of it can be seen."""
    name = printable(model)
    visible = any(unicodedata.category(char)[0] in "LNPS" and char not in FILLERS for char in name)
    return name if visible else "no name"


def short_name(model: str, most: int = SHORT_CHARS) -> str:
    """Its end, where names differ most: as much as fits, or from a slash near the cut."""
    name = full_name(model)
    if len(name) <= most:
        return name
    end = name[1 - most :]
    return f"…{end[max(0, end.find('/', 0, most // 2)) :]}"


def label(uid: int, model: str) -> str:
    return f"UID {uid} ({short_name(model, LABEL_CHARS)})"


def estimate(value: float | None, interval: float | None) -> str:
    """An interval too small to show is rounded up, since none is 0."""
    return "unknown" if value is None else f"{value:z.3f} ± {max(interval or 0, 0.001):.3f}"


def print_lines(lines: Iterable[tuple[str, str, str]]) -> None:
    """Each is a lead, a text and a style. A terminal wraps the text beside its lead; a pipe gets it whole.

    The style is the lead's, or the text's where there is no lead.
    """
    console = Console()
    for lead, text, style in lines:
        parts = [printable(text)]
        if console.is_terminal:
            room = max(20, min(WIDEST, console.width) - len(lead))
            parts = textwrap.wrap(parts[0], room, break_long_words=False, break_on_hyphens=False)
        body = ("\n" + " " * len(lead)).join(parts)
        console.print(Text.assemble((lead, style), (body, "" if lead else style)), soft_wrap=True)


def templates(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # Every plain string, so that no template can forget to spell out a peer's control characters.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
