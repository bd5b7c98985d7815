"""Quantised tensors in a checkpoint, read as the weights that they stand for.

MXFP4 is `weight_packed` with `weight_scale`. FP8 is `weight` with `weight_scale_inv`, a factor for each square block.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.checkpoint.regions import FLOAT_TYPES, StoredTensor
from graftwork.errors import UserError
from graftwork.ops.codecs import MXFP4, Codec, fp8
from graftwork.parallel.shard import Index


class DecodedTensor(NamedTuple):
    codes: StoredTensor
    scales: StoredTensor
    codec: Codec
    rows_a_scale: int = 1
    kind: str = "BF16"  # in which it is written decoded, unless another is asked for

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.codec.bits

    def read(self, index: Index | None = None) -> Tensor:
        """Exactly, in fp32."""
        rows, columns = index or (slice(0, size) for size in self.shape)
        groups = self.codec.groups(columns)
        skipped = groups.start * self.codec.group
        return self.codec.decode(*self.encoded(rows, groups), torch.float32)[
            :, columns.start - skipped : columns.stop - skipped
        ]

    def encoded(self, rows: slice, groups: range) -> tuple[Tensor, Tensor]:
        """As the codec takes them: whole groups, and scales for each row."""
        size, height = self.codec.group_bytes, self.rows_a_scale
        codes = self.codes.read((rows, slice(groups.start * size, groups.stop * size))).view(torch.uint8)
        scales = self.scales.read(
            (slice(rows.start // height, -(-rows.stop // height)), slice(groups.start, groups.stop))
        )
        scales = scales.repeat_interleave(height, dim=0)[rows.start % height :][: len(codes)]
        return F.pad(codes, (0, len(groups) * size - codes.shape[1])), scales.to(self.codec.scale_type)

    def own_blocks(self, index: Index) -> list[Tensor]:
        """The codes and scales whose first value lies in a block. So each belongs to one block of any tiling."""
        found = []
        for stored, units in (
            (self.codes, (1, 8 // self.codec.bits)),
            (self.scales, (self.rows_a_scale, self.codec.group)),
        ):
            own = tuple(
                slice(-(-part.start // unit), -(-part.stop // unit)) for part, unit in zip(index, units, strict=True)
            )
            found += [stored.read(own)] if all(part.start < part.stop for part in own) else []
        return found


Readable = StoredTensor | DecodedTensor


def with_pairs_decoded(tensors: Mapping[str, StoredTensor], fp8_block: tuple[int, int]) -> dict[str, Readable]:
    """Each pair as one `.weight`. Pairs are known by their names and types, whatever a config says."""
    found: dict[str, Readable] = {}
    partners = set()
    for name, stored in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight_packed":
            if f"{module}.weight" in tensors:
                raise UserError(f"{stored.path}: {module} is stored both packed and as a weight.")
            partners.add(partner := f"{module}.weight_scale")
            found[f"{module}.weight"] = _pair(name, stored, tensors.get(partner), MXFP4, 1)
        elif stored.kind == "F8_E4M3" and (partner := f"{name}_scale_inv") in tensors:
            partners.add(partner)
            found[name] = _pair(name, stored, tensors[partner], fp8(fp8_block[1]), fp8_block[0])
        else:
            found[name] = stored
    return {name: each for name, each in found.items() if name not in partners}


def _pair(name: str, codes: StoredTensor, scales: StoredTensor | None, codec: Codec, height: int) -> DecodedTensor:
    if scales is None:
        raise UserError(f"{codes.path}: {name} has no weight_scale beside it.")
    is_mxfp4 = codes.kind == scales.kind == "U8" and math.prod(codes.shape[1:]) % MXFP4.group_bytes == 0
    has_types = is_mxfp4 if codec == MXFP4 else scales.kind in FLOAT_TYPES
    units = height, codec.group_bytes
    if (
        not has_types
        or len(codes.shape) != 2
        or scales.shape != tuple(-(-size // unit) for size, unit in zip(codes.shape, units, strict=True))
    ):
        raise UserError(
            f"{codes.path}: {name} is not {codec.name} with a scale for each {height} x {codec.group} block."
        )
    return DecodedTensor(codes, scales, codec, height)
