"""logitnet explain."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from loguru import logger
from pydantic import PositiveInt

from neurons.config.common import JsonFlag, Logging
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.node.membership import visit
from neurons.report.folder import REPORT_FILE, read_report, state_folder
from neurons.report.report import Report
from neurons.views.prose import full_name, print_lines
from protocol.errors import InputError
from utils.log import duration
from utils.settings import Command

if TYPE_CHECKING:
    from neurons.views.explanation import Explanation, Opinion
    from neurons.views.reasons import Reason

EXPLAIN_FORMAT = 1


class Explain(Command):
    """Say why a server has the weight that it has, with the costliest cause first."""

    positionals: ClassVar = {"PEER": "peer"}

    peer: str
    """A UID, a hotkey or its first letters, or a model's name or the end of it."""
    validators: PositiveInt = 3
    """Give the reasons of this many validators, those with the most stake."""
    as_json: JsonFlag = False
    """Print JSON."""
    registry: RegistrySettings
    network: NetworkSettings
    logging: Logging

    def run(self) -> None:
        from neurons.views.explanation import explain

        with visit(self.registry, self.network) as membership:
            metagraph = membership.metagraph()
        found = explain(self.peer, metagraph, list(_reports(membership.id)), self.validators)
        if self.as_json:
            print(json.dumps(report(found), indent=2))
        else:
            print_lines(lines(found))


def _reports(network: str) -> Iterator[Report]:
    """Those of this machine's validators."""
    for folder in sorted(state_folder("").glob(f"*/{REPORT_FILE}")):
        try:
            if (found := read_report(folder.parent)).network == network:
                yield found
        except InputError as error:
            logger.warning(str(error))


def report(found: "Explanation") -> dict[str, Any]:
    def plain(reasons: list["Reason"]) -> list[dict[str, str]]:
        return [{"cause": reason.cause, "text": reason.text} for reason in reasons]

    def flat(opinion: "Opinion") -> dict[str, Any]:
        fields = vars(opinion) | vars(opinion.figures) | {"reasons": plain(opinion.reasons)}
        del fields["figures"]
        return fields

    return {
        "format": EXPLAIN_FORMAT,
        **dataclasses.asdict(found.peer),
        "incentive": found.incentive,
        "cause": found.cause,
        "network": plain(found.network),
        "validators": list(map(flat, found.opinions)),
    }


def lines(found: "Explanation") -> Iterator[tuple[str, str, str]]:
    network = [("", "", ""), *(("", reason.text, "") for reason in found.network)]
    yield "", f"UID {found.peer.uid} ({full_name(found.peer.model)}), hotkey {found.peer.hotkey}", "bold"
    if found.network_first:
        yield from network
    for opinion in found.opinions:
        stake = f" ({opinion.stake_share:.0%} of the stake)" if opinion.stake_share else ""
        step = "" if opinion.step is None else f" at step {opinion.step:,}"
        yield "", "", ""
        yield (
            "",
            f"Validator {opinion.validator[:6]}…{stake} gave it weight {opinion.weight:.3f}{step}, "
            f"{duration(opinion.age)} ago.",
            "bold",
        )
        for number, reason in enumerate(opinion.reasons, 1):
            yield f"  {number}. ", reason.text, ""
        for heading, text in opinion.figures.lines():
            yield f"  {heading}: ", text, ""
        if opinion.detail:
            yield "  Latest failure: ", opinion.detail, "dim"
    if not found.network_first:
        yield from network
