"""The paired test of comparisons and duels, by intervals that hold at every row, so one may stop at will.

They are the asymptotic confidence sequences of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_ROWS = 64  # rows have heavy tails, so an interval over fewer decides nothing
VERDICT_ROWS = 128  # for a comparison, unless it has had all of the text
LEVEL_ROWS = 256  # fewer could miss a difference that shows on few rows
LEAST_DOMAIN_ROWS = 16  # for a domain's variance to be trusted in the overall interval
MOST_ROWS = 10**7  # beyond this, more text is no way to settle a gap
TIGHTEST_ROWS = 256  # where the sequence is made narrowest
LONGEST_MATCH_SHARE = (
    0.25  # of a model's bits, the most that such a cut is taken to cost; SmolLM2's code, 22%
)

Verdict = Literal["better", "worse", "level", "undecided"]
GateVerdict = Literal["pass", "fail", "undecided"]


@dataclass
class RatioSums:
    """Running sums over rows, from which bits per byte and its variance follow."""

    rows: int = 0
    bits: float = 0.0
    sizes: float = 0.0
    bits_squared: float = 0.0
    products: float = 0.0
    sizes_squared: float = 0.0

    def add(self, bits: NDArray[np.float64], sizes: NDArray[np.int64]) -> None:
        """Each row's bits, or a difference in them, and its bytes."""
        self.rows += len(sizes)
        self.bits += float(bits.sum())
        self.sizes += float(sizes.sum())
        self.bits_squared += float((bits * bits).sum())
        self.products += float((bits * sizes).sum())
        self.sizes_squared += float((sizes * sizes).sum())

    @property
    def is_measured(self) -> bool:
        return self.rows >= 2

    @property
    def ratio(self) -> float:
        return self.bits / self.sizes

    @property
    def variance(self) -> float:
        """Of `ratio`. It needs two rows."""
        residuals = self.bits_squared - 2 * self.ratio * self.products + self.ratio**2 * self.sizes_squared
        return max(0.0, residuals) / self.sizes**2 * self.rows / (self.rows - 1)


@dataclass(frozen=True)
class Stratified:
    """A ratio from strata, the oddest first, each of which counts by its share of the bytes."""

    strata: Sequence[RatioSums]
    shares: Sequence[float]
    pool_rows: int | None = None  # that the shares were taken from, where those were not all of the text

    @property
    def rows(self) -> int:
        return sum(stratum.rows for stratum in self.strata)

    @property
    def is_measured(self) -> bool:
        return all(stratum.is_measured for stratum in self.strata)

    @property
    def ratio(self) -> float:
        return sum(share * stratum.ratio for share, stratum in zip(self.shares, self.strata, strict=True))

    @property
    def variance(self) -> float:
        """Each stratum allows for one unseen row of its neighbour's kind, and a pool for its own luck."""
        ratios, mean, total = [stratum.ratio for stratum in self.strata], self.ratio, 0.0
        for at, (share, stratum) in enumerate(zip(self.shares, self.strata, strict=True)):
            far = max(abs(ratios[at] - other) for other in ratios[max(0, at - 1) : at + 2])
            total += share**2 * (stratum.variance + (far / stratum.rows) ** 2)
            total += share * (ratios[at] - mean) ** 2 / (self.pool_rows or math.inf)
        return total


class AnswerSums(RatioSums):
    """Of questions, each of size 1. Its scatter is at least that of one exception each way."""

    @property
    def variance(self) -> float:
        return max(super().variance, 2 / self.rows**2)


class Interval(NamedTuple):
    value: float
    width: float  # on each side
    rows: int

    @property
    def low(self) -> float:
        return self.value - self.width

    @property
    def high(self) -> float:
        return self.value + self.width


def interval(domains: Iterable[RatioSums | Stratified], alpha: float) -> Interval | None:
    """The plain mean of the domains' ratios, missed at any look with chance `alpha`.

    None until every domain has two rows.
    """
    strata = list(domains)
    if not strata or not all(sums.is_measured for sums in strata):
        return None
    rows = sum(sums.rows for sums in strata)
    error = math.sqrt(sum(sums.variance for sums in strata)) / len(strata)
    return Interval(
        sum(sums.ratio for sums in strata) / len(strata), error * standard_errors(rows, alpha), rows
    )


def standard_errors(rows: int, alpha: float) -> float:
    """How many standard errors the sequence reaches on each side, after this many rows."""
    scaled = rows * (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / TIGHTEST_ROWS
    return math.sqrt(2 * (scaled + 1) / scaled * math.log(math.sqrt(scaled + 1) / alpha))


def widening(rows: int) -> float:
    """The sequence is asymptotic. Unwidened, it misses too often on its first hundred skewed rows."""
    return 1 + 8 / rows


def estimate(domains: Iterable[RatioSums | Stratified], alpha: float) -> Interval | None:
    found = interval(domains, alpha)
    return found and found._replace(width=found.width * widening(found.rows))


def verdict(gap: Interval, margin: float, first_doubt: float = 0, second_doubt: float = 0) -> Verdict:
    """Of the first of two, where `gap` is the second's bits per byte less the first's.

    Each may truly take as much as its doubt less than it was charged.
    """
    if gap.rows >= LEAST_ROWS and gap.low > second_doubt and gap.value >= margin + second_doubt:
        return "better"
    if gap.rows >= LEAST_ROWS and gap.high < -first_doubt and gap.value <= -margin - first_doubt:
        return "worse"
    within = gap.low - second_doubt > -margin and gap.high + first_doubt < margin
    return "level" if gap.rows >= LEVEL_ROWS and within else "undecided"


def gate(gap: Interval, margin: float, baseline_doubt: float, candidate_doubt: float) -> GateVerdict:
    """Whether a candidate is worse than its baseline by under the margin, where `gap` is by how much."""
    if gap.high + baseline_doubt < margin:
        return "pass"
    return "fail" if gap.low - candidate_doubt > margin else "undecided"


def rows_needed(found: Interval, target: float, least: int, alpha: float) -> int | None:
    """The rows at which an interval would have narrowed to `target`; None if no text would do."""

    def reach(rows: int) -> float:
        return widening(rows) * standard_errors(rows, alpha) / math.sqrt(rows)

    needed = max(least, found.rows + 1)
    while found.width * reach(needed) / reach(found.rows) >= target:
        if (needed := math.ceil(1.05 * needed)) > MOST_ROWS:
            return None
    return needed


def is_in_doubt(gap: Interval, margin: float, first_doubt: float, second_doubt: float) -> bool:
    """Whether the whole interval lies where those doubts leave no verdict."""
    inside = -margin - first_doubt < gap.low and gap.high < margin + second_doubt
    return gap.rows >= LEVEL_ROWS and inside and first_doubt + second_doubt > 0


def stands_out(bits: NDArray[np.float64], usual: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which of a model's [rows] it predicts far better than its others suggest, as if it had seen them.

    `usual` [rows] is what others pay. Skill in another language looks the same, so this decides nothing.
    """
    ratios = bits / usual.clip(min=1e-6)
    return np.asarray(ratios < np.median(ratios) / 2)
