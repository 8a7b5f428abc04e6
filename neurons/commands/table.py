"""logitnet table, and logitnet dashboard: a validator's report, once or live."""

import functools
import json
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from loguru import logger

from neurons.config import validator
from neurons.config.common import JsonFlag, Logging, UserPath, Wallet
from neurons.config.web import DashboardSettings
from neurons.node.registries import stored_snapshot
from neurons.report.folder import find_folder, is_running, read_report
from protocol.errors import InputError
from protocol.storage import write_atomic
from utils.log import duration
from utils.settings import Command

STDOUT = Path("-")


class Table(Command):
    """Show the latest table of a running or stopped validator."""

    table: validator.TableSettings
    wallet: Wallet
    as_json: JsonFlag = False
    """Print the JSON report."""
    html: UserPath | None = None
    """Write the dashboard to this file, as one page that stands alone. With no file, print it."""
    csv: UserPath | None = None
    """Write the peers to this file, as a sheet. With no file, print it."""

    @classmethod
    def parse(cls, argv: Sequence[str], prog: str = "logitnet", others: Iterable[str] = ()) -> Self:
        words = [
            f"{word}={STDOUT}" if word in ("--html", "--csv") and following.startswith("--") else word
            for word, following in zip(argv, [*argv[1:], "--"], strict=False)
        ]
        return super().parse(words, prog, others)

    def run(self) -> None:
        if self.as_json + [self.html, self.csv].count(STDOUT) > 1:
            raise InputError("only one of --json, --html and --csv can be printed. Give the others a file.")
        folder = find_folder(self.wallet)
        report = read_report(folder)
        if self.html:
            from neurons.report.history import History
            from neurons.views.dashboard.pages import ranking_page

            page = ranking_page(report, History(folder), stored_snapshot(report.network), alone=True)
            _write("--html", self.html, page)
        if self.csv:
            from neurons.views.sheet import sheet

            _write("--csv", self.csv, sheet(report))
        if self.as_json:
            print(json.dumps(report.as_json(), indent=2))
        elif not self.html and not self.csv:
            from neurons.views.table import print_table

            print_table(report, self.table.columns == "all")
            if not is_running(report.validator, stored_snapshot(report.network)):
                age = duration(max(0, time.time() - report.time))
                logger.warning(f"The validator is not running. That was its last step, {age} ago.")


def _write(flag: str, path: Path, text: str) -> None:
    try:
        if path == STDOUT:
            sys.stdout.buffer.write(text.encode())
        elif path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(text.encode())  # such as /dev/stdout, which a rename would replace
        else:
            write_atomic(path, text.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{flag}: cannot write {path}: {error.strerror}.") from None


class Dashboard(Command):
    """Serve the dashboard of a running or stopped validator."""

    dashboard: DashboardSettings
    wallet: Wallet
    logging: Logging

    def run(self) -> None:
        from neurons.views.dashboard.server import serve_dashboard

        # Cached, so that the page stays with one validator where several take turns to report.
        folder = functools.cache(lambda: find_folder(self.wallet))
        try:
            folder()
        except InputError as error:
            logger.warning(f"Waiting for a report: {error}")
        with serve_dashboard(self.dashboard, folder):
            while True:
                signal.pause()
