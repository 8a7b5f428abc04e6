"""Participants that `torchrun` started agree on a run and average their weights. Only tensors travel."""

import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from loguru import logger
from torch import Tensor, distributed

from neurons.training.errors import TrainingError


@dataclass(frozen=True)
class Federation:
    """A run outside `torchrun` is a federation of one."""

    rank: int = 0
    size: int = 1

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """Every participant's `values`, in order of rank. Returns only once all have called it."""
        table = torch.zeros(self.size, len(values), dtype=torch.int64)
        table[self.rank] = torch.tensor(values, dtype=torch.int64)
        self._sum(table)
        return table.tolist()

    def average(self, weights: Iterable[Tensor], *, trained: bool) -> None:
        """Set `weights` to their mean over the participants that trained, in place and one at a time."""
        if self.size == 1:
            return
        contributors = sum(flag for (flag,) in self.gather([trained]))
        for weight in weights:
            shared = weight.detach().cpu().contiguous()  # the weight itself, unless it is on a GPU
            self._sum(shared if trained else shared.zero_())
            weight.detach().copy_(shared.div_(contributors))

    def leave(self) -> None:
        """Nothing can be gathered or averaged after this."""
        if self.size > 1 and distributed.is_initialized():
            distributed.destroy_process_group()

    def _sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _explained("another participant has stopped, or has not answered"):
                distributed.all_reduce(tensor)


@contextmanager
def join(timeout: float) -> Iterator[Federation]:
    """Meet the other participants, if `torchrun` started any."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Federation()
        return
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        # Gloo would otherwise listen on the address of the host's name.
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    with _explained("could not meet the other participants"):
        distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    federation = Federation(distributed.get_rank(), distributed.get_world_size())
    try:
        yield federation
    finally:
        federation.leave()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        logger.debug("torch.distributed: {}", error)
        raise TrainingError(
            f"{what} within --train.round_timeout. "
            "Start every participant again with the same command to resume from the last round."
        ) from error
