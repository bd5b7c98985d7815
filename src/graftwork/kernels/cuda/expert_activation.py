"""Everything between an expert's two base products, as one Triton kernel in each direction.

It adds the bias and the LoRA update of gate_up_proj, activates, applies the router's gates, and multiplies by the A
of down_proj. The backward pass recomputes all of that from the inputs, and sums the gradients of the bias, B and A.

Shapes: N routed rows, E experts, I intermediate size. `projected` is [N, 2I], and `hidden` is [N, I].
"""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.activation import ACTIVATIONS, Activation, ClampedSwiglu, Situ
from graftwork.kernels.cuda.launch import bytes_of, cdiv, jit, launch, tl
from graftwork.kernels.cuda.lora import MatrixGradient, rank_block
from graftwork.kernels.grouped_gemm import TILE_ROWS, SortedRoutes

_COLUMNS = 64
_NAMES: dict[Activation, str] = {ACTIVATIONS[name]: name for name in ("silu", "gelu", "gelu_new", "relu")}


def formula(activation: Activation) -> tuple[str, float, float]:
    """The name by which `activation_and_slopes` knows an activation, and its two parameters."""
    if isinstance(activation, ClampedSwiglu):
        return "clamped", float(activation.sharpness), float(activation.limit)
    if isinstance(activation, Situ):
        return "situ", float(activation.gate_limit), float(activation.up_limit)
    return _NAMES[activation], 0.0, 0.0


class TritonExpertActivation(torch.autograd.Function):
    """Computes `MoeKernels.activate_and_shrink`. Every tensor must be contiguous."""

    @staticmethod
    def forward(
        ctx: Any, activation: Activation, routes: SortedRoutes, scale: float, *inputs: Any
    ) -> tuple[Tensor, Tensor | None]:
        projected, _, _, up_low, up_b, down_a = inputs
        rows, width = len(projected), projected.shape[1] // 2
        up_rank, down_rank = (0 if matrix is None else matrix.shape[1] for matrix in (up_low, down_a))
        hidden = projected.new_empty(rows, width)
        down_low = projected.new_empty(rows, down_rank) if down_rank else None
        up_block, down_block = rank_block(up_rank), rank_block(down_rank)
        ctx.constants = *formula(activation), width, up_rank, up_block, down_rank, down_block, TILE_ROWS, _COLUMNS
        ctx.flop = 2 * rows * width * (2 * up_block * bool(up_rank) + down_block * bool(down_rank))
        arguments = *inputs, routes.order, float(scale), routes.tiles, hidden, down_low, *ctx.constants
        launch(_expert_activation_kernel, (len(routes.tiles),), *arguments, flop=ctx.flop, num_stages=2)
        ctx.save_for_backward(*inputs)
        ctx.routes, ctx.scale = routes, float(scale)
        ctx.gradients = [None if matrix is None else MatrixGradient(matrix) for matrix in (up_b, down_a)]
        return hidden, down_low

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hidden: Tensor, d_down_low: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        projected, gates, bias, up_low = inputs[:4]
        routes, blocks = ctx.routes, cdiv(d_hidden.shape[1], _COLUMNS)
        d_projected, d_bias = torch.empty_like(projected), torch.empty_like(bias) if ctx.needs_input_grad[5] else None
        targets = [gradient and gradient.target(projected) for gradient in ctx.gradients]  # of B and A
        accumulates = [int(gradient is not None and gradient.accumulates) for gradient in ctx.gradients]
        # These two gradients are sums over the columns, of which each block of columns writes its part.
        d_gates = gates.new_empty(blocks, *gates.shape)
        d_up_low = None if up_low is None else gates.new_empty(blocks, *up_low.shape)
        launch(
            _expert_activation_backward_kernel,
            (len(routes.ends), blocks),
            *inputs,
            routes.order,
            ctx.scale,
            routes.ends,
            len(projected),
            d_hidden.contiguous(),
            None if d_down_low is None else d_down_low.contiguous(),
            *(d_projected, d_gates, d_bias, d_up_low, *targets, *accumulates),
            *ctx.constants,
            flop=3 * ctx.flop,
            extra_bytes=bytes_of(compress(targets, accumulates)),
            num_warps=8,
            num_stages=2,
        )
        d_low = None if d_up_low is None else d_up_low.sum(0).to(up_low.dtype)
        d_matrices = (None if is_added else target for target, is_added in zip(targets, accumulates, strict=True))
        return None, None, None, d_projected, d_gates.sum(0), d_bias, d_low, *d_matrices


