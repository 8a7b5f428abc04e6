"""One validator step against one server, by the validator's own examiner and scoreboard."""

import dataclasses

from neurons.check.findings import Findings
from neurons.config.common import Compute
from neurons.config.validator import StepSettings
from neurons.sampling.sampler import Sampler
from neurons.sampling.supply import Finished, OutOfText
from neurons.scoring.examiner import Challenge, Examiner, deal_challenges
from neurons.scoring.outcome import Failure, Outcome, Synapses
from neurons.scoring.reference import Reference, load_reference
from neurons.validator.stream_board import StreamBoard
from neurons.views.remedies import remedy
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, InputError
from protocol.identity import Hotkey
from protocol.rpc.dendrite import Dendrite

PATIENCE = 5  # times the timeout, so that a slow server learns by how much it is late
TIGHT = 0.5  # of the timeout; two validators may ask at once
FAR_WORSE = 1.25  # times the reference's bits; good models can be a little over on text that suits it
FORWARD = "TextCausalLM, Next"
STREAM = "TextCausalLMStream"


async def draw_challenge(settings: StepSettings, *, spends: bool) -> Challenge:
    """Unless they are spent, the same rows every time, so that two checks can be compared."""
    dataset = (
        settings.dataset
        if spends
        else settings.dataset.model_copy(update={"seed": settings.dataset.seed or 0})
    )
    with Sampler(dataset, spends=spends, reuse=dataset.reuse or not spends) as sampler:
        try:
            return (await deal_challenges(sampler, settings, [Synapses(forward=True, stream=True)]))[0]
        except (OutOfText, Finished):
            raise InputError(
                "too little unsent text is left for a check. Give more, or add --dataset.reuse."
            ) from None


@dataclasses.dataclass(frozen=True)
class Trial:
    settings: StepSettings
    challenge: Challenge
    findings: Findings
    endpoint: Endpoint
    hotkey: Hotkey
    network: str
    device: str  # of the reference

    async def forward(self) -> Failure | None:
        outcome = await self._examine(None, dataclasses.replace(self.challenge, rows=[]))
        if score := outcome.forward:
            self._time(FORWARD, "nTime", score.seconds, self.settings.dendrite.timeout)
            self.findings.figures |= score.losses
            losses = ", ".join(f"{name} {value:.2f}" for name, value in sorted(score.losses.items()))
            self.findings.add("Losses", f"{losses}, in nats")
        return outcome.forward_failure

    async def stream(self) -> Failure | None:
        outcome = await self._examine(
            load_reference(self.settings.stream.reference, Compute(device=self.device)),
            dataclasses.replace(self.challenge, query=None),
        )
        if outcome.stream and not outcome.stream_failure:
            self._time(STREAM, "streamTime", outcome.stream.seconds, self.settings.stream.timeout)
            self._judge(outcome)
        return outcome.stream_failure

    def fail(self, name: str, failure: Failure | None) -> None:
        if failure:
            meaning, fix = remedy(failure.kind)
            self.findings.add(name, f"the server {meaning} ({failure.kind}: {failure.detail})", problem=fix)

    async def _examine(self, reference: Reference | None, challenge: Challenge) -> Outcome:
        settings = self.settings
        dendrite = Dendrite(self.hotkey, network=self.network, timeout=PATIENCE * settings.dendrite.timeout)
        examiner = Examiner(dendrite, reference, PATIENCE * settings.stream.timeout)
        try:
            return await examiner.examine(self.endpoint, challenge)
        finally:
            await examiner.close()

    def _time(self, name: str, key: str, seconds: float, timeout: float) -> None:
        self.findings.figures[key] = seconds
        fix = remedy(FailureKind.TIMEOUT)[1]
        self.findings.add(
            name,
            f"answered in {seconds:.1f} s of the {timeout:g} s allowed",
            warning=f"Two validators at once would time out. {fix}" if seconds > TIGHT * timeout else None,
            problem=fix if seconds > timeout else None,
        )

    def _judge(self, outcome: Outcome) -> None:
        board, stream = StreamBoard(), self.settings.stream
        board.update({"": outcome}, {""}, stream.suspect_ratio)
        standing, bpb, reference = board.peers[""], board.bpb(""), board.reference_bpb
        if standing.failure:
            meaning, fix = remedy(standing.failure.kind)
            self.findings.add("Bits per byte", f"the server {meaning}", warning=fix)
            return
        interval = standing.excess.interval
        assert bpb is not None and interval is not None and reference is not None
        self.findings.figures |= {"bpb": bpb, "bpb_ci": interval, "reference_bpb": reference}
        worse = "It predicts far worse than that small model, so it will earn little. Serve a better one."
        self.findings.add(
            "Bits per byte",
            f"{bpb:.3f} ± {interval:.3f}; the reference, {stream.reference}, takes {reference:.3f}",
            warning=worse if bpb - interval > FAR_WORSE * reference else None,
        )
        self._domains(board)

    def _domains(self, board: StreamBoard) -> None:
        domains = self.findings.figures["domains"] = {}
        for name in filter(None, board.pools):
            bpb, interval = board.figures("", [name])
            domains[name] = {"bpb": bpb, "bpb_ci": interval}
            reference = board.pools[name].estimate.mean
            self.findings.add(
                f"In {name}", f"{bpb:.3f} ± {interval:.3f}; the reference takes {reference:.3f}"
            )
