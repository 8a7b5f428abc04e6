"""The reference's own bits per byte, which every peer's figure has in common."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from neurons.scoring.averages import Drift, Ema, Estimate, per_byte

POOL_ALPHA = 0.01  # slower than a peer's average, so that the common term adds little noise


@dataclass
class ReferenceAverage:
    """The reference's running bits in one domain, over all peers' rows."""

    bits: Ema = field(default_factory=Ema)
    sizes: Ema = field(default_factory=Ema)
    scatter: Ema = field(default_factory=Ema)  # the variance of the bits, for each byte
    squared_sizes: float = 0.0  # the bytes, under the squares of their weights
    freedom: float = 0.0
    drift: Drift = field(default_factory=Drift)

    def add(self, bits: NDArray[np.float64], sizes: NDArray[np.int64]) -> None:
        step, size = per_byte(bits, sizes), int(sizes.sum())
        if self.scatter.mean is not None:
            self.drift.add(step, self.scatter.mean / size, self.estimate, POOL_ALPHA)
        self.bits.add(step.mean * size, POOL_ALPHA)
        self.sizes.add(size, POOL_ALPHA)
        self.scatter.add(step.variance * size, POOL_ALPHA)
        self.squared_sizes = (1 - POOL_ALPHA) ** 2 * self.squared_sizes + POOL_ALPHA**2 * size
        self.freedom = (1 - POOL_ALPHA) * self.freedom + step.freedom

    @property
    def estimate(self) -> Estimate:
        """It needs one step."""
        variance = (self.scatter.mean or 0.0) * self.squared_sizes / self.sizes.total**2
        return Estimate(self.bits.total / self.sizes.total, variance, self.freedom)

    @property
    def doubt(self) -> float:
        return self.drift.doubt(self.estimate)
