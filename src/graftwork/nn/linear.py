"""Projections. Each owns its weight, its shard rule and its adapters, so nothing around it has a case for LoRA.

A weight is cast to its input's type as it is used, which lets full tuning hold fp32 weights and compute in bf16.
A frozen one may be held in bf16 or quantised, and is then widened for each product.

Tensor ranks cut a projection along its outputs or its inputs. The factor on that side, B or A, is cut with it. The
other is replicated, and each rank finds a part of its gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, Mix
from graftwork.nn.adapter import WHOLE, Factors, LowRank, Site
from graftwork.nn.weighted import Holding, Weighted
from graftwork.ops.codecs import Codec
from graftwork.ops.compact import Compact
from graftwork.ops.grouped import Routes, grouped_linear
from graftwork.ops.low_rank import Adapted, LowRankTerm
from graftwork.ops.mixed import Updates
from graftwork.ops.runtime import GroupedKernel
from graftwork.parallel.group import ALONE, Group
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


class Split(NamedTuple):
    side: Literal["outputs", "inputs"]
    ranks: Group
    copies: Group = ALONE  # neighbours among them with one part, as when there are more ranks than key heads
    blocks: tuple[int, ...] = ()  # the sizes of blocks of the outputs that are each cut on their own


UNSPLIT = Split("outputs", ALONE)


class Projection(Weighted):
    def __init__(self, region: Region, split: Split, replicas: Group, parts: Sequence[str] = ()) -> None:
        """`region` is of [out, in] or [experts, out, in], before the split. `parts` names equal blocks of `out`."""
        super().__init__()
        self.adapters = nn.ModuleDict()  # slot -> part -> LowRank
        self._attached: dict[str | None, dict[str, LowRank]] = {}  # the same, quicker to read for every token
        self._updates: dict[tuple[str | None, ...], Updates] = {}  # of the last mix
        self.parts, self.split = tuple(parts), split
        place = split.ranks.rank // split.copies.size, split.ranks.size // split.copies.size
        blocks = split.blocks or len(parts) or 1
        region = region.cut(-2, *place, blocks) if split.side == "outputs" else region.cut(-1, *place)
        self.shard = Shard(region, split.copies, replicas)  # of the weight, however it is held
        self.codec: Codec | None = None
        self.declare("weight", self.shard)

    def hold_as(self, holding: Holding) -> None:
        """A rank holds every group that its columns touch, so no layout changes a quantised value."""
        if not isinstance(holding, Codec):
            super().hold_as(holding)
            return
        del self.weight, self.shards["weight"], self.storages["weight"]
        self.codec, region = holding, self.shard.region
        groups, total = holding.groups(region.spans[-1][0]), len(holding.groups(range(region.shape[-1])))
        for name, size, dtype in (("codes", holding.group_bytes, torch.uint8), ("scales", 1, holding.scale_type)):
            held = region.with_axis(-1, total * size, (range(groups.start * size, groups.stop * size),))
            with torch.device("meta"):
                self.declare(name, replace(self.shard, region=held), dtype)

    def matrices(self, dtype: torch.dtype) -> Tensor | Compact:
        if self.codec:
            (columns,) = self.shard.region.spans[-1]
            first = columns.start % self.codec.group
            codes, scales = self.get_parameter("codes"), self.get_parameter("scales")
            return Compact(codes, dtype, range(first, first + len(columns)), self.codec, scales)
        if self.storages["weight"] in ("plain", "fixed", dtype):
            return self.weight.to(dtype)
        return Compact(self.weight, dtype, range(self.weight.shape[-1]))

    def widened(self, dtype: torch.dtype) -> Tensor:
        matrices = self.matrices(dtype)
        return matrices if isinstance(matrices, Tensor) else matrices.widened()

    def columns(self, part: str) -> slice:
        width = self.shard.region.local_shape[-2]
        if part == WHOLE:
            return slice(0, width)
        width //= len(self.parts)
        return slice(self.parts.index(part) * width, (self.parts.index(part) + 1) * width)

    def factor_shards(self, part: str, rank: int, shared: bool = False) -> tuple[Shard, Shard]:
        weight, summed = self.shard, self.split.ranks
        a, b = weight.region.with_axis(-2, rank), weight.region.with_axis(-1, rank)
        if part != WHOLE:  # the parts are cut alike, so each as the first
            height = b.shape[-2] // len(self.parts)
            b = b.with_axis(-2, height, (b.spans[-2][0][:height],))
        if self.split.side == "outputs":
            return replace(weight, region=a, partial=summed), replace(weight, region=b)
        return replace(weight, region=a), replace(weight, region=b, partial=summed)

    def attach(self, slot: str, site: Site, whole: Factors, dropout: float, device: torch.device) -> LowRank:
        low_rank = LowRank(site, whole, self.factor_shards(site.part, whole.rank, whole.is_shared), dropout, device)
        return self.adopt(slot, site.part, low_rank)

    def adopt(self, slot: str, part: str, low_rank: LowRank) -> LowRank:
        self._attached[slot] = self.attached(slot) | {part: low_rank}
        self.adapters[slot] = nn.ModuleDict(self._attached[slot])
        self._updates = {}
        return low_rank

    def detach(self, slot: str) -> None:
        if self._attached.pop(slot, None):
            del self.adapters[slot]
            self._updates = {}

    def attached(self, slot: str | None) -> dict[str, LowRank]:
        return self._attached.get(slot, {})

    def terms(self, use: AdapterUse, dtype: torch.dtype) -> list[LowRankTerm]:
        attached = self.attached(use.slot)
        return [low_rank.term(self.columns(part), dtype, use.noise) for part, low_rank in attached.items()]

    def add_mixed(
        self, y: Tensor, x: Tensor, mix: Mix, routes: Routes | None = None, kernel: GroupedKernel = "loop"
    ) -> Tensor:
        """To the base's product y, the update of each row's own adapter."""
        if (updates := self._updates.get(mix.slots)) is None:
            updates = Updates([self.terms(AdapterUse(slot), x.dtype) for slot in mix.slots])
            if x.dtype == torch.float32:  # in any other type the terms are copies, which a step would outdate
                self._updates = {mix.slots: updates}
        return self.kernels.add_mixed_updates(y, x, updates, mix, routes, kernel) if any(updates.terms) else y


class Linear(Projection):
    """Split along its inputs, it sums the ranks' results. Split along its outputs, its caller must `enter` x."""

    def __init__(
        self, in_features: int, out_features: int, mesh: Mesh, split: Split = UNSPLIT, bias: bool = False
    ) -> None:
        super().__init__(Region.whole([out_features, in_features]), split, mesh.data)
        self._summed = split.ranks if split.side == "inputs" else ALONE
        if bias:
            self.declare("bias", replace(self.shard, region=Region((out_features,), self.shard.region.spans[:1])))

    def forward(self, x: Tensor, use: AdapterUse) -> Tensor:
        return project(x, use, self)[0]

    def adapted(self, use: AdapterUse, dtype: torch.dtype) -> Adapted:
        return Adapted.of(self.matrices(dtype), self.terms(use, dtype))

    def finish(self, y: Tensor) -> Tensor:
        """From this rank's product to the projection's output."""
        y = self._summed.leave(y)
        return y + cast(Tensor, self.bias).to(y.dtype) if "bias" in self.shards else y


