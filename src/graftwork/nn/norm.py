"""RMS normalisation with a learned scale."""

from torch import Tensor

from graftwork.nn.weighted import Weighted
from graftwork.parallel.group import ALONE, Group
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


class RMSNorm(Weighted):
    def __init__(self, width: int, eps: float, mesh: Mesh, partial: Group = ALONE, around_one: bool = False) -> None:
        """`partial` holds the ranks that each normalise other heads. With `around_one`, the scale is 1 + weight."""
        super().__init__()
        self.declare("weight", Shard(Region.whole([width]), partial, mesh.data))
        self.eps, self.around_one = eps, around_one

    def forward(self, x: Tensor) -> Tensor:
        if self.around_one:  # in fp32, where the sum keeps the weight's digits
            return self.kernels.rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)
        return self.kernels.rms_norm(x, self.weight.to(x.dtype), self.eps)
