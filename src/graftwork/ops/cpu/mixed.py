"""Rows of several adapters on the compiled kernels: the experts' shared product, and each adapter's update."""

import struct
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.batch.layout import Mix
from graftwork.ops.compact import Compact
from graftwork.ops.cpu import products
from graftwork.ops.cpu.library import call
from graftwork.ops.cpu.products import Rows
from graftwork.ops.grouped import Routes
from graftwork.ops.low_rank import Adapted
from graftwork.ops.mixed import Updates

_UPDATE = struct.Struct("8qd")


def add_updates(y: Tensor, x: Tensor, updates: Updates, mix: Mix, routes: Routes | None) -> Tensor:
    """In place, outside autograd."""
    x, y, owners = x.contiguous(), y.contiguous(), mix.owners.contiguous()
    table = updates.shared("table", lambda: _table(updates))
    experts = None if routes is None else routes.experts
    call("mixed_updates", table, len(table) // _UPDATE.size, owners, experts, x, y, *x.shape, y.shape[1])
    return y


def _table(updates: Updates) -> bytes:
    def stack(factor: Tensor) -> tuple[int, int]:
        """Its address, and the step to the next expert's."""
        assert (factor[0] if factor.ndim == 3 else factor).is_contiguous() and factor.dtype == torch.float32
        return factor.data_ptr(), factor.stride(0) if factor.ndim == 3 and len(factor) > 1 else 0

    return b"".join(
        _UPDATE.pack(owner, *stack(term.a), *stack(term.b), term.columns.start, *term.b.shape[-2:], term.scale)
        for owner, terms in enumerate(updates.terms)
        for term in terms
    )


class GroupedFrozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | Compact, routes: Routes) -> Tensor:
        ctx.stack, ctx.ends, y = Adapted.of(weight), routes.ends, x.new_empty(len(x), weight.shape[1])
        products.forward(Rows(x.contiguous()), [ctx.stack], [Rows(y)], ctx.ends)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.new_empty(len(dy), ctx.stack.matrices.shape[2])
        products.backward(None, [ctx.stack], [], [Rows(dy.contiguous())], Rows(dx), ctx.ends)
        return dx, None, None
