"""A comparison's result as text: the table first, and the conclusion last."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from neurons.report.comparison import Comparison, Entrant
from neurons.views.comparison import wording
from neurons.views.prose import print_lines
from utils.log import printable

PIPE_WIDTH = 1_000  # so that no name is folded


def print_result(result: Comparison) -> None:
    _print_table(result)
    notes = [*wording.caveats(result), wording.extent(result)]
    print_lines(("", note, "dim") for note in notes)
    print()
    print_lines(
        [("", wording.headline(result), "bold"), *(("- ", line, "") for line in wording.findings(result))]
    )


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
    figures = (
        Column(Text(printable(name)), justify="right")
        for name in ("bits per byte", *result.terms.domains, "shown")
    )
    table = Table(
        Column("entrant", overflow="fold"), *figures, "", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for entrant in result.entrants:
        levels = (wording.figure(level.bpb, level.bpb_ci) for level in (entrant, *entrant.domains.values()))
        table.add_row(
            Text(printable(entrant.name)), *levels, wording.amount(entrant.shown), standing(entrant)
        )
    console = Console()
    (console if console.is_terminal else Console(width=PIPE_WIDTH)).print(table, "")
