"""The validation table: live in a terminal, plain text in a pipe."""

import contextlib
from collections.abc import Callable, Iterator

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from neurons.report.report import PeerReport, Report
from neurons.report.summary import short_key, summarise
from neurons.views.duels import duel_sentences, title_news
from neurons.views.rules import VIEWS
from neurons.views.standouts import are_notable, standout_text
from utils.log import printable

GAP = "  "
EMPTY = "-"
LEAST_MODEL_WIDTH = 10
STYLES = {"ok": "green", "new": "cyan", "gone": "dim"}


def _number(key: str, spec: str) -> Callable[[PeerReport], str]:
    return lambda peer: EMPTY if peer.figure(key) is None else format(peer.figure(key), spec)


def _interval(value: float | None, width: float | None, spec: str) -> str:
    """A width too small to show is rounded up, since none is 0."""
    return EMPTY if value is None else f"{value:{spec}}±{max(width or 0, 0.001):.3f}"


CELLS: dict[str, Callable[[PeerReport], str]] = {
    "#": lambda peer: f"{'*' * peer.champion}{'~' * peer.tied_with_above}{peer.rank}",
    "UID": _number("uid", "d"),
    "model": lambda peer: printable(peer.model),
    "weight": _number("weight", ".3f"),
    "bpb": lambda peer: _interval(peer.bpb, peer.bpb_ci, "z.3f"),
    "gap": lambda peer: _interval(peer.gap, peer.gap_ci, "+z.3f"),
    **{
        key: _number(key, ".2f")
        for key in ("nLoss", "nvLoss", "sLoss", "vLoss", "nTime", "streamTime", "title")
    },
    **{key: _number(key, ".0f") for key in ("nSyn", "nShap", "nShap!", "value", "updates")},
    "hotkey": lambda peer: str(peer.hotkey),
    "status": lambda peer: str(peer.status),
}
LEFT_ALIGNED = {"model", "hotkey", "status"}


def _columns(report: Report, all_columns: bool) -> dict[str, list[str]]:
    rule, peers = VIEWS[report.rule], report.peers
    names = list(CELLS) if all_columns else ["#", "UID", "model", "weight", *rule.columns, "time", "status"]
    cells = {
        name: [CELLS[rule.seconds if name == "time" else name](peer) for peer in peers] for name in names
    }
    for domain in report.domains if all_columns else []:
        figures = [peer.domains[domain] for peer in peers]
        cells[f"bpb:{domain}"] = [_interval(figure.bpb, figure.bpb_ci, "z.3f") for figure in figures]
    if report.claimant:
        cells["#"] = [cell.replace("*", "+") for cell in cells["#"]]
    cells["status"] = cells.pop("status")  # last, where its colour is put
    return cells


def render(report: Report, all_columns: bool, width: int) -> list[Text]:
    """Its lines. To fit `width` it drops empty columns, then shortens model names from the left."""
    peers, cells = report.peers, _columns(report, all_columns)
    widths = {name: max(map(cell_len, [name, *column])) for name, column in cells.items()}
    names = list(cells)
    if not all_columns and sum(widths.values()) + len(GAP) * (len(names) - 1) > width:
        names = [name for name in names if name == "model" or set(cells[name]) != {EMPTY}]
    room = 48 if all_columns else width - sum(widths[name] + len(GAP) for name in names if name != "model")
    widths["model"] = min(widths["model"], max(LEAST_MODEL_WIDTH, room))

    def line(texts: list[str]) -> str:
        return GAP.join(
            _fit(text, widths[name], name in LEFT_ALIGNED) for name, text in zip(names, texts, strict=True)
        )

    lines = [Text(f"Step {report.step}, rule {report.rule}", "bold"), Text(line(names).rstrip(), "bold")]
    for at, peer in enumerate(peers):
        text = Text(line([cells[name][at] for name in names]).rstrip())
        text.stylize(STYLES.get(peer.status, "red"), -len(peer.status))
        lines.append(text)
    return lines + [Text(note, "dim") for note in footer(report)]


def _fit(text: str, width: int, left: bool) -> str:
    if cell_len(text) > width:
        text = text[-width:]
        while cell_len(text) > width - 1:
            text = text[1:]
        text = f"…{text}"
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text


def footer(report: Report) -> list[str]:
    peers, notes = report.peers, []
    if not peers:
        notes.append("No servers yet. Start one in another terminal: core_server gpt2")
    holder = "+ stands in for the champion" if report.claimant else "* champion"
    marks = {"champion": holder, "tied_with_above": "~ not yet told apart from the row above"}
    if legend := [text for key, text in marks.items() if any(peer.figure(key) for peer in peers)]:
        notes.append("; ".join(legend))
    summary, names = summarise(report), {short_key(peer.hotkey): f"UID {peer.uid}" for peer in peers}
    notes += filter(None, [title_news(summary, names), *duel_sentences(summary, names)])
    notes += [f"UID {peer.uid}: {standout_text(peer)}" for peer in peers if are_notable(peer)]
    notes += [f"UID {peer.uid} has changed, and its bpb is catching up" for peer in peers if peer.changed]
    for peer in filter(lambda peer: peer.detail, peers):
        status = "" if peer.status == "ok" else f"{peer.status}: "
        notes.append(printable(f"UID {peer.uid}: {status}{peer.detail}"))
    return [*notes, str(report.corpus)]


def print_table(report: Report, all_columns: bool, console: Console | None = None) -> None:
    console = console or Console()
    for line in render(report, all_columns, console.width):
        console.print(line, soft_wrap=True)


@contextlib.contextmanager
def display(all_columns: bool) -> Iterator[Callable[[Report], None]]:
    """Yields a function that shows a report. The last table stays on the screen, whole."""
    console = Console()

    def append(report: Report) -> None:
        console.line()
        print_table(report, all_columns, console)

    if not console.is_terminal or console.is_dumb_terminal:
        yield append
        return
    # Logs scroll above the table, unless they are going elsewhere.
    with Live(console=console, auto_refresh=False, redirect_stderr=Console(stderr=True).is_terminal) as live:
        yield lambda report: live.update(Group(*render(report, all_columns, console.width)), refresh=True)
