"""Handing memory back to Linux. Elsewhere this does nothing."""

import ctypes
import mmap
import sys

from torch import Tensor


def give_back(dead: Tensor) -> None:
    """Release the pages of a tensor that will never be read again.

    Weights are views of one mapped file, which stays resident for as long as any one of them is in use.
    """
    if sys.platform != "linux" or dead.device.type != "cpu":
        return
    if not (dead.is_contiguous() or dead.T.is_contiguous()):
        return
    start = -(-dead.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (dead.data_ptr() + dead.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
