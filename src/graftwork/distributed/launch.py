"""Starts a job's ranks on this machine, and makes sure that none outlives the launcher.

torch's `elastic_launch` is not used, because after a rank has died it waits a fixed 30 seconds for the others, which
defer SIGTERM to the end of a step that they cannot finish. docs/clusters.md lists the other differences.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.distributed.mesh import ParallelDims
from graftwork.errors import RunError

Result = TypeVar("Result")
Workers = dict[Connection, BaseProcess]  # in rank order, keyed by the pipe that the rank reports on

_GRACE_SECONDS = 2  # after one rank's error, for rank 0 to close its files
# Ranks are forked from a server process that has imported these once.
_PRELOADED = ["graftwork.engine.engine", __name__, "torch.distributed.fsdp", "torch._dynamo"]


def run_on_ranks(function: Callable[[Settings], Result], settings: Settings) -> Result:
    """Runs `function` on every rank and returns rank 0's result. On one rank, or under torchrun, it is a plain call."""
    size = ParallelDims.from_settings(settings.parallel).world_size
    if size == 1 or parallel_state.launched_world_size() is not None:
        return function(settings)
    parallel_state.check_devices(settings, size)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    workers: Workers = {}
    with tempfile.TemporaryDirectory(prefix="graftwork-") as folder, _forward_signals(workers) as signals:
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                arguments = writer, _rank_environment(rank, size), str(Path(folder, "store")), function, settings
                process = context.Process(target=_run_rank, args=arguments, name=f"Rank {rank}")
                process.start()
                workers[reader] = process
                writer.close()
            return _wait_for_result(workers, signals)
        finally:
            _signal_all(workers, signal.SIGKILL)
            for pipe, worker in workers.items():
                worker.join()
                pipe.close()


def stop_signals() -> list[signal.Signals]:
    """A closed terminal sends SIGHUP, unless under nohup. Schedulers can send SIGUSR1 before a job's time is up."""
    others = [number for number in (signal.SIGHUP, signal.SIGUSR1) if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *others]


def _rank_environment(rank: int, size: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        defaults["GLOO_SOCKET_IFNAME"] = loopback  # nothing outside this machine needs to reach the ranks
    identity = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return defaults | dict(os.environ) | {name: str(value) for name, value in identity.items()}


def _wait_for_result(workers: Workers, signals: Sequence[int]) -> Any:
    """Returns rank 0's result, or raises the first error. Of two errors of one type, rank 0's is preferred."""
    results: dict[Connection, Any] = {}
    rank0_pipe = next(iter(workers))
    failure = deadline = None
    while pending := workers.keys() - results:
        ready: Any = wait(pending, None if deadline is None else max(0, deadline - time.monotonic()))
        if not ready:
            break
        for pipe in ready:
            try:
                results[pipe], error = pickle.loads(pipe.recv_bytes())
            except EOFError:  # the rank died without reporting
                if signals:
                    raise SystemExit(128 + signals[0]) from None
                raise failure or _describe_exit(workers[pipe]) from None
            if error and (failure is None or (pipe is rank0_pipe and type(error) is type(failure))):
                failure = error
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    if failure:
        raise failure
    return results[rank0_pipe]


def _describe_exit(process: BaseProcess) -> RunError:
    process.join()
    if (code := process.exitcode or 0) >= 0:
        return RunError(f"{process.name} exited with code {code}.")
    cause = " That is often the kernel, when memory runs out." if code == -signal.SIGKILL else ""
    return RunError(f"{process.name} was ended by {signal.Signals(-code).name}.{cause}")


def _signal_all(workers: Workers, number: int) -> None:
    for process in workers.values():
        with suppress(ProcessLookupError):
            os.kill(process.pid or 0, number)


@contextmanager
def _forward_signals(workers: Workers) -> Iterator[list[int]]:
    """Passes stop signals on to the ranks, and yields the list of those received. A second SIGINT kills."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        _signal_all(workers, signal.SIGKILL if received.count(signal.SIGINT) > 1 else number)

    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_rank(
    pipe: Connection, environment: dict[str, str], store: str, function: Callable[[Settings], Any], settings: Settings
) -> None:
    gc.freeze()  # a collection would write to every imported object, and so copy the pages that the ranks share
    lock = threading.Lock()  # the watchdog's thread may report too

    def report(result: Any, error: Exception | None) -> NoReturn:
        """Reports and waits to be killed. Exiting would close sockets, and the errors from that would hide this one."""
        message = pickle.dumps((result, error))  # the pipe's own pickler would put tensors in shared memory
        with lock:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()
            pipe.send_bytes(message)
            _exit_with_launcher()

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ.clear()  # it is the fork server's, which may date from an earlier launch
    os.environ.update(environment)
    try:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
        world = parallel_state.init_distributed(settings, dist.FileStore(store, -1), lambda error: report(None, error))
        result = function(settings)
        report(result if world.rank == 0 else None, None)
    except BrokenPipeError as error:  # stdout was closed, for example by `head`
        report(None, error)
    except (Exception, SystemExit) as error:
        report(None, parallel_state.report_failure(error))


def _exit_with_launcher() -> NoReturn:
    launcher = multiprocessing.parent_process()
    assert launcher
    launcher.join()
    os._exit(1)
