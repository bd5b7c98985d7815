"""RMSNorm, and the attention residuals that weight earlier hidden states by their normalized scores."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.rowwise import NormOperands
from graftwork.layers.adaptable import AdaptableModule
from graftwork.layers.base import ShardedModule


class RMSNorm(ShardedModule):
    def __init__(
        self, width: int, eps: float, mesh: Mesh, tp_group: RankGroup | None = None, zero_centered: bool = False
    ) -> None:
        """Give `tp_group` if its ranks normalize different heads. With `zero_centered`, the scale is 1 + weight."""
        super().__init__()
        self.add_parameter("weight", ShardSpec(Region.full([width]), tp_group or mesh.sequence, mesh.dp_cp))
        self.eps, self.zero_centered = eps, zero_centered

    @property
    def operands(self) -> NormOperands:
        return NormOperands(self.weight, self.eps, self.zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.normalize(x, self.operands)


class StreamNorm(RMSNorm, AdaptableModule):
    """A norm before or after a block, or before the head. An adapter can train a copy of its weight."""

    def normalize(self, x: Tensor, lora: LoraContext) -> Tensor:
        return self.for_each_adapter(lora.of_shard, self(x), x, self._with_copy)

    def read_stream(self, x: Tensor, update: Tensor | None, scale: float, lora: LoraContext) -> tuple[Tensor, Tensor]:
        """Return the residual stream `x + scale * update`, to be used from here on in place of x, and its norm."""
        x, normalized = self.kernels.add_and_normalize(x, update, scale, self.operands)
        return x, self.for_each_adapter(lora.of_shard, normalized, x, self._with_copy)

    def _with_copy(self, adapter: str | None, _: Tensor, x: Tensor) -> Tensor:
        weight = self.copy_layers(adapter)["weight"].values
        return self.kernels.normalize(x, NormOperands(weight, self.eps, self.zero_centered))


class UnweightedRMSNorm(ShardedModule):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.normalize(x, NormOperands(x.new_ones(x.shape[-1]), self.eps))


class ColumnParallelRMSNorm(ShardedModule):
    """Normalizes the whole output of a projection whose columns TP splits. An all-reduce gives the mean square."""

    def __init__(self, projection: ShardSpec, eps: float, tp: RankGroup) -> None:
        super().__init__()
        region = projection.region
        self.add_parameter("weight", replace(projection, region=Region(region.shape[:1], region.spans[:1])))
        self.eps, self.tp = eps, tp

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return self.kernels.normalize(x, NormOperands(self.weight, self.eps))
        # All ranks have equally many columns, and every column is on equally many ranks.
        share = x.float().square().mean(1, keepdim=True) / self.tp.size
        mean_square = self.tp.copy_to_tp(self.tp.reduce_from_tp(share))
        return (x * torch.rsqrt(mean_square + self.eps) * self.weight).to(x.dtype)


class AttentionResidual:
    """Computes a block's input as a learned mix of the residual stream and of its earlier values, as in Kimi K3.

    Its two weights are registered on `owner`, which is where checkpoints have them. They take no adapter.
    """

    def __init__(self, owner: nn.Module, name: str, hidden_size: int, eps: float, mesh: Mesh) -> None:
        self._norm, self._proj = ShardedModule(), ShardedModule()
        self._eps = eps
        for suffix, module, shape in (("norm", self._norm, [hidden_size]), ("proj", self._proj, [1, hidden_size])):
            module.add_parameter("weight", mesh.replicated(shape), "fp32")
            owner.add_module(f"{name}_res_{suffix}", module)

    def __call__(self, residuals: Sequence[Tensor]) -> Tensor:
        return self._norm.kernels.residual_mix(residuals, self._norm.weight * self._proj.weight[0], self._eps)
