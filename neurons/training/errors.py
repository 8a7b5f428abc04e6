"""How a run with good input can fail."""

from collections.abc import Iterator
from contextlib import contextmanager


class TrainingError(Exception):
    """The run cannot go on: it diverged, lacks memory or lost a participant. The message is one line."""


@contextmanager
def enough_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch has a class for this on CUDA alone.
        said = str(error)
        if isinstance(error, RuntimeError) and "out of memory" not in said and "allocate memory" not in said:
            raise
        raise TrainingError(
            "out of memory. Lower --dataset.batch_size and raise --train.accumulation to match, "
            "or train a smaller model: it takes 16 bytes a parameter."
        ) from error
