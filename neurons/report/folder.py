"""Where each validator keeps its files, reading its latest report, and whether it still runs."""

import time
from pathlib import Path

from neurons.config.common import Wallet
from neurons.report.report import FORMAT, Report
from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.network.metagraph import Snapshot
from protocol.storage import home

REPORT_FILE = "report.json"


def state_folder(hotkey: str) -> Path:
    return home() / "validators" / hotkey


def find_folder(wallet: Wallet) -> Path:
    """That of the validator which the flags name, or else of the one that reported last."""
    pattern = Hotkey.load(wallet.folder / wallet.hotkey).address if wallet.hotkey else "*"
    reports = list(home().glob(f"validators/{pattern}/{REPORT_FILE}"))
    if not reports:
        who = f"hotkey {wallet.hotkey}" if wallet.hotkey else "any validator"
        raise InputError(
            f"{home()} holds no report from {who}. Run core_validator or logitnet localnet first."
        )
    return max(reports, key=lambda path: path.stat().st_mtime).parent


def read_report(folder: Path) -> Report:
    return FORMAT.read(folder / REPORT_FILE, Report.model_validate)


def is_running(validator: str, network: Snapshot | None) -> bool:
    """Whether its heartbeat is on time. A record is renewed after a third of its life."""
    return any(
        (record.kind, record.hotkey) == ("validator", validator)
        and time.time() < (record.time + record.expires) / 2
        for record in (network.records if network else ())
    )
