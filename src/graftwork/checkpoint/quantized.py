"""The quantized weights of a checkpoint, each of which is stored as codes (low-bit values) and scales.

Such a weight has the interface of a `StoredTensor`, and dequantizes as it reads. If it has a codec, it can also be read
in that codec's form, and then stays quantized in memory. `quantized_formats.py` finds these weights among the tensors.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from graftwork.checkpoint.added_rows import StoredWithAddedRows
from graftwork.checkpoint.tensor_files import StoredTensor
from graftwork.distributed.sharding import Index
from graftwork.errors import UserError
from graftwork.kernels.quantization import MXFP4, QuantCodec, powers_of_two, with_zero_points

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StoredQuantizedMatrix(ABC):
    """A matrix [out, in], or a stack of them, of which `at` gives one."""

    shape: tuple[int, ...]
    codes: StoredTensor  # as bytes
    codec: QuantCodec | None  # None if no codec can hold it
    dtype_name: str = "BF16"  # the default dtype for writing it dequantized

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        """The tensors that it is read from, which may be in different shards."""
        return tuple(part for part in vars(self).values() if isinstance(part, StoredTensor))

    @abstractmethod
    def at(self, index: int) -> Self: ...

    @abstractmethod
    def read_quantized_into(self, rows: slice, groups: range, codes: Tensor, scales: Tensor) -> None: ...

    @abstractmethod
    def read_raw(self, index: Index) -> list[Tensor]:
        """Reads the codes and scales whose first weight lies in a slice, so that disjoint slices share no byte."""

    @abstractmethod
    def _read_without_codec(self, rows: slice, columns: slice) -> Tensor: ...

    def read(self, index: Index | None = None) -> Tensor:
        """Dequantizes a slice of a matrix, or a whole stack, to fp32."""
        if len(self.shape) == 3:
            assert index is None
            return torch.stack([self.at(expert).read() for expert in range(self.shape[0])])
        rows, columns = index or (slice(0, size) for size in self.shape)
        if not self.codec:
            return self._read_without_codec(rows, columns)
        groups = self.codec.groups_covering(columns)
        first_column = groups.start * self.codec.group_size
        values = self.codec.dequantize(*self.read_quantized(rows, groups), torch.float32)
        return values[:, columns.start - first_column : columns.stop - first_column]

    def read_quantized(self, rows: slice, groups: range) -> tuple[Tensor, Tensor]:
        """Returns codes and scales in the codec's form: codes padded to whole groups, and scales for every row."""
        assert self.codec
        height = len(range(self.shape[0])[rows])
        codes = torch.empty(height, len(groups) * self.codec.bytes_per_group, dtype=torch.uint8)
        scales = torch.empty(height, len(groups), dtype=self.codec.scale_dtype)
        self.read_quantized_into(rows, groups, codes, scales)
        return codes, scales


