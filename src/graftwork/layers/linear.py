"""Projections. Each owns its weight, its sharding and its LoRA layers, so the modules around it need no case for LoRA.

A weight is cast to its input's dtype as it is used, so full tuning can keep fp32 weights and compute in bf16.

TP splits a projection as Megatron does. A column-parallel one is split along its outputs, and LoRA's B with it. A
row-parallel one is split along its inputs, and A with it, and an all-reduce sums the ranks' outputs. The other LoRA
matrix is replicated, and its gradient is summed over the ranks.

Under sequence parallelism, a projection that TP does not split gets only this rank's shard of the tokens, and a
row-parallel one returns only that shard. The gradients of what they apply to it are summed over the ranks too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext, LoraMapping
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.logprobs import ReplacedLogits
from graftwork.kernels.lora import AdapterRows, LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.layers.adaptable import LoraModule
from graftwork.layers.base import QuantizableModule
from graftwork.lora.weights import WHOLE, AdapterLayer

SplitStyle = Literal["column", "row"]


class TPSplit(NamedTuple):
    style: SplitStyle
    group: RankGroup
    replicas: RankGroup = SINGLE_RANK  # adjacent ranks with the same slice, as when ranks outnumber KV heads
    blocks: tuple[int, ...] = ()  # the sizes of packed blocks of the output, each of which is split on its own
    block_names: tuple[str, ...] = ()  # if they have names, an adapter can have a LoRA for each


class Projection(QuantizableModule, LoraModule):
    def __init__(self, region: Region, split: TPSplit, dp_group: RankGroup, parts: Sequence[str] = ()) -> None:
        """`region` is of [out, in] or [experts, out, in], before the TP split. `parts` names equal blocks of `out`."""
        rank, size = split.group.rank // split.replicas.size, split.group.size // split.replicas.size
        if split.style == "column":
            region = region.split(-2, rank, size, split.blocks or len(parts) or 1)
        else:
            region = region.split(-1, rank, size)
        super().__init__(ShardSpec(region, split.replicas, dp_group))
        self.parts, self.split = tuple(parts), split
        self.slices = tuple(zip(split.block_names, split.blocks, strict=False))
        heights = self.slices or [(part, region.shape[-2] // len(parts)) for part in parts]
        self._part_rows = {part: Region.full([height]).split(0, rank, size) for part, height in heights}
        edges = accumulate((rows.local_shape[0] for rows in self._part_rows.values()), initial=0)
        self._part_columns = dict(zip(self._part_rows, starmap(slice, pairwise(edges)), strict=True))
        self._multi_lora_cache: dict[tuple[str | None, ...], MultiLoraTerms] = {}  # for the last set of adapters

    def columns(self, part: str) -> slice:
        """The columns of this rank's output that belong to a part or a slice."""
        return slice(0, self.shard.region.local_shape[-2]) if part == WHOLE else self._part_columns[part]

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        weight = self.shard
        a, b = weight.region.with_axis(-2, rank), weight.region.with_axis(-1, rank)
        if part != WHOLE:
            rows = self._part_rows[part]
            b = b.with_axis(-2, rows.shape[0], rows.spans[0])
        if self.split.style == "column":
            return replace(weight, region=a, tp_group=self.split.group), replace(weight, region=b)
        return replace(weight, region=a), replace(weight, region=b, tp_group=self.split.group)

    def set_layer(self, adapter: str, key: str, layer: AdapterLayer) -> None:
        super().set_layer(adapter, key, layer)
        self._multi_lora_cache = {}

    def remove_layers(self, adapter: str) -> None:
        super().remove_layers(adapter)
        self._multi_lora_cache = {}

    def lora_terms(self, lora: LoraContext, dtype: torch.dtype) -> list[LoraTerm]:
        layers = self.lora_layers(lora.adapter)
        return [layer.term(self.columns(part), dtype, lora.dropout_keys) for part, layer in layers.items()]

    def with_lora(self, lora: LoraContext, dtype: torch.dtype) -> ProjectionOperands:
        """The operands for inputs of `dtype`. Several adapters' terms are included only if the kernels can mix them."""
        kernels = self.kernels
        if (copy := self.copy_layers(lora.adapter).get("weight")) and copy.is_whole:
            return ProjectionOperands(copy.values if kernels.casts_weights else copy.values.to(dtype))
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
        self, in_features: int, out_features: int, mesh: Mesh, split: TPSplit | None = None, bias: bool = False
    ) -> None:
        is_replicated, split = split is None, split or TPSplit("column", mesh.sequence, replicas=mesh.sequence)
        super().__init__(Region.full([out_features, in_features]), split, mesh.dp_cp)
        self._is_replicated = is_replicated
        self._reduce_group = split.group if split.style == "row" else SINGLE_RANK
        self._base_squares: Tensor | None = None  # for DoRA: each row's sum of squares, over this rank's columns
        if bias:
            by_column = replace(self.shard, region=Region((out_features,), self.shard.region.spans[:1]))
            self.add_parameter("bias", by_column if split.style == "column" else mesh.replicated([out_features]))

    def forward(self, x: Tensor, lora: LoraContext) -> Tensor:
        return project(x, lora.of_shard if self._is_replicated else lora, self)[0]

    def needs_own_code(self, adapter: str | None) -> bool:
        layer = self.lora_layers(adapter).get(WHOLE)
        return layer.norms is not None if layer else adapter in self._copy_layers

    def apply_variants(self, y: Tensor, x: Tensor, lora: LoraContext) -> Tensor:
        """Applies DoRA and trained copies to `y`, this rank's product of x with the weight and any LoRA terms."""

        def change(adapter: str | None, y: Tensor, x: Tensor) -> Tensor:
            if not (copy := self.copy_layers(adapter).get("weight")):
                return self._rescale(y, x, LoraContext(adapter, lora.dropout_keys))
            if copy.is_whole:  # outside a mixed batch, `with_lora` has put it in the weight's place
                return self.linear(x, copy.values) if lora.mapping else y
            replaced = self.trained_token_logits(x, adapter)
            return y.index_copy(1, replaced.columns, replaced.logits) if replaced else y

        return self.for_each_adapter(lora, y, x, change)

    def reduce_and_add_bias(self, y: Tensor, lora: LoraContext) -> Tensor:
        def add_copy(adapter: str | None, with_base_bias: Tensor, y: Tensor) -> Tensor:
            copy = self.copy_layers(adapter).get("bias")
            return y + copy.values.to(y.dtype) if copy else with_base_bias

        if self._reduce_group.size > 1:
            y, lora = self._reduce_group.reduce_from_tp(y, lora.is_sharded), lora.of_shard
        return self.for_each_adapter(lora, y + self.bias.to(y.dtype), y, add_copy) if "bias" in self.shards else y

    def is_frozen(self, lora: LoraContext) -> bool:
        """Whether the head is its frozen weight, apart from what `trained_token_logits` gives for the one adapter."""
        if self.weight.requires_grad and torch.is_grad_enabled():
            return False
        if copy := self.copy_layers(lora.adapter).get("weight"):
            return not copy.is_whole
        return not any(map(self.adapter_layers, lora.adapters))

    def trained_token_logits(self, x: Tensor, adapter: str | None) -> ReplacedLogits | None:
        """The head's columns for those of this rank's tokens whose rows the adapter trains."""
        if not (copy := self.copy_layers(adapter).get("weight")) or not copy.slot_of:
            return None
        return ReplacedLogits(copy.local_tokens, self.linear(x, copy.values.index_select(0, copy.local_rows)))

    @torch.no_grad()
    def refresh_norms(self, adapter: str, dtype: torch.dtype) -> None:
        """Computes the norms of the rows of `W + scale * B @ A`, without forming it. To DoRA they are constants."""
        layer = self.lora_layers(adapter)[WHOLE]
        assert layer.norms is not None
        if self._base_squares is None:
            self._base_squares = torch.linalg.vector_norm(self.dense_weight(dtype), dim=1, dtype=torch.float32).square()
        base_a = self.kernels.project(layer.a.to(dtype), [self.with_lora(LoraContext(), dtype)])[0].T  # W @ A.T
        b = layer.b * layer.scale
        squares = self._base_squares + ((2 * base_a + b @ (layer.a @ layer.a.T)) * b).sum(1)
        layer.norms.copy_(self._reduce_group.all_reduce(squares).clamp(min=torch.finfo(squares.dtype).tiny).sqrt())

    def _rescale(self, y: Tensor, x: Tensor, lora: LoraContext) -> Tensor:
        layer = self.lora_layers(lora.adapter)[WHOLE]
        assert layer.norms is not None
        factors = layer.magnitude / layer.norms
        if lora.dropout_keys is None or not layer.dropout:
            return (y * factors).to(y.dtype)
        # As in PEFT, what dropout takes from the input goes through the base weight, and is not rescaled.
        (term,) = self.lora_terms(lora, x.dtype)
        unscaled = self.kernels.project(x - term.apply_dropout(x), [self.with_lora(LoraContext(), x.dtype)])[0]
        return ((y - unscaled) * factors + unscaled).to(y.dtype)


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
        outputs.append(linear.reduce_and_add_bias(linear.apply_variants(y, x, lora), lora))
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
            super().__init__(Region.full(shape), TPSplit(style, mesh.tp), mesh.dp_cp, parts)
        self._mesh = mesh

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        """With `shared`, all experts share the matrix on the hidden state's side, which every rank then replicates."""
        a, b = super().lora_shards(part, rank)
        if not shared:
            return a, b
        if self.split.style == "column":
            return ShardSpec(a.region.with_axis(0, 1), self._mesh.tp, self._mesh.dp_cp), b
        return a, ShardSpec(b.region.with_axis(0, 1), self._mesh.tp, self._mesh.dp_cp)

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
