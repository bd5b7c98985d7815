"""Linear attention by the delta rule: Kimi Delta Attention (KDA) and Qwen's Gated DeltaNet.

Both run a short convolution over q, k and v, and then the delta rule. In place of a KV cache, a sequence keeps the
convolution's history and an fp32 state. TP splits the heads, and the output projection all-reduces. Context
parallelism splits a TP rank's key heads again, only for the convolution and the delta rule.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext, Segment
from graftwork.distributed.head_split import HeadSplit
from graftwork.distributed.mesh import Mesh, ParallelDims
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.delta_rule import DeltaInputs
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import toy_heads
from graftwork.layers.base import ShardedModule
from graftwork.layers.linear import Linear, TPSplit, project
from graftwork.layers.recurrent import CausalConv1d, RecurrentModule, State

# A toy head's output can be near zero, where the output norm would magnify rounding errors under the usual epsilon.
_TOY_NORM_EPS = 0.01


class DeltaWeights(NamedTuple):
    """The parameters of the recurrence, for the heads that its inputs have."""

    conv: Tensor
    log_rate: Tensor  # A_log
    forget_bias: Tensor  # dt_bias


class DeltaMixer(RecurrentModule):
    """The inputs are the concatenated q, k and v, the logits of the decay, and the logits of beta.

    The state is the convolution's history, and the delta rule's matrix for each head.
    """

    def __init__(
        self, qkv_sizes: Sequence[int], conv_kernel_size: int, key_dim: int, value_dim: int, mesh: Mesh
    ) -> None:
        super().__init__(mesh.cp)
        self.conv1d = CausalConv1d(_vector_shard(mesh, *qkv_sizes), conv_kernel_size, mesh.cp)
        self.local_qkv_sizes = [size // mesh.tp.size for size in qkv_sizes]
        self.state_shape = self.local_qkv_sizes[2] // value_dim, key_dim, value_dim

    @property
    @abstractmethod
    def weights(self) -> DeltaWeights: ...

    @abstractmethod
    def log_decay(self, forget: Tensor, weights: DeltaWeights) -> Tensor: ...

    def initial_state(self, inputs: Sequence[Tensor]) -> State:
        qkv, _, beta = inputs
        shape = beta.shape[1], *self.state_shape[1:]
        return *self.conv1d.initial_state(inputs), qkv.new_zeros(shape, dtype=torch.float32)

    def prefill(
        self, inputs: Sequence[Tensor], lengths: list[int], states: Sequence[State], weights: DeltaWeights | None = None
    ) -> tuple[Tensor, list[State]]:
        (qkv, forget, beta), weights = inputs, weights or self.weights
        qkv, histories = self.conv1d.prefill([qkv], lengths, states, weights.conv)
        delta_inputs, delta_states = self._delta_inputs(qkv, forget, beta, weights), [state for _, state in states]
        output, finals = self.kernels.chunked_delta_rule(delta_inputs, lengths, delta_states)
        return output, [(*history, final) for history, final in zip(histories, finals, strict=True)]

    def decode(self, inputs: Sequence[Tensor], states: State) -> tuple[Tensor, State]:
        qkv, forget, beta = inputs
        qkv, (histories,) = self.conv1d.decode([qkv], states)
        delta_inputs = self._delta_inputs(qkv, forget, beta, self.weights)
        output, delta_states = self.kernels.recurrent_delta_rule(delta_inputs, states[1])
        return output, (histories, delta_states)

    def scan_by_heads(self, inputs: Sequence[Tensor], segments: Sequence[Segment]) -> Tensor:
        """A key head and its value heads go to one rank."""
        (qkv, forget, beta), (conv, *decay), sizes = inputs, self.weights, self.local_qkv_sizes
        split = HeadSplit(self.cp, sizes[0] // self.state_shape[1])
        by_head = (flat.unflatten(1, (split.heads, -1)) for flat in (*qkv.split(sizes, dim=1), forget, beta))
        q, k, v, forget, beta = (heads.flatten(1) for heads in split.to_heads(*by_head))
        own = DeltaWeights(torch.cat(list(map(split.select, conv.split(sizes)))), *map(split.select, decay))
        output = self.scan_tree(
            [torch.cat([q, k, v], dim=1), forget, beta], segments, partial(self.prefill, weights=own)
        )
        return split.to_tokens(output.unflatten(1, (len(split.own), -1))).flatten(1, 2)

    def _delta_inputs(self, qkv: Tensor, forget: Tensor, beta: Tensor, weights: DeltaWeights) -> DeltaInputs:
        q, k, v = self.kernels.delta_qkv(qkv, (beta.shape[1], *self.state_shape[1:]), forget.dtype)
        return DeltaInputs(q, k, v, self.log_decay(forget, weights), self.kernels.sigmoid(beta.float()))


def _vector_shard(mesh: Mesh, *blocks: int) -> ShardSpec:
    """The shard of a vector that concatenates blocks of these sizes, each of which TP splits on its own."""
    return ShardSpec(Region.full([sum(blocks)]).split(0, mesh.tp.rank, mesh.tp.size, blocks), dp_group=mesh.dp_cp)


def _head_norm_weight(width: int, mesh: Mesh) -> ShardedModule:
    norm = ShardedModule()
    norm.add_parameter("weight", ShardSpec(Region.full([width]), mesh.tp, mesh.dp_cp), "fp32")
    return norm


@dataclass(frozen=True)
class DeltaAttentionSpec:
    """KDA, which has a decay for each key channel."""

    heads: int
    head_dim: int
    conv_kernel_size: int
    norm_eps: float
    min_log_decay: float | None = None  # with it the log-decay is a scaled sigmoid, and without it a softplus
    full_rank_gate: bool = False
    forget_gate_name: str | None = None  # the submodule that holds the decay's weights, if there is one
    name: str = "self_attn"

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[int, int], ...]:
        return ()

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        channels = self.heads // tp * self.head_dim
        return channels * (4 * self.head_dim + 3 * (self.conv_kernel_size - 1) * dtype.itemsize)

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return DeltaAttention(self, hidden_size, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        width = self.heads * self.head_dim
        low_rank = self.head_dim * (hidden_size + width)
        gate = hidden_size * width if self.full_rank_gate else low_rank
        return hidden_size * (4 * width + self.heads) + low_rank + gate

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if self.heads % dims.tp:
            yield f"parallel.tp={dims.tp} does not divide the model's {self.heads} delta attention heads"

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        return replace(self, heads=toy_heads(toy_dims) + 2 * toy_dims.tp, head_dim=6, norm_eps=_TOY_NORM_EPS)


class DeltaAttention(DeltaMixer):
    def __init__(self, spec: DeltaAttentionSpec, hidden_size: int, mesh: Mesh) -> None:
        width, by_head = spec.heads * spec.head_dim, TPSplit("column", mesh.tp)
        super().__init__([width] * 3, spec.conv_kernel_size, spec.head_dim, spec.head_dim, mesh)
        self.spec, self.tp = spec, mesh.tp
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden_size, width, mesh, by_head) for _ in range(3))
        if spec.forget_gate_name:
            self.add_module(spec.forget_gate_name, ShardedModule())
        self._forget_gate.f_a_proj = Linear(hidden_size, spec.head_dim, mesh)
        self._forget_gate.f_b_proj = Linear(spec.head_dim, width, mesh, by_head)
        self._forget_gate.add_parameter("dt_bias", _vector_shard(mesh, width), "fp32")
        self._forget_gate.add_parameter("A_log", _vector_shard(mesh, spec.heads), "fp32")
        self.b_proj = Linear(hidden_size, spec.heads, mesh, by_head)
        if spec.full_rank_gate:
            self.g_proj = Linear(hidden_size, width, mesh, by_head)
        else:
            self.g_a_proj = Linear(hidden_size, spec.head_dim, mesh)
            self.g_b_proj = Linear(spec.head_dim, width, mesh, by_head)
        self.o_norm = _head_norm_weight(spec.head_dim, mesh)
        self.o_proj = Linear(width, hidden_size, mesh, TPSplit("row", mesh.tp))

    def forward(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        """`recompute` applies to everything between the input and output projections."""
        lora, x_tp = batch.lora, self.tp.copy_to_tp(x, batch.lora.is_sharded)

        def low_rank(down: Linear, up: Linear) -> Tensor:
            return up(self.tp.copy_to_tp(down(x, lora), lora.is_sharded), lora)

        qkv = torch.cat([projection(x_tp, lora) for projection in (self.q_proj, self.k_proj, self.v_proj)], dim=1)
        forget = low_rank(self._forget_gate.f_a_proj, self._forget_gate.f_b_proj)
        gate = self.g_proj(x_tp, lora) if self.spec.full_rank_gate else low_rank(self.g_a_proj, self.g_b_proj)
        beta = self.b_proj(x_tp, lora)
        output = maybe_checkpoint(self._attend, qkv, forget, beta, gate, batch, recompute=recompute)
        return self.o_proj(output, lora)

    @property
    def weights(self) -> DeltaWeights:
        return DeltaWeights(self.conv1d.weight, self._forget_gate.A_log, self._forget_gate.dt_bias)

    def log_decay(self, forget: Tensor, weights: DeltaWeights) -> Tensor:
        rate, minimum = weights.log_rate.exp()[:, None], self.spec.min_log_decay
        forget = (forget + weights.forget_bias).unflatten(1, (-1, self.spec.head_dim))
        return (
            -rate * self.kernels.softplus(forget) if minimum is None else minimum * self.kernels.sigmoid(rate * forget)
        )

    @property
    def _forget_gate(self) -> Any:
        """The module that holds the decay's weights: a child in Kimi Linear, and this module itself in Kimi K3."""
        return self.get_submodule(self.spec.forget_gate_name or "")

    def _attend(self, qkv: Tensor, forget: Tensor, beta: Tensor, gate: Tensor, batch: ForwardBatch) -> Tensor:
        output = self.scan((qkv, forget, beta), batch)
        return self.kernels.gated_rms_norm(output, gate, self.o_norm.weight, self.spec.norm_eps, uses_silu=False)


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """Gated DeltaNet, which has one decay for each head, and several value heads for each key head."""

    key_heads: int
    heads: int  # of values
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    norm_eps: float
    fuses_inputs: bool  # two input projections instead of four, with their outputs grouped by key head
    gate_uses_silu: bool = True  # or else a sigmoid
    name: str = "linear_attn"

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim

    def kv_cache_shapes(self, tp: int) -> tuple[tuple[int, int], ...]:
        return ()

    def recurrent_state_bytes(self, tp: int, dtype: torch.dtype) -> int:
        history_bytes = (self.conv_kernel_size - 1) * sum(self.qkv_sizes) * dtype.itemsize
        return (4 * self.heads * self.key_dim * self.value_dim + history_bytes) // tp

    def build(self, hidden_size: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return GatedDeltaNet(self, hidden_size, mesh)

    def active_parameters(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.qkv_sizes) + 2 * self.heads * (self.value_dim + 1))

    def parallelism_errors(self, dims: ParallelDims) -> Iterator[str]:
        if self.key_heads % dims.tp:
            yield f"parallel.tp={dims.tp} does not divide the model's {self.key_heads} linear attention key heads"

    def scaled_down(self, dims: ParallelDims, toy_dims: ParallelDims) -> Self:
        key_heads = toy_heads(toy_dims)
        return replace(self, key_heads=key_heads, heads=2 * key_heads, key_dim=6, value_dim=5, norm_eps=_TOY_NORM_EPS)