class Steering(Linear):
    """It decides what other weights compute, as a router does, and so is never quantised."""


def project(x: Tensor, use: AdapterUse, *linears: Linear) -> list[Tensor]:
    """Projections of one input, which a kernel may run as one."""
    adapted = [each.adapted(use, x.dtype) for each in linears]
    outputs = zip(linears, linears[0].kernels.project(x, adapted), strict=True)
    return [each.finish(each.add_mixed(y, x, use.mix) if use.mix else y) for each, y in outputs]


class GroupedLinear(Projection):
    """One weight an expert, applied to rows that are sorted by expert."""

    def __init__(
        self,
        shape: Sequence[int],
        side: Literal["outputs", "inputs"],
        mesh: Mesh,
        parts: Sequence[str] = (),
        is_routed: bool = True,
    ) -> None:
        """Only routed experts are spread over ranks."""
        if is_routed:
            region = Region.whole(shape).cut(0, mesh.expert_rank, mesh.degrees.ep)
            super().__init__(region, Split(side, mesh.expert_tensor), mesh.expert_data, parts)
        else:
            super().__init__(Region.whole(shape), Split(side, mesh.tensor), mesh.data, parts)
        self._mesh = mesh

    def factor_shards(self, part: str, rank: int, shared: bool = False) -> tuple[Shard, Shard]:
        """The shared factor faces the hidden state, so it is never cut. All the stage's ranks add to its gradient."""
        a, b = super().factor_shards(part, rank)
        if not shared:
            return a, b
        is_a = self.split.side == "outputs"
        outer = Shard((a if is_a else b).region.with_axis(0, 1), self._mesh.tensor, self._mesh.data)
        return (outer, b) if is_a else (a, outer)

    def forward(self, x: Tensor, routes: Routes, use: AdapterUse, kernel: GroupedKernel) -> Tensor:
        if use.mix:
            y = self.kernels.grouped_frozen(x, self.matrices(x.dtype), routes, kernel)
            return self.add_mixed(y, x, use.mix, routes, kernel)
        y = grouped_linear(x, self.matrices(x.dtype), routes, kernel)
        for term in self.terms(use, x.dtype):
            y = self.kernels.add_grouped_update(y, x, term, routes, kernel)
        return y

    def stacked(self, use: AdapterUse, dtype: torch.dtype) -> Adapted:
        matrices = self.matrices(dtype)
        each = matrices.shape[0], -1, -1
        terms = [replace(term, a=term.a.expand(each), b=term.b.expand(each)) for term in self.terms(use, dtype)]
        return Adapted.of(matrices, terms)
