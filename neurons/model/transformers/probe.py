"""How much accuracy a speed-up costs, and how much time it saves."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from neurons.model.backend import Decoder
from neurons.model.devices import is_device_error
from neurons.model.tokenizer import Tokenizer
from neurons.model.transformers.kernels import Kernel, one_thread
from neurons.model.transformers.layers import Layer
from neurons.model.transformers.runner import ModelRunner, PaddedBatch
from utils.jobs import Job, finish

TEXT = """\
The harbour at Kessock froze for the first time in 1947, and the ferry stayed at its moorings for \
eleven days. People who worked on the far side walked round by the old road, which took most of the morning.

"We did not mind it," one of them said later. "There was nothing else to do, and the bread still had to \
be delivered."

A hash table stores each key at a place computed from the key itself, so that a search takes constant time \
on average. When the table is more than about 70% full, collisions become common and it should be resized:

def resize(table):
    return {key: value for key, value in table.items()}
"""
MISFITS = (
    AttributeError,
    IndexError,
    RuntimeError,
    TypeError,
    ValueError,
)  # from a speed-up that does not fit
_DECODED = 3
_TIMED_WEIGHTS = 12_000_000  # more than a CPU's caches hold, as a whole model is
_TIMED_ROWS = {16: 3, 96: 1}  # steps of a stream, and a slice of a prefill


def probe_ids(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.bos + tokenizer.encode(TEXT)


class Probe:
    """A fixed text and the float32 model's predictions for it, to measure a speed-up against."""

    def __init__(self, runner: ModelRunner, ids: Sequence[int], expected: Tensor | None = None) -> None:
        """`expected` are log-probabilities [ids, vocabulary]; left out, those of the model as it is now."""
        self._runner = runner
        self._ids = list(ids[: runner.window])
        self._expected = self._predict(len(self._ids)) if expected is None else expected.to(runner.device)

    def loss(self, keep: int | None = None) -> float:
        """The KL divergence in nats over the last `keep` positions: the loss to expect. inf for a NaN."""
        found = self._predict(keep or len(self._ids))
        return float(_divergence(self._expected[-len(found) :], found).nan_to_num(torch.inf).clamp_min(0))

    def trimming_loss(self) -> float:
        """The loss when the last layers skip columns. They give NaN there, so that any use of one shows."""
        self._runner.focus.filler = torch.nan
        try:
            return self.loss(keep=8)
        except (IndexError, RuntimeError):
            return torch.inf
        finally:
            self._runner.focus.filler = 0.0

    @torch.inference_mode()
    def decoding_loss(self, prefill: Callable[[list[list[int]]], Job[Decoder]]) -> float:
        """The KL divergence in nats, over a few steps of ragged rows that begin the text."""
        steps = min(_DECODED, len(self._ids) - 1)
        lengths = np.maximum(1, np.array([1, 2, 3, 8]) * (len(self._ids) - steps) // 8)
        decoder, losses = finish(prefill([self._ids[:length] for length in lengths])), []
        for ends in lengths + np.arange(steps)[:, None]:
            decoder.step(np.array(self._ids)[ends], np.ones(len(ends), bool))
            losses.append(_divergence(self._expected[ends], decoder.logits.log_softmax(-1)))
        return float(torch.stack(losses).mean().nan_to_num(torch.inf).clamp_min(0))

    @torch.inference_mode()
    def runs(self) -> bool:
        """Whether the model still works, with and without a cache. Some read a layer's weights themselves."""
        batch = PaddedBatch.of([self._ids[:3]], self._runner.device)
        try:
            self._runner.run(batch.ids[:, :2], batch, end=2, use_cache=True)
            if self._runner.has_cache:
                self._runner.run(batch.ids[:, 2:], batch, use_cache=True)
        except MISFITS as error:
            if is_device_error(error):
                raise
            return False
        return True

    @torch.inference_mode()
    def _predict(self, keep: int) -> Tensor:
        batch = PaddedBatch.of([self._ids], self._runner.device)
        return self._runner.logits(self._runner.run(batch.ids, batch, keep=keep)[0]).log_softmax(-1)


def _divergence(expected: Tensor, found: Tensor) -> Tensor:
    return (expected.exp() * (expected - found[:, : expected.shape[1]])).sum(-1).mean()


@torch.inference_mode()
def time_kernels(layers: Sequence[Layer], kernels: Sequence[Kernel]) -> dict[str, float]:
    """Seconds for the same work on some of the model's own layers, by kernel.

    A busy machine must not change the answer. So on a CPU this counts one thread's own CPU time, the
    kernels take turns, and the best round stands.
    """
    sample: list[Layer] = []
    for layer in layers:
        if sum(chosen.weight.numel() for chosen in sample) < _TIMED_WEIGHTS:
            sample.append(Layer(layer.name, layer.weight[:4_096], None))
    device = sample[0].weight.device
    scale = 1 if device.type == "cpu" else 16
    inputs = [
        (at, torch.ones(rows * scale, layer.weight.shape[1], device=device))
        for rows, repeats in _TIMED_ROWS.items()
        for at, layer in list(enumerate(sample)) * repeats
    ]
    prepared = {kernel.name: [layer.prepare(kernel) for layer in sample] for kernel in kernels}
    best = dict.fromkeys(prepared, torch.inf)
    with one_thread():
        for _ in range(4):
            for name, multiplies in prepared.items():
                start = _clock(device)
                for at, x in inputs:
                    multiplies[at](x)
                best[name] = min(best[name], _clock(device) - start)
    return best


def _clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.thread_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()
