"""The gated feed-forward block. Tensor ranks split its width."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, cast

from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse
from graftwork.nn.linear import Linear, Split, project
from graftwork.nn.recompute import call
from graftwork.nn.weighted import Weighted
from graftwork.ops.activation import Activation
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool = False
    scaled: bool = False  # by one learned number
    name: str = "mlp"

    def build(self, hidden: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Mlp(self, hidden, mesh)

    def active_parameters(self, hidden: int) -> int:
        return 3 * hidden * self.width

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if degrees.tp > self.width:
            yield f"parallel.tp={degrees.tp} is more than the MLP's width of {self.width}"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        """A toy of the same kind, which under `to` is split in the ways that this is under `degrees`."""
        return replace(self, width=21)


class Mlp(Weighted):
    def __init__(self, spec: MlpSpec, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.activation, self.is_scaled, self.ranks = spec.activation, spec.scaled, mesh.tensor
        self.gate_proj = Linear(hidden, spec.width, mesh, Split("outputs", mesh.tensor), spec.bias)
        self.up_proj = Linear(hidden, spec.width, mesh, Split("outputs", mesh.tensor), spec.bias)
        self.down_proj = Linear(spec.width, hidden, mesh, Split("inputs", mesh.tensor), spec.bias)
        if spec.scaled:
            self.declare("global_scale", Shard(Region.whole([1]), replicas=mesh.data), "exact")

    def forward(self, x: Tensor, use: AdapterUse, replayed: Tensor | None, recompute: bool) -> tuple[Tensor, None]:
        """As `Moe`, with no routing to replay or to report."""
        output = call(self._transform, self.ranks.enter(x), use, recompute=recompute)
        return (output * cast(Tensor, self.global_scale)[0] if self.is_scaled else output), None

    def _transform(self, x: Tensor, use: AdapterUse) -> Tensor:
        (gate, up), down = project(x, use, self.gate_proj, self.up_proj), self.down_proj
        if use.mix:
            return down(self.activation(gate, up), use)
        return down.finish(down.kernels.project_activated(self.activation, gate, up, down.adapted(use, x.dtype)))
