"""Where each validator keeps its files, and reading its latest report."""

import json
from pathlib import Path
from typing import Any

from neurons.config.common import Wallet
from neurons.wallet import hotkey_folder
from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.storage import home

REPORT_FILE = "report.json"
REPORT_FORMAT = 1


def state_folder(hotkey: str) -> Path:
    return home() / "validators" / hotkey


def find_folder(wallet: Wallet) -> Path:
    """That of the validator which the flags name, or else of the one that reported last."""
    pattern = Hotkey.load(hotkey_folder(wallet) / wallet.hotkey).address if wallet.hotkey else "*"
    reports = list(home().glob(f"validators/{pattern}/{REPORT_FILE}"))
    if not reports:
        who = f"hotkey {wallet.hotkey}" if wallet.hotkey else "any validator"
        raise InputError(
            f"{home()} holds no report from {who}. Run core_validator or logitnet localnet first."
        )
    return max(reports, key=lambda path: path.stat().st_mtime).parent


def read_report(folder: Path) -> dict[str, Any]:
    path = folder / REPORT_FILE
    try:
        report: dict[str, Any] = json.loads(path.read_bytes())
        if report["format"] > REPORT_FORMAT:
            raise InputError(f"{path} has format {report['format']}. Upgrade logitnet to read it.")
        if not {"step", "rule", "peers"} <= report.keys():
            raise KeyError
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. The validator's next step writes it again.") from None
    return report
