"""Quantization formats, and matmuls that dequantize a frozen weight on the fly, in the forward and the backward pass.

A value is stored as a code of 4 or 8 bits, and each group of consecutive columns in a row shares one scale.
Shapes: R rows, G groups. Scales are [R, G]. Codes are uint8 [R, G * bytes per group], with the low nibble first.
A uint8 scale is an E8M0 exponent. An int32 scale also has the group's zero point: see `with_zero_points`.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.kernels.autograd import FrozenMatmul

DEQUANTIZE_BLOCK_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}  # how much of a weight is dequantized at a time
QUANTIZE_BLOCK_ELEMENTS = {"cpu": 2**20, "cuda": 2**22}  # each takes about 20 bytes while it is quantized
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The constants of bitsandbytes, which differ from `nf4`'s levels in their last bits.
_BNB_NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
_BNB_NF4 += [-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725]
_BNB_NF4 += [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]


@dataclass(frozen=True)
class QuantCodec:
    name: Literal["mxfp4", "nf4", "bnb-nf4", "nvfp4", "fp8", "int4", "int8"]
    bits: int
    group_size: int
    scale_dtype: torch.dtype

    @property
    def bytes_per_group(self) -> int:
        return self.group_size * self.bits // 8

    @property
    def has_whole_words(self) -> bool:
        """Whether a group's codes fill 16-bit words, which dequantizing needs."""
        return self.group_size * self.bits % 16 == 0

    @property
    def has_zero_points(self) -> bool:
        return self.scale_dtype == torch.int32

    def groups_covering(self, columns: range | slice) -> range:
        return range(columns.start // self.group_size, -(-columns.stop // self.group_size))

    def dequantize(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [R, G * group_size], which includes any padding in the last group."""
        level_dtype = self._level_dtype(dtype)
        table, powers = _lookup_tables(self, level_dtype, codes.device)
        pairs = codes.flatten(0, -2).view(torch.uint16).long()
        values = table.expand(len(pairs), -1).gather(1, pairs).view(level_dtype).view(*scales.shape, self.group_size)
        factors = powers[scales.int()] if self.scale_dtype == torch.uint8 else scales
        if self.has_zero_points:
            values.sub_(((scales & 255) - 128)[..., None])
            factors = (scales & ~255).view(torch.float32)
        return values.mul_(factors[..., None]).flatten(-2).to(dtype)

    def levels(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the unscaled value of each code, for dequantizing to `dtype`."""
        return _levels_on_device(self, self._level_dtype(dtype), device)

    def values_by_byte(self) -> Tensor:
        """Return the unscaled fp32 values that each possible byte of codes stands for, [256, codes per byte]."""
        return _levels(self)[torch.arange(256)[:, None] >> torch.arange(0, 8, self.bits) & (2**self.bits - 1)]

    def quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Round [..., columns] to the nearest levels, and return codes and scales. The last group is zero-padded.

        Every step is exact or correctly rounded, so all devices give the same bytes.
        """
        assert self.name in ("mxfp4", "nf4"), "the other formats are only read from checkpoints"
        blocks = values.flatten(0, -2).split(rows_to_quantize_at_once(values.shape[-1], values.device))
        codes, scales = zip(*map(self._quantize_rows, blocks), strict=True)
        return torch.cat(codes).unflatten(0, values.shape[:-1]), torch.cat(scales).unflatten(0, values.shape[:-1])

    def fake_quantize(self, values: Tensor) -> Tensor:
        """Quantize, then dequantize to fp32."""
        return self.dequantize(*self.quantize(values), torch.float32)[..., : values.shape[-1]]

    def _level_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """bitsandbytes rounds only the product of a level and its scale."""
        return torch.float32 if self.name == "bnb-nf4" else dtype

    def _quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = F.pad(rows.float(), (0, -rows.shape[1] % self.group_size)).unflatten(1, (-1, self.group_size))
        absmax = groups.abs().amax(2)
        if self.name == "mxfp4":  # the OCP standard's scale is the power of two that brings absmax into [4, 8)
            scales = (torch.frexp(absmax).exponent + 124).clamp(1, 254).to(torch.uint8)
            factors = (scales.int() << 23).view(torch.float32)  # CUDA does not promise that exp2 is exact
        else:
            scales = absmax.to(self.scale_dtype)
            factors = scales.float().where(scales > 0, 1)
        midpoints, sorted_codes = _rounding_tables(self, rows.device)
        nearest = torch.bucketize(groups / factors[..., None], midpoints, out_int32=True)
        codes = sorted_codes.index_select(0, nearest.flatten()).view(len(rows), -1, 2)
        return codes[..., 0] | codes[..., 1] << 4, scales


MXFP4 = QuantCodec("mxfp4", 4, 32, torch.uint8)
NF4 = QuantCodec("nf4", 4, 64, torch.bfloat16)
INT4 = QuantCodec("int4", 4, 32, torch.bfloat16)
BNB_NF4 = QuantCodec("bnb-nf4", 4, 64, torch.float32)
NVFP4 = QuantCodec("nvfp4", 4, 16, torch.float32)  # each scale is already divided by its matrix's global scale


def rows_to_quantize_at_once(width: int, device: torch.device) -> int:
    return max(1, QUANTIZE_BLOCK_ELEMENTS["cpu" if device.type == "cpu" else "cuda"] // width)


def fp8(group_size: int) -> QuantCodec:
    return QuantCodec("fp8", 8, group_size, torch.float32)


def bnb_nf4(width: int, block_size: int) -> QuantCodec | None:
    """bitsandbytes' blocks run on from row to row, so a group must divide both. Tiny groups would save no memory."""
    group_size = math.gcd(width, block_size)
    return replace(BNB_NF4, group_size=group_size) if group_size % 8 == 0 else None


def with_zero_points(scales: Tensor, zero_points: Tensor) -> Tensor:
    """Return int32: the bits of fp32 `scales`, with the zero point + 128 in the low byte.

    That byte is free, because the scales come from bf16 or fp16. So a weight is still two tensors, codes and scales.
    """
    return scales.view(torch.int32) | zero_points + 128


@cache
def powers_of_two() -> Tensor:
    """Return the fp64 value of each E8M0 byte."""
    exponents = torch.arange(256).double()
    return torch.exp2(exponents - 127).where(exponents < 255, torch.nan)


@cache
def _levels(codec: QuantCodec) -> Tensor:
    """Return the unscaled value of each code."""
    if codec.name == "fp8":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    if codec.name in ("int4", "int8"):
        return torch.arange(2.0**codec.bits) - 2 ** (codec.bits - 1)
    if codec.name == "bnb-nf4":
        return torch.tensor(_BNB_NF4, dtype=torch.float32)
    if codec.name in ("mxfp4", "nvfp4"):
        return torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=torch.float32)
    # QLoRA's NF4 levels are evenly spaced quantiles of the normal distribution: seven below zero and eight above.
    top, quantile = 1 - (1 / 30 + 1 / 32) / 2, NormalDist().inv_cdf
    steps = [*(index / 7 for index in range(-7, 0)), *(index / 8 for index in range(9))]
    return torch.tensor([quantile(0.5 + step * (top - 0.5)) / quantile(top) for step in steps], dtype=torch.float32)


@cache
def _levels_on_device(codec: QuantCodec, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _levels(codec).to(dtype).to(device, non_blocking=True)


@cache
def _rounding_tables(codec: QuantCodec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the midpoints between the sorted levels, and the code of each sorted level."""
    levels, codes = _levels(codec).sort(stable=True)
    midpoints = (levels[:-1] + levels[1:]) / 2
    return midpoints.to(device, non_blocking=True), codes.to(torch.uint8).to(device, non_blocking=True)


@cache
def _lookup_tables(codec: QuantCodec, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a table from two bytes of codes to their values, and a table from an E8M0 byte to its power of two.

    The values of two bytes are viewed as one wide element, so that a single gather moves them all.
    """
    shifts = torch.arange(0, 16, codec.bits)
    values = _levels(codec).to(dtype)[torch.arange(2**16)[:, None] >> shifts & (2**codec.bits - 1)]
    table = values.view({4: torch.int32, 8: torch.int64, 16: torch.complex128}[values[0].nbytes]).flatten()
    return table.to(device, non_blocking=True), powers_of_two().to(dtype).to(device, non_blocking=True)


class ExpertSlots(NamedTuple):
    """For each expert, its place in a cache that many layers share. That of an expert without rows is never read."""

    on_host: list[int]
    on_device: Tensor  # [experts] int64


@dataclass(frozen=True)
class QuantizedWeight:
    """A frozen weight [out, in] or [experts, out, in]. Indexing its first axis dequantizes that part to `dtype`."""

    values: Tensor  # codes, or floating-point values if there is no codec
    dtype: torch.dtype
    columns: range  # the dequantized columns that belong to it: a rank's shard may begin or end inside a group
    codec: QuantCodec | None = None
    scales: Tensor | None = None
    slots: ExpertSlots | None = None  # with these, the first axis of `values` and `scales` counts slots, not experts

    @property
    def shape(self) -> tuple[int, ...]:
        if self.slots:
            return len(self.slots.on_host), self.values.shape[1], len(self.columns)
        return (*self.values.shape[:-1], len(self.columns))

    def __getitem__(self, index: int | slice) -> Tensor:
        if self.slots:
            assert isinstance(index, int), "neighbouring experts need not be in neighbouring slots"
            index = self.slots.on_host[index]
        if self.codec is None or self.scales is None:
            return self.values[index].to(self.dtype)
        dequantized = self.codec.dequantize(self.values[index], self.scales[index], self.dtype)
        return dequantized[..., self.columns.start : self.columns.stop]

    def blocks(self) -> list[slice]:
        elements = DEQUANTIZE_BLOCK_ELEMENTS["cpu" if self.values.is_cpu else "cuda"]
        size = max(1, elements * self.shape[0] // torch.Size(self.shape).numel())
        blocks = [slice(start, start + size) for start in range(0, self.shape[0], size)]
        return blocks[:2] if self.values.is_meta else blocks  # further blocks would only measure the same memory again

    def dequantize(self) -> Tensor:
        weight = self.values.new_empty(self.shape, dtype=self.dtype)
        for block in self.blocks():  # in blocks, since dequantizing takes twice the memory of its result
            weight[block] = self[block]
        return weight


def matmul(x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """Compute `x @ weight.T` outside autograd."""
    if isinstance(weight, Tensor):
        return x @ weight.T
    y = x.new_empty(len(x), weight.shape[0])
    for rows in weight.blocks():
        torch.mm(x, weight[rows].T, out=y[:, rows])
    return y


def matmul_backward(dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """Compute `dy @ weight` outside autograd."""
    if isinstance(weight, Tensor):
        return dy @ weight
    if dy.dtype != torch.float32:  # accumulating in bf16 would round after every block
        return dy @ weight.dequantize()
    first, *others = weight.blocks()
    dx = dy[:, first] @ weight[first]
    for rows in others:
        dx.addmm_(dy[:, rows], weight[rows])
    return dx


def quantized_linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """A differentiable `matmul` that saves no dequantized weight for the backward pass."""
    return FrozenMatmul.apply(x, matmul, matmul_backward, weight)
