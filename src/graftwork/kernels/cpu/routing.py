"""The bindings of routing.cpp. Shapes: T tokens, E experts, K experts per token."""

import torch
from torch import Tensor

from graftwork.errors import UserError
from graftwork.kernels.cpu.program import call, values
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes
from graftwork.kernels.routing import RoutingRule, SigmoidRoutingSpec

_UNGROUPED = SigmoidRoutingSpec()


def route(logits: Tensor, rule: RoutingRule, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the chosen experts and their gates, [T, K] each, outside autograd."""
    assert logits.shape[1] == rule.experts and (rule.sigmoid is None) == (rule.score_bias is None)
    shape, sigmoid = (logits.shape[0], rule.top_k), rule.sigmoid or _UNGROUPED
    topk_ids, gates = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
    if replayed is not None and not logits.is_meta:
        replayed = replayed.long().contiguous()
        if replayed.shape != shape or (replayed >= rule.experts).any():
            raise UserError(
                f"An example replays the routes of another model: this one takes {rule.top_k} of {rule.experts} "
                "experts. Make the Example from its tokens and weights alone."
            )
    scoring = rule.renormalize, rule.score_bias, float(sigmoid.gate_scale), sigmoid.groups, sigmoid.top_groups
    call("route", *values(logits.contiguous()), *logits.shape, rule.top_k, *scoring, replayed, topk_ids, gates)
    return topk_ids, gates


def sort_routes(topk_ids: Tensor, experts: int, kernel: GroupedKernel) -> SortedRoutes:
    topk_ids, rows, top_k = topk_ids.long().contiguous(), topk_ids.numel(), topk_ids.shape[1]
    order, sorted_experts, tokens = (topk_ids.new_empty(rows) for _ in range(3))
    ends, counts = (topk_ids.new_empty(experts, dtype=torch.int32) for _ in range(2))
    call("sort_routes", topk_ids, rows, top_k, experts, order, sorted_experts, tokens, ends, counts)
    routes = SortedRoutes(order, sorted_experts, ends, top_k, kernel)
    vars(routes).update(tokens=tokens, counts=counts)  # they are cached properties
    return routes
