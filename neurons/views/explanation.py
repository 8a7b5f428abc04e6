"""What the validators, the consensus between them and the network's own rules make of one peer."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from neurons.report.report import PeerReport, Report
from neurons.report.summary import Summary, SummaryError, decode, short_key, summarise
from neurons.views.duels import Names, duel_sentences, gap_source, side
from neurons.views.lookup import PeerIdentity, find_peer, known_peers
from neurons.views.prose import estimate, label
from neurons.views.reasons import Reason
from neurons.views.rules import VIEWS
from neurons.views.standouts import standout_text
from protocol.network.consensus import KAPPA
from protocol.network.metagraph import Metagraph, Neuron
from protocol.network.records import may_dial
from utils.log import duration, many

UNCLIPPED = 0.99  # a share of the weight that is too near the whole to speak of clipping

BACK = Reason(
    "away",
    "It was down, or cut off, when that step began, so it earned nothing. It is back now, and its scores "
    "count again from the next step.",
    0,
)


@dataclass(frozen=True)
class Figures:
    """What a validator has measured beside the weight. Its fields are keys of `explain --json`."""

    gap: float | None = None
    gap_ci: float | None = None
    gap_rows: int | None = None
    changed: bool = False
    domains: dict[str, dict[str, float | None]] = field(default_factory=dict)  # only a report has them
    duels: list[str] = field(default_factory=list)  # the open one, and the last few that the peer fought
    standout_rows: int | None = None
    standouts: str | None = None  # in words

    @classmethod
    def of(cls, summary: Summary | None, hotkey: str, names: Names, entry: PeerReport | None) -> "Figures":
        """`entry` is the peer's, if a report is at hand."""
        key = short_key(hotkey)
        if summary is None or key not in summary.standings:
            return cls()
        peer = entry or summary.standings[key]
        return cls(
            **peer.model_dump(include={"gap", "gap_ci", "gap_rows", "changed", "domains", "standout_rows"}),
            duels=duel_sentences(summary, names, key),
            standouts=standout_text(peer),
        )

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each is a heading and a text."""
        if self.gap is not None:
            size = f"{side(self.gap)} by {estimate(abs(self.gap), self.gap_ci)} bits per byte"
            doubt = "; it has changed, so that says little yet" if self.changed else ""
            yield "Against the champion", f"{size}{gap_source(self.gap_rows)}{doubt}"
        if self.domains:
            figures = [f"{name} {estimate(own['bpb'], own['bpb_ci'])}" for name, own in self.domains.items()]
            yield "Bits per byte by domain", ", ".join(figures)
        if self.standouts:
            yield "Rows that stand out", self.standouts
        for duel in self.duels:
            yield "Duel", duel


@dataclass(frozen=True)
class Opinion:
    """One validator's weight on the peer, and its reasons."""

    validator: str
    stake_share: float
    source: str  # "registry", or "report" for a validator on this machine
    age: float  # seconds
    step: int | None
    weight: float
    reasons: list[Reason]
    detail: str | None = None  # of the latest failure; only a report has it, and it is untrusted text
    figures: Figures = field(default_factory=Figures)


@dataclass(frozen=True)
class Explanation:
    peer: PeerIdentity
    incentive: float
    network: list[Reason]
    opinions: list[Opinion]  # the most stake first

    @property
    def network_first(self) -> bool:
        """Whether the network's rules cost the peer more than anything that the first validator found."""
        if not self.opinions:
            return True
        ours, theirs = self.network[0], self.opinions[0].reasons[0]
        # With no validator at work, waiting would not help a peer that an old report calls new.
        return (
            ours.kept < min(1, theirs.kept)
            or ours.kept < 0
            or (ours.cause, theirs.cause) == ("no weights", "new")
        )

    @property
    def cause(self) -> str:
        return (self.network if self.network_first else self.opinions[0].reasons)[0].cause


