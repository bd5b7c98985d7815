"""Reads the NF4 weights that bitsandbytes saves.

`NAME` has the codes of the flattened weight, high nibble first, and `NAME.absmax` a scale for each block of them, so a
block may span rows. Double quantization stores those scales as 8-bit codes, which have scales of their own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor

from graftwork.checkpoint.quantized import StoredQuantizedMatrix
from graftwork.checkpoint.tensor_files import StoredTensor
from graftwork.config.parse import describe_error
from graftwork.distributed.sharding import Index
from graftwork.errors import UserError
from graftwork.kernels.quantization import BNB_NF4, bnb_nf4

STATE_SUFFIX = ".quant_state.bitsandbytes__nf4"
SUFFIXES = STATE_SUFFIX, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"

_DTYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class _Nf4State(BaseModel):
    """The JSON in the bytes of the `quant_state` tensor."""

    shape: tuple[PositiveInt, ...] = Field(min_length=2, max_length=3)
    blocksize: PositiveInt
    dtype: Literal["bfloat16", "float16", "float32"]
    nested_blocksize: PositiveInt | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: float = 0.0


@dataclass(frozen=True, kw_only=True)
class StoredNf4(StoredQuantizedMatrix):
    """The codec's groups divide both a row and a block, so each has one scale."""

    state: _Nf4State
    absmax: StoredTensor
    nested_absmax: StoredTensor | None = None
    nested_levels: StoredTensor | None = None
    first: int = 0  # where this matrix starts in the flattened stack

    def at(self, index: int) -> Self:
        return replace(self, shape=self.shape[1:], first=index * math.prod(self.shape[1:]))

    def read_quantized_into(self, rows: slice, groups: range, codes: Tensor, scales: Tensor) -> None:
        assert self.codec
        (height, width), size = self.shape, self.codec.bytes_per_group
        matrix = self.codes._replace(shape=(height, width // 2), offset=self.codes.offset + self.first // 2)
        stored = matrix.read((rows, slice(groups.start * size, groups.stop * size)))
        codes.copy_(stored << 4 | stored >> 4)
        scales.copy_(self._read_scales(rows, torch.arange(groups.start, groups.stop) * self.codec.group_size))

    def read_raw(self, index: Index) -> list[Tensor]:
        assert self.codec
        (rows, columns), size = index, self.codec.group_size
        groups = range(math.ceil(columns.start / size), math.ceil(columns.stop / size))
        return list(self.read_quantized(rows, groups)) if groups else []

    def _read_without_codec(self, rows: slice, columns: slice) -> Tensor:
        start, stop = (self.first + row * self.shape[1] for row in (rows.start, rows.stop))
        stored = self.codes.read((slice(start // 2, math.ceil(stop / 2)),))
        values = BNB_NF4.values_by_byte().flip(1)[stored.int()].flatten()[start % 2 :][: stop - start]
        return values.view(-1, self.shape[1])[:, columns] * self._read_scales(
            rows, torch.arange(columns.start, columns.stop)
        )

    def _read_scales(self, rows: slice, columns: Tensor) -> Tensor:
        """Returns the fp32 scale of each of these weights, [rows, columns]."""
        places = self.first + torch.arange(rows.start, rows.stop)[:, None] * self.shape[1] + columns
        blocks = places // self.state.blocksize
        absmax = _gather(self.absmax, blocks)
        if not (self.nested_absmax and self.nested_levels and self.state.nested_blocksize):
            return absmax.float()
        nested = _gather(self.nested_absmax, blocks // self.state.nested_blocksize)
        return self.nested_levels.read()[absmax.int()] * nested + self.state.nested_offset


def pair_nf4(name: str, tensors: Mapping[str, StoredTensor]) -> StoredNf4:
    """This reads the weight's `quant_state`, since no header has its shape."""
    codes = tensors[name]
    try:
        state = _Nf4State.model_validate_json(tensors[name + STATE_SUFFIX].as_bytes().read().numpy().tobytes())
    except ValidationError as error:
        raise UserError(f"{codes.path}, in the quant_state of {name}: {describe_error(error).strip()}") from None

    def part(suffix: str, length: int, *dtypes: str) -> StoredTensor:
        if not (stored := tensors.get(f"{name}.{suffix}")):
            raise UserError(f"{codes.path}: {name} has no {suffix} beside it.")
        if stored.shape != (length,) or stored.dtype_name not in dtypes:
            raise UserError(f"{stored.path}: {name}.{suffix} is not {length} values in {dtypes[0]}, as NF4 needs.")
        return stored

    size, packed = math.prod(state.shape), codes.as_bytes()  # `quant_storage` only gives the bytes another dtype
    if math.prod(packed.shape) != math.ceil(size / 2):
        raise UserError(f"{codes.path}: {name} does not have the 4-bit codes of a weight of shape {state.shape}.")
    blocks, nested = math.ceil(size / state.blocksize), state.nested_blocksize
    return StoredNf4(
        shape=state.shape,
        codes=packed._replace(shape=(math.prod(packed.shape),)),
        codec=bnb_nf4(state.shape[-1], state.blocksize),
        dtype_name=_DTYPE_NAMES[state.dtype],
        state=state,
        absmax=part("absmax", blocks, "U8") if nested else part("absmax", blocks, "F32", "F16", "BF16"),
        nested_absmax=part("nested_absmax", math.ceil(blocks / nested), "F32") if nested else None,
        nested_levels=part("nested_quant_map", 256, "F32") if nested else None,
    )


def _gather(vector: StoredTensor, indices: Tensor) -> Tensor:
    """`vector[indices]`, for indices that ascend."""
    first, last = int(indices[0, 0]), int(indices[-1, -1])
    return vector.read((slice(first, last + 1),))[indices - first]
