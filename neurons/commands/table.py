"""logitnet table."""

import json

from neurons.config import validator
from neurons.config.common import JsonFlag, Wallet
from neurons.validator.saved import find_folder, read_report
from utils.settings import Command


class Table(Command):
    """Show the latest table of a running or stopped validator."""

    table: validator.Table
    wallet: Wallet
    as_json: JsonFlag = False
    """Print the JSON report."""

    def run(self) -> None:
        from neurons.validator.table import print_table

        report = read_report(find_folder(self.wallet))
        if self.as_json:
            print(json.dumps(report, indent=2))
        else:
            print_table(report, self.table.columns == "all")
