"""Chooses each token's experts, and the gates that weigh them.

Shapes: T tokens, K experts a token, E experts, S shared ones that it weighs.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.layout import AdapterUse
from graftwork.nn.linear import Steering
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are scored apart, in fp32. A stored bias steers the choice, and leaves the gates alone."""

    gate_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # choices come from the groups whose two best experts score highest
    shared: int = 0  # experts that are always chosen, and share the gates' sum. With them, the scale is also learned


class Choice(NamedTuple):
    experts: Tensor  # [T, K]
    gates: Tensor  # [T, K + S] fp32
    probabilities: Tensor  # [T, E]


class Router(Steering):
    """In no target group. It is a projection all the same, since adapters from PEFT may train it."""

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        renormalize: bool,
        sigmoid: SigmoidRouting | None,
        bias: bool,
        mesh: Mesh,
    ) -> None:
        shared = sigmoid.shared if sigmoid else 0
        super().__init__(hidden, experts + shared, mesh, bias=bias)
        self.top_k, self.renormalize, self.sigmoid = top_k, renormalize, sigmoid
        if sigmoid:
            self.declare("e_score_correction_bias", Shard(Region.whole([experts]), replicas=mesh.data), "fixed")
        if shared:
            self.declare("global_scale", Shard(Region.whole([1]), replicas=mesh.data), "exact")

    def choose(self, x: Tensor, use: AdapterUse, replayed: Tensor | None) -> Choice:
        """`replayed` [T, K] overrides the choices where it is not negative. Gates are always live."""
        if self.sigmoid is None:
            logits = self(x, use).float()
            experts, probabilities = self._best(logits.detach(), replayed), logits.softmax(1)
            gates = logits.gather(1, experts).softmax(1) if self.renormalize else probabilities.gather(1, experts)
            return Choice(experts, gates, probabilities)

        logits = self(x.float(), use)
        routed = logits.shape[1] - self.sigmoid.shared
        scores = logits[:, :routed].sigmoid()
        steered = scores.detach() + cast(Tensor, self.e_score_correction_bias)
        experts = self._best(_in_best_groups(steered, self.sigmoid), replayed)
        if self.sigmoid.shared:
            chosen = torch.cat([logits.gather(1, experts), logits[:, routed:]], dim=1)
            gates = F.logsigmoid(chosen).softmax(1) * cast(Tensor, self.global_scale)
        else:
            gates = _shares(scores.gather(1, experts)) if self.renormalize else scores.gather(1, experts)
        return Choice(experts, gates * self.sigmoid.gate_scale, _shares(scores))

    def _best(self, scores: Tensor, replayed: Tensor | None) -> Tensor:
        experts = scores.topk(self.top_k, dim=1).indices
        return experts if replayed is None else replayed.where(replayed >= 0, experts)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)


def _in_best_groups(scores: Tensor, rule: SigmoidRouting) -> Tensor:
    if rule.top_groups >= rule.groups:
        return scores
    grouped = scores.unflatten(1, (rule.groups, -1))
    worst = grouped.topk(2, dim=2).values.sum(2).topk(rule.groups - rule.top_groups, dim=1, largest=False).indices
    return grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
