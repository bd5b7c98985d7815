"""Shares a batch out between the data replicas, with no rank reading more than about twice its own part.

Each replica outlines a stretch of the batch, and they exchange the outlines. From those, all work out the same
assignment, and each reads the units that it gets.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.balance import assign_replicas, outline
from graftwork.batch.example import LocalBatch, LossUnit, Unit
from graftwork.batch.packing import Packer
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.shared_work import gather_table, max_over, sum_over
from graftwork.errors import UserError

Row = TypeVar("Row", covariant=True)


class IndexedRows(Protocol[Row]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Row: ...


class Replicas:
    """Every rank makes each call. `packer` tells what a unit costs in training."""

    def __init__(self, mesh: Mesh, packer: Packer) -> None:
        self._group, self._world, self._packer = mesh.dp, mesh.world, packer
        self._speaks_for_replica = not (mesh.tp.rank or mesh.cp.rank or mesh.pp.rank)

    def share(self, rows: IndexedRows[Iterable[Unit]]) -> LocalBatch[Unit]:
        """This replica's units, in their order. The rows must be the same on every rank, and few of them are read."""
        if self._group.size == 1:
            return LocalBatch(unit for index in range(len(rows)) for unit in rows[index])
        read = lru_cache(1)(lambda index: list(rows[index]))
        return LocalBatch(read(row)[place] for row, place in self._assign(len(rows), read, self._packer))

    def own_indices(self, units: Sequence[LossUnit], packer: Packer) -> Sequence[int]:
        """The units that this replica computes, of a batch that is either whole or local."""
        if self._group.size == 1 or isinstance(units, LocalBatch):
            return range(len(units))
        return [row for row, _ in self._assign(len(units), lambda index: [units[index]], packer)]

    def sum(self, *values: float) -> list[float]:
        """Each value's sum over the replicas. Every rank gets the same bits."""
        return sum_over(self._world, *(values if self._speaks_for_replica else [0] * len(values)))

    def max(self, *values: float) -> list[float]:
        return max_over(self._world, *values)

    def totals(
        self, units: Sequence[Unit], measure: Callable[[Sequence[Unit]], Sequence[float] | None], count: int = 0
    ) -> list[float]:
        """`measure` checks some of a batch's units and returns `count` sums over them. This gives the batch's sums.

        Each replica measures a stretch of a whole batch, or all of a local one. A UserError is raised on every rank.
        """
        stretch = self._group.shard_range(len(units))
        try:
            own = units if isinstance(units, LocalBatch) else units[stretch.start : stretch.stop]
            has_failed, *sums = self.sum(0, *measure(own) or ())
        except UserError:
            has_failed, *sums = self.sum(1, *[0] * count)
        if has_failed:  # this raises the error again, with the examples numbered as the caller has them
            self._world.run_on_all(lambda: measure(units))
        return sums

    def _assign(self, count: int, read: Callable[[int], Sequence[LossUnit]], packer: Packer) -> list[list[int]]:
        """For each of this replica's units, which of the `count` rows it is in, and its place in that row."""

        def describe(stretch: range) -> NDArray[np.uint32]:
            """A line for each unit of these rows: its row, its place, and then its outline."""
            # The row before the stretch is read too, for what the first unit has in common with it.
            indices = range(max(stretch.start - 1, 0) if stretch else stretch.stop, stretch.stop)
            units = {(index, place): unit for index in indices for place, unit in enumerate(read(index))}
            adapters = packer.adapter_indices and [packer.adapter_indices[index] for index, _ in units]
            places = np.array(list(units), np.uint32).reshape(-1, 2)
            table = np.hstack([places, outline(replace(packer, adapter_indices=adapters), list(units.values()))])
            return table[places[:, 0] >= stretch.start]

        table = gather_table(self._group, count, describe)
        own = np.flatnonzero(assign_replicas(table[:, 2:], self._group.size) == self._group.rank)
        return table[own, :2].tolist()
