"""Running bits per byte from TextCausalLMStream, the champion, and the weights of the `stream` rule."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from neurons.validator import credit
from neurons.validator.averages import Ema, Rate
from neurons.validator.code_length import StreamScore
from neurons.validator.outcome import SUSPECT, Failure, Outcome

CHAMPION_ANSWERS = 5
CHAMPION_FAILURES = 3
POOL_ALPHA = 0.01  # slower than a peer's average, so that the common term adds little noise


@dataclass
class StreamStanding:
    excess: Rate = field(default_factory=Rate)  # bits per byte, less the reference's on the same rows
    seconds: Ema = field(default_factory=Ema)
    value: Ema = field(default_factory=Ema)
    title: Ema = field(default_factory=Ema)
    answers: int = 0
    failures_running: int = 0
    failure: Failure | None = None

    @property
    def suspect(self) -> bool:
        return self.failure is not None and self.failure.kind == SUSPECT


@dataclass
class StreamBoard:
    reference: str = ""  # the model that `excess` is measured against
    peers: dict[str, StreamStanding] = field(default_factory=dict)
    champion: str | None = None
    pooled_bits: Ema = field(default_factory=Ema)  # the reference's, over all peers' rows
    pooled_bytes: Ema = field(default_factory=Ema)
    pooled_tokens: Ema = field(default_factory=Ema)

    @property
    def reference_bpb(self) -> float | None:
        return self.pooled_bits.total / self.pooled_bytes.total if self.pooled_bytes.total else None

    def bpb(self, hotkey: str) -> float | None:
        excess = self.peers[hotkey].excess.mean if hotkey in self.peers else None
        return None if excess is None or self.reference_bpb is None else excess + self.reference_bpb

    def loss(self, hotkey: str) -> float | None:
        """The peer's running loss in nats per standard token."""
        bpb = self.bpb(hotkey)
        return None if bpb is None else bpb * math.log(2) * self.pooled_bytes.total / self.pooled_tokens.total

    def use_reference(self, name: str) -> bool:
        """True if that restarted the running bits, which mean nothing against another model."""
        changed, self.reference = self.reference not in ("", name), name
        if changed:
            self.pooled_bits, self.pooled_bytes, self.pooled_tokens = Ema(), Ema(), Ema()
            self.champion = None
            for peer in self.peers.values():
                peer.excess, peer.answers = Rate(), 0
        return changed

    def update(
        self, outcomes: Mapping[str, Outcome], registered: Collection[str], suspect_ratio: float
    ) -> None:
        if scores := [outcome.stream for outcome in outcomes.values() if outcome.stream]:
            self.pooled_bits.add(sum(float(score.reference.sum()) for score in scores), POOL_ALPHA)
            self.pooled_bytes.add(sum(int(score.sizes.sum()) for score in scores), POOL_ALPHA)
            self.pooled_tokens.add(sum(score.standard_tokens for score in scores), POOL_ALPHA)
        for hotkey, outcome in outcomes.items():
            peer = self.peers.setdefault(hotkey, StreamStanding())
            suspicion = self._count(hotkey, outcome.stream, suspect_ratio) if outcome.stream else None
            peer.failure = suspicion or outcome.stream_failure
            if outcome.stream and not peer.failure:
                peer.answers += 1
                peer.failures_running = 0
                peer.seconds.add(outcome.stream.seconds)
                peer.value.add(credit.value(self.loss(hotkey) or 0))
            else:
                peer.failures_running += 1
                peer.value.add(0)
        self._crown(registered)

    def _count(self, hotkey: str, score: StreamScore, suspect_ratio: float) -> Failure | None:
        """Add a challenge to the peer's running bits, unless it is too good to be true."""
        bpb, reference = self.bpb(hotkey), self.reference_bpb
        bits = score.total(bpb / reference if bpb and reference else 1)
        if (ratio := bits.sum() / score.reference.sum()) < suspect_ratio:
            # Kept out, or one looked-up challenge would flatter the many honest ones after it.
            return Failure(
                SUSPECT,
                f"took {ratio:.0%} of the reference's bits, so it has very likely seen this text. "
                "Give --dataset.path private text",
            )
        self.peers[hotkey].excess.add_rows(bits - score.reference, score.sizes)
        return None

    def _bounds(self, registered: Collection[str], sign: int, answers: int) -> dict[str, float]:
        """bpb ± bpb_ci of the peers that answered last time, and that often in all."""
        return {
            hotkey: bpb + sign * (peer.excess.interval or 0)
            for hotkey, peer in self.peers.items()
            if hotkey in registered
            and not peer.failure
            and peer.answers >= answers
            and (bpb := self.bpb(hotkey)) is not None
        }

    def _crown(self, registered: Collection[str]) -> None:
        holder, holder_bpb = self.champion, None
        if holder and holder in registered:
            peer = self.peers[holder]
            if peer.failures_running < CHAMPION_FAILURES and not peer.suspect:
                holder_bpb = self.bpb(holder)
        self.champion = credit.choose_champion(
            holder, holder_bpb, self._bounds(registered, 1, CHAMPION_ANSWERS)
        )
        for hotkey, peer in self.peers.items():
            peer.title.add(float(hotkey == self.champion))

    def contenders(self, registered: Collection[str], count: int) -> list[str]:
        """The champion, and the peers that could most plausibly be better."""
        lower = self._bounds(registered, -1, 1)
        if self.champion and self.champion in registered:
            lower[self.champion] = -math.inf
        return sorted(lower, key=lower.__getitem__)[:count]

    def weights(self, registered: Collection[str], champion_share: float) -> dict[str, float]:
        peers = {key: peer for key, peer in self.peers.items() if key in registered and not peer.suspect}
        return credit.blend(
            {hotkey: peer.title.total for hotkey, peer in peers.items()},
            {hotkey: peer.value.total for hotkey, peer in peers.items()},
            champion_share if self.champion in peers else 0,
        )

    def forget(self, hotkeys: set[str]) -> None:
        self.peers = {key: peer for key, peer in self.peers.items() if key not in hotkeys}
        self.champion = None if self.champion in hotkeys else self.champion
