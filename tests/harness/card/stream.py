"""The card's streams. Kernels run at once, but the host sees a copy's result only after it has waited for it.

All kernels are on one compute stream. Uploads on another stream are as early and as late as CUDA could make them: the
target is spoilt at once, and holds the values only after the compute stream has waited for an event behind the copy.
"""

import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from itertools import count

import torch

from harness.card import log
from harness.card.memory import is_pinned

_clock = count()
_in_flight = deque()  # (the time at which a copy was queued, a function that completes it)
_arriving = {}  # the values of the downloads in flight, by their targets' addresses
_sync_debug_mode = 0
capturing = None  # the graph that is being captured
_thread = threading.local()  # its `stream` is the current one
_last_use = {}  # the address range of an operator's tensor -> the time of that operator, while `tracks_uses`
tracks_uses = False


def wait(cause, until=float("inf")):
    if capturing or _sync_debug_mode in (2, "error"):
        log.note_fault(f"a graph cannot hold {cause}")
    log.note_wait(cause)
    _complete(until)


def _complete(until):
    while _in_flight and _in_flight[0][0] < until:
        _in_flight.popleft()[1]()


def submit(kernel, written=()):
    """Runs `kernel`, a function of no arguments that changes the host views `written`, and adds it to any capture."""
    if capturing:
        capturing.kernels.append(kernel)
        capturing.overwritten += [(tensor, tensor.clone()) for tensor in written if tensor.numel()]
    kernel()


def download(target, source, non_blocking):
    """Until an asynchronous copy completes, its target holds values that no result could be mistaken for."""

    def start():
        values = source.clone()
        _spoil(target)
        _arriving[target.data_ptr()] = values

        def arrive():
            _arriving.pop(target.data_ptr(), None)
            target.copy_(values)

        _in_flight.append((next(_clock), arrive))

    if non_blocking and is_pinned(target):
        submit(start)
    else:
        wait("a copy to the host")
        target.copy_(source)


def _spoil(target):
    target.fill_(torch.nan if target.is_floating_point() else 113 if target.itemsize == 1 else -12345)


def note_use(tensors):
    if tracks_uses and current_stream() is _COMPUTE:
        _last_use.update(dict.fromkeys(map(_addresses, tensors), next(_clock)))


def _addresses(tensor):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + extent * tensor.itemsize * bool(tensor.numel()))


def upload(target, source, non_blocking):
    """CUDA takes pageable memory before the call returns, and reads pinned memory only when the copy's turn comes."""
    if current_stream() is not _COMPUTE:
        current_stream().upload(target, source, non_blocking)
        return

    def start():
        sent = _arriving.get(source.data_ptr(), source).clone()  # the stream runs a download before this
        target.copy_(sent)

        def check():
            if not torch.allclose(source, sent, rtol=0, atol=0, equal_nan=True):
                log.note_fault("pinned memory changed before its copy to the card had completed")

        _in_flight.append((next(_clock), check))

    if non_blocking and is_pinned(source):
        submit(start, [target])
        return
    if not non_blocking:
        wait("a blocking copy to the card")
    elif capturing:
        log.note_fault("a graph cannot hold a copy from pageable memory")
    target.copy_(source)


class Event:
    def __init__(self, *args, **options):
        self._time, self._stream = -1, None

    def record(self, stream=None):
        self._time, self._stream = next(_clock), stream or current_stream()

    def synchronize(self):
        if self._stream is _COMPUTE:
            wait("an event", until=self._time)
        elif self._stream:
            self._stream.release_sources(self._time)

    def elapsed_time(self, later):
        return 1.0

    def query(self):
        _complete(self._time)
        return True

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)


class Stream:
    def __init__(self, *args, **options):
        self._waited_until = -1  # for the compute stream
        self._sources, self._copies = deque(), deque()  # of its uploads, each with its time

    def upload(self, target, source, non_blocking):
        if not (non_blocking and is_pinned(source)):
            log.note_fault("an upload on a stream of its own is not asynchronous")
        own = _addresses(target)
        for used, time in _last_use.copy().items():
            if time > self._waited_until and used.start < own.stop and own.start < used.stop:
                log.note_fault("an upload may overwrite memory that a kernel has yet to use")
        if any(_addresses(earlier).start == source.data_ptr() for _, earlier in self._sources):
            log.note_fault("pinned memory was used again before its copy to the card had completed")
        time = next(_clock)
        _spoil(target)
        self._sources.append((time, source))
        self._copies.append((time, target, source.clone()))
        log.launches["upload"] += 1

    def release_sources(self, until):
        while self._sources and self._sources[0][0] < until:
            self._sources.popleft()

    @torch.inference_mode()  # as the targets' views were made
    def wait_event(self, event):
        if event._stream is _COMPUTE:
            self._waited_until = max(self._waited_until, event._time)
        elif self is _COMPUTE and event._stream:
            copies = event._stream._copies
            while copies and copies[0][0] < event._time:
                _, target, values = copies.popleft()
                target.copy_(values)

    def synchronize(self):
        wait("a stream")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


_COMPUTE = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", _COMPUTE)


def _set_stream(stream):
    """Only the thread that reads weights gets a stream of its own. Graphs are warmed up on the compute stream."""
    if threading.current_thread().name.startswith("graftwork-weights"):
        _thread.stream = stream


class Graph:
    """Like a CUDA graph, it replays kernels on the memory and with the host values that they had during the capture."""

    def __init__(self):
        self.kernels, self.overwritten = [], []

    def capture_begin(self, *args, **options):
        global capturing
        capturing = self

    def capture_end(self):
        global capturing
        capturing = None
        while self.overwritten:  # CUDA runs nothing during a capture
            tensor, before = self.overwritten.pop()
            tensor.copy_(before)

    def replay(self):
        log.launches["graph"] += 1
        for kernel in self.kernels:
            kernel()


@contextmanager
def _capture(graph, *args, **options):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


# What stands in for the functions and classes of these names in `torch.cuda`.
CUDA_API = {
    "Event": Event,
    "Stream": Stream,
    "CUDAGraph": Graph,
    "graph": _capture,
    "graph_pool_handle": object,
    "stream": nullcontext,
    "current_stream": current_stream,
    "set_stream": _set_stream,
    "current_device": lambda: 0,
    "synchronize": lambda device=None: wait("synchronize"),
    "get_sync_debug_mode": lambda: _sync_debug_mode,
    "set_sync_debug_mode": _set_sync_debug_mode,
}
