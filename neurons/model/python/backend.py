"""A predictor as a back end. Whatever it raises or returns, the result is logits or a named failure."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.backend import IMPOSSIBLE, Backend, Consumer, Decoder, Places, Window
from neurons.model.failures import first_line
from neurons.model.names import split_class
from neurons.model.python.siblings import use_siblings
from neurons.model.tokenizer import Tokenizer
from protocol.errors import FailureKind, InputError, QueryError
from protocol.synapse import MAX_ROW_TOKENS
from utils.jobs import Job, once

ROWS_AT_ONCE = 64
LOGITS_AT_ONCE = 1 << 18


class PythonBackend(Backend):
    cache_bytes_per_token = 8  # a place in a list
    device = torch.device("cpu")
    precision = "the predictor's own"

    def __init__(self, name: str, file: Path, predictor: Any, tokenizer: Tokenizer) -> None:
        self._folder, self.sources = file.parent, [file]
        self._name, self._predictor, self.tokenizer = name, predictor, tokenizer
        self.known_ids = len(tokenizer.tokens)
        if not callable(getattr(predictor, "predict", None)):
            raise InputError(f"{name} needs a method `predict(rows)`, which gives logits: [rows, tokens].")
        window = getattr(predictor, "window", MAX_ROW_TOKENS)
        if not isinstance(window, Integral) or int(window) < 1:
            raise InputError(f"`window` of {name} must be a number of tokens, not {window!r}.")
        self.window = max(int(window), len(tokenizer.bos) + 1)

    def predict_windows(self, windows: list[Window], use: Consumer) -> Job[None]:
        held: list[tuple[Places, Tensor]] = []

        def flush() -> None:
            use(np.concatenate([places for places, _ in held]), torch.cat([logits for _, logits in held]))
            held.clear()

        count = 0
        for start in range(0, len(windows), ROWS_AT_ONCE):
            for places, logits in self._walk(windows[start : start + ROWS_AT_ONCE]):
                held.append((places, logits))
                count += logits.numel()
                if count >= LOGITS_AT_ONCE:
                    flush()
                    count = 0
                yield
        if held:
            flush()

    def prefill(self, rows: Sequence[Sequence[int]], capacity: int) -> Job[Decoder]:
        return once(lambda: self._decoder(rows))

    def _decoder(self, rows: Sequence[Sequence[int]]) -> Decoder:
        return PredictorDecoder(self._name, self._folder, self._predictor, self.known_ids, rows)

    def _walk(self, windows: list[Window]) -> Iterator[tuple[Places, Tensor]]:
        """Feed windows a token at a time, so that the predictor never sees the token that it is asked for."""
        decoder = self._decoder([window.ids[: len(window.ids) - window.keep + 1] for window in windows])
        done = 0
        while True:
            yield np.array([window.end - window.keep + done for window in windows]), decoder.logits
            done += 1
            keep = np.array([window.keep > done for window in windows])
            if not keep.any():
                return
            decoder.step(np.array([window.ids[done - window.keep] for window in windows]), keep)
            windows = [window for window in windows if window.keep > done]


class PredictorDecoder:
    """A Decoder over a predictor's own cache if it offers one, and otherwise over `predict`."""

    resumes = True

    def __init__(
        self, name: str, folder: Path, predictor: Any, size: int, rows: Sequence[Sequence[int]]
    ) -> None:
        self._name, self._folder, self._predictor, self._size = name, folder, predictor, size
        self._rows = [list(map(int, row)) for row in rows]
        with self._guarded():
            self._cache = predictor.prefill(self._copies()) if hasattr(predictor, "prefill") else None
        self._predict()

    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        kept, fed = np.flatnonzero(keep).tolist(), tokens[keep].tolist()
        self._rows = [self._rows[row] for row in kept]
        for row, token in zip(self._rows, fed, strict=True):
            row.append(token)
        if self._cache is not None:
            with self._guarded():
                self._cache.step(kept, fed)
        self._predict()

    def grow(self, capacity: int) -> None:
        """Lists need no room set aside."""

    def _predict(self) -> None:
        self.columns = max(map(len, self._rows))
        with self._guarded():
            given = self._predictor.predict(self._copies()) if self._cache is None else self._cache.logits
            logits = np.asarray(given.detach().cpu().double() if isinstance(given, Tensor) else given, float)
        expected = (len(self._rows), self._size)
        if logits.shape != expected:
            detail = f"the predictor gives logits of shape {list(logits.shape)}, not {list(expected)}"
            logger.error(f"{self._name}: {detail}.")
            raise QueryError(FailureKind.SERVER_ERROR, detail)
        largest = logits.max(1, keepdims=True)
        if not np.isfinite(largest).all():  # -inf is a probability of 0, unless a row holds nothing else
            raise QueryError(FailureKind.NAN, "the predictor's logits hold NaN or infinity")
        self.logits = torch.from_numpy((logits - largest).clip(min=IMPOSSIBLE).astype(np.float32))

    def _copies(self) -> list[list[int]]:
        return [row.copy() for row in self._rows]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The caller learns the kind of error. Its message may hold secrets, and goes to the log alone."""
        use_siblings(self._folder)
        try:
            yield
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            logger.error(f"{self._name} raised {describe(error, self._name)}.")
            detail = f"the predictor raised {type(error).__name__}; the log has the cause"
            raise QueryError(FailureKind.SERVER_ERROR, detail) from error


def describe(error: BaseException, name: str) -> str:
    """Its kind, the last line of the predictor's file that it passed through, and its message."""
    file = Path(split_class(name)[0]).name
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if _is_users(frame.filename, file)]
    where = f" at line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where}: {first_line(error)}"


def _is_users(path: str, file: str) -> bool:
    return Path(path).name == file and Path(path).parent != Path(__file__).parent
