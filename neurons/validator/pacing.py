"""How long the text will last, and the pauses that make it last longer."""

from collections.abc import Mapping

from neurons.config.validator import FIRST_STEPS, SELDOM, ValidatorSettings
from neurons.sampling.rows import RowRequest
from neurons.sampling.sampler import Stock
from utils.log import duration, many

DAY_SECONDS = 86_400


def text_forecast(settings: ValidatorSettings, supplies: Mapping[str, Stock], servers: int) -> str:
    """In words. The smallest domain ends first, since rows are dealt evenly."""
    peers = min(servers, settings.nucleus.topk) or settings.nucleus.topk
    name = min(supplies, key=supplies.__getitem__)
    steps = _steps(settings, supplies[name].left * len(supplies), peers)
    text = f"The unsent text of domain {name}" if name else "The unsent text"
    lasts = f"{text} lasts about {many(steps, 'step')} of {many(peers, 'peer')}"
    seconds, days = settings.neuron.step_seconds, settings.dataset.days
    if days:
        pace = max(seconds, days * DAY_SECONDS / max(1, steps))
        return f"{lasts}. For --dataset.days {days:g}, that is a step every {duration(pace)}."
    at_pace = f", or {duration(steps * seconds)} at {seconds:g} s a step" if seconds else ""
    return f"{lasts}{at_pace}. --dataset.days N paces the steps so that it lasts N days."


def _steps(settings: ValidatorSettings, size: int, peers: int) -> int:
    request = RowRequest.for_step(settings, peers)
    stream = request.span_rows * request.passage_bytes
    forward, every = request.size - stream, request.size
    if settings.neuron.asks_every_step or size < FIRST_STEPS * every:
        return size // every
    ranking = stream if settings.neuron.ranking_synapse == "stream" else forward
    return FIRST_STEPS + int((size - FIRST_STEPS * every) / (ranking + (every - ranking) / SELDOM))


class Pacer:
    """Spreads the unsent text over some days, which start again whenever it grows."""

    def __init__(self, days: float | None, supplies: Mapping[str, Stock]) -> None:
        self._seconds = (days or 0) * DAY_SECONDS
        self._supplies = supplies
        self._ends: dict[str, float] = {}

    def step_seconds(self, supplies: Mapping[str, Stock], began: float) -> float:
        """The least time for a step that began then: its share of the text, as a share of the time left."""
        least = 0.0
        for name, now in supplies.items():
            before = self._supplies[name]
            if name not in self._ends or now.left >= before.left:  # or stays, while no server is asked
                self._ends[name] = began + self._seconds
            if used := now.drawn - before.drawn:
                least = max(least, (self._ends[name] - began) * used / (used + now.left))
        self._supplies = supplies
        return least
