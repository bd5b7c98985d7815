"""How long the rows of a source are, and how much of them is lost at `data.max_length`."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from graftwork.batch.example import Example
from graftwork.data.encoder import EncodedRow


@dataclass
class LengthStats:
    """The rows of a source as they were read, and what `data.overflow` has made of the long ones."""

    max_length: int
    overflow: str
    rows: int = 0
    lengths: "array[int]" = field(default_factory=lambda: array("I"))  # of each branch, before any cut
    split_rows: int = 0
    overlong_rows: int = 0  # that were truncated or dropped
    overlong_documents: int = 0  # those of them that could have been split
    lost_tokens: int = 0
    lost_trained_tokens: int = 0

    def add(self, row: EncodedRow, kept: list[list[Example]]) -> None:
        """Count a row of the source, of which the rows in `kept` are left."""
        self.rows += 1
        self.lengths.extend(row.full_lengths)
        self.split_rows += len(kept) > 1
        if row.truncated:
            examples = [example for examples in kept for example in examples]
            self.overlong_rows += 1
            self.overlong_documents += row.is_document
            self.lost_tokens += sum(row.full_lengths) - sum(example.tokens.size for example in examples)
            self.lost_trained_tokens += row.full_trained_tokens - sum(example.trained_tokens for example in examples)

    def percentile(self, percent: int) -> int:
        return int(np.percentile(self.lengths, percent, method="inverted_cdf"))

    @property
    def qualifier(self) -> str:
        """What follows a length that is not that of the stored rows."""
        return " before the cut" if self.overlong_rows or self.split_rows else ""

    def summary(self) -> str:
        split = f"{self.split_rows:,} split and " if self.overflow == "split" else ""
        lost = f" ({self._lost_share} of tokens lost)" if self.overlong_rows else ""
        return (
            f"median length {self.percentile(50):,}, longest {self.percentile(100):,}{self.qualifier}; "
            f"{split}{self.overlong_rows:,} {self._verb} at data.max_length={self.max_length}{lost}"
        )

    def warning(self, trained_tokens: int) -> str:
        """What the long rows have lost, and how to keep it. `trained_tokens` are those that are left."""
        lost, to_train = f"{self._lost_share} of the tokens are lost", trained_tokens + self.lost_trained_tokens
        if to_train and (share := format_share(self.lost_trained_tokens / to_train)) != self._lost_share:
            lost += f", and {share} of those to train"
        advice = f"Raise data.max_length (the longest row has {self.percentile(100):,} tokens)"
        if self.overlong_documents:
            advice = "Set data.overflow=split to train on the whole of each document"
        elif self.overflow == "split":
            advice = f"Only plain documents are split. {advice}"
        elif self.overflow == "truncate":
            advice += ", or set data.overflow=drop to train on whole rows only"
        rows = f"{self.overlong_rows:,} of {self.rows:,} rows {'is' if self.overlong_rows == 1 else 'are'}"
        return f"{rows} {self._verb} at data.max_length={self.max_length}, so {lost}. {advice}."

    @property
    def _verb(self) -> str:
        return "dropped" if self.overflow == "drop" else "cut"

    @property
    def _lost_share(self) -> str:
        return format_share(self.lost_tokens / sum(self.lengths))


def format_share(share: float) -> str:
    """A percentage that is never rounded to none or to all."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"
