"""Collectives over a group of ranks. They are no-ops in a group of one, so a single process runs the same code."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from graftwork.errors import RunError, UserError

Value = TypeVar("Value")

_MAX_PADDED_BYTES = 2**16

# PyTorch 2.13 has renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class RankGroup:
    process_group: Any = None
    rank: int = 0
    size: int = 1

    def shard_range(self, length: int, rank: int | None = None) -> range:
        """The indices out of `length` that belong to a rank, by default this one. Sizes differ by at most one."""
        rank = self.rank if rank is None else rank
        return range(length * rank // self.size, length * (rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks in place, outside autograd."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_reduce_max(self, number: int) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor(int(number))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.process_group)
        return int(tensor)

    def copy_to_tp(self, x: Tensor, is_sharded: bool = False) -> Tensor:
        """Identity forward, all-reduce backward: for a replicated input of a tensor-parallel block.

        If its rows are sharded, as under sequence parallelism: all-gather forward, reduce-scatter backward.
        """
        if self.size == 1:
            return x
        if is_sharded:
            return with_adjoint(self.all_gather_rows, self.reduce_scatter_rows, x)
        return _CopyToTp.apply(x, self)

    def reduce_from_tp(self, x: Tensor, is_sharded: bool = False) -> Tensor:
        """All-reduce forward, identity backward: sums the partial outputs of a tensor-parallel block.

        If the sum's rows are to be sharded: reduce-scatter forward, all-gather backward.
        """
        if self.size == 1:
            return x
        if is_sharded:
            return with_adjoint(self.reduce_scatter_rows, self.all_gather_rows, x)
        return _ReduceFromTp.apply(x, self)

    def all_gather_rows(self, x: Tensor) -> Tensor:
        """Concatenates equally many rows of every rank, outside autograd."""
        if self.size == 1:
            return x
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        all_gather_single(gathered, x.contiguous(), self.process_group)
        return gathered

    def reduce_scatter_rows(self, x: Tensor) -> Tensor:
        """This rank's equal share of the rows of the sum over the ranks, outside autograd."""
        if self.size == 1:
            return x
        shard = x.new_empty(len(x) // self.size, *x.shape[1:])
        reduce_scatter_single(shard, x.contiguous(), group=self.process_group)
        return shard

    def all_gather_columns(self, x: Tensor, width: int) -> Tensor:
        """Joins every rank's `shard_range` of columns into [rows, width], outside autograd."""
        if self.size == 1:
            return x
        padded = F.pad(x, (0, -(-width // self.size) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded, self.process_group)
        return torch.cat([part[:, : len(self.shard_range(width, rank))] for rank, part in enumerate(parts)], dim=1)

    def all_to_all(self, rows: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int]) -> Tensor:
        """Sends `send_counts[r]` rows to rank r and receives `recv_counts[r]` from it. Differentiable."""
        if self.size == 1:
            return rows
        send, send_back = (
            partial(self._exchange, send_counts, recv_counts),
            partial(self._exchange, recv_counts, send_counts),
        )
        return with_adjoint(send, send_back, rows)

    def all_gather_object(self, value: Value) -> list[Value]:
        """PyTorch pads every rank's pickle to the longest, so a long one is broadcast by itself.

        A finished sample has tens of MB of routes, which would otherwise take that much again for every idle rank.
        """
        if self.size == 1:
            return [value]
        own = pickle.dumps(value)
        short: list[bytes | None] = [None] * self.size
        dist.all_gather_object(short, own if len(own) <= _MAX_PADDED_BYTES else None, self.process_group)
        return [pickle.loads(content or self._broadcast(own, rank)) for rank, content in enumerate(short)]

    def run_on_all(self, function: Callable[[], Value]) -> list[Value]:
        """Returns every rank's result of `function`. A UserError or RunError on one rank is raised on all."""
        if self.size == 1:
            return [function()]
        return [_unwrap(outcome) for outcome in self.all_gather_object(_call_and_catch(function))]

    def run_on_rank0(self, function: Callable[[], Value]) -> Value:
        """Runs `function` on rank 0 alone, and broadcasts its result, or its UserError or RunError."""
        if self.size == 1:
            return function()
        return _unwrap(self._broadcast(_call_and_catch(function) if self.rank == 0 else None, 0))

    def _broadcast(self, value: Value, source: int) -> Value:
        """The `value` of rank `source`."""
        values = [value]
        dist.broadcast_object_list(values, group=self.process_group, group_src=source)
        return values[0]

    def _exchange(self, send_counts: Sequence[int], recv_counts: Sequence[int], rows: Tensor) -> Tensor:
        received = rows.new_empty(sum(recv_counts), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), list(recv_counts), list(send_counts), self.process_group)
        return received


SINGLE_RANK = RankGroup()


def with_adjoint(collective: Callable[..., Value], adjoint: Callable[..., Any], *tensors: Tensor) -> Value:
    """Applies a linear `collective` to the tensors. The backward pass applies `adjoint` to the gradients."""
    return _WithAdjoint.apply(collective, adjoint, *tensors)


def _call_and_catch(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except (UserError, RunError) as error:
        return None, error


def _unwrap(outcome: Any) -> Any:
    value, error = outcome
    if error:
        raise error
    return value


class _CopyToTp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: RankGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None


class _ReduceFromTp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: RankGroup) -> Tensor:
        return group.all_reduce(partial.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collective: Callable[..., Any], adjoint: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.adjoint = adjoint
        return collective(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results = ctx.adjoint(*grads)
        return None, None, *([results] if isinstance(results, Tensor) else results)
