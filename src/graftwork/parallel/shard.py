"""Which part of a tensor a rank holds, and over which ranks its gradient is summed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple, Self

from torch import Tensor

from graftwork.parallel.group import ALONE, Group

Box = tuple[range, ...]
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    """On each axis some spans of the whole tensor, which lie side by side in the local one."""

    shape: tuple[int, ...]  # of the whole
    spans: tuple[tuple[range, ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple((range(size),) for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape

    def cut(self, axis: int, rank: int, ranks: int, blocks: int | Sequence[int] = 1) -> Self:
        """A rank's share of an uncut axis, or of each block that it packs: so many equal ones, or of these sizes."""
        sizes = [self.shape[axis] // blocks] * blocks if isinstance(blocks, int) else blocks
        shares = zip(accumulate(sizes, initial=0), map(Group(rank=rank, size=ranks).share, sizes), strict=False)
        spans = (range(start + share.start, start + share.stop) for start, share in shares)
        return self if ranks == 1 else self.with_axis(axis, self.shape[axis], tuple(spans))

    def narrowed(self, axis: int, local: range) -> Self:
        """The part at these local indices."""
        spans, offset = [], 0
        for span in self.spans[axis]:
            spans.append(span[max(0, local.start - offset) : max(0, local.stop - offset)])
            offset += len(span)
        return self.with_axis(axis, self.shape[axis], tuple(filter(None, spans)))

    def with_axis(self, axis: int, size: int, spans: tuple[range, ...] | None = None) -> Self:
        """With another size on one axis, held whole unless `spans` are given."""
        shape, all_spans = list(self.shape), list(self.spans)
        shape[axis], all_spans[axis] = size, (range(size),) if spans is None else spans
        return type(self)(tuple(shape), tuple(all_spans))

    def contains(self, box: Box) -> bool:
        axes = zip(self.spans, box, strict=True)
        return all(
            any(span.start <= wanted.start and wanted.stop <= span.stop for span in spans) for spans, wanted in axes
        )

    def overlaps(self, box: Box | None = None) -> Iterator[tuple[Index, Index]]:
        """Each block in common with `box`, by default the whole: as indices into it and into the local tensor."""
        axes = []
        for spans, wanted in zip(self.spans, box or map(range, self.shape), strict=True):
            found, offset = [], 0
            for span in spans:
                start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
                if start < stop:
                    origins = wanted.start, span.start - offset
                    found.append([slice(start - origin, stop - origin) for origin in origins])
                offset += len(span)
            axes.append(found)
        for block in product(*axes):
            yield tuple(pair[0] for pair in block), tuple(pair[1] for pair in block)

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this region."""
        local = whole.new_empty(self.local_shape)
        for inside, held in self.overlaps():
            local[held] = whole[inside]
        return local


@dataclass(frozen=True)
class Shard:
    """A parameter's gradient is whole once it is summed over each of the three groups."""

    region: Region
    partial: Group = ALONE  # tensor ranks that hold this same region, and each use it on a part of the work
    replicas: Group = ALONE  # data replicas that hold it
    stages: Group = ALONE  # pipeline stages that hold it

    def scattered(self, local_rows: range) -> Self:
        """Under FSDP, which keeps these rows here and sums over the replicas itself."""
        return replace(self, region=self.region.narrowed(0, local_rows), replicas=ALONE)


class Held(NamedTuple):
    tensor: Tensor
    shard: Shard
