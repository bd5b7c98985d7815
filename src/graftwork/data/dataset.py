"""A data source, checked and tokenised in one streaming pass, with its rows then read by number."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.data.encoder import EncodedRow, RowEncoder
from graftwork.data.readers import Row, read_rows
from graftwork.data.store import ExampleStore
from graftwork.errors import UserError

PROGRESS_ROWS = 100
_PERCENTILES = (0, 50, 90, 99, 100)


@dataclass(frozen=True)
class Statistics:
    """Tokens and lengths are counted after cutting."""

    rows: int
    branches: int
    tokens: int
    trained_tokens: int
    rows_cut: int
    rows_empty: int  # with nothing to train
    length_percentiles: dict[int, int]  # tokens in a branch, at 0 (shortest), 50, 90, 99 and 100 (longest)
    max_length: int
    shortest_trainable: int | None  # the least max_length that leaves a trained token; None if none does


@dataclass(frozen=True, eq=False)
class Dataset:
    """Every row of the source, in order, those with nothing to train too."""

    source: str
    trainable: NDArray[np.int64]  # the rows that have a trained token
    fingerprint: str  # a hash of all tokens and weights
    statistics: Statistics
    _store: ExampleStore

    @classmethod
    def build(
        cls,
        source: str,
        encoder: RowEncoder,
        on_progress: Callable[[int], None] | None = None,
        encode: Callable[[RowEncoder, Row], EncodedRow] = RowEncoder.encode,
    ) -> Self:
        """Stops at the first bad row. `on_progress` is told now and then how many rows have been read."""
        store, trainable = ExampleStore(), array("q")
        trained_tokens = rows_cut = 0
        shortest: int | None = None
        try:
            for index, row in enumerate(read_rows(source, encoder.columns)):
                encoded = encode(encoder, row)
                store.append(encoded.branches)
                if trained := sum(branch.trained_tokens for branch in encoded.branches):
                    trainable.append(index)
                trained_tokens += trained
                rows_cut += encoded.cut
                shortest = min(filter(None, (shortest, encoded.shortest_trainable)), default=None)
                if on_progress and len(store) % PROGRESS_ROWS == 0:
                    on_progress(len(store))
            fingerprint = store.seal()
            if on_progress:
                on_progress(len(store))
        except BaseException:
            store.close()
            raise

        lengths = store.lengths()
        percentiles = np.percentile(lengths if lengths.size else [0], _PERCENTILES, method="inverted_cdf")
        statistics = Statistics(
            rows=len(store),
            branches=lengths.size,
            tokens=int(lengths.sum()),
            trained_tokens=trained_tokens,
            rows_cut=rows_cut,
            rows_empty=len(store) - len(trainable),
            length_percentiles=dict(zip(_PERCENTILES, map(int, percentiles), strict=True)),
            max_length=encoder.max_length,
            shortest_trainable=shortest,
        )
        return cls(source, np.frombuffer(trainable, np.int64), fingerprint, statistics, store)

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, row: int) -> list[Example]:
        """The row's branches."""
        return self._store[row]

    def digests(self) -> Iterator[int]:
        return self._store.digests()

    def summary(self) -> str:
        counts = self.statistics
        branches = f" in {counts.branches:,} branches" if counts.branches != counts.rows else ""
        return (
            f"{counts.rows:,} row{'s' * (counts.rows != 1)}{branches}, {counts.tokens:,} tokens "
            f"({counts.trained_tokens:,} trained), median length {counts.length_percentiles[50]:,}, "
            f"longest {counts.length_percentiles[100]:,}; {counts.rows_cut:,} cut at "
            f"data.max_length={counts.max_length}, {counts.rows_empty:,} with nothing to train"
        )

    def require_trainable(self) -> None:
        counts = self.statistics
        if counts.trained_tokens:
            return
        if not counts.rows:
            cause = "it has no rows."
        elif counts.shortest_trainable:
            cause = (
                f"data.max_length={counts.max_length} cuts every row before its first trained token. "
                f"Raise it well above {counts.shortest_trainable - 1}, the length of the shortest prompt."
            )
        else:
            cause = (
                "no row has an assistant turn of weight 1, a completion, a text, or a label other than -100 after "
                "its first token. `graftwork data` shows the rows as the model sees them."
            )
        raise UserError(f"There is nothing left to train in {self.source}: {cause}")

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
