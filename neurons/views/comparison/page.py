"""A comparison's result as one HTML page, with no script and nothing from elsewhere."""

import math
from collections.abc import Sequence

from neurons.report.comparison import Comparison, Gap, telling_pairs
from neurons.views.comparison import wording
from neurons.views.comparison.terminal import standing
from neurons.views.prose import templates


class Axis:
    """The scale of one pair's plot. It holds every interval, and the margin on both sides of zero."""

    def __init__(self, gaps: Sequence[Gap], margin: float) -> None:
        ends = [(gap.gap or 0) + side * (gap.gap_ci or 0) for gap in gaps for side in (-1, 1)]
        low, high = min(*ends, -margin), max(*ends, margin)
        room = 0.08 * (high - low)
        self._low, self._high = low - room, high + room
        power = 10 ** math.floor(math.log10((self._high - self._low) / 4))
        step = next(m * power for m in (1, 2, 5, 10) if 4 * m * power >= self._high - self._low)
        self.ticks = [n * step for n in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]

    def at(self, value: float) -> str:
        return self.length(value - self._low)

    def length(self, size: float) -> str:
        return f"{100 * size / (self._high - self._low):.3f}%"


def comparison_page(result: Comparison) -> str:
    plots = []
    for pair in telling_pairs(result):
        gaps = [("Overall", pair), *pair.domains.items()]
        if drawn := [(name, gap) for name, gap in gaps if gap.gap is not None]:
            plots.append((pair, drawn, Axis([gap for _, gap in drawn], result.margin)))
    template = templates("neurons.views.comparison").get_template("comparison.html")
    return template.render(result=result, terms=result.terms, plots=plots, words=wording, standing=standing)