class GatedDeltaNet(DeltaMixer):
    dt_bias: nn.Parameter
    A_log: nn.Parameter

    def __init__(self, spec: GatedDeltaNetSpec, hidden_size: int, mesh: Mesh) -> None:
        super().__init__(spec.qkv_sizes, spec.conv_kernel_size, spec.key_dim, spec.value_dim, mesh)
        self.spec, self.tp = spec, mesh.tp
        qkv_size, v_size = sum(spec.qkv_sizes), spec.qkv_sizes[2]
        by_head = TPSplit("column", mesh.tp)
        if spec.fuses_inputs:
            self.in_proj_qkvz = Linear(hidden_size, qkv_size + v_size, mesh, by_head)
            self.in_proj_ba = Linear(hidden_size, 2 * spec.heads, mesh, by_head)
        else:
            by_block = by_head._replace(blocks=spec.qkv_sizes, block_names=("in_proj_q", "in_proj_k", "in_proj_v"))
            self.in_proj_qkv = Linear(hidden_size, qkv_size, mesh, by_block)
            self.in_proj_z = Linear(hidden_size, v_size, mesh, by_head)
            self.in_proj_b = Linear(hidden_size, spec.heads, mesh, by_head)
            self.in_proj_a = Linear(hidden_size, spec.heads, mesh, by_head)
        self.add_parameter("dt_bias", _vector_shard(mesh, spec.heads), "fp32")
        self.add_parameter("A_log", _vector_shard(mesh, spec.heads), "fp32")
        self.norm = _head_norm_weight(spec.value_dim, mesh)
        self.out_proj = Linear(v_size, hidden_size, mesh, TPSplit("row", mesh.tp))

    def forward(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        """`recompute` applies to everything between the input and output projections."""
        projected = self._project_inputs(self.tp.copy_to_tp(x, batch.lora.is_sharded), batch.lora)
        return self.out_proj(maybe_checkpoint(self._attend, *projected, batch, recompute=recompute), batch.lora)

    @property
    def weights(self) -> DeltaWeights:
        return DeltaWeights(self.conv1d.weight, self.A_log, self.dt_bias)

    def log_decay(self, forget: Tensor, weights: DeltaWeights) -> Tensor:
        return (-weights.log_rate.exp() * self.kernels.softplus(forget + weights.forget_bias))[..., None]

    def _project_inputs(self, x: Tensor, lora: LoraContext) -> Sequence[Tensor]:
        """Return the concatenated q, k and v, the output gate, the logits of beta, and the logits of the decay."""
        spec = self.spec
        if not spec.fuses_inputs:
            return project(x, lora, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        projected = project(x, lora, self.in_proj_qkvz, self.in_proj_ba)
        qkvz, ba = (flat.unflatten(1, (spec.key_heads // self.tp.size, -1)) for flat in projected)
        widths = [size // spec.key_heads for size in (*spec.qkv_sizes, spec.qkv_sizes[2])]
        q, k, v, gate, beta, forget = (part.flatten(1) for part in (*qkvz.split(widths, dim=2), *ba.chunk(2, dim=2)))
        return torch.cat([q, k, v], dim=1), gate, beta, forget

    def _attend(self, qkv: Tensor, gate: Tensor, beta: Tensor, forget: Tensor, batch: ForwardBatch) -> Tensor:
        output = self.scan((qkv, forget, beta), batch)
        return self.kernels.gated_rms_norm(output, gate, self.norm.weight, self.spec.norm_eps, self.spec.gate_uses_silu)
