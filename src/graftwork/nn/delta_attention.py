"""Kimi's delta attention (KDA): a short convolution, then the delta rule with a decay for each key channel.

A sequence carries a `Carried` in place of keys and values. A segment starts from its parent's, and a root from zeros.
Tensor ranks split the heads. Shapes: T tokens, B samples, N heads, D head width, W taps of the convolution.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import CacheUse, Layout, Segment
from graftwork.batch.tree import by_depth
from graftwork.nn.linear import Linear, Split
from graftwork.nn.recompute import call
from graftwork.nn.weighted import Weighted
from graftwork.ops.delta_rule import DeltaInputs, delta_rule, delta_step
from graftwork.ops.norm import rms_norm
from graftwork.ops.runtime import Runtime
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


@dataclass(frozen=True)
class DeltaAttentionSpec:
    heads: int
    head_dim: int
    taps: int
    norm_eps: float
    least_log_decay: float | None = None  # with it the log-decay is a scaled sigmoid, and without it a softplus
    full_rank_gate: bool = False
    forget_gate_name: str | None = None  # of the module that holds the decay's weights, if not the block itself
    name: str = "self_attn"

    def cached(self, tp: int) -> tuple[tuple[int, int], ...]:
        return ()

    def carried_bytes(self, tp: int, dtype: torch.dtype) -> int:
        return self.heads // tp * self.head_dim * (4 * self.head_dim + 3 * (self.taps - 1) * dtype.itemsize)

    def build(self, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> nn.Module:
        return DeltaAttention(self, hidden, layer, runtime, mesh)

    def active_parameters(self, hidden: int) -> int:
        wide = self.heads * self.head_dim
        low_rank = self.head_dim * (hidden + wide)
        return hidden * (4 * wide + self.heads) + low_rank + (hidden * wide if self.full_rank_gate else low_rank)

    def layout_problems(self, degrees: Degrees) -> Iterator[str]:
        if self.heads % degrees.tp:
            yield f"parallel.tp={degrees.tp} does not divide the model's {self.heads} delta attention heads"

    def shrunk(self, degrees: Degrees, to: Degrees) -> Self:
        # A head's output can be near zero, where the usual epsilon would let the norm magnify rounding.
        return replace(self, heads=4 * to.tp, head_dim=6, norm_eps=0.01)


class Carried(NamedTuple):
    history: Tensor  # [W - 1, 3 N D] the convolution's last inputs
    state: Tensor  # [N, D, D] fp32


class DeltaAttention(Weighted):
    def __init__(self, spec: DeltaAttentionSpec, hidden: int, layer: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.layer, self.kernel, self.ranks = spec, layer, runtime.delta, mesh.tensor
        wide, by_head = spec.heads * spec.head_dim, Split("outputs", mesh.tensor)

        def split(*shape: int, blocks: int = 1) -> Shard:
            return Shard(Region.whole(shape).cut(0, mesh.tensor.rank, mesh.tensor.size, blocks), replicas=mesh.data)

        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, wide, mesh, by_head) for _ in range(3))
        self.conv1d = Weighted()
        self.conv1d.declare("weight", split(3 * wide, 1, spec.taps, blocks=3), "exact")
        if spec.forget_gate_name:
            self.add_module(spec.forget_gate_name, Weighted())
        self._forget.f_a_proj = Linear(hidden, spec.head_dim, mesh)
        self._forget.f_b_proj = Linear(spec.head_dim, wide, mesh, by_head)
        self._forget.declare("dt_bias", split(wide), "exact")
        self._forget.declare("A_log", split(spec.heads), "exact")
        self.b_proj = Linear(hidden, spec.heads, mesh, by_head)
        if spec.full_rank_gate:
            self.g_proj = Linear(hidden, wide, mesh, by_head)
        else:
            self.g_a_proj, self.g_b_proj = (
                Linear(hidden, spec.head_dim, mesh),
                Linear(spec.head_dim, wide, mesh, by_head),
            )
        self.o_norm = Weighted()
        self.o_norm.declare("weight", Shard(Region.whole([spec.head_dim]), mesh.tensor, mesh.data), "exact")
        self.o_proj = Linear(wide, hidden, mesh, Split("inputs", mesh.tensor))

    def forward(self, x: Tensor, layout: Layout, recompute: bool) -> Tensor:
        """`recompute` covers all that lies between the projections."""
        use, entered = layout.adapter, self.ranks.enter(x)

        def low_rank(down: object, up: object) -> Tensor:
            return cast(Linear, up)(self.ranks.enter(cast(Linear, down)(x, use)), use)

        qkv = torch.cat([projection(entered, use) for projection in (self.q_proj, self.k_proj, self.v_proj)], dim=1)
        forget = low_rank(self._forget.f_a_proj, self._forget.f_b_proj)
        gate = self.g_proj(entered, use) if self.spec.full_rank_gate else low_rank(self.g_a_proj, self.g_b_proj)
        mixed = call(self._mix, qkv, forget, self.b_proj(entered, use), gate, layout.context, recompute=recompute)
        return self.o_proj(mixed, use)

    @property
    def _forget(self) -> Weighted:
        return cast(Weighted, self.get_submodule(self.spec.forget_gate_name or ""))

    def _mix(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, gate: Tensor, context: Sequence[Segment] | CacheUse
    ) -> Tensor:
        tokens = qkv, forget, beta
        mixed = self._cached(tokens, context) if isinstance(context, CacheUse) else self._tree(tokens, context)
        normed = rms_norm(mixed.float(), self.o_norm.weight, self.spec.norm_eps).flatten(1)
        return (normed * gate.float().sigmoid()).to(gate.dtype)

    def _tree(self, tokens: Sequence[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Segments of one depth do not depend on one another, and run together."""
        parts = [each.split([segment.length for segment in segments]) for each in tokens]
        carried: dict[int | None, Carried] = {None: self._nothing(tokens[0])}
        outputs: dict[int, Tensor] = {}
        for level in by_depth(segments):
            lengths, before = [segments[i].length for i in level], [carried[segments[i].parent] for i in level]
            mixed, after = self._advance([torch.cat([each[i] for i in level]) for each in parts], lengths, before)
            carried.update(zip(level, after, strict=True))
            outputs.update(zip(level, mixed.split(lengths), strict=True))
        return torch.cat([outputs[index] for index in range(len(segments))])

    def _cached(self, tokens: Sequence[Tensor], cache: CacheUse) -> Tensor:
        """Replaces what each sequence carries, and never writes into it: samples start from their prompt's."""
        lengths, nothing = [each.length for each in cache.prefills], self._nothing(tokens[0])
        before = [Carried(*each.get(self.layer, nothing)) for each in cache.carried]
        outputs, after = [], []
        if lengths:
            mixed, ends = self._advance([each[: sum(lengths)] for each in tokens], lengths, before[: len(lengths)])
            outputs.append(mixed)
            after += [Carried(*map(Tensor.clone, each)) for each in ends]  # a view would keep the whole pass alive
        if samples := before[len(lengths) :]:
            qkv, forget, beta = (each[sum(lengths) :] for each in tokens)
            histories, states = (torch.stack(each) for each in zip(*samples, strict=True))
            windows = torch.cat([histories, qkv[:, None]], dim=1)  # [B, W, 3 N D]
            mixed, states = delta_step(self._inputs(self._convolve(windows)[:, 0], forget, beta), states, self.kernel)
            outputs.append(mixed)
            after += map(Carried, windows[:, 1:], states)
        for sequence, carried in zip(cache.carried, after, strict=True):
            sequence[self.layer] = carried
        return torch.cat(outputs)

    def _advance(
        self, tokens: Sequence[Tensor], lengths: list[int], before: Sequence[Carried]
    ) -> tuple[Tensor, list[Carried]]:
        qkv, forget, beta = tokens
        windows = [torch.cat([each.history, run]) for each, run in zip(before, qkv.split(lengths), strict=True)]
        inputs = self._inputs(torch.cat([self._convolve(each) for each in windows]), forget, beta)
        mixed, states = delta_rule(inputs, lengths, [each.state for each in before], self.kernel)
        return mixed, [
            Carried(window[length:], state) for window, length, state in zip(windows, lengths, states, strict=True)
        ]

    def _convolve(self, window: Tensor) -> Tensor:
        """[..., W - 1 + T, 3 N D] -> fp32 [..., T, 3 N D]"""
        taps, length = self.conv1d.weight[:, 0].T.contiguous(), window.shape[-2] - self.spec.taps + 1
        total = window[..., :length, :] * taps[0]
        for shift in range(1, len(taps)):
            total.addcmul_(window[..., shift : shift + length, :], taps[shift])
        return total

    def _inputs(self, convolved: Tensor, forget: Tensor, beta: Tensor) -> DeltaInputs:
        spec, dtype = self.spec, forget.dtype
        q, k, v = F.silu(convolved).unflatten(1, (3, -1, spec.head_dim)).unbind(1)
        q, k = (
            each * (torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) * scale)
            for each, scale in ((q, spec.head_dim**-0.5), (k, 1))
        )
        rate = cast(Tensor, self._forget.A_log).exp()[:, None]
        forget = (forget + cast(Tensor, self._forget.dt_bias)).unflatten(1, (-1, spec.head_dim))
        least = spec.least_log_decay
        log_decay = -rate * F.softplus(forget) if least is None else least * torch.sigmoid(rate * forget)
        return DeltaInputs(q.to(dtype), k.to(dtype), v.to(dtype), log_decay, beta.float().sigmoid())

    def _nothing(self, qkv: Tensor) -> Carried:
        width = self.spec.head_dim
        state = qkv.new_zeros(qkv.shape[1] // (3 * width), width, width, dtype=torch.float32)
        return Carried(qkv.new_zeros(self.spec.taps - 1, qkv.shape[1]), state)
