"""Quantised tensors in a checkpoint, read as the weights that they stand for.

MXFP4 and INT4 are `weight_packed` with `weight_scale`, and gpt-oss's stacks in MXFP4 `NAME_blocks` with `NAME_scales`.
FP8 is `weight` with `weight_scale_inv`, a factor for each square block.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.checkpoint.regions import FLOAT_TYPES, StoredTensor
from graftwork.errors import UserError
from graftwork.ops.codecs import INT4, MXFP4, Codec, fp8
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

    def at(self, index: int) -> "DecodedTensor":
        return self._replace(codes=self.codes.at(index), scales=self.scales.at(index))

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


class PackedStack(NamedTuple):
    """It stands for [experts, in, out], as transformers decodes it. Its codes are [experts, out, in]."""

    matrices: DecodedTensor
    codec: Codec = MXFP4
    kind: str = "BF16"

    @property
    def path(self) -> Path:
        return self.matrices.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices.codes.shape[0], *self.at(0).shape[::-1]

    def at(self, expert: int) -> DecodedTensor:
        return self.matrices.at(expert)

    def read(self) -> Tensor:
        """In bf16, which holds MXFP4 exactly."""
        whole = torch.empty(self.shape, dtype=torch.bfloat16)
        for expert, matrix in enumerate(whole):
            matrix.copy_(self.at(expert).read().T)
        return whole


Decoded = DecodedTensor | PackedStack
Readable = StoredTensor | Decoded


def with_pairs_decoded(tensors: Mapping[str, StoredTensor], fp8_block: tuple[int, int]) -> dict[str, Readable]:
    """Each pair as one `.weight`. Pairs are known by their names and types, whatever a config says."""
    found: dict[str, Readable] = {}
    partners = set()
    for name, stored in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight_packed":
            if f"{module}.weight" in tensors:
                raise UserError(f"{stored.path}: {module} is stored both packed and as a weight.")
            partners |= {partner := f"{module}.weight_scale", f"{module}.weight_shape"}
            codec = INT4 if stored.kind == "I32" else MXFP4
            found[f"{module}.weight"] = _pair(name, _as_bytes(stored), tensors.get(partner), codec, 1)
        elif name.endswith("_blocks") and (partner := f"{name.removesuffix('_blocks')}_scales") in tensors:
            partners.add(partner)
            found[name.removesuffix("_blocks")] = _stack(name, stored, tensors[partner])
        elif stored.kind == "F8_E4M3" and (partner := f"{name}_scale_inv") in tensors:
            partners.add(partner)
            found[name] = _pair(name, stored, tensors[partner], fp8(fp8_block[1]), fp8_block[0])
        else:
            found[name] = stored
    return {name: each for name, each in found.items() if name not in partners}


def _pair(name: str, codes: StoredTensor, scales: StoredTensor | None, codec: Codec, height: int) -> DecodedTensor:
    if scales is None:
        raise UserError(f"{codes.path}: {name} has no weight_scale beside it.")
    has_types = scales.kind == "U8" if codec == MXFP4 else scales.kind in FLOAT_TYPES
    if codec.bits == 4:
        has_types &= codes.kind == "U8" and math.prod(codes.shape[1:]) % codec.group_bytes == 0
    if codec == INT4 and scales.kind != "BF16":
        codec = replace(codec, scale_type=torch.float32)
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


def _as_bytes(codes: StoredTensor) -> StoredTensor:
    """Words are little-endian, so their nibbles are in the order of any codec's."""
    if codes.kind != "I32" or not codes.shape:
        return codes
    return codes._replace(kind="U8", shape=(*codes.shape[:-1], 4 * codes.shape[-1]))


def _stack(name: str, blocks: StoredTensor, scales: StoredTensor) -> PackedStack:
    if not (
        blocks.kind == scales.kind == "U8"
        and len(scales.shape) == 3
        and blocks.shape == (*scales.shape, MXFP4.group_bytes)
    ):
        raise UserError(f"{blocks.path}: {name} is not mxfp4 with a scale for each block of {MXFP4.group}.")
    codes = blocks._replace(shape=(*scales.shape[:2], scales.shape[2] * MXFP4.group_bytes))
    return PackedStack(DecodedTensor(codes, scales, MXFP4))
