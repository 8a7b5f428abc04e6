"""The report's peers as CSV."""

import csv
import io
import re

from neurons.report.report import Report
from utils.log import printable

COLUMNS = (
    *("rank", "uid", "hotkey", "model", "status", "champion", "weight", "updates", "warmth", "bpb", "bpb_ci"),
    *("nLoss", "nvLoss", "sLoss", "vLoss", "nSyn", "nShap", "nShap!", "nTime", "streamTime", "detail"),
    *("gap", "gap_ci", "changed"),
)
DUEL_COLUMNS = ("state", "rows", "gap", "gap_ci")
DOMAIN_COLUMNS = ("bpb", "bpb_ci")
STANDOUT_COLUMNS = ("standout_rows", "recent_rows", "bpb_without_standouts")
# Where a spreadsheet may start a cell: some split at semicolons, whatever the quotes say.
_FORMULA = re.compile(r"""(^|;)(?=[ "]*[-=+@＝＋－＠])""")


def sheet(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    by_domain = [(domain, key) for domain in report.domains for key in DOMAIN_COLUMNS]
    more = [f"duel_{key}" for key in DUEL_COLUMNS] + [f"{key}:{domain}" for domain, key in by_domain]
    writer.writerow([*COLUMNS, *more, *STANDOUT_COLUMNS])
    for peer in report.peers:
        values = [peer.figure(name) for name in COLUMNS]
        values += [getattr(peer.duel, key) if peer.duel else None for key in DUEL_COLUMNS]
        values += [getattr(peer.domains[domain], key) for domain, key in by_domain]
        values += [peer.figure(name) for name in STANDOUT_COLUMNS]
        writer.writerow(map(_cell, values))
    return text.getvalue()


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
