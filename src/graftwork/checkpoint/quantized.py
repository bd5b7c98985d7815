"""Reads the quantized weights of a checkpoint, each of which is stored as codes (low-bit values) and scales.

MXFP4 and INT4 use `weight_packed` and `weight_scale`, and gpt-oss's MXFP4 experts `NAME_blocks` and `NAME_scales`.
FP8 uses `weight` and `weight_scale_inv`, which has one scale for each 2-D block of the matrix.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor
from graftwork.distributed.sharding import Index
from graftwork.errors import UserError
from graftwork.kernels.quantization import INT4, MXFP4, QuantCodec, fp8


class StoredQuantizedMatrix(NamedTuple):
    """Has the interface of a `StoredTensor`, and dequantizes as it reads."""

    codes: StoredTensor
    scales: StoredTensor
    codec: QuantCodec
    rows_per_scale: int = 1
    dtype_name: str = "BF16"  # the default dtype for writing it dequantized

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.codec.bits

    def at(self, index: int) -> "StoredQuantizedMatrix":
        return self._replace(codes=self.codes.at(index), scales=self.scales.at(index))

    def read(self, index: Index | None = None) -> Tensor:
        """Dequantizes a slice to fp32, which is exact."""
        rows, columns = index or (slice(0, size) for size in self.shape)
        groups = self.codec.groups_covering(columns)
        first_column = groups.start * self.codec.group_size
        values = self.codec.dequantize(*self.read_quantized(rows, groups), torch.float32)
        return values[:, columns.start - first_column : columns.stop - first_column]

    def read_quantized(self, rows: slice, groups: range) -> tuple[Tensor, Tensor]:
        """Returns codes and scales in the codec's form: codes padded to whole groups, and scales for every row."""
        height = len(range(self.shape[0])[rows])
        codes = torch.empty(height, len(groups) * self.codec.bytes_per_group, dtype=torch.uint8)
        scales = torch.empty(height, len(groups), dtype=self.codec.scale_dtype)
        self.read_quantized_into(rows, groups, codes, scales)
        return codes, scales

    def read_quantized_into(self, rows: slice, groups: range, codes: Tensor, scales: Tensor) -> None:
        size, height = self.codec.bytes_per_group, self.rows_per_scale
        width = min(groups.stop * size, self.codes.shape[1]) - groups.start * size
        stored_codes = self.codes._replace(dtype_name="U8")
        stored_codes.read((rows, slice(groups.start * size, groups.stop * size)), codes[:, :width])
        if width < codes.shape[1]:
            codes[:, width:].zero_()
        index = slice(rows.start // height, math.ceil(rows.stop / height)), slice(groups.start, groups.stop)
        if height == 1:
            self.scales.read(index, scales)
        else:
            scales.copy_(self.scales.read(index).repeat_interleave(height, dim=0)[rows.start % height :][: len(codes)])

    def read_raw(self, index: Index) -> list[Tensor]:
        """Reads the codes and scales whose first weight lies in a slice, so that disjoint slices share no byte."""
        blocks = []
        weights_per_code, weights_per_scale = (1, 8 // self.codec.bits), (self.rows_per_scale, self.codec.group_size)
        for stored, units in ((self.codes, weights_per_code), (self.scales, weights_per_scale)):
            spans = zip(index, units, strict=True)
            raw = tuple(slice(math.ceil(span.start / unit), math.ceil(span.stop / unit)) for span, unit in spans)
            if all(span.start < span.stop for span in raw):
                blocks.append(stored.read(raw))
        return blocks


class StoredQuantizedExperts(NamedTuple):
    """gpt-oss's experts. The weight is [experts, in, out], as in transformers, but the codes are [experts, out, in]."""

    matrices: StoredQuantizedMatrix
    codec: QuantCodec = MXFP4
    dtype_name: str = "BF16"

    @property
    def path(self) -> Path:
        return self.matrices.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices.codes.shape[0], *self.at(0).shape[::-1]

    def at(self, expert: int) -> StoredQuantizedMatrix:
        return self.matrices.at(expert)

    def read(self) -> Tensor:
        """Dequantizes all experts to bf16, which represents MXFP4 exactly."""
        experts = torch.empty(self.shape, dtype=torch.bfloat16)
        for expert, matrix in enumerate(experts):
            matrix.copy_(self.at(expert).read().T)
        return experts


StoredQuantized = StoredQuantizedMatrix | StoredQuantizedExperts
StoredWeight = StoredTensor | StoredQuantized


def pair_codes_with_scales(tensors: Mapping[str, StoredTensor], fp8_block: tuple[int, int]) -> dict[str, StoredWeight]:
    """Replaces each pair of codes and scales by one weight. Names and dtypes identify a pair, not the config."""
    weights: dict[str, StoredWeight] = {}
    consumed = set()
    for name, stored in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight_packed":
            if f"{module}.weight" in tensors:
                raise UserError(f"{stored.path}: {module} is stored both packed and as a weight.")
            scales = f"{module}.weight_scale"
            consumed |= {scales, f"{module}.weight_shape"}
            codec = INT4 if stored.dtype_name == "I32" else MXFP4
            weights[f"{module}.weight"] = _pair_matrix(name, _as_bytes(stored), tensors.get(scales), codec, 1)
        elif name.endswith("_blocks") and (scales := f"{name.removesuffix('_blocks')}_scales") in tensors:
            consumed.add(scales)
            weights[name.removesuffix("_blocks")] = _pair_experts(name, stored, tensors[scales])
        elif stored.dtype_name == "F8_E4M3" and (scales := f"{name}_scale_inv") in tensors:
            consumed.add(scales)
            weights[name] = _pair_matrix(name, stored, tensors[scales], fp8(fp8_block[1]), fp8_block[0])
        else:
            weights[name] = stored
    return {name: weight for name, weight in weights.items() if name not in consumed}


def _pair_matrix(
    name: str, codes: StoredTensor, scales: StoredTensor | None, codec: QuantCodec, rows_per_scale: int
) -> StoredQuantizedMatrix:
    if scales is None:
        raise UserError(f"{codes.path}: {name} has no weight_scale beside it.")
    is_valid = scales.dtype_name == "U8" if codec == MXFP4 else scales.dtype_name in FLOAT_DTYPES
    if codec.bits == 4:
        is_valid &= codes.dtype_name == "U8" and math.prod(codes.shape[1:]) % codec.bytes_per_group == 0
    if codec == INT4 and scales.dtype_name != "BF16":
        codec = replace(codec, scale_dtype=torch.float32)
    units = rows_per_scale, codec.bytes_per_group
    scales_shape = tuple(math.ceil(size / unit) for size, unit in zip(codes.shape, units, strict=False))
    if not is_valid or len(codes.shape) != 2 or scales.shape != scales_shape:
        block = f"{rows_per_scale} x {codec.group_size}"
        raise UserError(f"{codes.path}: {name} is not {codec.name} with a scale for each {block} block.")
    return StoredQuantizedMatrix(codes, scales, codec, rows_per_scale)


def _as_bytes(codes: StoredTensor) -> StoredTensor:
    """Views int32 codes as bytes. The words are little-endian, so their nibbles are already in the codecs' order."""
    if codes.dtype_name != "I32" or not codes.shape:
        return codes
    return codes._replace(dtype_name="U8", shape=(*codes.shape[:-1], 4 * codes.shape[-1]))


def _pair_experts(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredQuantizedExperts:
    has_shapes = len(scales.shape) == 3 and blocks.shape == (*scales.shape, MXFP4.bytes_per_group)
    if not (has_shapes and blocks.dtype_name == scales.dtype_name == "U8"):
        raise UserError(f"{blocks.path}: {name} is not mxfp4 with a scale for each block of {MXFP4.group_size}.")
    codes = blocks._replace(shape=(*scales.shape[:2], scales.shape[2] * MXFP4.bytes_per_group))
    return StoredQuantizedExperts(StoredQuantizedMatrix(codes, scales, MXFP4))
