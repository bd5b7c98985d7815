"""Projections. Each owns its weight, its sharding and its LoRA layers, so the modules around it need no case for LoRA.

A weight is cast to its input's dtype as it is used, so full tuning can keep fp32 weights and compute in bf16.

TP splits a projection as Megatron does. A column-parallel one is split along its outputs, and LoRA's B with it. A
row-parallel one is split along its inputs, and A with it, and an all-reduce sums the ranks' outputs. The other LoRA
matrix is replicated, and its gradient is summed over the ranks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext, LoraMapping
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import AdapterRows, LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.layers.base import QuantizableModule
from graftwork.lora.weights import WHOLE, LoraLayer, LoraTarget, LoraWeights

SplitStyle = Literal["column", "row"]


class TPSplit(NamedTuple):
    style: SplitStyle
    group: RankGroup
    replicas: RankGroup = SINGLE_RANK  # adjacent ranks with the same slice, as when ranks outnumber KV heads
    blocks: tuple[int, ...] = ()  # the sizes of packed blocks of the output, each of which is split on its own


NO_SPLIT = TPSplit("column", SINGLE_RANK)


class Projection(QuantizableModule):
    def __init__(self, region: Region, split: TPSplit, dp_group: RankGroup, parts: Sequence[str] = ()) -> None:
        """`region` is of [out, in] or [experts, out, in], before the TP split. `parts` names equal blocks of `out`."""
        rank, size = split.group.rank // split.replicas.size, split.group.size // split.replicas.size
        if split.style == "column":
            region = region.split(-2, rank, size, split.blocks or len(parts) or 1)
        else:
            region = region.split(-1, rank, size)
        super().__init__(ShardSpec(region, split.replicas, dp_group))
        self.parts, self.split = tuple(parts), split
        self.adapters = nn.ModuleDict()  # adapter name -> part -> LoraLayer
        self._lora_layers: dict[str | None, dict[str, LoraLayer]] = {}  # the same in plain dicts, which are faster
        self._multi_lora_cache: dict[tuple[str | None, ...], MultiLoraTerms] = {}  # for the last set of adapters
        self.offloads_lora = False  # whether its adapters wait on the host

    def columns(self, part: str) -> slice:
        """The columns of this rank's output that belong to a part."""
        width = self.shard.region.local_shape[-2]
        if part == WHOLE:
            return slice(0, width)
        width //= len(self.parts)
        return slice(self.parts.index(part) * width, (self.parts.index(part) + 1) * width)

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        """Derive the sharding of LoRA's A and B from that of the weight."""
        weight = self.shard
        a, b = weight.region.with_axis(-2, rank), weight.region.with_axis(-1, rank)
        if part != WHOLE:  # all parts are split in the same way, so the first one's rows serve for any
            height = b.shape[-2] // len(self.parts)
            b = b.with_axis(-2, height, (b.spans[-2][0][:height],))
        if self.split.style == "column":
            return replace(weight, region=a, tp_group=self.split.group), replace(weight, region=b)
        return replace(weight, region=a), replace(weight, region=b, tp_group=self.split.group)

    def add_lora(
        self, adapter: str, target: LoraTarget, weights: LoraWeights, dropout: float, device: torch.device
    ) -> LoraLayer:
        """Keep this rank's shard of the unsharded `weights`, under an adapter's name."""
        shards = self.lora_shards(target.part, weights.rank, weights.is_shared)
        return self.set_lora(adapter, target.part, LoraLayer(target, weights, shards, dropout, device))

    def set_lora(self, adapter: str, part: str, layer: LoraLayer) -> LoraLayer:
        self._lora_layers[adapter] = self.lora_layers(adapter) | {part: layer}
        self.adapters[adapter] = nn.ModuleDict(self._lora_layers[adapter])
        self._multi_lora_cache = {}
        return layer

    def remove_lora(self, adapter: str) -> None:
        if self._lora_layers.pop(adapter, None):
            del self.adapters[adapter]
            self._multi_lora_cache = {}

    def lora_layers(self, adapter: str | None) -> dict[str, LoraLayer]:
        return self._lora_layers.get(adapter, {})

    def lora_terms(self, lora: LoraContext, dtype: torch.dtype) -> list[LoraTerm]:
        layers = self.lora_layers(lora.adapter)
        return [layer.term(self.columns(part), dtype, lora.dropout_keys) for part, layer in layers.items()]

    def with_lora(self, lora: LoraContext, dtype: torch.dtype) -> ProjectionOperands:
        """The operands for inputs of `dtype`. Several adapters' terms are included only if the kernels can mix them."""
        kernels = self.kernels
        weight = self.read_weight(dtype, cast=not kernels.casts_weights)
        lora_dtype = torch.float32 if kernels.casts_weights else dtype
        if not (lora.mapping and kernels.mixes_adapters):
            return ProjectionOperands(weight, self.lora_terms(lora, lora_dtype))
        indices = lora.mapping.adapter_indices
        terms = [
            replace(term, rows=AdapterRows(indices, index))
            for index, adapter in enumerate(lora.adapters)
            for term in self.lora_terms(LoraContext(adapter), lora_dtype)
        ]
        return ProjectionOperands(weight, terms)

    def add_multi_lora(self, y: Tensor, x: Tensor, mapping: LoraMapping, routes: SortedRoutes | None = None) -> Tensor:
        """Add the update of each row's own adapter to `y`, the output of the base weight."""
        is_reusable = self._terms_are_reusable(mapping.adapters, x.dtype)
        terms = self._multi_lora_cache.get(mapping.adapters) if is_reusable else None
        if terms is None:
            terms = MultiLoraTerms([self.lora_terms(LoraContext(adapter), x.dtype) for adapter in mapping.adapters])
            if is_reusable:
                self._multi_lora_cache = {mapping.adapters: terms}
        return self.kernels.add_multi_lora(y, x, terms, mapping, routes) if any(terms.terms) else y

    def _terms_are_reusable(self, adapters: Sequence[str | None], dtype: torch.dtype) -> bool:
        """Whether they hold the parameters or their persistent copies, and not casts that an update leaves stale."""
        if not self.kernels.fuses_projections:
            return dtype == torch.float32 and not self.offloads_lora
        copies = (layer.copies for adapter in adapters for layer in self.lora_layers(adapter).values())
        return not torch.is_grad_enabled() and all(term and term.a.dtype == dtype for term in copies)


