"""Sends each token to the ranks that hold its experts, and brings the results back.

Shapes: T tokens, K experts a token, H hidden, N rows that arrive here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graftwork.parallel.group import Group


class Delivery(NamedTuple):
    rows: Tensor  # [N, H]
    experts: Tensor  # [N] among this rank's own
    gates: Tensor  # [N] fp32, to weigh the results by before they go back
    tags: Tensor | None  # [N] integers that came with the rows
    send_back: Callable[[Tensor], Tensor]  # results [N, H] -> their sum for each token, [T, H]


class Dispatcher(Protocol):
    def __call__(self, x: Tensor, gates: Tensor, choices: Tensor, tags: Tensor | None) -> Delivery:
        """`choices` [T, K] count from the group's first expert. Those outside the group are another's to serve."""


@dataclass(frozen=True)
class AllToAll:
    group: Group
    experts: int  # on each rank

    def __call__(self, x: Tensor, gates: Tensor, choices: Tensor, tags: Tensor | None) -> Delivery:
        group, top_k, reach = self.group, choices.shape[1], self.group.size * self.experts
        by_expert, order = choices.flatten().sort(stable=True)
        bounds = torch.searchsorted(by_expert, torch.arange(reach + 1, device=x.device))
        leaving = bounds.diff().view(group.size, self.experts)
        arriving = group.exchange(leaving, [1] * group.size, [1] * group.size)
        *sent, skipped = torch.cat([leaving.sum(1), bounds[:1]]).tolist()
        order, received = order[skipped : skipped + sum(sent)], arriving.sum(1).tolist()

        def send(per_token: Tensor) -> Tensor:
            # A repeat and a selection, so that the backward pass adds in a fixed order.
            return group.exchange(per_token.repeat_interleave(top_k, dim=0).index_select(0, order), sent, received)

        def send_back(results: Tensor) -> Tensor:
            by_route = results.new_zeros(choices.numel(), results.shape[1])
            by_route.index_copy_(0, order, group.exchange(results, received, sent))
            return (by_route.unflatten(0, gates.shape) * gates[..., None]).sum(1).to(results.dtype)

        own = torch.arange(self.experts, device=x.device).repeat(group.size)
        experts = own.repeat_interleave(arriving.flatten(), output_size=sum(received))
        # The gates stay at home, where the sum is fp32.
        return Delivery(send(x), experts, gates.new_ones(len(experts)), None if tags is None else send(tags), send_back)
