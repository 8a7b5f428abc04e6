"""logitnet usage."""

import json
import time
from typing import Any

from neurons.config.common import JsonFlag
from protocol.storage import home
from utils.log import duration, printable
from utils.settings import Command

USAGE_FORMAT = 1
COLUMNS = {
    "calls": "calls",
    "bytes": "scored",
    "quota_left": "quota left",
    "receipts": "receipts",
    "topk_predictions": "top-k",
    "generated_tokens": "generated",
}


class Usage(Command):
    """Show what each caller has taken from the servers of this home."""

    as_json: JsonFlag = False
    """Print JSON."""

    def run(self) -> None:
        from protocol.rpc.account import FILE, read_usage

        accounts = {path.parent.name: read_usage(path) for path in sorted(home().glob(f"servers/*/{FILE}"))}
        if self.as_json:
            callers = [caller | {"server": server} for server in accounts for caller in accounts[server]]
            print(json.dumps({"format": USAGE_FORMAT, "callers": callers}, indent=2))
        else:
            tables = [_table(server, callers) for server, callers in accounts.items() if callers]
            print("\n\n".join(tables) or f"No server of {home()} has been called.")


def _table(server: str, callers: list[dict[str, Any]]) -> str:
    rows = [["caller", *COLUMNS.values(), "last call"]]
    for caller in callers:
        counts = ["-" if caller[key] is None else f"{caller[key]:,}" for key in COLUMNS]
        rows.append([caller["hotkey"], *counts, f"{duration(time.time() - caller['last_call'])} ago"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    return "\n".join([f"{printable(callers[0]['model'])}, hotkey {server}", *lines])
