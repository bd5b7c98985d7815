"""Lays out tensors of any dtype in one buffer of bytes, so that the buffer can be used again for other shapes."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_ALIGNMENT = 256  # as CUDA's allocator gives it


def arena_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of a buffer that can hold tensors like these."""
    return sum(_aligned(tensor.nbytes) for tensor in tensors)


class Arena:
    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._used = buffer, 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += _aligned(size)
        return self._buffer[start : start + size].view(dtype).view(tuple(shape))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
