"""From losses to worth: value, synergy and weights."""

import math
from collections.abc import Mapping

LEAST_LOSS = 1.69


def value(loss: float) -> float:
    """The square root of the parameters that Kaplan et al. (2020) find this loss to need."""
    return math.sqrt(8.8e13 * max(loss, LEAST_LOSS) ** (-1 / 0.076))


def synergy(first: float, second: float, mixed: float) -> float:
    """What each of two peers gets when their averaged prediction has loss `mixed`."""
    return max(0.0, value(mixed) - value(min(first, second))) / 2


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
