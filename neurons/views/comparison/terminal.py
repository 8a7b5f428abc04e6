"""A comparison's result as text: the table first, and the conclusion last."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from neurons.report.comparison import Comparison, Entrant
from neurons.report.details import Detail
from neurons.report.standings import Standings
from neurons.views.comparison import wording
from neurons.views.prose import print_lines
from utils.log import printable

MOST_SUBJECTS = 5  # with columns of their own
PIPE_WIDTH = 1_000  # so that no name is folded


def print_result(result: Comparison, details: Sequence[Detail] = ()) -> None:
    _print_table(result)
    print_lines(("", note, "dim") for note in [*wording.caveats(result), wording.extent(result)])
    print()
    findings = [("- ", line, "") for line in wording.findings(result, details)]
    print_lines([("", wording.headline(result), "bold"), *findings])


def print_sound(result: Comparison, with_text: bool) -> None:
    signers = [f"{each.name}, {each.hotkey}" for each in result.entrants if each.signed]
    text = (
        "Every row stands in the text given."
        if with_text
        else "The text was not checked; --dataset.path does that."
    )
    print_lines(
        [
            ("Sound: ", f"the signatures hold, and the figures follow from what was signed. {text}", "green"),
            *(("Signed by ", signer, "") for signer in [f"the referee, {result.terms.referee}", *signers]),
            ("", f"Check these hotkeys with their owners. {wording.NOT_PROVED}", ""),
        ]
    )
    print()
    print_result(result)


def print_unsound(reason: str) -> None:
    print_lines([("Not sound: ", reason, "red")])


def standing(entrant: Entrant) -> str:
    """How far an entrant's figures can be trusted, in a word."""
    if entrant.status == "failed":
        return "failed"
    return "signed" if entrant.signed else "unsigned" if entrant.hotkey else "local"


def _print_table(result: Comparison) -> None:
    shown = [
        each
        for each in Standings(result).measures
        if not (each.is_quiz and len(result.terms.subjects) > MOST_SUBJECTS and each.part)
    ]
    names = [each.part or ("accuracy" if each.is_quiz else "bits per byte") for each in shown]
    columns = [[wording.figure(each.level(entrant), each) for entrant in result.entrants] for each in shown]
    if any(entrant.standout_rows for entrant in result.entrants):
        names.append("stand out")
        columns.append([str(entrant.standout_rows) for entrant in result.entrants])
    headers = (Column(Text(printable(name)), justify="right") for name in (*names, "shown"))
    table = Table(
        Column("entrant", overflow="fold"), *headers, "", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for entrant, *cells in zip(result.entrants, *columns, strict=True):
        table.add_row(Text(printable(entrant.name)), *cells, wording.amount(entrant.shown), standing(entrant))
    console = Console()
    (console if console.is_terminal else Console(width=PIPE_WIDTH)).print(table, "")
