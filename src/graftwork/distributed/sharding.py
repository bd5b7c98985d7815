"""Which part of a tensor a rank stores, over which ranks its gradient is reduced, and how to gather it again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.errors import NotFiniteError

Box = tuple[range, ...]  # a rectangular block of the full tensor: one range per axis
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    """A rank's part of a full tensor. The local tensor is the concatenation of `spans` along every axis."""

    shape: tuple[int, ...]  # of the full tensor
    spans: tuple[tuple[range, ...], ...]

    @classmethod
    def full(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple((range(size),) for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def is_full(self) -> bool:
        return self.local_shape == self.shape

    def split(self, axis: int, rank: int, ranks: int, blocks: int | Sequence[int] = 1) -> Self:
        """Shards an axis that is still whole. If it fuses `blocks` (a count or their sizes), every block is sharded."""
        sizes = [self.shape[axis] // blocks] * blocks if isinstance(blocks, int) else blocks
        starts, parts = accumulate(sizes, initial=0), map(RankGroup(rank=rank, size=ranks).shard_range, sizes)
        spans = (range(start + part.start, start + part.stop) for start, part in zip(starts, parts, strict=False))
        return self if ranks == 1 else self.with_axis(axis, self.shape[axis], tuple(spans))

    def narrow(self, axis: int, local: range) -> Self:
        """Keeps only the indices `local` of the local tensor along one axis."""
        spans, offset = [], 0
        for span in self.spans[axis]:
            spans.append(span[max(0, local.start - offset) : max(0, local.stop - offset)])
            offset += len(span)
        return self.with_axis(axis, self.shape[axis], tuple(span for span in spans if span))

    def with_axis(self, axis: int, size: int, spans: tuple[range, ...] | None = None) -> Self:
        """Replaces one axis by one of `size`, which is unsharded unless `spans` are given."""
        shape, all_spans = list(self.shape), list(self.spans)
        shape[axis] = size
        all_spans[axis] = (range(size),) if spans is None else spans
        return type(self)(tuple(shape), tuple(all_spans))

    def contains(self, box: Box) -> bool:
        axes = zip(self.spans, box, strict=True)
        return all(
            any(span.start <= wanted.start and wanted.stop <= span.stop for span in spans) for spans, wanted in axes
        )

    def overlaps(self, box: Box | None = None) -> Iterator[tuple[Index, Index]]:
        """Yields (index into `box`, index into the local tensor) of each common block. None means the full tensor."""
        axes = []
        for spans, wanted in zip(self.spans, box or map(range, self.shape), strict=True):
            pairs, offset = [], 0
            for span in spans:
                start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
                if start < stop:
                    origins = wanted.start, span.start - offset
                    pairs.append([slice(start - origin, stop - origin) for origin in origins])
                offset += len(span)
            axes.append(pairs)
        for block in product(*axes):
            yield tuple(pair[0] for pair in block), tuple(pair[1] for pair in block)

    def extract(self, full: Tensor) -> Tensor:
        """Copies this region out of the full tensor."""
        local = full.new_empty(self.local_shape)
        for full_index, local_index in self.overlaps():
            local[local_index] = full[full_index]
        return local


@dataclass(frozen=True)
class ShardSpec:
    """A parameter's region, and the three groups over which its gradient must be all-reduced."""

    region: Region
    tp_group: RankGroup = SINGLE_RANK  # tensor-parallel ranks that replicate the region and get partial gradients
    dp_group: RankGroup = SINGLE_RANK  # data-parallel replicas that store it
    pp_group: RankGroup = SINGLE_RANK  # pipeline stages that store it

    def fsdp_sharded(self, local_rows: range) -> Self:
        """The spec after FSDP has left only `local_rows` here. FSDP reduces over the replicas itself."""
        return replace(self, region=self.region.narrow(0, local_rows), dp_group=SINGLE_RANK)


class ShardedTensor(NamedTuple):
    tensor: Tensor  # the local part
    shard: ShardSpec


class ShardedStateDict:
    """Named tensors that are sharded over ranks. The constructor, `require_finite` and `gather` are collectives.

    The lowest rank that stores a region owns it, so the `owned` names of all ranks cover every element exactly once.
    """

    def __init__(self, world: RankGroup, local: Mapping[str, ShardedTensor]) -> None:
        self.world, self.local = world, dict(local)
        local_regions = {name: sharded.shard.region for name, sharded in local.items()}
        self._owners: dict[str, dict[Region, int]] = {}
        for rank, regions in enumerate(world.all_gather_object(local_regions)):
            for name, region in regions.items():
                self._owners.setdefault(name, {}).setdefault(region, rank)
        self.owned = {name for name, region in local_regions.items() if self._owners[name][region] == world.rank}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The full shape of every tensor, including those that only other ranks store."""
        return {name: next(iter(regions)).shape for name, regions in self._owners.items()}

    def owner(self, name: str, box: Box) -> int | None:
        """The rank that owns all of `box`, or None if it spans several."""
        return next((rank for region, rank in self._owners[name].items() if region.contains(box)), None)

    def local_block(self, name: str, box: Box) -> Tensor:
        """A view of `box`, which must lie within this rank's region."""
        tensor, shard = self.local[name]
        ((_, local_index),) = shard.region.overlaps(box)
        return tensor.detach()[local_index]

    def require_finite(self) -> None:
        """Raises on every rank if any rank has a NaN or an infinity. Call it before saving."""

        def check() -> None:
            for name, (tensor, _) in self.local.items():
                if not tensor.isfinite().all():
                    raise NotFiniteError(f"{name} is not finite, so nothing was written.")

        self.world.run_on_all(check)

    def gather(self, name: str, gradient: bool = False) -> Tensor | None:
        """Assembles a full tensor, or its gradient, in rank 0's CPU memory. The other ranks get None."""
        local = None
        if name in self.owned:
            local = self.local[name].tensor
            if gradient:  # it has none if the model never called its module
                local = torch.zeros_like(local) if local.grad is None else local.grad
            local = local.detach().cpu().contiguous()
        if self.world.rank:
            if local is not None:
                dist.send(local, group=self.world.process_group, group_dst=0)
            return None

        full = None
        for region, rank in self._owners[name].items():
            part = local if local is not None and rank == 0 else self._receive(region, rank)
            if region.is_full:
                full = part
                continue
            full = part.new_empty(region.shape) if full is None else full
            for full_index, local_index in region.overlaps():
                full[full_index] = part[local_index]
        return full

    def _receive(self, region: Region, rank: int) -> Tensor:
        part = torch.empty(region.local_shape)  # only trainable tensors are gathered, and those are fp32
        dist.recv(part, group=self.world.process_group, group_src=rank)
        return part
