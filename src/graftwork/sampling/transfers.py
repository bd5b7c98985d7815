"""Copies between the host and the device that leave the device's queue of work running."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

HostArrays = dict[Tensor, np.ndarray]  # the values of each tensor, which is looked up by identity


def staged(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """A host tensor to copy to `device`. It is pinned, since a large copy from pageable memory waits for the GPU."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device.type in ("cpu", "meta") else tensor.pin_memory()


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def join_bytes(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])


def split_bytes(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `join_bytes`. Each result is a copy, which is aligned for its dtype and lets `joined` be freed."""
    parts = joined.split([tensor.nbytes for tensor in like]) if like else ()
    return [part.clone().view(tensor.dtype).view(tensor.shape) for tensor, part in zip(like, parts, strict=True)]


class Download:
    """Queues one copy of several tensors to the host. `wait` waits for that copy, and not for work queued after it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._bytes: Tensor | None = None
        self._event: torch.Event | None = None
        if self._tensors and not self._tensors[0].is_cpu:
            joined = join_bytes(self._tensors)
            self._bytes = joined.to("cpu", non_blocking=True)  # PyTorch pins the result
            if not joined.is_meta:
                self._event = torch.get_device_module(joined.device).Event()
                self._event.record()

    def wait(self) -> HostArrays:
        if self._bytes is None:
            return {tensor: tensor.numpy() for tensor in self._tensors}
        if self._event is not None:
            self._event.synchronize()
        copies = split_bytes(self._bytes, self._tensors)
        return {tensor: copy.numpy() for tensor, copy in zip(self._tensors, copies, strict=True)}
