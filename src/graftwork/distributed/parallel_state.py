"""This process's membership in a job of several ranks. It is initialized once, and lasts until the process exits."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, cast
from uuid import uuid4

import torch
import torch.distributed as dist

from graftwork.config.settings import Settings
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.watchdog import Watchdog
from graftwork.errors import RunError, UserError

_UNTIMED = timedelta(days=7)  # gloo needs some limit

_world, _watchdog = SINGLE_RANK, None


def get_world_group() -> RankGroup:
    return _world


def get_untimed_group() -> RankGroup:
    """All ranks, on the host, for waits that `parallel.timeout` must not end. Every rank must call this.

    The watchdog still ends the wait if a rank dies or freezes.
    """
    return _world if _world.size == 1 else _untimed_copy(_world)


def new_host_group(world: RankGroup, timeout: float) -> RankGroup:
    """All ranks again, in a gloo group whose collectives no other group's can meet. Every rank must call this."""
    if world.size == 1:
        return world
    return RankGroup(dist.new_group(timeout=timedelta(seconds=timeout), backend="gloo"), world.rank, world.size)


def holding_the_gil() -> AbstractContextManager[None]:
    """For a long call that keeps this rank from sending heartbeats. The other ranks then do not take it for frozen."""
    return _watchdog.busy() if _watchdog else nullcontext()


def launched_world_size() -> int | None:
    """The number of ranks that a launcher such as torchrun has started, or None if there is no launcher."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def check_devices(settings: Settings, local_ranks: int) -> None:
    if _uses_cuda(settings) and local_ranks > (devices := torch.cuda.device_count()):
        raise UserError(
            f"{local_ranks} ranks need a GPU each, and this machine has {devices}. Lower parallel.*, start the ranks "
            "on several nodes with torchrun, or set device=cpu."
        )


def backend(settings: Settings) -> str:
    """Even with GPUs, CPU tensors and Python objects go through gloo."""
    return "cpu:gloo,cuda:nccl" if _uses_cuda(settings) else "gloo"


def exit_with(error: UserError | RunError) -> NoReturn:
    """Prints the error and exits without cleaning up, which would wait for ranks that are gone."""
    print(f"error: {error}\n", end="", file=sys.stderr, flush=True)  # in one write, since a node's ranks share stderr
    os._exit(2 if isinstance(error, UserError) else 1)


def init_distributed(
    settings: Settings, store: dist.Store | None = None, abort: Callable[[RunError], object] = exit_with
) -> RankGroup:
    """Joins the job that RANK and WORLD_SIZE describe, if any. `abort` is called when another rank has failed."""
    global _world, _watchdog
    if _world is not SINGLE_RANK or (size := launched_world_size() or 1) == 1:
        return _world
    timeout = timedelta(seconds=settings.parallel.timeout)
    if dist.is_initialized():  # the caller set up torch.distributed, and so watches for failures too
        _world = RankGroup(dist.new_group(timeout=timeout, backend=backend(settings)), dist.get_rank(), size)
        if _uses_cuda(settings):
            _claim_device(settings, _world)
        return _world

    rank = int(os.environ["RANK"])
    if _uses_cuda(settings):
        check_devices(settings, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if store is None:
        store = next(dist.rendezvous("env://", timeout=timeout))[0]
        store = dist.PrefixStore(_agree_on_fresh_prefix(store, rank, size, timeout), store)
    watchdog = Watchdog(cast(Any, store).clone(), rank, size, settings.parallel.timeout, abort)
    dist.init_process_group(backend(settings), store=store, rank=rank, world_size=size, timeout=timeout)
    store.set_timeout(timeout)  # NCCL waits in the store when ranks first meet. The launcher's allows only 5 minutes.
    _world, _watchdog = RankGroup(dist.group.WORLD, rank, size), watchdog
    watchdog.start()
    atexit.register(_shut_down)
    return _world


def report_failure(error: BaseException) -> UserError | RunError:
    """Tells the other ranks that this one has failed, and returns the error to exit with."""
    if _watchdog:
        return _watchdog.report_failure(error)
    return error if isinstance(error, UserError | RunError) else RunError(f"A rank failed to start: {error!r}")


def distinct_device(devices: Sequence[tuple[Hashable, int]], rank: int) -> int:
    """Keeps the GPU that a rank is on, unless the ranks that see the same GPUs are not all on different ones.

    `devices` has for each rank the set of GPUs that it sees, under any name, and the index of its current one.
    """
    visible, current = devices[rank]
    neighbours = {other: index for other, (seen, index) in enumerate(devices) if seen == visible}
    return current if len(set(neighbours.values())) == len(neighbours) else list(neighbours).index(rank)


def _claim_device(settings: Settings, world: RankGroup) -> None:
    """A caller that made the process group may have chosen each rank's GPU, or left them all on the first."""
    visible = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count()))
    devices = world.all_gather_object((visible, torch.cuda.current_device()))
    world.run_on_all(lambda: check_devices(settings, sum(seen == visible for seen, _ in devices)))
    torch.cuda.set_device(distinct_device(devices, world.rank))


@cache
def _untimed_copy(world: RankGroup) -> RankGroup:
    return new_host_group(world, _UNTIMED.total_seconds())


def _agree_on_fresh_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun keeps its store across restarts, so rank 0 hands the others a key prefix with no stale keys under it."""
    unique_key = f"graftwork/{uuid4()}"
    if rank:
        store.set(f"graftwork/asking/{rank}", unique_key)
        prefix = store.get(unique_key).decode()
        store.set(f"{prefix}/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    while absent := [other for other in range(1, size) if not store.check([f"{unique_key}/{other}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"Rank {absent[0]} did not start within parallel.timeout={timeout.total_seconds():g}.")
        for request_key in (f"graftwork/asking/{other}" for other in absent):
            if store.check([request_key]):
                store.set(store.get(request_key).decode(), unique_key)
        time.sleep(0.05)
    return unique_key


def _shut_down() -> None:
    assert _watchdog
    if error := getattr(sys, "last_value", None):  # the script is exiting on an uncaught exception
        exit_with(report_failure(error))
    _watchdog.stop()
    if dist.is_initialized():
        dist.destroy_process_group()


def _uses_cuda(settings: Settings) -> bool:
    return settings.device != "cpu" and torch.cuda.is_available()
