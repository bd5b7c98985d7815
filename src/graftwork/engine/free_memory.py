"""The memory that a rank may take: `memory_gib`, or else what is free on its device."""

import math
import socket
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

import psutil
import torch

from graftwork.distributed.collectives import SINGLE_RANK, RankGroup

GIB = 2**30
# On a CPU: Python and the libraries, and what they add once a model runs. On a GPU: the context and the collectives.
_CPU_PROCESS_BYTES, _CPU_GROWTH_BYTES, _GPU_PROCESS_BYTES = 700 * 2**20, 300 * 2**20, 2 * GIB
_GPU_UNTRACKED_BYTES = GIB  # of those, what is kept from PyTorch's allocator
# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files with the limit and the usage,
# and the keys in memory.stat of the caches that the kernel can drop.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


class MemoryBudget(NamedTuple):
    limit: float  # in bytes, for one rank
    process: int  # the part of the limit that the process takes without this engine's tensors
    host: float = math.inf  # beside a GPU, a rank's share of the host's free memory

    @classmethod
    def assumed(cls, device: torch.device, limit: float) -> Self:
        """For a process that has not been started, as in `plan`."""
        return cls(limit, _CPU_PROCESS_BYTES if device.type == "cpu" else _GPU_PROCESS_BYTES)

    @classmethod
    def at_hand(cls, device: torch.device, memory_gib: float | None, world: RankGroup = SINGLE_RANK) -> Self:
        """Call it before the weights load. All ranks get the budget of the one that has least."""
        process = cls.assumed(device, 0).process
        host = free_host_bytes() / world.all_gather_object(socket.gethostname()).count(socket.gethostname())
        if device.type == "cpu":
            resident = psutil.Process().memory_info().rss
            process = max(process, resident + _CPU_GROWTH_BYTES)
            free = resident + host
        elif device.type == "meta":
            free = math.inf
        else:
            gpu = torch.get_device_module(device)
            unused, total = gpu.mem_get_info()
            process += gpu.memory_allocated()  # another engine's tensors, or the caller's
            free = min(unused + gpu.memory_reserved(), _callers_fraction(gpu) * total + _GPU_UNTRACKED_BYTES)
            # At its cap the allocator frees its cache, and then fails in a way that a batch can recover from. Without
            # one it would fill the card, and NCCL or the driver would be the one to fail.
            cap = (memory_gib * GIB if memory_gib else free) - _GPU_UNTRACKED_BYTES
            gpu.set_per_process_memory_fraction(min(_callers_fraction(gpu), max(cap, 0) / total))
        limits, processes, hosts = zip(*world.all_gather_object((free, process, host)), strict=True)
        return cls(memory_gib * GIB if memory_gib else min(limits), max(processes), min(hosts))


@cache
def _callers_fraction(gpu: ModuleType) -> float:
    """The share of the card that the allocator was allowed before the first engine capped it."""
    return float(gpu.get_per_process_memory_fraction())


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the host can give without swapping, or less if a container's limit comes first."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """A limit may be set on the process's group or on any group above it. A container sees its own as the top one."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_keys = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / path for path in (group, *group.parents)):
            try:
                room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # the group is hidden, or its limit is "max"
                continue
            yield room + sum(int(stats.get(key, 0)) for key in cache_keys)
