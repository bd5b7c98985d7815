"""Keeps a batch's hidden states between their uses: on the device, on the host, or in a file, as room allows."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import IO

import torch
from torch import Tensor

from graftwork.files import cache_folder, explain_write_errors
from graftwork.offload.plan import OffloadPlan


class Parked:
    """A tensor that has been put away. Its room is free again once this object is dropped."""

    def __init__(self, fetch: Callable[[], Tensor], requires_grad: bool, is_on_gpu: bool = False) -> None:
        self._fetch, self.requires_grad, self.is_on_gpu = fetch, requires_grad, is_on_gpu

    def fetch(self) -> Tensor:
        """A new leaf on the device."""
        return self._fetch().detach().requires_grad_(self.requires_grad)


class Parking:
    """For one pass. The file is in the cache folder, since the usual one for temporary files may be in memory."""

    def __init__(self, plan: OffloadPlan, device: torch.device) -> None:
        self._device = device
        self._room = {"device": plan.device_state_bytes, "host": plan.host_state_bytes}
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # by size

    def park(self, tensor: Tensor, is_needed_soon: bool = True) -> Parked:
        device, size, requires_grad = self._device, tensor.nbytes, tensor.requires_grad
        if is_needed_soon and not tensor.is_cpu and size <= self._room["device"]:
            place, kept = "device", tensor.detach()
        elif size <= self._room["host"]:  # both copies are on the compute stream, so neither needs a wait
            place, kept = "host", tensor.detach().to("cpu", non_blocking=True)
        else:
            return self._write(tensor.detach(), requires_grad)
        parked = Parked(lambda: kept.to(device, non_blocking=True), requires_grad, place == "device")
        self._room[place] -= size
        weakref.finalize(parked, self._free, place, size)
        return parked

    def for_later(self, parked: Parked) -> Parked:
        """Takes a tensor off the GPU, if it is there."""
        return self.park(parked.fetch(), is_needed_soon=False) if parked.is_on_gpu else parked

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _free(self, place: str, size: int) -> None:
        self._room[place] += size

    def _write(self, tensor: Tensor, requires_grad: bool) -> Parked:
        shape, dtype, size, folder = tensor.shape, tensor.dtype, tensor.nbytes, cache_folder()
        free = self._free_offsets[size]
        offset = free.pop() if free else self._file_size
        self._file_size = max(self._file_size, offset + size)
        with explain_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            file.seek(offset)
            file.write(_bytes_of(tensor.cpu().contiguous()))
            file.flush()

        def read() -> Tensor:
            values = torch.empty(shape, dtype=dtype)
            file.seek(offset)
            file.readinto(_bytes_of(values))  # type: ignore[attr-defined]
            return values.to(self._device, non_blocking=True)

        parked = Parked(read, requires_grad)
        weakref.finalize(parked, free.append, offset)
        return parked


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
