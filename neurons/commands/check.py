"""logitnet check."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from neurons.check.findings import Findings
from neurons.config.caller import CallerWallet, parse_server
from neurons.config.common import Compute, JsonFlag, Logging
from neurons.config.network import NetworkSettings
from neurons.config.validator import StepSettings
from neurons.views.prose import print_lines
from protocol.errors import InputError
from protocol.network.charter import Charter
from utils.log import many

CHECK_FORMAT = 1
STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}


class CheckedNeuron(Compute):
    model_name: Annotated[str, Field(min_length=1)] | None = None
    """A hub name or NAME@REVISION, a folder, an adapter, FILE.gguf, or FILE.py:Class."""


class Check(StepSettings):
    """Put a model, or a running server, through one validator step, and say what to fix.

    The exit code is 1 if there is a problem.
    """

    positionals: ClassVar = {"MODEL": "neuron.model_name"}

    address: str | None = None
    """Check the running server at this [HOTKEY@]HOST:PORT, in place of a model. It is sent some text."""
    as_json: JsonFlag = False
    """Print JSON."""
    neuron: CheckedNeuron
    wallet: CallerWallet
    network: NetworkSettings
    logging: Logging

    def run(self) -> int:
        if bool(self.address) == bool(self.neuron.model_name):
            raise InputError("give either a MODEL, such as gpt2, or --address HOST:PORT.")
        findings = Findings(figures={"model": self.neuron.model_name, "address": self.address})
        asyncio.run(self.examine(findings))
        verdict = next((level for level in ("problem", "warning") if findings.count(level)), "ok")
        if self.as_json:
            items = list(map(dataclasses.asdict, findings.items))
            report = {"format": CHECK_FORMAT, "verdict": verdict, **findings.figures, "findings": items}
            print(json.dumps(report, indent=2))
        else:
            print_lines(self._lines(findings, verdict))
        return int(verdict == "problem")

    async def examine(self, findings: Findings) -> None:
        self.require_acceptable()
        if self.address:
            from neurons.check.address import check_address

            network = Charter.load(self.network.charter).network if self.network.charter else None
            await check_address(
                parse_server(self.address), self.wallet.signer(), network, self, self.neuron.device, findings
            )
        elif self.neuron.model_name:
            from neurons.check.model import check_model

            await check_model(self.neuron.model_name, self.neuron, self, findings)

    def _lines(self, findings: Findings, verdict: str) -> Iterator[tuple[str, str, str]]:
        yield "", str(self.address or self.neuron.model_name), "bold"
        width = max(len(finding.name) for finding in findings.items)
        for finding in findings.items:
            lead = f"  {finding.level:<9}{finding.name:<{width}}  "
            yield lead, finding.text, STYLES[finding.level]
            if finding.fix:
                yield " " * len(lead), finding.fix, ""
        problems, warnings = findings.count("problem"), findings.count("warning")
        if problems:
            text = f"not ready: {many(problems, 'problem')} to fix."
        else:
            text = "ready" + (f", with {many(warnings, 'warning')}." if warnings else ".")
        yield "Verdict: ", text, f"bold {STYLES[verdict]}"
