"""Dense and grouped matmuls in Triton, which dequantize a weight one tile at a time, in registers.

A weight is [height, width], or [experts, height, width] with `ends` [experts], where each expert's rows of x end. The
weight of an expert without rows is never read. No shape depends on the routing, so a CUDA graph can record a launch.
The weight is the left operand of each `tl.dot`, which is the one that Hopper's tensor cores take from registers.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.autograd import FrozenMatmul
from graftwork.kernels.cuda.launch import bytes_of, cdiv, jit, launch, next_power_of_2, tl
from graftwork.kernels.quantization import QuantizedWeight


class Tiling(NamedTuple):
    """A program computes `rows` by `columns` of the result, and adds `depth` terms of each sum at a time."""

    rows: int
    columns: int
    depth: int
    warps: int


# Each fits the 99 KiB of shared memory that an RTX 3090 or 4090 gives a program.
FEW_ROWS, SOME_ROWS, MANY_ROWS = Tiling(16, 64, 128, 4), Tiling(64, 64, 128, 4), Tiling(128, 128, 64, 8)
ANY_ROWS = Tiling(64, 64, 64, 4)  # for batch invariance, where every batch must run the same code, in fp32 too

_MIN_EXPERTS_BLOCK = 1024  # so that a probe with few experts checks the same binary that the model runs
_DEQUANTIZE_BLOCK = 32, 256
_GRADIENT_BLOCK, _GRADIENT_ROWS = 128, 32


def choose_tiling(rows: int, weight: Tensor | QuantizedWeight) -> Tiling:
    """A taller tile unpacks the weight less often. A dense weight keeps small tiles, to have one for each SM."""
    is_grouped = len(weight.shape) == 3
    mean_rows = rows / weight.shape[0] if is_grouped else rows
    if mean_rows <= FEW_ROWS.rows:
        return FEW_ROWS
    return MANY_ROWS if is_grouped and mean_rows > SOME_ROWS.rows else SOME_ROWS


def matmul(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    ends: Tensor | None = None,
    backward: bool = False,
    order: Tensor | None = None,
    top_k: int = 1,
    update: tuple[Tensor, Tensor, float] | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """Compute `x @ weight.T` outside autograd, or `x @ weight` if `backward`.

    With `order`, the rows are `x[order // top_k]`. An `update` (low, matrix, scale) adds `scale * low @ matrix`, where
    `low` is contiguous and `matrix` is [experts, rank, the result's columns].
    """
    num_rows, (low, matrix, scale) = len(x if order is None else order), update or (None, None, 1.0)
    rank = 0 if low is None else low.shape[1]
    rank_block = max(16, next_power_of_2(rank))  # tensor cores need at least 16
    *_, height, width = weight.shape
    y = x.new_empty(num_rows, width if backward else height)
    if not num_rows:
        return y
    stored, layout = _unpack(weight)
    tiling, experts = tiling or choose_tiling(num_rows, weight), 1 if ends is None else len(ends)
    row_tiles = min(num_rows, (num_rows - 1) // tiling.rows + experts)  # enough for any routing
    slots = weight.slots.on_device if isinstance(weight, QuantizedWeight) and weight.slots else None
    idle_share = (1 - 1 / experts) ** num_rows  # of the experts, if each row picks one at random
    launch(
        _matmul_kernel,
        (cdiv(layout["FIRST"] + width if backward else height, tiling.columns), row_tiles),
        x.contiguous(),
        y,
        *stored,
        slots,
        ends,
        num_rows,
        experts,
        height,
        order,
        low,
        matrix,
        float(scale),
        *((0, 0, 0) if matrix is None else matrix.stride()),
        **layout,
        TOP_K=top_k,
        RANK=rank,
        RANK_BLOCK=rank_block,
        BACKWARD=backward,
        EXPERTS=max(_MIN_EXPERTS_BLOCK, next_power_of_2(experts)),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        flop=2 * num_rows * height * width + (2 * y.numel() * rank_block if rank else 0),
        extra_bytes=-idle_share * bytes_of(stored) if x.is_meta else 0,
    )
    return y


def matmul_backward(dy: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor | None = None) -> Tensor:
    return matmul(dy, weight, ends, backward=True)


def grouped_linear(x: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor, tiling: Tiling | None = None) -> Tensor:
    """A differentiable `matmul`, which saves x only if the weight is trained. `tiling` is that of the forward pass."""
    if isinstance(weight, Tensor) and weight.requires_grad:
        return _TrainedGroupedLinear.apply(x.contiguous(), weight, ends, tiling)
    return FrozenMatmul.apply(x, partial(matmul, tiling=tiling), matmul_backward, weight, ends)


def dequantize(weight: QuantizedWeight) -> Tensor:
    dense, (stored, layout) = weight.values.new_empty(weight.shape, dtype=weight.dtype), _unpack(weight)
    height, (rows, columns) = math.prod(weight.shape[:-1]), _DEQUANTIZE_BLOCK
    grid = cdiv(height, rows), cdiv(weight.columns.stop, columns)
    launch(_dequantize_kernel, grid, dense, *stored, height, **layout, ROWS=rows, COLUMNS=columns, num_warps=8)
    return dense


class _TrainedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, tiling: Tiling | None) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        return matmul(x, weight, ends, tiling=tiling)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, ends), dy = ctx.saved_tensors, dy.contiguous()
        experts, height, width = weight.shape
        d_weight = weight.new_empty(weight.shape)
        grid = cdiv(width, _GRADIENT_BLOCK), cdiv(height, _GRADIENT_BLOCK), experts
        sizes = height, width, _GRADIENT_BLOCK, _GRADIENT_ROWS
        launch(_weight_gradient_kernel, grid, d_weight, dy, x, ends, *sizes, num_warps=8, flop=2 * dy.numel() * width)
        return matmul_backward(dy, weight, ends) if ctx.needs_input_grad[0] else None, d_weight, None, None


def _unpack(weight: Tensor | QuantizedWeight) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """Return a weight as the kernels take it: its values, scales and table of levels, and the constants of its layout.

    A row stores GROUPS groups of GROUP_SIZE columns, of which WIDTH belong to the weight, starting at FIRST.
    """
    width = weight.shape[-1]
    if isinstance(weight, Tensor) or weight.codec is None:
        dense_layout = {"CODEC": None, "GROUPS": 1, "GROUP_SIZE": width, "FIRST": 0, "WIDTH": width}
        return ((weight if isinstance(weight, Tensor) else weight.values).contiguous(), None, None), dense_layout
    codec, codes, scales = weight.codec, weight.values, weight.scales
    assert scales is not None
    levels = codec.levels(weight.dtype, codes.device)
    layout = {"CODEC": codec.name, "GROUPS": scales.shape[-1], "GROUP_SIZE": codec.group_size}
    return (codes.contiguous(), scales.contiguous(), levels), layout | {"FIRST": weight.columns.start, "WIDTH": width}


@jit(do_not_specialize=["num_rows", "num_experts"])
def _matmul_kernel(
    x: tl.tensor,
    y: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    num_rows: int,
    num_experts: int,
    height: int,
    order: tl.tensor,
    low: tl.tensor,
    matrix: tl.tensor,
    scale: float,
    expert_stride: int,
    rank_stride: int,
    column_stride: int,
    CODEC: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Neighbouring programs share their rows of x, and then their expert, so the L2 cache serves the repeated reads."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    SPAN: tl.constexpr = COLUMNS if BACKWARD else DEPTH  # the columns of a tile of the weight
    if ends is None:
        expert, first, last = 0, tl.program_id(1) * ROWS, num_rows
    else:
        expert, first, last = _find_rows(ends, num_experts, tl.program_id(1), EXPERTS, ROWS)
    if first < last:
        rows, start = first + tl.arange(0, ROWS)[None, :], tl.program_id(0) * COLUMNS
        if BACKWARD:
            x_width, x_first, y_width, y_first = height, 0, WIDTH, FIRST
        else:
            x_width, x_first, y_width, y_first = WIDTH, FIRST, height, 0
        sources = rows.to(tl.int64) if order is None else tl.load(order + rows, rows < last, 0) // TOP_K
        x_rows = x + sources * x_width
        slot = tl.cast(expert, tl.int64) if slots is None else tl.load(slots + expert)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(0, x_first + x_width, DEPTH):
            terms = step - x_first + tl.arange(0, DEPTH)[:, None]
            inputs = tl.load(x_rows + terms, (rows < last) & (terms >= 0) & (terms < x_width), 0.0)
            if BACKWARD:
                outputs, left = step + tl.arange(0, DEPTH)[:, None], start
            else:
                outputs, left = start + tl.arange(0, COLUMNS)[:, None], step
            stored, is_row = slot * height + outputs, outputs < height
            tile = _load_tile(values, scales, levels, stored, is_row, left, CODEC, GROUPS, GROUP_SIZE, SPAN, DTYPE)
            if BACKWARD:
                tile = tl.trans(tile)
            total = tl.dot(tile, inputs, total, input_precision="ieee")
        columns = start - y_first + tl.arange(0, COLUMNS)[:, None]
        is_column = (columns >= 0) & (columns < y_width)
        if low is not None:
            across, down = tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, RANK_BLOCK)[:, None]
            entries = matrix + tl.cast(expert, tl.int64) * expert_stride + columns * column_stride
            factors = tl.load(entries + across * rank_stride, is_column & (across < RANK), 0.0)
            lows = tl.load(low + rows.to(tl.int64) * RANK + down, (rows < last) & (down < RANK), 0.0)
            total += scale * tl.dot(factors, lows)
        is_inside = (rows < last) & is_column
        tl.store(y + rows.to(tl.int64) * y_width + columns, total, is_inside)


@jit
def _dequantize_kernel(
    dense: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    height: int,
    CODEC: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = dense.dtype.element_ty
    rows, left = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    tile = _load_tile(values, scales, levels, rows, rows < height, left, CODEC, GROUPS, GROUP_SIZE, COLUMNS, DTYPE)
    columns = left - FIRST + tl.arange(0, COLUMNS)[None, :]
    tl.store(dense + rows * WIDTH + columns, tile, (rows < height) & (columns >= 0) & (columns < WIDTH))


@jit
def _weight_gradient_kernel(
    d_weight: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """d_weight[expert] = dy.T @ x over the expert's rows, which is zero if it has none."""
    expert = tl.program_id(2)
    first, last = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(first, last, ROWS):
        rows = (step + tl.arange(0, ROWS)).to(tl.int64)
        gradients = tl.load(dy + rows[None, :] * height + outputs, (rows[None, :] < last) & (outputs < height), 0.0)
        inputs = tl.load(x + rows[:, None] * WIDTH + columns, (rows[:, None] < last) & (columns < WIDTH), 0.0)
        total = tl.dot(gradients, inputs, total)
    offsets = (expert.to(tl.int64) * height + outputs) * WIDTH + columns
    tl.store(d_weight + offsets, total, (outputs < height) & (columns < WIDTH))


@jit
def _find_rows(
    ends: tl.tensor, num_experts: int, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Split each expert's rows into tiles. Return this tile's expert and first row, and where the expert's rows end.

    A tile past the last one gets no rows.
    """
    experts = tl.arange(0, EXPERTS)
    lasts = tl.load(ends + experts, experts < num_experts, 0)
    firsts = tl.load(ends + experts - 1, (experts > 0) & (experts < num_experts), 0)
    counts = (lasts - firsts + ROWS - 1) // ROWS
    tile_ends = tl.cumsum(counts, 0)
    is_before = (tile_ends <= tile) & (experts < num_experts - 1)
    expert, tiles_before = tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, counts, 0))
    return expert, tl.load(ends + expert - 1, expert > 0, 0) + (tile - tiles_before) * ROWS, tl.load(ends + expert)


@jit
def _load_tile(
    values: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    left: tl.tensor,
    CODEC: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Dequantize COLUMNS stored columns from `left` on, of the int64 `rows` [ROWS, 1]. Past the edges they are zero."""
    ROWS: tl.constexpr = rows.shape[0]
    PER_VALUE: tl.constexpr = 1 if CODEC is None or CODEC == "fp8" or CODEC == "int8" else 2
    STRIDE: tl.constexpr = GROUPS * GROUP_SIZE // PER_VALUE
    places = tl.multiple_of(left // PER_VALUE, COLUMNS // PER_VALUE) + tl.arange(0, COLUMNS // PER_VALUE)[None, :]
    tile = tl.load(values + rows * STRIDE + places, is_row & (places < STRIDE), 0)
    if CODEC is not None:
        # So many neighbouring columns share a scale: the largest power of two that divides a group and the tile.
        RUN: tl.constexpr = (GROUP_SIZE | COLUMNS) & -(GROUP_SIZE | COLUMNS)
        runs = tl.multiple_of(left // RUN, COLUMNS // RUN) + tl.arange(0, COLUMNS // RUN)[None, :]
        groups = runs // (GROUP_SIZE // RUN)
        factors = tl.load(scales + rows * GROUPS + groups, is_row & (groups < GROUPS), 0)
        tile = tl.reshape(_decode(tile.to(tl.int32), levels, CODEC, DTYPE), (ROWS, COLUMNS // RUN, RUN))
        if CODEC == "mxfp4":  # an E8M0 scale is an fp32 exponent, except that 0 is 2**-127 and 255 is NaN
            exponents = factors.to(tl.int32)
            bits = exponents << 23 | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
            factors = bits.to(tl.float32, bitcast=True).to(DTYPE)
        elif scales.dtype.element_ty == tl.int32:  # an fp32 scale, with the zero point + 128 in its low byte
            tile -= ((factors & 255) - 128).to(tl.float32)[:, :, None]
            factors = (factors & -256).to(tl.float32, bitcast=True)
        else:
            factors = factors.to(tl.float32)
        tile = tl.reshape(tile * factors[:, :, None], (ROWS, COLUMNS))
    return tile.to(DTYPE)


@jit
def _decode(codes: tl.tensor, levels: tl.tensor, CODEC: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the unscaled values that bytes of codes stand for, given as int32.

    A small float's sign, exponent and mantissa are moved to where a wide float has its own. That gives its value,
    subnormal or not, apart from the difference of the exponents' biases, and needs no FP8 or FP4 instruction.
    """
    if CODEC == "mxfp4" and DTYPE.primitive_bitwidth == 16:  # both values of a byte are made in one register
        spread = codes * 0x1001  # the nibbles are then at bits 0 and 16
        pair = (spread & 0x70007) << (DTYPE.fp_mantissa_width - 1) | (spread & 0x80008) << 12
        values = tl.interleave(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
        values *= tl.full((), 2.0 ** (DTYPE.exponent_bias - 1), DTYPE)
    elif CODEC == "fp8":
        values = (codes << 24 >> 4 & ~0x78000000).to(tl.float32, bitcast=True) * 2.0**120
        values = tl.where(tl.abs(values) > 448, float("nan"), values)
    elif CODEC == "int4":  # the mantissa of 2**23 counts in ones, and this is cheaper than a conversion
        values = (tl.interleave(codes & 15, codes >> 4) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    elif CODEC == "int8":
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        values = tl.interleave(tl.load(levels + (codes & 15)), tl.load(levels + (codes >> 4)))
    return values