def explain(wanted: str, metagraph: Metagraph, reports: Sequence[Report], validators: int) -> Explanation:
    """A validator's report on this machine is newer than what it has published, and takes its place."""
    peers = known_peers(metagraph, reports)
    peer = find_peer(wanted, peers, metagraph)
    names = {short_key(other.hotkey): label(other.uid, other.model) for other in peers}
    own = {report.validator: report for report in reports}
    times = {key: record.time for key, record in metagraph.weights.items()}
    times |= {key: report.time for key, report in own.items()}
    stake = sum(map(metagraph.stake, metagraph.weights))
    server = next((server for server in metagraph.servers if server.hotkey == peer.hotkey), None)
    opinions = []
    for key in sorted(times, key=lambda key: (metagraph.stake(key), times[key]), reverse=True)[:validators]:
        share = metagraph.stake(key) / stake if key in metagraph.weights and stake else 0.0
        age = max(0.0, time.time() - times[key])
        report, summary = own.get(key), None
        try:
            summary = summarise(report) if report else decode(metagraph.weights[key].summary)
            found = validator_reasons(summary, peer.hotkey, names, server) or [_unlisted(server, age)]
        except SummaryError as error:
            found = [Reason("no summary", f"This validator gives no reasons: {error}.")]
        entry = report.peer(peer.hotkey) if report else None
        if report:
            source, weight = "report", entry.weight if entry else 0.0
        else:  # the weight that counts, not the one that the summary claims
            source = "registry"
            weight = sum(vote.weight for vote in metagraph.votes(peer.hotkey) if vote.validator == key)
        step, detail = summary.step if summary else None, entry.detail if entry else None
        figures = Figures.of(summary, peer.hotkey, names, entry)
        opinions.append(Opinion(key, share, source, age, step, weight, found, detail, figures))
    incentive = server.incentive if server else 0.0
    return Explanation(peer, incentive, list(network_reasons(peer.hotkey, metagraph)), opinions)


def validator_reasons(summary: Summary, hotkey: str, names: Names, server: Neuron | None) -> list[Reason]:
    """Empty for a peer that the summary does not know. `server` is the peer, if it is registered now."""
    if short_key(hotkey) in summary.standings:
        found = VIEWS[summary.rule].explainer(summary, hotkey, names).reasons()
        return [BACK if server and reason.cause == "gone" else reason for reason in found]
    if summary.omitted:
        text = (
            f"The summary had no room for {summary.omitted:,} peers last in rank, and it may be one of them."
        )
        return [Reason("omitted", text, 1)]
    return []


def _unlisted(server: Neuron | None, age: float) -> Reason:
    """Why a validator did not list the peer, `age` seconds ago."""
    if server is None:
        return Reason("gone", "It was not registered at that step, so it earned nothing.", 0)
    if server.age <= age:
        text = "It is new to this validator, which had not seen it by then. Weight starts at zero."
        return Reason("new", text, 0)
    text = (
        f"It first registered {duration(server.age)} ago, but was not there when that step began, so it "
        "earned nothing. Any scores that it had are kept, and count again from the next step. If this stays "
        "so, the validator's --neuron.allow leaves it out."
    )
    return Reason("away", text, 0)


def network_reasons(hotkey: str, metagraph: Metagraph) -> Iterator[Reason]:
    server = next((server for server in metagraph.servers if server.hotkey == hotkey), None)
    allow_private = metagraph.charter.allow_private if metagraph.charter else True
    if server and not may_dial(server.endpoint.address, allow_private=allow_private):
        text = "No validator here may dial its address. Announce a public one with --axon.external_ip."
        yield Reason("address", text, -1)
    if server is None:
        yield Reason("gone", "It is not registered now, so it has no incentive.")
    elif not metagraph.weights:
        text = (
            "No staked validator has published weights lately. One does so after its first step in which "
            "any server earns something; `logitnet check` tells whether this one would."
        )
        yield Reason("no weights", text)
    else:
        yield _consensus(server, metagraph)


def _consensus(server: Neuron, metagraph: Metagraph) -> Reason:
    votes, incentive = metagraph.votes(server.hotkey), server.incentive
    given = sum(vote.stake_share * vote.weight for vote in votes)
    left = sum(vote.stake_share * vote.clipped for vote in votes)
    result = (
        f"Its incentive is {incentive:.3f}, from the published weights of {many(len(votes), 'validator')}"
    )
    if left >= UNCLIPPED * given:
        return Reason("consensus", f"{result}; nothing is clipped.")
    kappa = metagraph.charter.kappa if metagraph.charter else KAPPA
    text = (
        f"The validators disagree. By stake they give it {given:.3f} on average, but a weight counts only up "
        f"to {max(vote.clipped for vote in votes):.3f}, the most that {kappa:.0%} of the stake supports. "
        f"That clips {1 - left / given:.0%} of it. {result}."
    )
    return Reason("clipped", text, left / given)
