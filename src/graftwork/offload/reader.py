"""Reads weights on a thread of its own, in the order in which they were asked for, while the model computes.

On a GPU a weight goes through a pinned staging buffer, and is copied on a stream of its own. Three waits order that:
- The copy stream waits for the kernels that were queued before the request, which may still use the target's memory.
- The thread waits for a staging buffer's last copy before it fills the buffer again.
- The compute stream waits for the copies before its first use of their targets.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graftwork.checkpoint.weight_source import WeightSource
from graftwork.errors import RunError, UserError
from graftwork.offload.arena import Arena

_STAGING_BUFFERS = 3
_MOST_STALLS = 4096  # whose events are kept before they are added up

PendingReads = Future[Any]  # on a GPU, its result is an event that follows the copies


class WeightRead(NamedTuple):
    module: str
    expert: int | None
    targets: Sequence[Tensor]


class ReadTotals(NamedTuple):
    """Since the model was loaded."""

    bytes: int
    seconds_waited: float  # for which computing stood still


class WeightReader:
    """A failed read leaves its target as it was, and `check` reports it.

    So a pass still runs to its end, and no rank leaves the others waiting in a collective.
    """

    def __init__(self, source: WeightSource, device: torch.device, largest_read_bytes: int) -> None:
        self._source, self._device = source, device
        self._bytes, self._seconds = 0, 0.0
        self._last: PendingReads | None = None
        self.failure: Exception | None = None
        self._gpu: Any = None if device.type == "cpu" else torch.get_device_module(device)
        start_thread = None
        if self._gpu:
            self._copy_stream = self._gpu.Stream()
            # The thread keeps this stream, and so its device. Going back to its first ones would open GPU 0.
            start_thread = partial(self._gpu.set_stream, self._copy_stream)
            shape, count = (largest_read_bytes,), _STAGING_BUFFERS
            buffers = (torch.empty(shape, dtype=torch.uint8, pin_memory=True) for _ in range(count))
            self._staging = deque((buffer, self._gpu.Event()) for buffer in buffers)
            self._stalls: list[tuple[Any, Any]] = []  # the compute stream's events before and after each wait
        self._thread = ThreadPoolExecutor(1, "graftwork-weights", start_thread)

    def submit(self, reads: Sequence[WeightRead]) -> PendingReads:
        self._bytes += sum(target.nbytes for read in reads for target in read.targets)
        targets_are_free = self._gpu and self._gpu.current_stream().record_event()
        self._last = self._thread.submit(self._read_all, reads, targets_are_free)
        return self._last

    def drain(self) -> None:
        """Waits for weights that were read ahead and then not needed, so that nothing writes after a pass."""
        self.wait(filter(None, [self._last]))
        self._last = None

    def wait(self, pending: Iterable[PendingReads]) -> None:
        """Work that is queued after this sees the weights."""
        if not (futures := list(pending)):
            return
        if not self._gpu:
            self._timed(lambda: [future.result() for future in futures])
            return
        if len(self._stalls) >= _MOST_STALLS:  # as in a long run of decode steps
            self.totals()
        stream = self._gpu.current_stream()
        before = stream.record_event(self._gpu.Event(enable_timing=True))
        for future in futures:
            stream.wait_event(future.result())
        self._stalls.append((before, stream.record_event(self._gpu.Event(enable_timing=True))))

    def embedding_rows(self, module: str, like: Tensor, rows: Tensor) -> Tensor:
        """Looks up `rows` in an offloaded table, which has the shape and the dtype of `like`."""
        distinct, places = rows.cpu().unique(return_inverse=True)
        try:
            table = self._timed(lambda: self._source.read_rows(module, distinct.tolist()))
        except (OSError, UserError) as error:
            self.failure, table = error, torch.zeros(len(distinct), like.shape[1], dtype=like.dtype)
        self._bytes += table.nbytes
        return table.index_select(0, places).to(self._device, non_blocking=True)

    def check(self) -> None:
        """Raises if any weight so far may have been wrong."""
        self._source.check_files()
        if self.failure:
            raise RunError(f"Offloaded weights could not be read: {self.failure}") from self.failure

    def totals(self) -> ReadTotals:
        if self._gpu and self._stalls:
            self._stalls[-1][1].synchronize()
            self._seconds += sum(before.elapsed_time(after) for before, after in self._stalls) / 1000
            self._stalls = []
        return ReadTotals(self._bytes, self._seconds)

    def _timed(self, function: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = function()
        self._seconds += time.perf_counter() - start
        return result

    @torch.inference_mode()  # the targets may have been allocated under it
    def _read_all(self, reads: Sequence[WeightRead], targets_are_free: Any) -> Any:
        if not self._gpu:
            for read in reads:
                self._read(read)
            return None
        self._copy_stream.wait_event(targets_are_free)
        for read in reads:
            self._staging.rotate()
            buffer, copied = self._staging[0]
            copied.synchronize()
            arena = Arena(buffer)
            staged = [arena.take(target.shape, target.dtype) for target in read.targets]
            self._read(read._replace(targets=staged))
            for target, values in zip(read.targets, staged, strict=True):
                target.copy_(values, non_blocking=True)
            self._copy_stream.record_event(copied)
        return self._copy_stream.record_event()

    def _read(self, read: WeightRead) -> None:
        try:
            self._source.read(*read)
        except (OSError, UserError) as error:
            self.failure = error
