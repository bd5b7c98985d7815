"""The sizes of a parallel layout, and this rank's group along every dimension of it.

Ranks count through tp fastest, then cp, then dp, then pp, so a tensor-parallel group lies within a node.
Context-parallel ranks store the same weights and compute different tokens, as data replicas do. So gradients, FSDP,
experts and the sampler see one axis of dp x cp ranks. Only the packing of rows and attention tell the two apart.

Expert parallelism adds no ranks: it reuses those of a stage. The largest factor of `ep` that divides dp x cp lies
across that axis, whose ranks exchange tokens. The rest lies across tensor-parallel ranks, which already have the same
tokens, and whatever is left of `tp` shards each expert's weights.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Literal, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from graftwork.batch.token_split import TokenSplit
from graftwork.config.sections.parallel import ParallelSettings
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.sharding import Region, ShardSpec

Key = TypeVar("Key")
Value = TypeVar("Value")

_STAGE_COMPILE_SECONDS = 900


class ParallelDims(NamedTuple):
    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1

    @classmethod
    def from_settings(cls, parallel: ParallelSettings) -> Self:
        return cls(parallel.dp, parallel.tp, parallel.pp, parallel.ep, parallel.cp)

    @property
    def world_size(self) -> int:
        return self.dp_cp * self.tp * self.pp

    @property
    def dp_cp(self) -> int:
        """The number of ranks that store the same part of the model, and compute different tokens."""
        return self.dp * self.cp

    @property
    def dispatch_size(self) -> int:
        """The number of ranks that exchange tokens in one MoE all-to-all."""
        return math.gcd(self.ep, self.dp_cp)

    @property
    def expert_dp(self) -> int:
        return self.dp_cp // self.dispatch_size

    @property
    def expert_tp(self) -> int:
        return self.tp * self.dispatch_size // self.ep

    def __str__(self) -> str:
        return " ".join(f"parallel.{name}={size}" for name, size in self._asdict().items() if size > 1) or "one rank"


@dataclass(frozen=True)
class Mesh:
    dims: ParallelDims = field(default_factory=ParallelDims)
    world: RankGroup = SINGLE_RANK
    dp: RankGroup = SINGLE_RANK  # these train on different rows
    cp: RankGroup = SINGLE_RANK  # these split the tokens of the same rows
    dp_cp: RankGroup = SINGLE_RANK  # both of those
    pp: RankGroup = SINGLE_RANK
    tied_embedding: RankGroup = SINGLE_RANK  # the first and the last pipeline stage, which both store it
    dispatch: RankGroup = SINGLE_RANK  # ranks of `dp_cp` that have different experts
    expert_dp: RankGroup = SINGLE_RANK  # ranks of `dp_cp` that have the same experts
    # For every divisor n of tp, the n adjacent tensor-parallel ranks that include this one.
    tp_subgroups: Mapping[int, RankGroup] = field(default_factory=lambda: {1: SINGLE_RANK})
    is_sequence_parallel: bool = False

    @classmethod
    def fake(cls, dims: ParallelDims, is_sequence_parallel: bool = False) -> Self:
        """Rank 0's mesh with all layers in one stage and no process groups: enough to build modules, not run them."""
        return cls(
            dims,
            dp=RankGroup(size=dims.dp),
            cp=RankGroup(size=dims.cp),
            dp_cp=RankGroup(size=dims.dp_cp),
            tied_embedding=RankGroup(size=min(2, dims.pp)),
            dispatch=RankGroup(size=dims.dispatch_size),
            expert_dp=RankGroup(size=dims.expert_dp),
            tp_subgroups={size: RankGroup(size=size) for size in range(1, dims.tp + 1) if dims.tp % size == 0},
            is_sequence_parallel=is_sequence_parallel,
        )

    @property
    def tp(self) -> RankGroup:
        return self.tp_subgroups[self.dims.tp]

    @property
    def sequence(self) -> RankGroup:
        """The tensor-parallel ranks, if in training they split the tokens of whatever they would all compute."""
        return self.tp if self.is_sequence_parallel else SINGLE_RANK

    @property
    def token_split(self) -> TokenSplit:
        return TokenSplit(self.cp.rank, self.cp.size, self.sequence.rank, self.sequence.size)

    @property
    def expert_tp(self) -> RankGroup:
        return self.tp_subgroups[self.dims.expert_tp]

    @property
    def ep_rank(self) -> int:
        return self.tp.rank // self.expert_tp.size * self.dispatch.size + self.dispatch.rank

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    def replicated(self, shape: Sequence[int]) -> ShardSpec:
        """For a parameter outside the blocks that TP splits. Sequence parallelism leaves it a partial gradient."""
        return ShardSpec(Region.full(shape), self.sequence, self.dp_cp)

    def all_gather_results(self, value: Value) -> list[Value]:
        """Gathers one value per stage and rank of `dp_cp`. Tensor-parallel ranks agree, so only one sends."""
        gathered = self.world.all_gather_object([value] if self.tp.rank == 0 else [])
        return [result for results in gathered for result in results]

    def all_gather_dict(self, entries: dict[Key, Value]) -> dict[Key, Value]:
        return {key: value for result in self.all_gather_results(entries) for key, value in result.items()}


