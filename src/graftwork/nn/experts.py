"""Stacks of experts, which work on rows that are sorted by expert.

Shapes: T tokens, K experts a token, E experts on this rank, S shared experts.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.batch.noise import draw
from graftwork.nn.linear import GroupedLinear
from graftwork.nn.weighted import Weighted
from graftwork.ops.activation import Activation
from graftwork.ops.grouped import Routes
from graftwork.ops.runtime import ExpertKernel, GroupedKernel
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region

GATE, UP = "gate_proj", "up_proj"


class Experts(Weighted):
    def __init__(
        self, shape: tuple[int, int, int], activation: Activation, bias: bool, kernel: ExpertKernel, mesh: Mesh
    ) -> None:
        """`shape` is the experts, their width, and that of their input."""
        super().__init__()
        (experts, width, hidden), self.activation, self.kernel, self.has_bias = shape, activation, kernel, bias
        self.count = experts // mesh.degrees.ep
        self.first = mesh.expert_rank * self.count
        self.gate_up_proj = GroupedLinear((experts, 2 * width, hidden), "outputs", mesh, (GATE, UP))
        self.down_proj = GroupedLinear((experts, hidden, width), "inputs", mesh)
        for name in ("gate_up_proj", "down_proj") if bias else ():
            weight, split = getattr(self, name).shard, getattr(self, name).split
            shard = replace(weight, region=Region(weight.region.shape[:2], weight.region.spans[:2]))
            self.declare(
                f"{name}_bias", replace(shard, partial=split.ranks) if split.side == "inputs" else shard, "exact"
            )

    def forward(self, x: Tensor, gates: Tensor, routes: Routes, use: AdapterUse) -> Tensor:
        output = self._unbiased(x, gates, routes, _by_row(use, routes, self.first))
        if not self.has_bias:
            return output
        choices = routes.experts.index_select(0, routes.places).view_as(gates)
        shares = gates.new_zeros(len(gates), self.count).scatter(1, choices, gates / self.down_proj.split.ranks.size)
        return (output + shares.float() @ cast(Tensor, self.down_proj_bias)).to(x.dtype)

    def _unbiased(self, x: Tensor, gates: Tensor, routes: Routes, use: AdapterUse) -> Tensor:
        """Without the bias of the down projection, which a token gets for all its experts at once."""
        kernels, bias = self.down_proj.kernels, cast(Tensor, self.gate_up_proj_bias) if self.has_bias else None
        if self.kernel == "streamed" and not use.mix:
            gate_up, down = self.gate_up_proj.stacked(use, x.dtype), self.down_proj.stacked(use, x.dtype)
            return kernels.streamed_experts(x, gates, routes, gate_up, down, self.activation, bias)
        kernel: GroupedKernel = "loop" if self.kernel == "loop" else "torch_mm"
        pre = self.gate_up_proj(kernels.gather(x, routes), routes, use, kernel)
        if bias is not None:
            pre = (pre + bias.index_select(0, routes.experts)).to(x.dtype)
        rows = self.down_proj(self.activation(*pre.chunk(2, dim=1)), routes, use, kernel)
        return kernels.combine(rows, gates, routes)


class SharedStack(nn.Module):
    """Experts that every token goes through, each with a gate of its own. Tensor ranks split their width."""

    def __init__(self, shape: tuple[int, int, int], activation: Activation, kernel: ExpertKernel, mesh: Mesh) -> None:
        super().__init__()
        (count, width, hidden), self.activation = shape, activation
        self.kernel: GroupedKernel = "torch_mm" if kernel == "torch_mm" else "loop"
        self.gate_proj, self.up_proj = (GroupedLinear(shape, "outputs", mesh, is_routed=False) for _ in range(2))
        self.down_proj = GroupedLinear((count, hidden, width), "inputs", mesh, is_routed=False)

    def forward(self, x: Tensor, gates: Tensor, use: AdapterUse) -> Tensor:
        """This rank's part of the sum. `gates` are [T, S]."""
        kernels, count = self.down_proj.kernels, gates.shape[1]
        routes = Routes.sort(torch.arange(count, device=x.device).expand_as(gates), count)
        rows, rest = kernels.gather(x, routes), (routes, _by_row(use, routes, 0), self.kernel)
        hidden = self.activation(self.gate_proj(rows, *rest), self.up_proj(rows, *rest))
        return kernels.combine(self.down_proj(hidden, *rest), gates, routes)


def _by_row(use: AdapterUse, routes: Routes, first: int) -> AdapterUse:
    """Each of a token's experts drops other inputs."""
    if use.noise is not None:
        return replace(use, noise=draw(use.noise[routes.tokens], first + routes.experts))
    return use.at(routes.tokens) if use.mix else use
