"""Exponential moving averages, their error bars, and noticing when one no longer describes its subject."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
LIMIT = 5  # standard errors, for one step alone


@dataclass
class Ema:
    """A moving average. `total` starts at zero, and so must be earned; `mean` has that bias removed."""

    total: float = 0.0
    mass: float = 0.0

    def add(self, value: float, alpha: float = ALPHA) -> None:
        if not math.isfinite(value):
            raise ValueError(f"{value} must not enter a statistic")
        self.total += alpha * (value - self.total)
        self.mass += alpha * (1 - self.mass)

    @property
    def mean(self) -> float | None:
        return self.total / self.mass if self.mass else None


def greatest_mean(*averages: Ema) -> float:
    """Of those that have had a value; at least one has."""
    return max(average.mean for average in averages if average.mean is not None)


class Estimate(NamedTuple):
    """A figure with its sampling error."""

    mean: float
    variance: float
    freedom: float  # the degrees of freedom behind `variance`

    @property
    def interval(self) -> float:
        """The half-width of the 95% interval."""
        return student_quantile(self.freedom) * math.sqrt(self.variance)


def per_byte(amounts: NDArray[np.float64], sizes: NDArray[np.int64]) -> Estimate:
    """[rows] amounts over [rows] bytes, of two rows or more."""
    rows, size = len(sizes), float(sizes.sum())
    rate = float(amounts.sum()) / size
    residuals = amounts - rate * sizes
    return Estimate(rate, float(residuals @ residuals) / size**2 * rows / (rows - 1), rows - 1)


def plain_mean(parts: Sequence[Estimate]) -> Estimate:
    """Of independent estimates, such as those of the domains."""
    if len(parts) == 1:
        return parts[0]
    means, variances, freedoms = zip(*parts, strict=True)
    return Estimate(sum(means) / len(parts), sum(variances) / len(parts) ** 2, sum(freedoms))


def squared_weights(mass: float, alpha: float = ALPHA) -> float:
    """The sum of the squared weights in the total of an average that has this mass."""
    return mass * (2 - mass) * alpha / (2 - alpha)


@dataclass
class Rate(Ema):
    """A running amount per byte, with the variance that its rows imply."""

    variance: float = 0.0  # of `total`
    freedom: float = 0.0

    def add_step(self, step: Estimate) -> None:
        self.add(step.mean)
        self.variance = (1 - ALPHA) ** 2 * self.variance + ALPHA**2 * step.variance
        self.freedom = (1 - ALPHA) * self.freedom + step.freedom

    @property
    def estimate(self) -> Estimate:
        """It needs one step."""
        return Estimate(self.total / self.mass, self.variance / self.mass**2, self.freedom)

    @property
    def step_variance(self) -> float:
        """The running variance of a single step."""
        return self.variance / squared_weights(self.mass)


def student_quantile(freedom: float) -> float:
    """Student's t at 97.5%, by the Cornish-Fisher series: within 1% from two degrees of freedom."""
    x = 1 / max(freedom, 1)
    return 1.95996 + x * (2.37227 + x * (2.82250 + x * (2.55585 + x * 1.58953)))


SLACK = 1.5  # what steps in a row exceed this by adds up (Page's CUSUM)
LEAST_FREEDOM = 20  # a variance from fewer rows is too rough to test with
LEAST_ERROR = 1e-3  # bits per byte; the reference's twin has no error of its own


@dataclass
class Drift:
    """A watch on one average. It resets nothing: a reset could be forced, to keep a lucky start."""

    above: float = 0.0
    below: float = 0.0
    since: Ema | None = None  # the steps since a change, until the average has caught up with them

    def add(self, step: Estimate, usual_variance: float, level: Estimate, alpha: float = ALPHA) -> None:
        """Test a step against the average as it was before."""
        if self.since is None and level.freedom + step.freedom >= LEAST_FREEDOM:
            # The step's own variance keeps one odd row from passing for a change.
            variance = max(step.variance, usual_variance) + level.variance + LEAST_ERROR**2
            surprise = (step.mean - level.mean) / math.sqrt(variance)
            self.above = max(0.0, self.above + surprise - SLACK)
            self.below = max(0.0, self.below - surprise - SLACK)
            if max(self.above, self.below) > LIMIT - SLACK:
                self.above, self.below, self.since = 0.0, 0.0, Ema()
        if self.since is not None:
            self.since.add(step.mean, alpha)
            if self.lag(level) < max(level.interval, LEAST_ERROR):
                self.since = None

    def lag(self, level: Estimate) -> float:
        """About how far the average still has to move."""
        return 0.0 if self.since is None else abs((self.since.mean or 0.0) - level.mean)

    def doubt(self, level: Estimate) -> float:
        """What to add to the interval of an average that mixes before and after; the lag is only rough."""
        return 2 * self.lag(level)