@jit
def activation_and_slopes(
    gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the activation, and its derivatives by `gate` and `up`. Each one is a product f(gate) * g(up)."""
    g, g_slope = up, 1.0
    if NAME == "silu":
        sigmoid = tl.sigmoid(gate)
        f, f_slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    elif NAME == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)  # 1 / sqrt(2), and below 1 / sqrt(2 pi)
        f, f_slope = gate * cdf, cdf + gate * tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    elif NAME == "gelu_new":  # (1 + tanh(x)) / 2 is sigmoid(2x), and the factor is 2 sqrt(2 / pi)
        cubic = 0.044715 * gate * gate
        sigmoid = tl.sigmoid(1.5957691216057308 * gate * (1 + cubic))
        f, f_slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid) * 1.5957691216057308 * (1 + 3 * cubic))
    elif NAME == "relu":
        f, f_slope = tl.where(gate < 0, 0.0, gate), (gate > 0).to(tl.float32)
    elif NAME == "clamped":  # `where` keeps a NaN, which `minimum` would drop
        clamped = tl.where(gate > SECOND, SECOND, gate)
        sigmoid = tl.sigmoid(FIRST * clamped)
        f, f_slope = clamped * sigmoid, tl.where(gate > SECOND, 0.0, sigmoid * (1 + FIRST * clamped * (1 - sigmoid)))
        g = tl.where(up > SECOND, SECOND, tl.where(up < -SECOND, -SECOND, up)) + 1
        g_slope = (tl.abs(up) <= SECOND).to(tl.float32)
    else:
        sigmoid = tl.sigmoid(gate)
        tanh_gate, tanh_up = 2 * tl.sigmoid(2 / FIRST * gate) - 1, 2 * tl.sigmoid(2 / SECOND * up) - 1
        f = FIRST * tanh_gate * sigmoid
        f_slope = (1 - tanh_gate * tanh_gate) * sigmoid + f * (1 - sigmoid)
        g, g_slope = SECOND * tanh_up, 1 - tanh_up * tanh_up
    return f * g, f_slope * g, f * g_slope


@jit
def _expert_activation_kernel(
    projected: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    up_low: tl.tensor,
    up_b: tl.tensor,
    down_a: tl.tensor,
    order: tl.tensor,
    scale: float,
    tiles: tl.tensor,
    hidden: tl.tensor,
    down_low: tl.tensor,
    NAME: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    WIDTH: tl.constexpr,
    UP_RANK: tl.constexpr,
    UP_BLOCK: tl.constexpr,
    DOWN_RANK: tl.constexpr,
    DOWN_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes a tile of rows through all columns."""
    tile = tiles + 3 * tl.program_id(0)
    expert, first, last = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first < last:
        rows = first + tl.arange(0, ROWS)[:, None]
        up_ranks, down_ranks, is_row = tl.arange(0, UP_BLOCK), tl.arange(0, DOWN_BLOCK)[None, :], rows < last
        row_gates = tl.load(gates + tl.load(order + rows, is_row, 0), is_row, 0.0)
        if up_low is not None:
            low = tl.load(up_low + rows * UP_RANK + up_ranks[None, :], is_row & (up_ranks[None, :] < UP_RANK), 0.0)
        total = tl.zeros((ROWS, DOWN_BLOCK), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            across, down = start + tl.arange(0, COLUMNS)[None, :], start + tl.arange(0, COLUMNS)[:, None]
            entries, is_inside = projected + rows * 2 * WIDTH + across, is_row & (across < WIDTH)
            gate = tl.load(entries, is_inside, 0.0).to(tl.float32)
            up = tl.load(entries + WIDTH, is_inside, 0.0).to(tl.float32)
            features = expert * 2 * WIDTH + across
            if bias is not None:
                gate += tl.load(bias + features, across < WIDTH, 0.0)
                up += tl.load(bias + features + WIDTH, across < WIDTH, 0.0)
            if up_low is not None:
                b, is_in_b = (
                    up_b + features * UP_RANK + up_ranks[:, None],
                    (up_ranks[:, None] < UP_RANK) & (across < WIDTH),
                )
                gate += scale * tl.dot(low, tl.load(b, is_in_b, 0.0))
                up += scale * tl.dot(low, tl.load(b + WIDTH * UP_RANK, is_in_b, 0.0))
            gated = (activation_and_slopes(gate, up, NAME, FIRST, SECOND)[0] * row_gates).to(hidden.dtype.element_ty)
            tl.store(hidden + rows * WIDTH + across, gated, is_inside)
            if down_a is not None:
                a = down_a + (expert * DOWN_RANK + down_ranks) * WIDTH + down
                total += tl.dot(gated, tl.load(a, (down < WIDTH) & (down_ranks < DOWN_RANK), 0.0))
        if down_a is not None:
            tl.store(down_low + rows * DOWN_RANK + down_ranks, total, is_row & (down_ranks < DOWN_RANK))


@jit(do_not_specialize=["num_rows", "accumulate_b", "accumulate_a"])
def _expert_activation_backward_kernel(
    projected: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    up_low: tl.tensor,
    up_b: tl.tensor,
    down_a: tl.tensor,
    order: tl.tensor,
    scale: float,
    ends: tl.tensor,
    num_rows: int,
    d_hidden: tl.tensor,
    d_down_low: tl.tensor,
    d_projected: tl.tensor,
    d_gates: tl.tensor,
    d_bias: tl.tensor,
    d_up_low: tl.tensor,
    d_up_b: tl.tensor,
    d_down_a: tl.tensor,
    accumulate_b: int,
    accumulate_a: int,
    NAME: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    WIDTH: tl.constexpr,
    UP_RANK: tl.constexpr,
    UP_BLOCK: tl.constexpr,
    DOWN_RANK: tl.constexpr,
    DOWN_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes a block of columns through all of an expert's rows, so it sums the weights' gradients alone."""
    dtype: tl.constexpr = projected.dtype.element_ty
    expert, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, last = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    across, down = block * COLUMNS + tl.arange(0, COLUMNS)[None, :], block * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    up_ranks, down_ranks = tl.arange(0, UP_BLOCK)[None, :], tl.arange(0, DOWN_BLOCK)[None, :]
    features, first_part = expert * 2 * WIDTH + across, block.to(tl.int64) * num_rows
    b_entries, is_in_b = (expert * 2 * WIDTH + down) * UP_RANK + up_ranks, (down < WIDTH) & (up_ranks < UP_RANK)
    a_entries, is_in_a = (expert * DOWN_RANK + down_ranks) * WIDTH + down, (down < WIDTH) & (down_ranks < DOWN_RANK)
    if up_low is not None:
        gate_matrix = tl.load(up_b + b_entries, is_in_b, 0.0)
        up_matrix = tl.load(up_b + b_entries + WIDTH * UP_RANK, is_in_b, 0.0)
    if down_a is not None:
        down_matrix = tl.load(down_a + a_entries, is_in_a, 0.0)
    d_gate_matrix, d_up_matrix = tl.zeros((COLUMNS, UP_BLOCK), tl.float32), tl.zeros((COLUMNS, UP_BLOCK), tl.float32)
    d_down_matrix = tl.zeros((COLUMNS, DOWN_BLOCK), tl.float32)
    d_gate_bias, d_up_bias = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)

    for start in range(first, last, ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        is_row = rows < last
        entries, is_inside = rows * 2 * WIDTH + across, is_row & (across < WIDTH)
        gate = tl.load(projected + entries, is_inside, 0.0).to(tl.float32)
        up = tl.load(projected + entries + WIDTH, is_inside, 0.0).to(tl.float32)
        if bias is not None:
            gate += tl.load(bias + features, across < WIDTH, 0.0)
            up += tl.load(bias + features + WIDTH, across < WIDTH, 0.0)
        if up_low is not None:
            low = tl.load(up_low + rows * UP_RANK + up_ranks, is_row & (up_ranks < UP_RANK), 0.0)
            gate += scale * tl.dot(low, tl.trans(gate_matrix))
            up += scale * tl.dot(low, tl.trans(up_matrix))
        activated, gate_slope, up_slope = activation_and_slopes(gate, up, NAME, FIRST, SECOND)

        pairs = tl.load(order + rows, is_row, 0)
        row_gates = tl.load(gates + pairs, is_row, 0.0)
        d_gated = tl.load(d_hidden + rows * WIDTH + across, is_inside, 0.0).to(tl.float32)
        if down_a is not None:
            d_low = tl.load(d_down_low + rows * DOWN_RANK + down_ranks, is_row & (down_ranks < DOWN_RANK), 0.0)
            d_gated += tl.dot(d_low, tl.trans(down_matrix))
            d_down_matrix += tl.dot(tl.trans((activated * row_gates).to(dtype)), d_low)
        tl.store(d_gates + first_part + pairs, tl.sum(d_gated * activated, 1, keep_dims=True), is_row)

        d_gate, d_up = d_gated * row_gates * gate_slope, d_gated * row_gates * up_slope
        tl.store(d_projected + entries, d_gate, is_inside)
        tl.store(d_projected + entries + WIDTH, d_up, is_inside)
        if d_bias is not None:
            d_gate_bias += tl.sum(d_gate, 0, keep_dims=True)
            d_up_bias += tl.sum(d_up, 0, keep_dims=True)
        if up_low is not None:
            part = tl.dot(d_gate.to(dtype), gate_matrix) + tl.dot(d_up.to(dtype), up_matrix)
            tl.store(d_up_low + (first_part + rows) * UP_RANK + up_ranks, scale * part, is_row & (up_ranks < UP_RANK))
            d_gate_matrix += tl.dot(tl.trans(d_gate.to(dtype)), low)
            d_up_matrix += tl.dot(tl.trans(d_up.to(dtype)), low)

    if d_bias is not None:
        tl.store(d_bias + features, d_gate_bias, across < WIDTH)
        tl.store(d_bias + features + WIDTH, d_up_bias, across < WIDTH)
    if up_low is not None:
        gate_entries, up_entries = d_up_b + b_entries, d_up_b + b_entries + WIDTH * UP_RANK
        is_added = is_in_b & (down < WIDTH * accumulate_b)
        tl.store(gate_entries, scale * d_gate_matrix + tl.load(gate_entries, is_added, 0.0), is_in_b)
        tl.store(up_entries, scale * d_up_matrix + tl.load(up_entries, is_added, 0.0), is_in_b)
    if down_a is not None:
        d_down_matrix += tl.load(d_down_a + a_entries, is_in_a & (down < WIDTH * accumulate_a), 0.0)
        tl.store(d_down_a + a_entries, d_down_matrix, is_in_a)
