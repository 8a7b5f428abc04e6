"""Is this running server sound? Reachability, signature and clock, and then one validator step."""

from neurons.check.findings import Findings
from neurons.check.trial import FORWARD, STREAM, Trial, draw_challenge
from neurons.config.caller import require_pinned
from neurons.config.validator import StepSettings
from neurons.scoring.outcome import Failure
from neurons.views.remedies import remedy
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, QueryError
from protocol.identity import Hotkey
from protocol.rpc.auth import MAX_CLOCK_SKEW_SECONDS
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.synapse import OFFERS

DHT_SKEW_SECONDS = 3


async def check_address(
    server: Endpoint,
    hotkey: Hotkey,
    network: str | None,
    settings: StepSettings,
    device: str,
    findings: Findings,
) -> None:
    """With no `network`, the server's own is taken."""
    try:
        async with Dendrite(hotkey, timeout=settings.dendrite.timeout).connect(server) as connection:
            _greeting(connection, network, findings)
    except QueryError as error:
        # Silence before the greeting is a firewall or another program, not a slow model.
        named = error.kind in (FailureKind.UNAUTHENTICATED, FailureKind.VERSION)
        meaning, fix = remedy(Failure.of(error).kind if named else FailureKind.UNREACHABLE)
        name = "Signature" if error.kind is FailureKind.UNAUTHENTICATED else "Reachable"
        findings.add(name, f"the server {meaning} ({error.detail})", problem=fix)
        return
    if findings.count("problem"):
        return
    if private := bool(settings.dataset.path or settings.dataset.domains):
        require_pinned(server, connection.hotkey)
    challenge, endpoint = (
        await draw_challenge(settings, spends=private),
        Endpoint(server.address, connection.hotkey),
    )
    trial = Trial(settings, challenge, findings, endpoint, hotkey, connection.network, device)
    for offer, name, ask in [("topk", FORWARD, trial.forward), ("score", STREAM, trial.stream)]:
        failure = await ask() if offer in connection.offers else None
        if failure and failure.kind == FailureKind.DENIED:
            fix = (
                "That is usual beyond loopback. To score it, name a key that it answers with --wallet.hotkey."
            )
            findings.add("Queries", f"not scored: {failure.detail}", warning=fix)
            return
        trial.fail(name, failure)


def _greeting(connection: Connection, network: str | None, findings: Findings) -> None:
    offset, offers = connection.clock_offset, [offer for offer in OFFERS if offer in connection.offers]
    findings.figures |= {
        "model": connection.model,
        "hotkey": connection.hotkey,
        "network": connection.network,
        "offers": offers,
        "tls": connection.encrypted,
        "clock_offset": offset,
    }
    findings.add(
        "Reachable",
        f"{'over TLS' if connection.encrypted else 'without TLS'}; it declares {connection.model}",
    )
    unranked = "No comparison can take it, nor the `stream` rule. Add `score` to --neuron.offer."
    findings.add("Offers", ", ".join(offers) or "nothing", warning=None if "score" in offers else unranked)
    findings.add("Signature", f"valid, by {connection.hotkey}")
    findings.add(
        "Network",
        connection.network,
        problem=f"The charter is that of {network}. Give the server the same --network.charter."
        if network not in (None, connection.network)
        else None,
    )
    fix = "Set both clocks by NTP: queries allow {} s between them, and the DHT {} s."
    fix = fix.format(MAX_CLOCK_SKEW_SECONDS, DHT_SKEW_SECONDS)
    findings.add(
        "Clock",
        f"{abs(offset):.1f} s {'ahead of' if offset > 0 else 'behind'} this machine's",
        warning=fix if abs(offset) > DHT_SKEW_SECONDS else None,
        problem=fix if abs(offset) > MAX_CLOCK_SKEW_SECONDS else None,
    )
