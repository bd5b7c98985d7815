"""The embedding and the head of a model whose vocabulary has grown by new tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor
from graftwork.distributed.sharding import Index

_BLOCK_ELEMENTS = 2**22


def row_blocks(table: StoredTensor) -> Iterator[Tensor]:
    """A table's rows in fp32, a few MiB at a time."""
    num_rows, *columns = table.shape
    height = max(1, _BLOCK_ELEMENTS // math.prod(columns))
    for start in range(0, num_rows, height):
        yield table.read((slice(start, min(start + height, num_rows)), *(slice(0, size) for size in columns))).float()


@dataclass(frozen=True)
class StoredWithAddedRows:
    """Reads like a `StoredTensor`. Each added row is the mean of the stored ones.

    A new token's logit is then the mean logit, so it takes at most 1 / vocabulary of the probability from the others.
    """

    table: StoredTensor
    num_added: int

    @property
    def path(self) -> Path:
        return self.table.path

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.table,)

    @property
    def dtype_name(self) -> str:
        return self.table.dtype_name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[0] + self.num_added, *self.table.shape[1:]

    def at(self, index: int) -> StoredTensor:
        return self.table.at(index)

    def read(self, index: Index | None = None) -> Tensor:
        rows, *columns = index or [slice(None)] * len(self.shape)
        stored = self.table.read((rows, *columns))
        if not (missing := len(range(self.shape[0])[rows]) - len(stored)):
            return stored
        return torch.cat([stored, self._mean[tuple(columns)].expand(missing, *stored.shape[1:])])

    @cached_property
    def _mean(self) -> Tensor:
        """Summed in fp64, so that it rounds to the same values on every rank and machine."""
        total = torch.stack([block.double().sum(0) for block in row_blocks(self.table)]).sum(0)
        return (total / self.table.shape[0]).to(FLOAT_DTYPES[self.dtype_name])
