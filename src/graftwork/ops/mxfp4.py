"""MXFP4 weights: four bits a value, and a power of two for every 32 columns. They are exact in bf16."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

FORMAT = "mxfp4-pack-quantized"  # in a quantization_config
GROUP = 32  # columns with one scale
# What stands in for `.weight`, and the columns that one byte of each covers.
PACKED, SCALE = "weight_packed", "weight_scale"
COLUMNS_A_BYTE = {PACKED: 2, SCALE: GROUP}

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def decode(packed: Tensor, scale: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """uint8 [out, in / 2] and [out, in / 32] -> [out, in]"""
    pairs, powers = _tables(dtype, packed.device)
    values = pairs.index_select(0, packed.flatten().int()).view(dtype).view(*scale.shape, GROUP)
    factors = powers.index_select(0, scale.flatten().int()).view(*scale.shape, 1)
    return torch.mul(values, factors, out=values if out is None else out.view_as(values)).flatten(-2)


@dataclass(frozen=True)
class PackedStack:
    """A frozen weight for each expert, indexed as a tensor [experts, out, in] of `dtype` would be."""

    packed: Tensor
    scale: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scale.shape[:2], self.scale.shape[2] * GROUP)

    def __getitem__(self, expert: int) -> Tensor:
        return decode(self.packed[expert], self.scale[expert], self.dtype)

    def decoded(self) -> Tensor:
        """An expert at a time, since decoding takes twice its result's memory."""
        whole = self.packed.new_empty(self.shape, dtype=self.dtype)
        for packed, scale, out in zip(self.packed, self.scale, whole, strict=True):
            decode(packed, scale, self.dtype, out)
        return whole


@cache
def _tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """By byte: its two values, low nibble first, as one integer so that one look-up moves both; and its scale."""
    nibbles, codes = torch.tensor([*_MAGNITUDES, *(-float(each) for each in _MAGNITUDES)]), torch.arange(256)
    pairs = torch.stack([nibbles[codes & 15], nibbles[codes >> 4]], dim=1).to(dtype)
    powers = torch.exp2(codes.double() - 127).where(codes < 255, torch.nan)
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten().to(device), powers.to(
        device, dtype
    )
