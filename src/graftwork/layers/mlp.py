"""The gated MLP. TP splits its intermediate width, and the down projection all-reduces."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.kernels.activation import Activation
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import ShardedModule
from graftwork.layers.joined import JoinedLinears
from graftwork.layers.linear import Linear, TPSplit


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool = False
    scaled: bool = False  # the output is multiplied by one learned number
    packs_gate_up: bool = False  # the two projections are one weight, gate_up_proj
    name: str = "mlp"

    def build(self, hidden_size: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return Mlp(self, hidden_size, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        return 3 * hidden_size * self.width

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if dims.tp > self.width:
            yield f"parallel.tp={dims.tp} is more than the MLP's width of {self.width}"

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        """A toy version for `verify`, which `toy_dims` splits in the same ways as `dims` splits this one."""
        return replace(self, width=21)


class Mlp(ShardedModule):
    global_scale: nn.Parameter

    def __init__(self, spec: MlpSpec, hidden_size: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.tp = spec, mesh.tp
        by_column = TPSplit("column", mesh.tp)
        if spec.packs_gate_up:
            halves = by_column._replace(blocks=(spec.width, spec.width))
            self.gate_up_proj = Linear(hidden_size, 2 * spec.width, mesh, halves, spec.bias)
        else:
            self.gate_proj = Linear(hidden_size, spec.width, mesh, by_column, spec.bias)
            self.up_proj = Linear(hidden_size, spec.width, mesh, by_column, spec.bias)
            self.joined = JoinedLinears(self.gate_proj, self.up_proj)
        self.down_proj = Linear(spec.width, hidden_size, mesh, TPSplit("row", mesh.tp), spec.bias)
        if spec.scaled:
            self.add_parameter("global_scale", mesh.replicated([1]), "fp32")

    def forward(self, x: Tensor, lora: LoraContext, replayed: Tensor | None, recompute: bool) -> tuple[Tensor, None]:
        """This has the signature of `Moe.forward`, but no routing to replay or to return."""
        output = maybe_checkpoint(self._transform, x, lora, recompute=recompute)
        return (output * self.global_scale[0] if self.spec.scaled else output), None

    def _transform(self, x: Tensor, lora: LoraContext) -> Tensor:
        x = self.tp.copy_to_tp(x, lora.is_sharded)
        gate, up = self.gate_up_proj(x, lora).chunk(2, dim=1) if self.spec.packs_gate_up else self.joined(x, lora)
        down, activation = self.down_proj, self.spec.activation
        if (lora.mapping and not self.kernels.mixes_adapters) or any(map(down.needs_own_code, lora.adapters)):
            return down(self.kernels.activate(activation, gate, up), lora)
        output = down.kernels.activate_and_project(activation, gate, up, down.with_lora(lora, x.dtype))
        return down.reduce_and_add_bias(output, lora)