@dataclass(frozen=True, kw_only=True)
class StoredBlockScaled(StoredQuantizedMatrix):
    """Each 2-D block of the matrix has a scale. A block may be a group in a row, a whole row or the whole matrix.

    A value is `(level - zero_point) * (scale / global_scale)`.
    """

    levels: QuantCodec  # says what the codes stand for, even if it cannot hold the scales
    block: tuple[int, int]
    scales: StoredTensor  # [rows of blocks, columns of blocks]
    zero_points: StoredTensor | None = None  # like the scales in int8, or packed down the columns into int32
    global_scale: StoredTensor | None = None  # [1, 1]
    column_groups: StoredTensor | None = None  # [in]: under activation ordering, the group of each column
    has_signed_codes: bool = False  # int8 in two's complement, where the codec's codes count from -128

    def at(self, index: int) -> Self:
        parts = {name: part.at(index) for name, part in vars(self).items() if isinstance(part, StoredTensor)}
        return replace(self, shape=self.shape[1:], **parts)  # type: ignore[arg-type]

    def read_quantized_into(self, rows: slice, groups: range, codes: Tensor, scales: Tensor) -> None:
        assert self.codec
        size = self.codec.bytes_per_group
        width = min(groups.stop * size, self.codes.shape[1]) - groups.start * size
        self._read_codes(rows, slice(groups.start * size, groups.stop * size), codes[:, :width])
        if width < codes.shape[1]:
            codes[:, width:].zero_()
        blocks = slice(groups.start, groups.stop) if self.scales.shape[1] > 1 else slice(0, 1)
        if self.codec == MXFP4:
            self.scales.read((rows, blocks), scales)
        elif self.zero_points:
            scales.copy_(with_zero_points(self._read_scales(rows, blocks), self._read_zero_points(rows, blocks)))
        else:
            scales.copy_(self._read_scales(rows, blocks))

    def read_raw(self, index: Index) -> list[Tensor]:
        height, width = self.block
        weights_per_entry = [
            (self.codes, (1, 8 // self.levels.bits)),
            (self.scales, self.block),
            (self.zero_points, (height * self._zero_points_per_entry, width)),
            (self.global_scale, self.shape),
        ]
        blocks = []
        for stored, units in weights_per_entry:
            spans = zip(index, units, strict=True)
            raw = tuple(slice(math.ceil(span.start / unit), math.ceil(span.stop / unit)) for span, unit in spans)
            if stored and all(span.start < span.stop for span in raw):
                blocks.append(stored.read(raw))
        return blocks

    def _read_without_codec(self, rows: slice, columns: slice) -> Tensor:
        per_byte, all_blocks = 8 // self.levels.bits, slice(0, self.scales.shape[1])
        codes = self._read_codes(rows, slice(columns.start // per_byte, math.ceil(columns.stop / per_byte)))
        values = self.levels.values_by_byte()[codes.int()].flatten(1)
        values = values[:, columns.start % per_byte :][:, : columns.stop - columns.start]
        block_of = torch.arange(self.shape[1]) // self.block[1]
        if self.column_groups and (listed := self.column_groups.read()).min() >= 0:  # -1 means that none was set
            block_of = listed.long()
            if block_of.max() >= self.scales.shape[1]:
                raise UserError(f"{self.column_groups.path}: a weight_g_idx names a group that has no scale.")
        if self.zero_points:
            values = values - self._read_zero_points(rows, all_blocks)[:, block_of[columns]]
        return values * self._read_scales(rows, all_blocks)[:, block_of[columns]]

    def _read_codes(self, rows: slice, span: slice, out: Tensor | None = None) -> Tensor:
        codes = self.codes.read((rows, span), out)
        return codes.bitwise_xor_(128) if self.has_signed_codes else codes

    def _read_scales(self, rows: slice, blocks: slice) -> Tensor:
        """Returns fp32 [rows, blocks]."""
        stored = _read_for_rows(self.scales, rows, blocks, self.block[0])
        scales = powers_of_two()[stored.int()].float() if stored.dtype == torch.uint8 else stored.float()
        return scales / self.global_scale.read().float() if self.global_scale else scales

    def _read_zero_points(self, rows: slice, blocks: slice) -> Tensor:
        """Returns int32 [rows, blocks]."""
        assert self.zero_points
        count, bits = self._zero_points_per_entry, self.levels.bits
        entries = _read_for_rows(self.zero_points, rows, blocks, self.block[0] * count).int()
        if count == 1:
            return entries
        shifts = torch.arange(rows.start, rows.stop, dtype=torch.int32) // self.block[0] % count * bits
        return (entries >> shifts[:, None] & 2**bits - 1) - 2 ** (bits - 1)

    @property
    def _zero_points_per_entry(self) -> int:
        return 32 // self.levels.bits if self.zero_points and self.zero_points.dtype_name == "I32" else 1


class StoredTransposed(NamedTuple):
    """A weight that transformers has as [in, out] or [experts, in, out], although its codes are [..., out, in]."""

    matrices: StoredQuantizedMatrix

    @property
    def path(self) -> Path:
        return self.matrices.path

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.matrices.parts

    @property
    def dtype_name(self) -> str:
        return self.matrices.dtype_name

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, height, width = self.matrices.shape
        return *experts, width, height

    def read(self) -> Tensor:
        """A stack is gpt-oss's experts. They are dequantized to bf16, which represents MXFP4 exactly."""
        if len(self.shape) == 2:
            return self.matrices.read().T.contiguous()
        experts = torch.empty(self.shape, dtype=torch.bfloat16)
        for expert, matrix in enumerate(experts):
            matrix.copy_(self.matrices.at(expert).read().T)
        return experts


StoredQuantized = StoredQuantizedMatrix | StoredTransposed
StoredWeight = StoredTensor | StoredQuantized | StoredWithAddedRows


def stored_parts(weight: StoredWeight) -> tuple[StoredTensor, ...]:
    return (weight,) if isinstance(weight, StoredTensor) else weight.parts


def codec_of(weight: StoredWeight | None, is_transposed: bool) -> QuantCodec | None:
    """The codec that holds a weight, or its transpose, unchanged. Its groups must run along the rows."""
    if isinstance(weight, StoredTransposed):
        return weight.matrices.codec if is_transposed else None
    return weight.codec if isinstance(weight, StoredQuantizedMatrix) and not is_transposed else None


def log_dequantized(names: Sequence[str]) -> None:
    """`names` are quantized weights that cannot stay so."""
    if names:
        log.info(
            "No kernel reads the quantized layout of %s%s, so it is dequantized exactly as it loads, and held in the "
            "compute dtype unless quantize is set.",
            names[0],
            f" and {len(names) - 1} more" if names[1:] else "",
        )


def _read_for_rows(stored: StoredTensor, rows: slice, columns: slice, height: int) -> Tensor:
    """Reads a tensor that has one row for every `height` rows of the weight, and repeats it for each of `rows`."""
    first = rows.start // height
    entries = stored.read((slice(first, math.ceil(rows.stop / height)), columns))
    return entries if height == 1 else entries[torch.arange(rows.start, rows.stop) // height - first]
