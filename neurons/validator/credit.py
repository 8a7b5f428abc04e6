"""From losses to worth: value, synergy, the champion, and weights."""

import math
from collections.abc import Mapping

LEAST_LOSS = 1.69
CHAMPION_MARGIN = 0.01


def value(loss: float) -> float:
    """The square root of the parameters that Kaplan et al. (2020) find this loss to need."""
    return math.sqrt(8.8e13 * max(loss, LEAST_LOSS) ** (-1 / 0.076))


def synergy(first: float, second: float, mixed: float) -> float:
    """What each of two peers gets when their averaged prediction has loss `mixed`."""
    return max(0.0, value(mixed) - value(min(first, second))) / 2


def choose_champion(
    holder: str | None, holder_bpb: float | None, upper_bounds: Mapping[str, float]
) -> str | None:
    """`upper_bounds` is bpb + bpb_ci of each eligible peer; `holder_bpb` is None for a vacancy."""
    best = min(upper_bounds, key=upper_bounds.__getitem__, default=None)
    if holder_bpb is None or (best and upper_bounds[best] < (1 - CHAMPION_MARGIN) * holder_bpb):
        return best
    return holder


def normalise(scores: Mapping[str, float]) -> dict[str, float]:
    """Shares that add up to 1, or zeros if nobody has earned anything."""
    total = sum(scores.values())
    return {hotkey: score / total if total else 0.0 for hotkey, score in scores.items()}


def blend(
    titles: Mapping[str, float], values: Mapping[str, float], champion_share: float
) -> dict[str, float]:
    by_title, by_value = normalise(titles), normalise(values)
    return normalise(
        {key: champion_share * by_title[key] + (1 - champion_share) * by_value[key] for key in values}
    )
