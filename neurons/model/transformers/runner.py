"""A transformers model with its output layer set apart, so that logits are made only where needed."""

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from neurons.model.backend import IMPOSSIBLE
from neurons.model.devices import is_device_error
from neurons.model.failures import first_line
from neurons.model.transformers.traits import (
    cache_bytes,
    embeddings_of,
    padding_limit_of,
    switch_of,
    watching,
    window_of,
)
from protocol.errors import InputError

HEAD = "the output layer"
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
TRIAL_TOKENS = 8
# Ways to run a model, as (pads, has_cache, slices, masks_past): the fastest first, and a plain pass last.
ROUTES = (
    (True, True, True, True),
    (True, True, True, False),
    (True, True, False, True),
    (True, True, False, False),
    (False, True, True, True),
    (False, True, False, True),
    (True, False, False, True),
    (False, False, False, True),
)


@dataclass
class PaddedBatch:
    """Rows padded on the left, and the model's cache of the columns that it has been fed."""

    ids: Tensor  # [rows, columns]
    mask: Tensor  # [rows, columns]
    cache: Any = None

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], device: torch.device) -> "PaddedBatch":
        columns = max(map(len, rows))
        # The mask hides the padding, so any id will do, and no pad token is needed.
        ids = torch.tensor([[0] * (columns - len(row)) + list(row) for row in rows])
        mask = torch.arange(columns) >= torch.tensor([[columns - len(row)] for row in rows])
        return cls(ids.to(device), mask.long().to(device))


class Focus(threading.local):
    """The rows and columns now going through the model, and how many of the last columns will be read."""

    shape: tuple[int, ...] = ()
    keep: int = 0
    filler: float = 0.0  # what a layer gives for the columns that it skips


