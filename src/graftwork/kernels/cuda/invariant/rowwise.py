"""The forward passes of RMSNorm and of the gated activations, in Triton.

A fused region cannot serve. `torch.compile` tunes its sums at run time, and compiles one row as a case of its own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from graftwork.kernels.activation import Activation
from graftwork.kernels.cuda.expert_activation import activation_and_slopes, formula
from graftwork.kernels.cuda.launch import aligned, cdiv, jit, launch, next_power_of_2, tl

_ELEMENTS = 4096  # of one program, unless a norm's row has more
_ACTIVATION_COLUMNS = 256


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, width = aligned(x), len(weight)
    y, rows, columns = torch.empty_like(x), x.numel() // width, next_power_of_2(width)
    block = cdiv(_ELEMENTS, columns)
    launch(_rms_norm_kernel, (cdiv(rows, block),), x, aligned(weight), y, rows, eps, width, block, columns, num_warps=8)
    return y


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """`gate` and `up` may be slices of columns. Their strides change the compiled kernel, so it must fuse no FMA."""
    gate, up = (x if x.stride(1) == 1 else x.contiguous() for x in (gate, up))
    y, (rows, width), block = gate.new_empty(gate.shape), gate.shape, _ELEMENTS // _ACTIVATION_COLUMNS
    grid = cdiv(rows, block), cdiv(width, _ACTIVATION_COLUMNS)
    sizes = rows, gate.stride(0), up.stride(0), *formula(activation), width, block, _ACTIVATION_COLUMNS
    launch(_activation_kernel, grid, gate, up, y, *sizes, num_warps=8, enable_fp_fusion=False)
    return y


@jit(do_not_specialize=["num_rows"])
def _rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    num_rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_inside = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, is_inside, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    scales = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(y + rows * WIDTH + columns, values * inverse_rms * scales, is_inside)


@jit(do_not_specialize=["num_rows"])
def _activation_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    y: tl.tensor,
    num_rows: int,
    gate_stride: int,
    up_stride: int,
    NAME: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (rows < num_rows) & (columns < WIDTH)
    gates = tl.load(gate + rows * gate_stride + columns, is_inside, 0.0).to(tl.float32)
    ups = tl.load(up + rows * up_stride + columns, is_inside, 0.0).to(tl.float32)
    tl.store(y + rows * WIDTH + columns, activation_and_slopes(gates, ups, NAME, FIRST, SECOND)[0], is_inside)