class FirstPassTimeout:
    """Lengthens the time-out while a pipeline compiles its kernels, which its stages do one after another."""

    def __init__(self, mesh: Mesh, timeout: float, compiles: bool) -> None:
        # A collective's time starts when it is queued, so it also runs while the stream waits for another stage.
        groups = mesh.world, mesh.dp, mesh.cp, mesh.dp_cp, mesh.pp, mesh.tied_embedding, mesh.dispatch, mesh.expert_dp
        self._groups = {group.process_group for group in (*groups, *mesh.tp_subgroups.values()) if group.size > 1}
        self._stages, self._timeout, self._extra_seconds = mesh.pp, timeout, mesh.pp.size * _STAGE_COMPILE_SECONDS
        self._pending = {"forward", "backward"} if compiles and mesh.pp.size > 1 else set()

    @contextmanager
    def during(self, kind: Literal["forward", "backward"]) -> Iterator[None]:
        """Wraps the passes of a batch. Only the first batch of each kind gets more time."""
        if kind not in self._pending:
            yield
            return
        # NCCL connects two stages at their first message. The receiver waits for that in the store, on its time-out.
        store = self._stages.process_group.get_group_store()
        store_timeout = store.timeout
        store.set_timeout(store_timeout + timedelta(seconds=self._extra_seconds))
        self._set_timeout(self._timeout + self._extra_seconds)
        try:
            yield
        finally:
            self._set_timeout(self._timeout)
            store.set_timeout(store_timeout)
        self._pending.remove(kind)

    def _set_timeout(self, seconds: float) -> None:
        for group in self._groups:
            group.set_timeout(timedelta(seconds=seconds))


@cache
def build_mesh(dims: ParallelDims, world: RankGroup, backend: str, timeout: float, is_sequence_parallel: bool) -> Mesh:
    """Creates the process groups, so every rank must call it."""
    dp, tp, pp, _, cp = dims
    grid = torch.arange(dims.world_size).view(pp, dims.expert_dp, dims.dispatch_size, tp)

    def along(ranks: Tensor, axis: int) -> RankGroup:
        rows = ranks.movedim(axis, -1).reshape(-1, ranks.shape[axis])
        return _subgroup(tuple(map(tuple, rows.tolist())), backend, timeout)

    return Mesh(
        dims,
        world,
        dp=along(grid.view(pp, dp, cp, tp), 1),
        cp=along(grid.view(pp, dp, cp, tp), 2),
        dp_cp=along(grid.view(pp, dp * cp, tp), 1),
        pp=along(grid, 0),
        tied_embedding=along(grid[sorted({0, pp - 1})], 0),
        dispatch=along(grid, 2),
        expert_dp=along(grid, 1),
        tp_subgroups={size: along(grid.view(-1, size), 1) for size in range(1, tp + 1) if tp % size == 0},
        is_sequence_parallel=is_sequence_parallel,
    )


@cache
def _subgroup(groups: tuple[tuple[int, ...], ...], backend: str, timeout: float) -> RankGroup:
    if len(groups[0]) == 1:
        return SINGLE_RANK
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], timedelta(seconds=timeout), backend)
    return SINGLE_RANK if group is None else RankGroup(group, dist.get_rank(group), len(groups[0]))
