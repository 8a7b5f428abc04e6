"""Running bits per byte from TextCausalLMStream, and the weights of the `stream` rule."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from neurons.config.validator import CHAMPION_MARGIN
from neurons.scoring import credit
from neurons.scoring.averages import Ema, plain_mean
from neurons.scoring.outcome import Outcome, StreamScore
from neurons.validator.reference_average import POOL_ALPHA, ReferenceAverage
from neurons.validator.standing import StreamStanding
from neurons.validator.title import Replay, Title

LEAST_INTERVAL = 1e-6  # rows that are all alike would give none
SUSPECT_BYTES = 256  # of a replay: by answering only a word or two, a champion could frame its challenger


@dataclass
class StreamBoard:
    reference: str = ""  # the model that levels are measured against
    peers: dict[str, StreamStanding] = field(default_factory=dict)
    title: Title = field(default_factory=Title)
    pools: dict[str, ReferenceAverage] = field(default_factory=dict)  # by domain
    pooled_bytes: Ema = field(default_factory=Ema)
    pooled_tokens: Ema = field(default_factory=Ema)

    @property
    def champion(self) -> str | None:
        return self.title.champion

    @property
    def reference_bpb(self) -> float | None:
        return plain_mean([pool.estimate for pool in self.pools.values()]).mean if self.pools else None

    @property
    def token_bytes(self) -> float | None:
        """The bytes in a standard token of the text."""
        return self.pooled_bytes.total / self.pooled_tokens.total if self.pooled_tokens.total else None

    def bpb(self, hotkey: str) -> float | None:
        peer = self.peers.get(hotkey)
        return peer.excess.mean + (self.reference_bpb or 0) if peer and peer.levels else None

    def figures(self, hotkey: str, domains: Collection[str]) -> tuple[float, float] | tuple[None, None]:
        """A peer's bpb in these domains, and its interval, with the error of the reference's mean in it."""
        peer = self.peers.get(hotkey)
        if not peer or not domains or any(name not in peer.levels for name in domains):
            return None, None
        own = plain_mean([peer.levels[name].estimate for name in domains])
        common = plain_mean([self.pools[name].estimate for name in domains])
        doubt = peer.drift.doubt(peer.excess) + sum(self.pools[name].doubt for name in domains) / len(domains)
        return own.mean + common.mean, max(LEAST_INTERVAL, math.hypot(own.interval, common.interval) + doubt)

    def bpb_without_standouts(self, hotkey: str) -> float:
        """As if the rows that stand out were like its others. It needs a challenge."""
        figures = []
        for name, level in self.peers[hotkey].levels.items():
            reference, recent = self.pools[name].estimate.mean, level.recent
            figures.append(
                reference * recent.usual_ratio if recent.standouts else reference + level.estimate.mean
            )
        return sum(figures) / len(figures)

    def use_reference(self, name: str) -> bool:
        """True if that restarted the running bits, which mean nothing against another model."""
        changed, self.reference = self.reference not in ("", name), name
        if changed:
            self.restart_levels()
            self.title = Title()
        return changed

    def restart_levels(self) -> None:
        """Drop all that was measured on the text so far. The title and the peers' records stay."""
        self.pools, self.pooled_bytes, self.pooled_tokens = {}, Ema(), Ema()
        self.title.reigns = {}
        for peer in self.peers.values():
            peer.restart_levels()

    def update(
        self,
        outcomes: Mapping[str, Outcome],
        registered: Collection[str],
        suspect_ratio: float,
        replay: Replay | None = None,
        margin: float = CHAMPION_MARGIN,
        step: int = 0,
    ) -> None:
        self._pool([outcome.stream for outcome in outcomes.values() if outcome.stream])
        reference = self.reference_bpb or 0
        for hotkey, outcome in outcomes.items():
            peer = self.peers[hotkey] = self.peers.get(hotkey) or StreamStanding()
            score, failure, had_changed = outcome.stream, outcome.stream_failure, peer.changed
            if score:
                self._count(peer, score, outcome, reference, suspect_ratio)
            peer.add_result(failure, score.seconds if score else None)
            if hotkey == self.champion and not failure:
                self.title.reign.owed = max(0, self.title.reign.owed - 1)
            if peer.changed and not had_changed:
                self.title.reign.forget_results(hotkey)
        duel = self.title.duel
        if replay and duel and not self.peers[duel.champion].suspect:
            score = replay.outcome.stream
            if score and score.sizes.sum() >= SUSPECT_BYTES:
                _is_clean(self.peers[duel.challenger], float(score.total(1).sum()), score, suspect_ratio)
            self.title.fight(replay, self.peers, margin, step)
        self.title.settle(self.peers, registered, self.pools, margin, step)

    def _pool(self, scores: list[StreamScore]) -> None:
        if not scores:
            return
        for name in scores[0].domains:
            bits = np.concatenate([score.reference[score.domains[name]] for score in scores])
            sizes = np.concatenate([score.sizes[score.domains[name]] for score in scores])
            self.pools.setdefault(name, ReferenceAverage()).add(bits, sizes)
        self.pooled_bytes.add(sum(int(score.sizes.sum()) for score in scores), POOL_ALPHA)
        self.pooled_tokens.add(sum(score.standard_tokens for score in scores), POOL_ALPHA)

    @staticmethod
    def _count(
        peer: StreamStanding, score: StreamScore, outcome: Outcome, reference: float, suspect_ratio: float
    ) -> None:
        finished = not outcome.stream_failure
        bits = score.bits if finished else score.total(1 + peer.excess.mean / reference if peer.levels else 1)
        # One that is too good stays out, or it would flatter the many honest ones after it.
        if _is_clean(peer, float(bits.sum()), score, suspect_ratio):
            peer.add_challenge(bits, score, finished)
            if finished and outcome.answered:
                peer.add_rows(outcome.answered.rows, score)

    def contenders(self, registered: Collection[str], count: int) -> list[str]:
        """The champion, and the peers that could most plausibly be better."""
        levels = {
            hotkey: peer.excess
            for hotkey, peer in self.peers.items()
            if hotkey in registered and peer.answers and peer.dependable and not peer.failure
        }
        lower = {hotkey: level.mean - level.interval for hotkey, level in levels.items()}
        if self.champion and self.champion in registered:
            lower[self.champion] = -math.inf
        return sorted(lower, key=lower.__getitem__)[:count]

    def values(self) -> dict[str, float]:
        """N(L) at each peer's running loss, times its record."""
        reference, nats = self.reference_bpb or 0, math.log(2) * (self.token_bytes or 0)
        worth = {
            hotkey: credit.value((peer.excess.mean + reference) * nats)
            for hotkey, peer in self.peers.items()
            if peer.levels
        }
        unmeasured = min(worth.values(), default=1.0)  # after a change of text, until it is asked
        return {
            hotkey: worth.get(hotkey, unmeasured) * peer.record.total for hotkey, peer in self.peers.items()
        }

    def weights(self, registered: Collection[str], champion_share: float) -> dict[str, float]:
        peers = {key: peer for key, peer in self.peers.items() if key in registered and not peer.suspect}
        values = self.values()
        return credit.blend(
            {hotkey: peer.title.total for hotkey, peer in peers.items()},
            {hotkey: values[hotkey] for hotkey in peers},
            champion_share if self.champion in peers else 0,
        )

    def forget(self, hotkeys: set[str]) -> None:
        self.peers = {key: peer for key, peer in self.peers.items() if key not in hotkeys}
        self.title.forget(hotkeys)


def _is_clean(peer: StreamStanding, bits: float, score: StreamScore, suspect_ratio: float) -> bool:
    """False, and the peer is marked, if these bits are too few to be true."""
    ratio = bits / float(score.reference.sum())
    if ratio < suspect_ratio:
        peer.mark_suspect(ratio)
    return ratio >= suspect_ratio
