"""Which peers a step asks."""

import random
from collections.abc import Collection, Sequence

CONTENDER_SHARE = 4  # under the stream rule, up to one seat in this many goes to the race for the title


class Sampler:
    """Deals from a shuffled deck, so every peer is asked once before any is dealt twice."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)
        self._deck: list[str] = []
        self._dealt: set[str] = set()

    def draw(self, hotkeys: Collection[str], count: int, favoured: Sequence[str] = ()) -> list[str]:
        """Up to `count` of `hotkeys`: all of `favoured`, and the rest from the deck."""
        if len(hotkeys) <= count:
            return sorted(hotkeys)
        self._dealt.intersection_update(hotkeys)
        self._deck = [hotkey for hotkey in self._deck if hotkey in hotkeys]
        # Newcomers go anywhere in the deck: on top, a stream of new keys would starve the rest.
        for hotkey in sorted(set(hotkeys) - self._dealt - set(self._deck)):
            self._deck.insert(self._random.randint(0, len(self._deck)), hotkey)
        drawn = list(favoured)
        while len(drawn) < count:
            if not self._deck:
                others = sorted(set(hotkeys) - set(drawn))
                self._deck, self._dealt = drawn + self._random.sample(others, len(others)), set()
            self._dealt.add(hotkey := self._deck.pop())
            if hotkey not in drawn:
                drawn.append(hotkey)
        return drawn
