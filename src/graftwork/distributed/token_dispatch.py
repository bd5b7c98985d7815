"""Expert parallelism: dispatch sends tokens to the ranks that have their experts, and combine sums the outputs back.

Shapes: T tokens, K experts per token, E experts in the group, H hidden, N rows that arrive at this rank.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.distributed.collectives import RankGroup

_HYBRIDEP_TOKEN_MULTIPLE = 64  # the kernels need 4, and older builds size their buffers in 64s


class DispatchOutput(NamedTuple):
    rows: Tensor  # [N, H]
    expert_ids: Tensor  # [N], counted from this rank's first expert
    gates: Tensor  # [N] fp32, to multiply the expert outputs by before `combine`
    tags: Tensor | None  # [N] integers that traveled with the rows, such as dropout keys
    combine: Callable[[Tensor], Tensor]  # expert outputs [N, H] -> their sum per token [T, H]


class TokenDispatcher(Protocol):
    def __call__(self, x: Tensor, gates: Tensor, topk_ids: Tensor, tags: Tensor | None) -> DispatchOutput:
        """`topk_ids` [T, K] count from the group's first expert. Ids outside [0, E) belong to another group."""


@dataclass(frozen=True)
class AllToAllDispatcher:
    group: RankGroup
    num_local_experts: int

    def __call__(self, x: Tensor, gates: Tensor, topk_ids: Tensor, tags: Tensor | None) -> DispatchOutput:
        group, top_k = self.group, topk_ids.shape[1]
        sorted_ids, order = topk_ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_ids, torch.arange(group.size * self.num_local_experts + 1, device=x.device))
        send_per_expert = offsets.diff().view(group.size, self.num_local_experts)
        recv_per_expert = group.all_to_all(send_per_expert, [1] * group.size, [1] * group.size)
        # An all-to-all takes its counts on the host, so this is the one wait for the device.
        *counts, skipped = torch.cat([send_per_expert.sum(1), recv_per_expert.sum(1), offsets[:1]]).tolist()
        send_counts, recv_counts = counts[: group.size], counts[group.size :]
        order = order[skipped : skipped + sum(send_counts)]

        def send(per_token: Tensor) -> Tensor:
            # Repeating before selecting makes the backward pass add a token's gradients in a fixed order.
            permuted = per_token.repeat_interleave(top_k, dim=0).index_select(0, order)
            return group.all_to_all(permuted, send_counts, recv_counts)

        def combine(outputs: Tensor) -> Tensor:
            by_choice = outputs.new_zeros(topk_ids.numel(), outputs.shape[1])
            by_choice.index_copy_(0, order, group.all_to_all(outputs, recv_counts, send_counts))
            return (by_choice.unflatten(0, gates.shape) * gates[..., None]).sum(1).to(outputs.dtype)

        local_ids = torch.arange(self.num_local_experts, device=x.device).repeat(group.size)
        expert_ids = local_ids.repeat_interleave(recv_per_expert.flatten(), output_size=sum(recv_counts))
        unit_gates = gates.new_ones(len(expert_ids))  # `combine` applies the real gates, where the sum is fp32
        return DispatchOutput(send(x), expert_ids, unit_gates, None if tags is None else send(tags), combine)


class HybridEpBuffer(NamedTuple):
    library: Any  # DeepEP's HybridEPBuffer
    capacity: int  # tokens of one rank


# By group, width and number of local experts. `hybridep.prepare` makes one, and all layers share it.
hybridep_buffers: dict[tuple[RankGroup, int, int], HybridEpBuffer] = {}


@dataclass(frozen=True)
class HybridEpDispatcher:
    """Uses DeepEP's HybridEP, which fuses the permutation by expert with the all-to-all.

    It needs the same number of tokens on every rank, so they are padded with rows that are routed nowhere. More
    tokens than its buffer holds go through all-to-all, since a larger buffer would need its kernels compiled again.
    So does a batch of several adapters, since the buffer cannot carry each row's adapter along with it.
    """

    group: RankGroup
    num_local_experts: int

    def __call__(self, x: Tensor, gates: Tensor, topk_ids: Tensor, tags: Tensor | None) -> DispatchOutput:
        fallback = AllToAllDispatcher(self.group, self.num_local_experts)
        if tags is not None:  # the ranks of a group list the same adapters, so either all have tags or none has
            return fallback(x, gates, topk_ids, tags)
        num_experts, max_tokens = self.group.size * self.num_local_experts, self.group.all_reduce_max(len(x))
        buffer = hybridep_buffers[self.group, x.shape[1], self.num_local_experts]
        if max_tokens > buffer.capacity:
            return fallback(x, gates, topk_ids, tags)
        padding = max_tokens + -max_tokens % _HYBRIDEP_TOKEN_MULTIPLE - len(x)
        columns = topk_ids.where((topk_ids >= 0) & (topk_ids < num_experts), num_experts)  # others go to a spare column

        def to_dense(values: Tensor) -> Tensor:
            """[T, K] -> [T + padding, E]"""
            table = values.new_zeros(len(x), num_experts + 1).scatter(1, columns, values)
            return F.pad(table[:, :num_experts], (0, 0, 0, padding)).contiguous()

        state = _HybridEpState(buffer.library, self.num_local_experts)
        routing_map = to_dense(torch.ones_like(topk_ids, dtype=torch.bool))
        # DeepEP waits for the stream here, to learn how many rows arrive. It leaves their counts in pinned memory.
        rows, probs = _HybridEpDispatch.apply(state, F.pad(x, (0, 0, 0, padding)), routing_map, to_dense(gates))
        counts = state.rows_per_expert.to(x.device, non_blocking=True).long()
        ids = torch.repeat_interleave(counts, output_size=len(rows))
        return DispatchOutput(rows, ids, probs, None, lambda outputs: _HybridEpCombine.apply(state, outputs)[: len(x)])


@dataclass
class _HybridEpState:
    """What a dispatch saves for its combine, and for the backward pass of both."""

    buffer: Any
    num_experts: int  # on this rank
    handle: Any = None
    rows_per_expert: Any = None


class _HybridEpDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _HybridEpState, x: Tensor, routes: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        ctx.state = state
        rows, probs, _, state.rows_per_expert, state.handle = state.buffer.dispatch_with_permute(
            hidden=x, routing_map=routes, probs=gates, scaling_factor=None, num_of_experts_per_rank=state.num_experts
        )
        return rows, probs

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_probs: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_gates = ctx.state.buffer.combine_with_unpermute(
            hidden=grad_rows.contiguous(), probs=grad_probs.contiguous(), handle=ctx.state.handle
        )
        return None, grad_x, None, grad_gates


class _HybridEpCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _HybridEpState, outputs: Tensor) -> Tensor:
        ctx.state, ctx.num_rows = state, len(outputs)
        return state.buffer.combine_with_unpermute(hidden=outputs.contiguous(), handle=state.handle)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        grad_outputs, *_ = ctx.state.buffer.dispatch_with_permute(
            hidden=grad.contiguous(), scaling_factor=None, handle=ctx.state.handle, num_permuted_tokens=ctx.num_rows
        )
        return None, grad_outputs
