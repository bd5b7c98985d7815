"""Attention residuals: a block's input is a learned mix of the running sum and of a bank of earlier sums."""

from collections.abc import Sequence

from torch import Tensor, nn

from graftwork.nn.weighted import Weighted
from graftwork.ops.residual_mix import residual_mix
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


class ResidualMix:
    """Its two vectors are modules of `owner`, as checkpoints name them. They take no adapter."""

    def __init__(self, owner: nn.Module, name: str, hidden: int, eps: float, mesh: Mesh) -> None:
        self._norm, self._proj, self._eps = Weighted(), Weighted(), eps
        for suffix, module, shape in (("norm", self._norm, [hidden]), ("proj", self._proj, [1, hidden])):
            module.declare("weight", Shard(Region.whole(shape), replicas=mesh.data), "exact")
            owner.add_module(f"{name}_res_{suffix}", module)

    def __call__(self, entries: Sequence[Tensor]) -> Tensor:
        return residual_mix(entries, self._norm.weight * self._proj.weight[0], self._eps)
