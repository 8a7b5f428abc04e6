"""Simulated comparisons of two equal models, watched after every challenge up to the default limit."""

import numpy as np

from neurons.scoring.paired import LEAST_ROWS, RatioSums, estimate, verdict

ROWS, CHALLENGE, DEVIATION, MARGIN = 1_024, 16, 0.03, 0.002
# Each has a mean of 0 and a deviation of 1.
SHAPES = {
    "normal": lambda random: random.normal(size=ROWS),
    "exponential: skew 2, kurtosis 9": lambda random: random.exponential(size=ROWS) - 1,
    "gamma: skew 3.2, kurtosis 18": lambda random: (random.gamma(0.4, size=ROWS) - 0.4) / 0.4**0.5,
}


def watch(shape, runs, alpha=0.05):
    """The shares of runs in which the interval ever misses, and in which one is ever better or worse."""
    random, missed, called = np.random.default_rng(0), 0, 0
    for _ in range(runs):
        sizes = random.integers(672, 1_120, ROWS)
        bits, sums, looks = DEVIATION * SHAPES[shape](random) * sizes, RatioSums(), []
        for start in range(0, ROWS, CHALLENGE):
            sums.add(bits[start : start + CHALLENGE], sizes[start : start + CHALLENGE])
            if sums.rows >= LEAST_ROWS:
                looks.append(estimate([sums], alpha))
        missed += any(abs(look.value) > look.width for look in looks)
        called += any(verdict(look, MARGIN) in ("better", "worse") for look in looks)
    return missed / runs, called / runs
