"""RMS normalisation with a learned scale."""

from torch import Tensor

from graftwork.nn.weighted import Weighted
from graftwork.parallel.group import ALONE, Group
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


class RMSNorm(Weighted):
    def __init__(self, width: int, eps: float, mesh: Mesh, partial: Group = ALONE) -> None:
        """`partial` holds the ranks that each normalise other heads."""
        super().__init__()
        self.declare("weight", Shard(Region.whole([width]), partial, mesh.data))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight.to(x.dtype), self.eps)
