"""How the report of each rule is shown."""

from dataclasses import dataclass

from neurons.config.validator import RuleName
from neurons.views.reasons import Explainer, NextExplainer, StreamExplainer


@dataclass(frozen=True)
class RuleView:
    loss: str  # these three are keys of a peer's report
    seconds: str
    interval: str | None
    loss_name: str
    columns: tuple[str, ...]  # the table's figures, after the weight
    explainer: type[Explainer]
    legend: str = ""
    synergy_note: str = ""


VIEWS: dict[RuleName, RuleView] = {
    "stream": RuleView(
        *("bpb", "streamTime", "bpb_ci", "Bits per byte"),
        columns=("bpb", "nLoss", "vLoss"),
        explainer=StreamExplainer,
        legend="≈ not yet told apart from the row above · bpb is bits per byte; lower is better",
        synergy_note="; it sets no weight under this rule",
    ),
    "next": RuleView(
        "nvLoss", "nTime", None, "nvLoss, in nats", ("nLoss", "nvLoss", "sLoss", "vLoss"), NextExplainer
    ),
}
