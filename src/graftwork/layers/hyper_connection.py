"""Hyper-connections as in Qwen4: several residual streams, which each block reads and adds to through learned gates.

Every TP rank computes all of it. Shapes: T tokens, S streams, H hidden size.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.mesh import Mesh
from graftwork.layers.base import ShardedModule
from graftwork.layers.linear import Linear
from graftwork.layers.norm import UnweightedRMSNorm


@dataclass(frozen=True)
class HyperConnectionSpec:
    streams: int
    rank: int  # of the projection that gives the gates for reading


class HyperConnection(nn.Module):
    """It takes the place of the norm before a block. The one before the head only reads."""

    def __init__(self, spec: HyperConnectionSpec, hidden_size: int, eps: float, mesh: Mesh, writes: bool) -> None:
        super().__init__()
        self.streams, width = spec.streams, spec.streams * hidden_size
        self.norm, self.hc_norm = UnweightedRMSNorm(eps), ShardedModule()
        self.hc_norm.add_parameter("weight", mesh.replicated([width]))
        self.input_mix_weight_down = Linear(width, spec.rank, mesh)
        self.input_mix_weight_up = Linear(spec.rank, width, mesh)
        if writes:
            self.block_inject_weight = Linear(width, spec.streams, mesh)

    def read(self, x: Tensor, lora: LoraContext) -> tuple[Tensor, Tensor]:
        """From the streams [T, S H] to a block's input [T, H], and the normalized streams that `write` needs."""
        unit = self.norm(x.unflatten(1, (self.streams, -1))).flatten(1)
        normalized = unit.addcmul(unit, self.hc_norm.weight.to(x.dtype))  # 1 + weight would be rounded in bf16
        summary = nn.functional.silu(self.input_mix_weight_down(normalized, lora) / self.streams)
        gated = normalized * self.input_mix_weight_up(summary, lora).sigmoid()
        return gated.unflatten(1, (self.streams, -1)).mean(1), normalized

    def write(self, x: Tensor, normalized: Tensor, update: Tensor, lora: LoraContext) -> Tensor:
        """Add a block's output [T, H] to each stream, under a gate between 0 and 2."""
        gates = (self.block_inject_weight(normalized, lora) / self.streams).sigmoid()
        return x.unflatten(1, (self.streams, -1)).addcmul(gates[:, :, None], update[:, None], value=2).flatten(1)