class Linear(Projection):
    """If it is column-parallel, its input must have gone through `copy_to_tp`. A row-parallel one reduces by itself."""

    bias: nn.Parameter

    def __init__(
        self, in_features: int, out_features: int, mesh: Mesh, split: TPSplit = NO_SPLIT, bias: bool = False
    ) -> None:
        super().__init__(Region.full([out_features, in_features]), split, mesh.dp)
        self._reduce_group = split.group if split.style == "row" else SINGLE_RANK
        if bias:
            self.add_parameter("bias", replace(self.shard, region=Region((out_features,), self.shard.region.spans[:1])))

    def forward(self, x: Tensor, lora: LoraContext) -> Tensor:
        return project(x, lora, self)[0]

    def reduce_and_add_bias(self, y: Tensor) -> Tensor:
        y = self._reduce_group.reduce_from_tp(y)
        return y + self.bias.to(y.dtype) if "bias" in self.shards else y


class GateLinear(Linear):
    """A router, or another small projection that selects or weights what others compute. It is never quantized."""


def project(x: Tensor, lora: LoraContext, *linears: Linear, joined: ProjectionOperands | None = None) -> list[Tensor]:
    """Apply several projections to one input, so that a kernel can fuse them."""
    operands = [linear.with_lora(lora, x.dtype) for linear in linears]
    kernels, outputs = linears[0].kernels, []
    products = kernels.project_joined(x, operands, joined) if joined else kernels.project(x, operands)
    for linear, y in zip(linears, products, strict=True):
        if lora.mapping and not kernels.mixes_adapters:
            y = linear.add_multi_lora(y, x, lora.mapping)
        outputs.append(linear.reduce_and_add_bias(y))
    return outputs


class GroupedLinear(Projection):
    """A stack of one weight per expert, applied to rows that are sorted by expert."""

    def __init__(
        self, shape: Sequence[int], style: SplitStyle, mesh: Mesh, parts: Sequence[str] = (), is_routed: bool = True
    ) -> None:
        """Expert parallelism spreads routed experts over ranks. Shared experts are split only by TP."""
        if is_routed:
            region = Region.full(shape).split(0, mesh.ep_rank, mesh.dims.ep)
            super().__init__(region, TPSplit(style, mesh.expert_tp), mesh.expert_dp, parts)
        else:
            super().__init__(Region.full(shape), TPSplit(style, mesh.tp), mesh.dp, parts)
        self._mesh = mesh

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        """With `shared`, all experts share the matrix on the hidden state's side, which every rank then replicates."""
        a, b = super().lora_shards(part, rank)
        if not shared:
            return a, b
        if self.split.style == "column":
            return ShardSpec(a.region.with_axis(0, 1), self._mesh.tp, self._mesh.dp), b
        return a, ShardSpec(b.region.with_axis(0, 1), self._mesh.tp, self._mesh.dp)

    def forward(self, x: Tensor, routes: SortedRoutes, lora: LoraContext) -> Tensor:
        y = self.kernels.grouped_linear(x, self.read_weight(x.dtype), routes)
        if lora.mapping:
            return self.add_multi_lora(y, x, lora.mapping, routes)
        for term in self.lora_terms(lora, x.dtype):
            y = self.kernels.add_grouped_lora(y, x, term, routes)
        return y

    def with_lora(self, lora: LoraContext, dtype: torch.dtype) -> ProjectionOperands:
        operands = super().with_lora(lora, dtype)
        return ProjectionOperands(operands.weight, [term.expand(operands.weight.shape[0]) for term in operands.terms])
