"""A model and its tokenizer, ready for inference on ragged rows of any length."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.layers import linear_layers
from neurons.model.network import Batch, Network
from neurons.model.tokenizer import Tokenizer
from neurons.model.tuning import Choices, apply

T = TypeVar("T")
# Work that pauses between slices, so that its runner can do something else, or close it.
Job = Generator[None, None, T]
Places = NDArray[np.int64]
Consumer = Callable[[Places, Tensor], None]


def finish(job: Job[T]) -> T:
    """Run a job to its end."""
    while True:
        try:
            next(job)
        except StopIteration as stop:
            result: T = stop.value
            return result


@dataclass(frozen=True)
class _Window:
    ids: Sequence[int]
    keep: int  # predictions are wanted after this many of its last tokens
    end: int  # the place just past that of its last prediction


class LanguageModel:
    def __init__(self, network: Network, tokenizer: Tokenizer, choices: Choices) -> None:
        self.choices = choices
        self.network = network
        self.tokenizer = tokenizer
        self.window = network.window
        self.device = network.device
        dtype = str(network.model.dtype).removeprefix("torch.")
        self.precision = choices.precision if choices.kernels else dtype

    def with_weights(self, model: Any) -> "LanguageModel":
        """A tuned copy of a plain transformers model, which is left as it is."""
        network = Network(copy.deepcopy(model).to(self.device), self.network.size)
        apply(network, linear_layers(network), self.choices)
        return LanguageModel(network, self.tokenizer, self.choices)

    def begin(self, ids: Sequence[int]) -> list[int]:
        """`ids` as the model expects them: after its BOS, and never empty."""
        return [*self.tokenizer.bos, *ids] or [self.tokenizer.eos or 0]

    def newest(self, row: Sequence[int], limit: int) -> list[int]:
        """A begun row, with its oldest tokens dropped until it has at most `limit`. The BOS stays."""
        bos = self.tokenizer.bos
        return list(row) if len(row) <= limit else [*bos, *row[len(row) - limit + len(bos) :]]

    def predict(self, rows: Sequence[Sequence[int]], keeps: Sequence[int], use: Consumer) -> Job[None]:
        """Make the logits that follow the last `keeps[r]` tokens of each begun row, a chunk at a time.

        These predictions are numbered in order, row after row. `use(places, logits)` gets some of those
        numbers, and their logits [n, vocabulary] to use up. It may get a place twice.
        """
        windows = list(self._windows(rows, keeps))
        return self.within_memory(lambda: self._predict(windows, use))

    def within_memory(self, start: Callable[[], Job[T]]) -> Job[T]:
        """Run a job. Each time that the device runs out of memory, halve the slice and start it again."""
        while True:
            try:
                return (yield from start())
            except torch.OutOfMemoryError:
                if self.network.slice_tokens == 1:
                    raise
            self.network.slice_tokens //= 2
            logger.warning(f"Out of memory; going on with {self.network.slice_tokens:,} tokens at a time.")

    def token_losses(self, contexts: Sequence[list[int]], targets: Sequence[list[int]]) -> list[np.ndarray]:
        """The nats of each target token, given its row's context and the targets before it."""
        rows = [self.begin(context) + target[:-1] for context, target in zip(contexts, targets, strict=True)]
        answers = torch.tensor([token for target in targets for token in target], dtype=torch.long)
        losses = np.empty(len(answers), np.float32)

        def use(places: Places, logits: Tensor) -> None:
            chosen = answers[places, None].to(logits.device)
            losses[places] = -logits.log_softmax(-1).gather(1, chosen)[:, 0].cpu().numpy()

        keeps = [len(target) for target in targets]
        finish(self.predict(rows, keeps, use))
        return np.split(losses, np.cumsum(keeps))[:-1]

    def _windows(self, rows: Sequence[Sequence[int]], keeps: Sequence[int]) -> Iterator[_Window]:
        """Cut rows to the model's window. Where one cannot hold all that is wanted, they overlap by half."""
        room = self.window - len(self.tokenizer.bos)
        for row, keep, end in zip(rows, keeps, np.cumsum(keeps).tolist(), strict=True):
            while keep:
                taken = keep if keep <= room or len(row) <= self.window else (room + 1) // 2
                yield _Window(self.newest(row, self.window), taken, end)
                row, keep, end = row[:-taken], keep - taken, end - taken

    def _predict(self, windows: list[_Window], use: Consumer) -> Job[None]:
        """Takes windows off the list once they are done, so that a second try need not repeat them."""
        network = self.network
        held: list[tuple[Places, Tensor]] = []

        @torch.inference_mode()
        def flush() -> None:
            places = np.concatenate([places for places, _ in held])
            states = torch.cat([states for _, states in held])
            held.clear()
            parts = -(-len(places) // network.logit_rows)
            for part, some in zip(np.array_split(places, parts), states.tensor_split(parts), strict=True):
                use(part, network.logits(some))

        groups = [[windows[at] for at in group] for group in network.groups([len(w.ids) for w in windows])]
        for done, group in enumerate(groups):
            keeps, ends = np.array([[w.keep] for w in group]), np.array([[w.end] for w in group])
            back = int(keeps.max())
            for states in network.sweep(Batch.of([w.ids for w in group], self.device), back):
                distance = back - np.arange(states.shape[1])  # from the end of the row
                back -= states.shape[1]
                wanted = distance <= keeps
                if wanted.any():
                    held.append(((ends - distance)[wanted], states[torch.from_numpy(wanted)]))
                yield
                # The output layer is too large to read for a few rows at a time, so they wait for more.
                if sum(len(places) for places, _ in held) > network.slice_tokens // 2:
                    flush()
                    windows[:] = [window for later in groups[done + (back == 0) :] for window in later]
                    yield
        if held:
            flush()
