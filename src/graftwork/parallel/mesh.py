"""This rank's groups. Ranks count through tp fastest, then dp, then pp, so a tensor group lies within a node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from graftwork.parallel.degrees import Degrees
from graftwork.parallel.group import ALONE, Group

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Mesh:
    degrees: Degrees = field(default_factory=Degrees)
    world: Group = ALONE
    data: Group = ALONE
    pipeline: Group = ALONE
    ends: Group = ALONE  # the first stage and the last, which both hold a tied embedding
    dispatch: Group = ALONE  # data replicas that hold different experts
    expert_data: Group = ALONE  # data replicas that hold the same ones
    runs: Mapping[int, Group] = field(default_factory=lambda: {1: ALONE})  # n -> this rank's n neighbours within tp

    @classmethod
    def outline(cls, degrees: Degrees) -> Self:
        """The sizes of the first rank's groups, for a model in one stage. It builds modules, and cannot communicate."""
        sizes = {
            "data": degrees.dp,
            "ends": min(2, degrees.pp),
            "dispatch": degrees.dispatch,
            "expert_data": degrees.expert_copies,
        }
        runs = {size: Group(size=size) for size in range(1, degrees.tp + 1) if degrees.tp % size == 0}
        return cls(degrees, runs=runs, **{name: Group(size=size) for name, size in sizes.items()})

    @property
    def tensor(self) -> Group:
        return self.runs[self.degrees.tp]

    @property
    def expert_tensor(self) -> Group:
        return self.runs[self.degrees.expert_slices]

    @property
    def expert_rank(self) -> int:
        """Which of the `ep` equal runs of experts this rank holds."""
        return self.tensor.rank // self.expert_tensor.size * self.dispatch.size + self.dispatch.rank

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def results(self, value: Value) -> list[Value]:
        """The value of each stage of each data replica, on every rank. Tensor ranks agree, so one speaks for them."""
        found = self.world.collect([value] if self.tensor.rank == 0 else [])
        return [each for values in found for each in values]

    def merged(self, entries: dict[Key, Value]) -> dict[Key, Value]:
        return {key: value for each in self.results(entries) for key, value in each.items()}


@cache
def build_mesh(degrees: Degrees, world: Group, backend: str, timeout: float) -> Mesh:
    """Every rank of the job must call this."""
    dp, tp, pp, _ = degrees
    grid = torch.arange(degrees.world).view(pp, degrees.expert_copies, degrees.dispatch, tp)

    def along(ranks: Tensor, axis: int) -> Group:
        rows = ranks.movedim(axis, -1).reshape(-1, ranks.shape[axis])
        return _subgroup(tuple(map(tuple, rows.tolist())), backend, timeout)

    return Mesh(
        degrees,
        world,
        data=along(grid.view(pp, dp, tp), 1),
        pipeline=along(grid, 0),
        ends=along(grid[sorted({0, pp - 1})], 0),
        dispatch=along(grid, 2),
        expert_data=along(grid, 1),
        runs={size: along(grid.view(-1, size), 1) for size in range(1, tp + 1) if tp % size == 0},
    )


@cache
def _subgroup(groups: tuple[tuple[int, ...], ...], backend: str, timeout: float) -> Group:
    if len(groups[0]) == 1:
        return ALONE
    handle, _ = dist.new_subgroups_by_enumeration([list(each) for each in groups], timedelta(seconds=timeout), backend)
    return ALONE if handle is None else Group(handle, dist.get_rank(handle), len(groups[0]))
