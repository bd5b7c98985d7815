"""Data sets of examples and of prompts. Each is checked and tokenized in one streaming pass, then read by row number.

Rows live in an anonymous temporary file, and memory holds only their offsets.
"""

import json
import logging
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.config.seed_sources import FIRST_HELD_OUT_SEED, SeedSource
from graftwork.config.sources import DataSource, gym_task
from graftwork.data.encoder import EncodedPrompt, EncodedRow, RowEncoder
from graftwork.data.lengths import LengthStats, format_share
from graftwork.data.readers import Row, read_rows
from graftwork.data.record_file import STORED_TOKEN, RecordFile
from graftwork.errors import UserError

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 100  # rows


@dataclass(frozen=True, eq=False)
class _StoredDataset:
    entry: DataSource
    trainable: NDArray[np.int64]  # the numbers of the rows that training uses; the others can still be read
    fingerprint: str  # a hash of all that is stored, by which a resumed run notices changed data
    max_length: int | None
    _records: RecordFile

    @property
    def source(self) -> str:
        return self.entry.path

    @property
    def label(self) -> str:
        """The source as a summary names it."""
        return f"{self.entry.name} ({self.source})" if self.entry.name else self.source

    def close(self) -> None:
        self._records.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True, eq=False)
class ExampleDataset(_StoredDataset):
    """Every row of a source as a list of examples, one record each. A row is trainable if it has a trained token.

    Under data.overflow, a dropped row is not stored, and each piece of a split one is a row.
    """

    trained_tokens: int
    stats: LengthStats
    min_trainable_length: int | None  # the least max_length that leaves a trained token; None if none does
    _row_starts: Sequence[int]  # [rows + 1], in records
    _source_rows: Sequence[int]  # [rows]

    @classmethod
    def build(
        cls,
        source: str | DataSource,
        encoder: RowEncoder,
        on_progress: Callable[[int], None] | None = None,
        encode: Callable[[RowEncoder, Row], EncodedRow] = RowEncoder.encode,
    ) -> Self:
        """Encode all rows, stopping at the first bad one. `on_progress` is called with the number read so far."""
        entry = DataSource(path=source) if isinstance(source, str) else source
        encoder, records = encoder.for_source(entry), RecordFile()
        row_starts, trainable, source_rows = array("q", [0]), array("q"), array("I")
        stats, trained_tokens = LengthStats(encoder.max_length, encoder.settings.overflow), 0
        min_length: int | None = None
        try:
            for row in read_rows(entry.path, encoder.columns, entry.max_rows):
                encoded = encode(encoder, row)
                kept = encoder.rows_of(encoded)
                for examples in kept:
                    if row_trained_tokens := sum(example.trained_tokens for example in examples):
                        trainable.append(len(source_rows))
                    for example in examples:
                        records.append(_to_record(example))
                    row_starts.append(len(records))
                    source_rows.append(stats.rows)
                    trained_tokens += row_trained_tokens
                stats.add(encoded, kept)
                min_length = min(filter(None, (min_length, encoded.min_trainable_length)), default=None)
                if on_progress and stats.rows % _PROGRESS_INTERVAL == 0:
                    on_progress(stats.rows)
            fingerprint = records.finish(memoryview(row_starts))
            if on_progress:
                on_progress(stats.rows)
        except BaseException:
            records.close()
            raise

        if stats.overlong_rows and trained_tokens:  # if nothing is left, `require_trainable` says why
            log.warning("%s: %s", entry.path, stats.warning(trained_tokens))
        return cls(
            entry=entry,
            trainable=np.frombuffer(trainable, np.int64),
            fingerprint=fingerprint,
            max_length=encoder.max_length,
            trained_tokens=trained_tokens,
            stats=stats,
            min_trainable_length=min_length,
            _records=records,
            _row_starts=row_starts,
            _source_rows=source_rows,
        )

    def source_row(self, row: int) -> int:
        """The number of the source's row that this one was made from."""
        return self._source_rows[row]

    def rows_from(self, source_row: int) -> range:
        return range(bisect_left(self._source_rows, source_row), bisect_right(self._source_rows, source_row))

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        row = range(len(self))[row]  # resolves a negative index, and raises IndexError past the end
        indices = range(self._row_starts[row], self._row_starts[row + 1])
        records = (np.frombuffer(self._records[index], STORED_TOKEN) for index in indices)
        return [Example(record["id"], record["trained"][1:]) for record in records]

    def digests(self) -> Iterator[int]:
        """Yield a hash of each row, to find rows that two data sets share. Hashes differ between processes."""
        examples = self._records.digests()
        return (hash(tuple(islice(examples, end - start))) for start, end in pairwise(self._row_starts))

    def row_tokens(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """The tokens of each of these rows, which are not read."""
        offsets, starts = np.asarray(self._records.offsets), np.asarray(self._row_starts)
        return (offsets[starts[rows + 1]] - offsets[starts[rows]]) // STORED_TOKEN.itemsize

    def length_percentile(self, percent: int) -> int:
        return int(np.percentile(self._example_lengths(), percent, method="inverted_cdf"))

    def _example_lengths(self) -> NDArray[np.int64]:
        return np.diff(self._records.offsets) // STORED_TOKEN.itemsize

    def summary(self) -> str:
        lengths, stats = self._example_lengths(), self.stats
        rows = f"{stats.rows:,} {'row' if stats.rows == 1 else 'rows'}"
        rows += f" made into {len(self):,}" if stats.split_rows else ""
        rows += f", {len(self):,} kept" if len(self) < stats.rows else ""
        branches = f" in {len(lengths):,} branches" if len(lengths) != len(self) else ""
        return (
            f"{rows}{branches}, {lengths.sum():,} tokens ({self.trained_tokens:,} trained), {stats.summary()}, "
            f"{len(self) - len(self.trainable):,} with nothing to train"
        )

    def require_trainable(self) -> None:
        if self.trained_tokens:
            return
        if self.min_trainable_length and self.stats.overflow == "drop" and self.stats.overlong_rows:
            cause = (
                f"data.overflow=drop leaves out the rows past data.max_length={self.max_length}, and the median length "
                f"is {self.stats.percentile(50):,}. Raise it, or set data.overflow to truncate or split."
            )
        elif self.min_trainable_length:
            cause = (
                f"data.max_length={self.max_length} cuts every row before its first trained token. "
                f"Raise it well above {self.min_trainable_length - 1}, the length of the shortest prompt."
            )
        else:
            cause = (
                "no row has an assistant turn or a completion that is to be trained, a text, or a label other than "
                "-100 after its first token. `graftwork data` shows the rows as the model sees them."
            )
        raise UserError(f"There is nothing left to train in {self.source}: {cause}")


@dataclass(frozen=True, eq=False)
class PromptDataset(_StoredDataset):
    """Every row of a source as a prompt with the row's columns. A row is trainable if it fits in `max_length`."""

    columns: frozenset[str]  # every column that occurs in some row
    lengths: NDArray[np.int64]
    _details: RecordFile  # the fields of a prompt that the fingerprint does not cover

    @classmethod
    def build(
        cls,
        source: str | DataSource,
        encoder: RowEncoder,
        on_progress: Callable[[int], None] | None,
        *,
        max_length: int | None,
        check: Callable[[int, str], object],
    ) -> Self:
        """Encode all rows. `check` is called with the length and the origin of each prompt that fits `max_length`."""
        entry = DataSource(path=source) if isinstance(source, str) else source
        encoder, records, details = encoder.for_source(entry), RecordFile(), RecordFile()
        kept, lengths = array("q"), array("q")
        columns: set[str] = set()
        try:
            for index, row in enumerate(read_rows(entry.path, encoder.columns, entry.max_rows)):
                prompt = encoder.encode_prompt(row)
                if max_length is None or len(prompt.ids) <= max_length:
                    check(len(prompt.ids), row.origin)
                    kept.append(index)
                fields = [prompt.ids, _fingerprinted_content(prompt), prompt.columns, prompt.uses_chat_template]
                records.append(json.dumps(fields, default=str).encode())
                details.append(json.dumps([prompt.content, prompt.answer, prompt.origin], default=str).encode())
                lengths.append(len(prompt.ids))
                columns.update(prompt.columns)
                if on_progress and len(records) % _PROGRESS_INTERVAL == 0:
                    on_progress(len(records))
            fingerprint = records.finish(memoryview(kept))
            details.finish(memoryview(kept))
        except BaseException:
            records.close()
            details.close()
            raise
        if 0 < len(kept) < len(lengths):
            left_out = len(lengths) - len(kept)
            log.warning(
                f"{entry.path}: {left_out:,} of {len(lengths):,} prompts ({format_share(left_out / len(lengths))}) are "
                f"left out at data.max_length={max_length}. Raise it: the longest has {max(lengths):,} tokens."
            )
        return cls(
            entry=entry,
            trainable=np.array(kept, np.int64),
            fingerprint=fingerprint,
            max_length=max_length,
            columns=frozenset(columns),
            lengths=np.array(lengths),
            _records=records,
            _details=details,
        )

    def close(self) -> None:
        super().close()
        self._details.close()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> EncodedPrompt:
        ids, _, columns, uses_chat_template = json.loads(self._records[row])
        content, answer, origin = json.loads(self._details[row])
        return EncodedPrompt(ids, content, columns, uses_chat_template, answer, origin, self.entry)

    def source_row(self, row: int) -> int:
        return row

    def digests(self) -> Iterator[int]:
        return self._records.digests()

    def summary(self) -> str:
        left_out = f"; {len(self) - len(self.trainable):,} left out at data.max_length={self.max_length}"
        return (
            f"{len(self):,} {'prompt' if len(self) == 1 else 'prompts'}, "
            f"median length {int(np.median(self.lengths)):,}, "
            f"longest {self.lengths.max():,}{left_out if self.max_length else ''}"
        )

    def require_trainable(self) -> None:
        if not len(self.trainable):
            raise UserError(
                f"No prompt is left in {self.source}: the shortest has {self.lengths.min():,} tokens, and "
                f"data.max_length={self.max_length}. Raise it."
            )


@dataclass(frozen=True, eq=False)
class SeedDataset(PromptDataset):
    """Rows that share one empty prompt, which an environment fills. They differ in their `seed` column."""

    _seeds: range

    @classmethod
    def generate(cls, source: SeedSource, encoder: RowEncoder, run_seed: int, prompt_tokens: int) -> Self:
        """`prompt_tokens` is the length to leave room for."""
        from graftwork.rng import derive_key  # it imports torch, which reading a file does not need

        task, is_chat = gym_task(source.path), encoder.processor.has_template
        first = derive_key(run_seed, "tasks", task or "") % (FIRST_HELD_OUT_SEED // 2)
        first += FIRST_HELD_OUT_SEED * source.is_held_out
        columns = {} if task is None else {"task": task}
        records, details = RecordFile(), RecordFile()
        records.append(json.dumps([encoder.processor.encode_document(""), "", columns, is_chat]).encode())
        details.append(json.dumps(["", None, source.path]).encode())
        details.finish(memoryview(b""))
        return cls(
            entry=source,
            trainable=np.arange(source.size),
            fingerprint=records.finish(memoryview(array("q", [first, source.size]))),
            max_length=None,
            columns=frozenset(["seed", *columns]),
            lengths=np.broadcast_to(prompt_tokens, source.size),
            _records=records,
            _details=details,
            _seeds=range(first, first + source.size),
        )

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, row: int) -> EncodedPrompt:
        empty, seed = super().__getitem__(0), self._seeds[row]
        return replace(empty, columns=empty.columns | {"seed": seed}, origin=f"{empty.origin}, seed {seed}")

    def digests(self) -> Iterator[int]:
        return iter(self._seeds)

    def summary(self) -> str:
        return f"{len(self):,} {'task' if len(self) == 1 else 'tasks'}, each made from a seed when it is needed"


def _to_record(example: Example) -> bytes:
    record = np.zeros(example.tokens.size, STORED_TOKEN)
    record["id"] = example.tokens
    record["trained"][1:] = example.weights
    return record.tobytes()


def _fingerprinted_content(prompt: EncodedPrompt) -> object:
    """Of a chat's messages, the fingerprints of saved runs cover only the role and the text."""
    content = prompt.content
    if isinstance(content, str) or not prompt.uses_chat_template:
        return content
    return [{"role": message["role"], "content": message["content"]} for message in content]
