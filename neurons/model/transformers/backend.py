"""The back end for transformers models."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from neurons.model.backend import Backend, Consumer, Decoder, Places, Step, Window
from neurons.model.cores import dismiss_team, share_cores
from neurons.model.devices import free_bytes, is_out_of_memory
from neurons.model.tokenizer import Tokenizer
from neurons.model.transformers.decoder import CachedDecoder
from neurons.model.transformers.fused.architectures import join_projections
from neurons.model.transformers.fused.decoder import FusedRunner
from neurons.model.transformers.joined import JoinedDecoder, can_join, step_joined
from neurons.model.transformers.probe import probe_ids
from neurons.model.transformers.runner import ModelRunner, PaddedBatch
from neurons.model.transformers.tuning import Tuning, apply
from utils.jobs import Job

T = TypeVar("T")

SHORTEST_SHARED = 24  # tokens; repeating a shorter context costs less than a second pass


class TransformersBackend(Backend):
    def __init__(self, runner: ModelRunner, tokenizer: Tokenizer, tuning: Tuning) -> None:
        self.runner, self.tokenizer, self.tuning = runner, tokenizer, tuning
        self.window, self.known_ids, self.device = runner.window, runner.known_ids, runner.device
        self.cache_bytes_per_token, self.precision_loss = runner.cache_bytes_per_token, tuning.loss
        self.state_bytes_per_row, self.switch = runner.state_bytes_per_row, runner.switch
        ends = getattr(getattr(runner.model, "generation_config", None), "eos_token_id", None)
        tokenizer.ends = frozenset([ends] if isinstance(ends, int) else ends or ())
        dtype = str(runner.model.dtype).removeprefix("torch.")
        self.precision = tuning.precision if tuning.kernels else dtype
        if self.device.type == "cpu":
            dismiss_team()  # of the thread that loaded it, which may not be the one to run it
            runner.model.register_forward_pre_hook(lambda *_: share_cores())
        self._fused = FusedRunner.of(runner, tuning.cache)
        if self._fused:
            self.shares_steps = self.paged = True
            self.cache_bytes_per_token = self._fused.cache_bytes_per_token
        elif free_bytes(self.device) is not None:
            self.shares_steps = can_join(runner, probe_ids(tokenizer))
            used = {self.device, *(weight.device for weight in runner.model.parameters())}
            free = [count for count in map(free_bytes, used) if count is not None]
            self.gpu_bytes = len(free) * min(free)  # each holds the cache of its own layers

    def with_weights(self, model: Any) -> "TransformersBackend":
        """A tuned copy of a plain transformers model, which is left as it is."""
        model = copy.deepcopy(model).to(self.device)
        join_projections(model)
        runner = ModelRunner(model, self.runner.size)
        apply(runner, self.tuning)
        return TransformersBackend(runner, self.tokenizer, self.tuning)

    def predict_windows(self, windows: list[Window], use: Consumer) -> Job[None]:
        return self.within_memory(lambda: self._predict(windows, use))

    def prefill(self, rows: Sequence[Sequence[int]], capacity: int) -> Job[Decoder]:
        if self._fused:
            return self.within_memory(partial(self._fused.prefill, rows))
        kind = JoinedDecoder if self.shares_steps else CachedDecoder
        return self.within_memory(lambda: kind.prefill(self.runner, rows, capacity))

    def shares_cache(self, shortest: int, longest: int) -> bool:
        """Where the model pads, and they are on the same side of its switch."""
        runner = self.runner
        alike = runner.past_switch(shortest) == runner.past_switch(longest)
        return alike and (runner.pads_to(longest) or not runner.has_cache)

    def step_together(self, steps: Sequence[Step]) -> None:
        if self._fused:
            self._fused.step(steps)
        elif self.shares_steps:
            step_joined(steps)
        else:
            super().step_together(steps)

    def choice_losses(self, context: list[int], choices: Sequence[list[int]]) -> Job[list[np.ndarray]]:
        """A long context goes through the model only once."""
        width = max(map(len, choices))
        room = min(self.window, self.runner.switch or self.window) - width
        if width > 1 and all(choices) and self.runner.plain_cache and SHORTEST_SHARED <= len(context) <= room:
            return self.within_memory(lambda: _after(self.runner, context, choices))
        return super().choice_losses(context, choices)

    def within_memory(self, start: Callable[[], Job[T]]) -> Job[T]:
        """Run a job. Each time that the device runs out of memory, halve the slice and start it again.

        What a job takes off the slice it gives back when it ends, so one large request slows no later one.
        """
        runner, taken = self.runner, 0
        try:
            while True:
                try:
                    return (yield from start())
                except (RuntimeError, MemoryError) as error:
                    if runner.slice_tokens == 1 or not is_out_of_memory(error):
                        raise
                taken += runner.slice_tokens // 2
                runner.slice_tokens -= runner.slice_tokens // 2
                logger.warning(f"Out of memory; going on with {runner.slice_tokens:,} tokens at a time.")
        finally:
            runner.slice_tokens += taken

    def _predict(self, windows: list[Window], use: Consumer) -> Job[None]:
        """Takes windows off the list once they are done, so that a second try need not repeat them."""
        runner = self.runner
        held: list[tuple[Places, Tensor]] = []

        @torch.inference_mode()
        def flush() -> None:
            places = np.concatenate([places for places, _ in held])
            states = torch.cat([states for _, states in held])
            held.clear()
            parts = -(-len(places) // runner.logit_rows)
            for part, some in zip(np.array_split(places, parts), states.tensor_split(parts), strict=True):
                use(part, runner.logits(some))

        groups = [[windows[at] for at in group] for group in runner.groups([len(w.ids) for w in windows])]
        cache = self._fused and self._fused.new_cache()
        for done, group in enumerate(groups):
            if self._fused and cache and len(group[0].ids) <= self._fused.short_row:
                slices = self._fused.wanted_states(cache, group)
            else:
                slices = _wanted_states(runner, group)
            left = sum(window.keep for window in group)
            for places, states in slices:
                if len(places):
                    held.append((places, states))
                left -= len(places)
                yield
                # The output layer is too large to read for a few rows at a time, so they wait for more.
                if sum(len(places) for places, _ in held) > runner.slice_tokens // 2:
                    flush()
                    windows[:] = [window for later in groups[done + (left == 0) :] for window in later]
                    yield
        if held:
            flush()


def _wanted_states(runner: ModelRunner, windows: list[Window]) -> Iterator[tuple[Places, Tensor]]:
    """A slice at a time, the places of the predictions that the windows want, and their states."""
    keeps, ends = np.array([[w.keep] for w in windows]), np.array([[w.end] for w in windows])
    back = int(keeps.max())
    for states in runner.forward_in_chunks(PaddedBatch.of([w.ids for w in windows], runner.device), back):
        distance = back - np.arange(states.shape[1])  # from the end of the row
        back -= states.shape[1]
        wanted = distance <= keeps
        yield (ends - distance)[wanted], states[torch.from_numpy(wanted)]


def _after(runner: ModelRunner, context: list[int], targets: Sequence[list[int]]) -> Job[list[np.ndarray]]:
    batch = PaddedBatch.of([context[:-1]], runner.device)
    for _ in runner.forward_in_chunks(batch, 1, use_cache=True):
        yield
    return _branch(runner, batch, context, targets)


@torch.inference_mode()
def _branch(
    runner: ModelRunner, batch: PaddedBatch, context: list[int], targets: Sequence[list[int]]
) -> list[NDArray[np.float32]]:
    """The nats of each target, on a copy of the cache of all the context but its last token."""
    width = max(map(len, targets))
    batch.cache.batch_repeat_interleave(len(targets))
    batch.mask = batch.mask.new_ones(len(targets), len(context) - 1 + width)
    # Padded on the right, where a causal model cannot see it.
    padded = [[context[-1], *target, *[0] * (width - len(target))] for target in targets]
    ids = torch.tensor(padded, device=runner.device)
    lengths = [len(target) for target in targets]
    wanted = (torch.arange(width) < torch.tensor(lengths)[:, None]).to(runner.device)
    states = runner.run(ids[:, :-1], batch, keep=width, use_cache=True)[wanted]
    parts = zip(states.split(runner.logit_rows), ids[:, 1:][wanted].split(runner.logit_rows), strict=True)
    losses = [functional.cross_entropy(runner.logits(some), ids, reduction="none") for some, ids in parts]
    return np.split(torch.cat(losses).cpu().numpy(), np.cumsum(lengths)[:-1])
