"""The k largest of each row, in no order."""

from torch import Tensor


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and their columns, both [rows, k]."""
    top = values.topk(k, sorted=False)
    return top.values, top.indices
