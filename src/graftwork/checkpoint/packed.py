"""MXFP4 pairs in a checkpoint, read as the weights that they stand in for."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.checkpoint.regions import StoredTensor
from graftwork.errors import UserError
from graftwork.ops.mxfp4 import COLUMNS_A_BYTE, GROUP, PACKED, SCALE, decode
from graftwork.parallel.shard import Index


class DecodedTensor(NamedTuple):
    packed: "Readable"
    scale: "Readable"
    kind: str = "BF16"

    @property
    def path(self) -> Path:
        return self.packed.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape[0], self.scale.shape[1] * GROUP

    def read(self, index: Index | None = None) -> Tensor:
        """Decodes the groups of columns that the block touches."""
        rows, columns = index or (slice(None), slice(None))
        start, stop, _ = columns.indices(self.shape[1])
        first, end = start // GROUP, -(-stop // GROUP)
        packed = self.packed.read((rows, slice(first * GROUP // 2, end * GROUP // 2)))
        values = decode(packed, self.scale.read((rows, slice(first, end))), torch.bfloat16)
        return values[:, start - first * GROUP : stop - first * GROUP].contiguous()

    def own_bytes(self, index: Index) -> dict[str, Tensor]:
        """Of each of the pair, the bytes whose first column is in the block. So each byte belongs to one block."""
        rows, columns = index
        found = {}
        for (leaf, width), stored in zip(COLUMNS_A_BYTE.items(), (self.packed, self.scale), strict=True):
            start, stop = (-(-each // width) for each in (columns.start, columns.stop))
            if start < stop:
                found[leaf] = stored.read((rows, slice(start, stop)))
        return found


Readable = StoredTensor | DecodedTensor


def with_pairs_decoded(tensors: Mapping[str, Readable], kept: Collection[str] = ()) -> dict[str, Readable]:
    """Each pair as one `.weight`, unless it is among those `kept`. Pairs are known by their names' ends."""
    found: dict[str, Readable] = {}
    for name, stored in tensors.items():
        module, _, leaf = name.rpartition(".")
        if name in kept or leaf not in (PACKED, SCALE) or f"{module}.{PACKED}" not in tensors:
            found[name] = stored
        elif leaf == PACKED:
            if f"{module}.weight" in tensors:
                raise UserError(f"{stored.path}: {module} is stored both packed and as a weight.")
            found[f"{module}.weight"] = _pair(name, stored, tensors.get(f"{module}.{SCALE}"))
    return found


def _pair(name: str, packed: Readable, scale: Readable | None) -> DecodedTensor:
    if scale is None:
        raise UserError(f"{packed.path}: {name} has no {SCALE} beside it.")
    is_mxfp4 = packed.kind == scale.kind == "U8" and len(scale.shape) == 2
    if not is_mxfp4 or packed.shape != (scale.shape[0], scale.shape[1] * GROUP // 2):
        raise UserError(f"{packed.path}: {name} is quantised, and not as MXFP4, which is the one form that is read.")
    return DecodedTensor(packed, scale)
