"""Where a matrix lies in a stored tensor: as one expert of a stack, transposed, or in every other row."""

from typing import NamedTuple

from torch import Tensor

from graftwork.checkpoint.packed import DecodedTensor, PackedStack, Readable
from graftwork.checkpoint.regions import StoredTensor
from graftwork.ops.codecs import Codec
from graftwork.parallel.shard import Index


class Place(NamedTuple):
    expert: int | None = None
    is_transposed: bool = False
    rows: slice = slice(None)

    def view(self, tensor: Tensor) -> Tensor:
        matrix = tensor if self.expert is None else tensor[self.expert]
        return (matrix.T if self.is_transposed else matrix)[self.rows]


class Placed:
    """Reads blocks of such a matrix, and no other expert's bytes."""

    def __init__(self, stored: Readable, place: Place) -> None:
        self._stored: StoredTensor | DecodedTensor
        if isinstance(stored, PackedStack):  # whose codes are not transposed
            assert place.expert is not None
            self._stored, self._is_transposed = stored.at(place.expert), not place.is_transposed
        else:
            self._stored = stored if place.expert is None else stored.at(place.expert)
            self._is_transposed = place.is_transposed
        height, *rest = self._stored.shape[::-1] if self._is_transposed else self._stored.shape
        self._rows = range(height)[place.rows]
        self.shape = len(self._rows), *rest

    @property
    def codec(self) -> Codec | None:
        return self._stored.codec if isinstance(self._stored, DecodedTensor) else None

    def read(self, index: Index) -> Tensor:
        span = self._span(index[0]), *index[1:]
        block = self._stored.read(span[::-1]).T if self._is_transposed else self._stored.read(span)
        return block[:: self._rows.step].contiguous()

    def encoded(self, rows: slice, groups: range) -> tuple[Tensor, Tensor]:
        assert isinstance(self._stored, DecodedTensor) and not self._is_transposed
        codes, scales = (each[:: self._rows.step] for each in self._stored.encoded(self._span(rows), groups))
        return codes, scales

    def own_blocks(self, index: Index) -> list[Tensor]:
        assert isinstance(self._stored, DecodedTensor)
        blocks = self._stored.own_blocks((self._span(index[0]), *index[1:]))
        return [each[:: self._rows.step].contiguous() for each in blocks]

    def _span(self, rows: slice) -> slice:
        """The stored rows from the first of these to the last."""
        return slice(self._rows[rows][0], self._rows[rows][-1] + 1)
