"""A data source as prompts, each with its row's columns, checked in one streaming pass and then read by number."""

import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftwork.data.dataset import PROGRESS_ROWS
from graftwork.data.encoder import Prompt, RowEncoder
from graftwork.data.readers import read_rows
from graftwork.data.store import RecordFile
from graftwork.errors import UserError


@dataclass(frozen=True, eq=False)
class PromptSet:
    source: str
    trainable: NDArray[np.int64]  # the rows that are not left out
    fingerprint: str  # a hash of all tokens and columns
    columns: frozenset[str]  # of any row
    lengths: NDArray[np.int64]
    max_length: int | None
    _records: RecordFile

    @classmethod
    def build(
        cls,
        source: str,
        encoder: RowEncoder,
        on_progress: Callable[[int], None] | None,
        *,
        max_length: int | None,
        check: Callable[[int, str], object],
    ) -> Self:
        """Prompts over `max_length` are left out and counted. `check` is given each other's length and origin."""
        records, kept, lengths, columns = RecordFile(), array("q"), array("q"), set[str]()
        try:
            for index, row in enumerate(read_rows(source, encoder.columns)):
                prompt = encoder.encode_prompt(row)
                if max_length is None or len(prompt.ids) <= max_length:
                    check(len(prompt.ids), row.origin)
                    kept.append(index)
                records.append(
                    json.dumps([prompt.ids, prompt.value, prompt.columns, prompt.templated], default=str).encode()
                )
                lengths.append(len(prompt.ids))
                columns.update(prompt.columns)
                if on_progress and len(records) % PROGRESS_ROWS == 0:
                    on_progress(len(records))
            fingerprint = records.seal(memoryview(kept))
        except BaseException:
            records.close()
            raise
        return cls(
            source, np.array(kept, np.int64), fingerprint, frozenset(columns), np.array(lengths), max_length, records
        )

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> Prompt:
        return Prompt(*json.loads(self._records[row]))

    def digests(self) -> Iterator[int]:
        return self._records.digests()

    def summary(self) -> str:
        left_out = f"; {len(self) - len(self.trainable):,} left out at data.max_length={self.max_length}"
        return (
            f"{len(self):,} prompt{'s' * (len(self) != 1)}, median length {int(np.median(self.lengths)):,}, "
            f"longest {self.lengths.max():,}{left_out if self.max_length else ''}"
        )

    def require_trainable(self) -> None:
        if not len(self.trainable):
            raise UserError(
                f"No prompt is left in {self.source}: the shortest has {self.lengths.min():,} tokens, and "
                f"data.max_length={self.max_length}. Raise it."
            )

    def close(self) -> None:
        self._records.close()