class ModelRunner:
    """Runs a transformers model, which it takes over, on padded batches. Its abilities are probed."""

    pads = False  # rows of unlike length may share a batch
    has_cache = False  # a row may go on from its cache by a token
    slices = False  # and by many
    plain_cache = (
        False  # which holds keys and values for every column, and nothing else, however it was padded
    )
    masks_past = True  # its mask covers the cached columns too, which Mamba's does not
    cache_bytes_per_token = state_bytes_per_row = 0

    def __init__(self, model: Any, size: int) -> None:
        self.model = model.eval().requires_grad_(False)
        self.size = size
        embeddings = embeddings_of(model)
        self.device: torch.device = embeddings.device
        self.known_ids = len(embeddings)
        self.window, self.switch = window_of(model), switch_of(model)
        self._padding_limit = padding_limit_of(model)
        self.slice_tokens = (
            8_192 if self.device.type != "cpu" else 1_024 if embeddings.shape[1] < 1_024 else 512
        )
        self._accepts = set(inspect.signature(model.forward).parameters)
        if "kwargs" in self._accepts:
            self._accepts |= {"attention_mask", "use_cache"}
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepts), "")
        self.head: nn.Module = nn.Identity()
        self.focus = Focus()
        self.after_attention: set[str] = set()
        self._try_out()

    @torch.inference_mode()
    def _try_out(self) -> None:
        """Take the fastest route that gives what a plain pass gives, on two short rows that begin alike."""
        length = min(TRIAL_TOKENS, self.window, self.switch or self.window)
        shared = length // 2
        first = [(11 + at) % self.known_ids for at in range(length)]
        rows = [first, first[:shared] + [(token + length) % self.known_ids for token in first[shared:]]]
        expected = self._plain_pass(rows)
        if self._error(expected[0, :shared], expected[1, :shared]) <= 1:
            for route in ROUTES:
                self.pads, self.has_cache, self.slices, self.masks_past = route
                if self._agrees(rows, expected):
                    return
        if expected.isfinite().all():  # or else it is served by plain passes, and fails by name when asked
            raise InputError(
                f"this {type(self.model).__name__} is not causal: its prediction of a token depends on what "
                "comes after, so it has no code length. See is_causal and is_decoder in its config.json."
            )

    def _plain_pass(self, rows: list[list[int]]) -> Tensor:
        """Log-probabilities [rows, columns, size]. It also sets the output layer apart, if it can."""
        batch = PaddedBatch.of(rows, self.device)
        try:
            with watching(self.model) as calls:
                logits = self.run(batch.ids, batch, keep=len(rows[0]))
            if logits.shape[:-1] != batch.ids.shape:
                raise ValueError(f"its logits have the shape {tuple(logits.shape)}")
        except Exception as error:  # a model's own code may raise anything
            if is_device_error(error):
                raise
            raise InputError(
                f"this {type(self.model).__name__} cannot run on text alone: {first_line(error)}."
            ) from error
        # A model that scales or caps its logits afterwards keeps its output layer.
        head: Any = self.model.get_output_embeddings()
        if calls and calls[-1].module is head and _same(calls[-1].last, logits[-1, -1]):
            stand_in = nn.Identity()
            stand_in.weight = torch.empty(
                0, dtype=self.model.dtype, device=self.device
            )  # some models read it
            self.model.set_submodule(calls.pop().name, stand_in)
            self.head = head
        self.called = list(dict.fromkeys(call.name for call in calls))
        return self._fit(logits.flatten(0, 1)).log_softmax(-1).reshape(*batch.ids.shape, -1)

    def _agrees(self, rows: list[list[int]], expected: Tensor) -> bool:
        """Whether the route now set gives `expected`. Where it pads, the first row goes beside the second."""
        short = rows[1][: len(rows[1]) * 3 // 4 - 1 or 1]
        batch = PaddedBatch.of([rows[0], short] if self.pads else [short], self.device)
        self.plain_cache, self.after_attention = False, set()
        self.cache_bytes_per_token = self.state_bytes_per_row = 0
        try:
            states = (
                self._resumed(batch) if self.has_cache else self.run(batch.ids, batch, keep=len(short))[-1]
            )
            found = self.logits(states[-len(short) :]).log_softmax(-1)
            # A state that is lost between slices shows little in so short a row, and to go unsliced is cheap.
            allowed = 0.02 if self.slices and self.state_bytes_per_row else 1
            return self._error(found, expected[1, : len(short)]) <= allowed
        except Exception as error:  # a model's own code may raise anything
            if is_device_error(error):
                raise
            if not (self.pads or self.has_cache):  # the last route, so this is no disagreement
                raise InputError(f"this {type(self.model).__name__} fails: {first_line(error)}.") from error
            logger.debug(f"A faster way to run {type(self.model).__name__} is passed over: {error!r}")
            return False

    def _resumed(self, batch: PaddedBatch) -> Tensor:
        """The last row's states, from a batch that is fed as a stream's is: in slices, and then by a step."""
        rows, columns = batch.ids.shape
        # The first slice may be all padding, and the third must go on from real tokens, which Mamba cannot.
        cuts = sorted({0, columns // 4, max(0, columns - 3)}) if self.slices else [0]
        parts = [
            self.run(batch.ids[:, start:end], batch, end=end, keep=end - start, use_cache=True)
            for start, end in pairwise(cuts)
        ]
        with watching(self.model, lambda: _is_plain(batch.cache, columns - 1)) as calls:
            ids = batch.ids[:, cuts[-1] : -1]
            parts.append(self.run(ids, batch, end=-1, keep=ids.shape[1], use_cache=True))
        if batch.cache is None:
            raise ValueError("no cache")
        self.plain_cache = self.slices and _is_plain(batch.cache, columns - 1) and self._is_portable(batch)
        if self.plain_cache:
            # Once the last keys and values are made, no position affects another.
            self.after_attention = {call.name for call in calls} - {c.name for c in calls if not c.late}
        else:
            # Some keep state in their modules, where another stream would overwrite it.
            self.run(batch.ids.flip(1), PaddedBatch(batch.ids, torch.ones_like(batch.mask)), use_cache=True)
        if rows > 1:
            batch.cache.reorder_cache(torch.tensor([rows - 1], device=self.device))
        batch.ids, batch.mask = batch.ids[-1:], batch.mask[-1:]
        before = cache_bytes(batch.cache)
        parts.append(self.run(batch.ids[:, -1:], batch, use_cache=True))
        self.cache_bytes_per_token = max(0, cache_bytes(batch.cache) - before)
        self.state_bytes_per_row = max(0, before - self.cache_bytes_per_token * (columns - 1))
        return torch.cat([part[-1] for part in parts])

    def _is_portable(self, batch: PaddedBatch) -> bool:
        """Whether the last row's keys are those that it has with no padding, so that they fit any batch."""
        alone = PaddedBatch.of([batch.ids[-1, batch.mask[-1] == 1][:-1].tolist()], self.device)
        self.run(alone.ids, alone, use_cache=True)
        pairs = zip(batch.cache.layers, alone.cache.layers, strict=True)
        keys = [(padded.keys[-1, :, -1].float(), own.keys[0, :, -1].float()) for padded, own in pairs]
        return all((padded - own).norm() <= 0.05 * own.norm() for padded, own in keys)

    def _error(self, found: Tensor, expected: Tensor) -> float:
        """The worst position's error, as a multiple of what rounding could explain. NaN compares as false."""
        error = (found - expected)[:, : self.known_ids].abs().mean(-1).max()
        spread = expected[:, : self.known_ids].clamp_min(-100).std()
        return float(error / ((0.003 if self.model.dtype == torch.float32 else 0.2) * spread + 1e-5))

    def run(
        self,
        ids: Tensor,
        batch: PaddedBatch,
        *,
        end: int | None = None,
        keep: int = 1,
        use_cache: bool = False,
    ) -> Tensor:
        """Feed `ids`, the columns of `batch` just before `end`. Gives the last `keep` states of each row."""
        mask = batch.mask[:, :end].to(ids.device)
        self.focus.shape, self.focus.keep = tuple(ids.shape), keep
        options: dict[str, Any] = {"use_cache": use_cache and self.has_cache}
        if self.pads or self.has_cache:
            options |= {
                "attention_mask": mask if self.masks_past else mask[:, -ids.shape[1] :],
                "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :],
                self._cache_name: batch.cache,
            }
        options["logits_to_keep"] = keep
        output = self.model(
            input_ids=ids, **{name: value for name, value in options.items() if name in self._accepts}
        )
        fields = output if isinstance(output, Mapping) else {"logits": getattr(output, "logits", output)}
        batch.cache = fields.get("cache", fields.get(self._cache_name)) if options["use_cache"] else None
        states: Tensor = fields["logits"][:, -keep:]
        return states

    def forward_in_chunks(
        self, batch: PaddedBatch, keep: int, *, use_cache: bool = False
    ) -> Iterator[Tensor]:
        """Feed a batch, a slice of columns at a time. Gives each slice's share of the last `keep` states."""
        rows, columns = batch.ids.shape
        slices = -(-rows * columns // self.slice_tokens) if self.slices else 1
        # Recurrent layers take a lone column for a step, and do not mask it.
        step = max(-(-columns // slices), 1 if self.plain_cache else 2)
        # The first slice of a row that passes the switch must pass it too.
        first = max(step, self.switch + 1) if self.switch and columns > self.switch else step
        for start, end in pairwise([0, *range(first, columns, step), columns]):
            kept = max(0, end - max(start, columns - keep))
            with torch.inference_mode():
                ids = batch.ids[:, start:end]
                states = self.run(ids, batch, end=end, keep=kept or 1, use_cache=use_cache or slices > 1)
            yield states[:, :kept]

    def groups(self, lengths: Sequence[int]) -> list[list[int]]:
        """Rows of like length, about a slice of tokens to a group, longest first."""
        groups: list[list[int]] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            longest = lengths[groups[-1][0]] if groups else 0
            alike = self.pads_to(longest) and self.past_switch(lengths[row]) == self.past_switch(longest)
            if groups and alike and (len(groups[-1]) + 1) * longest <= self.slice_tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def pads_to(self, columns: int) -> bool:
        """Whether rows of unlike length may share a batch this wide."""
        return self.pads and (self._padding_limit is None or columns < self._padding_limit)

    def past_switch(self, length: int) -> bool:
        return self.switch is not None and length > self.switch

    @property
    def logit_rows(self) -> int:
        """The most rows of logits to make at once. On a CPU, malloc reuses only blocks under 32 MiB."""
        if self.device.type != "cpu":
            return max(1, self.slice_tokens // 4)
        return min(max(32, (31 << 20) // (4 * self.size)), self.slice_tokens)

    def logits(self, states: Tensor) -> Tensor:
        """[n, size] in float32, for the tokenizer's ids and no others."""
        return self._fit(self.head(states))

    def _fit(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.size].to(self.device).float()  # the output layer may be on another GPU
        lacking = self.size - logits.shape[1]
        return nn.functional.pad(logits, (0, lacking), value=IMPOSSIBLE) if lacking else logits


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.float().cpu().nan_to_num(), second.float().cpu().nan_to_num())


def _is_plain(cache: Any, columns: int) -> bool:
    """Whether every layer of a cache holds the keys and values of just this many columns."""
    layers = cache.layers if type(cache) is DynamicCache else []
    return bool(layers) and all(
        type(layer) is DynamicLayer and layer.get_seq_length() == columns for layer in reversed(layers)
    )
