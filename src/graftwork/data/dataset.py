"""Data sets of examples and of prompts. Each is checked and tokenized in one streaming pass, then read by row number.

Rows live in an anonymous temporary file, and memory holds only their offsets.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.data.encoder import EncodedPrompt, EncodedRow, RowEncoder
from graftwork.data.readers import Row, read_rows
from graftwork.errors import RunError, UserError

_PROGRESS_INTERVAL = 100  # rows
_STORED_TOKEN = np.dtype([("id", "<u4"), ("trained", "i1")])  # -1 in an answer that KTO trains against


class _RecordFile:
    """Byte strings in a temporary file. Append them all, call `finish`, and then read them by index."""

    def __init__(self) -> None:
        with _explain_write_errors():
            self._file = tempfile.TemporaryFile(prefix="graftwork-")  # noqa: SIM115 (open until `close`)
        self.offsets = array("q", [0])  # [records + 1], in bytes
        self._hash = hashlib.sha256()

    def append(self, record: bytes) -> None:
        with _explain_write_errors():
            self._file.write(record)
        self._hash.update(record)
        self.offsets.append(self.offsets[-1] + len(record))

    def finish(self, row_index: memoryview) -> str:
        """End writing, and return a hash of the records, their offsets and the caller's `row_index`."""
        with _explain_write_errors():
            self._file.flush()
        self._hash.update(self.offsets)
        self._hash.update(row_index)
        return self._hash.hexdigest()

    def digests(self) -> Iterator[int]:
        return (hash(self[index]) for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = self.offsets[index], self.offsets[index + 1]
        return os.pread(self._file.fileno(), end - start, start)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing retries the write that failed
            self._file.close()


@contextlib.contextmanager
def _explain_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The tokenized rows cannot be written to {tempfile.tempdir or 'a temporary folder'} ({error.strerror}). "
            f"Free some space, or set TMPDIR to a folder with room for {_STORED_TOKEN.itemsize} bytes per token."
        ) from error


@dataclass(frozen=True, eq=False)
class _StoredDataset:
    source: str
    trainable: NDArray[np.int64]  # the numbers of the rows that training uses; the others can still be read
    fingerprint: str  # a hash of all that is stored, by which a resumed run notices changed data
    max_length: int | None
    _records: _RecordFile

    def close(self) -> None:
        self._records.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True, eq=False)
class ExampleDataset(_StoredDataset):
    """Every row of a source as a list of examples, one record each. A row is trainable if it has a trained token."""

    trained_tokens: int
    truncated_rows: int
    min_trainable_length: int | None  # the least max_length that leaves a trained token; None if none does
    _row_starts: Sequence[int]  # [rows + 1], in records

    @classmethod
    def build(
        cls,
        source: str,
        encoder: RowEncoder,
        on_progress: Callable[[int], None] | None = None,
        encode: Callable[[RowEncoder, Row], EncodedRow] = RowEncoder.encode,
    ) -> Self:
        """Encode all rows, stopping at the first bad one. `on_progress` is called with the number read so far."""
        records = _RecordFile()
        row_starts, trainable = array("q", [0]), array("q")
        num_rows = trained_tokens = truncated_rows = 0
        min_length: int | None = None
        try:
            for row in read_rows(source, encoder.columns):
                encoded = encode(encoder, row)
                for example in encoded.examples:
                    record = np.zeros(example.tokens.size, _STORED_TOKEN)
                    record["id"] = example.tokens
                    record["trained"][1:] = example.weights
                    records.append(record.tobytes())
                row_starts.append(len(records))
                if row_trained_tokens := sum(example.trained_tokens for example in encoded.examples):
                    trainable.append(num_rows)
                num_rows += 1
                trained_tokens += row_trained_tokens
                truncated_rows += encoded.truncated
                min_length = min(filter(None, (min_length, encoded.min_trainable_length)), default=None)
                if on_progress and num_rows % _PROGRESS_INTERVAL == 0:
                    on_progress(num_rows)
            fingerprint = records.finish(memoryview(row_starts))
            if on_progress:
                on_progress(num_rows)
        except BaseException:
            records.close()
            raise

        return cls(
            source=source,
            trainable=np.frombuffer(trainable, np.int64),
            fingerprint=fingerprint,
            max_length=encoder.max_length,
            trained_tokens=trained_tokens,
            truncated_rows=truncated_rows,
            min_trainable_length=min_length,
            _records=records,
            _row_starts=row_starts,
        )

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        row = range(len(self))[row]  # resolves a negative index, and raises IndexError past the end
        indices = range(self._row_starts[row], self._row_starts[row + 1])
        records = (np.frombuffer(self._records[index], _STORED_TOKEN) for index in indices)
        return [Example(record["id"], record["trained"][1:]) for record in records]

    def digests(self) -> Iterator[int]:
        """Yield a hash of each row, to find rows that two data sets share. Hashes differ between processes."""
        examples = self._records.digests()
        return (hash(tuple(islice(examples, end - start))) for start, end in pairwise(self._row_starts))

    def length_percentile(self, percent: int) -> int:
        return int(np.percentile(self._example_lengths(), percent, method="inverted_cdf"))

    def _example_lengths(self) -> NDArray[np.int64]:
        return np.diff(self._records.offsets) // _STORED_TOKEN.itemsize

    def summary(self) -> str:
        lengths = self._example_lengths()
        branches = f" in {len(lengths):,} branches" if len(lengths) != len(self) else ""
        return (
            f"{len(self):,} {'row' if len(self) == 1 else 'rows'}{branches}, {lengths.sum():,} tokens "
            f"({self.trained_tokens:,} trained), median length {self.length_percentile(50):,}, "
            f"longest {lengths.max():,}; {self.truncated_rows:,} cut at "
            f"data.max_length={self.max_length}, {len(self) - len(self.trainable):,} with nothing to train"
        )

    def require_trainable(self) -> None:
        if self.trained_tokens:
            return
        if self.min_trainable_length:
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
    _details: _RecordFile  # the fields of a prompt that the fingerprint does not cover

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
        """Encode all rows. `check` is called with the length and the origin of each prompt that fits `max_length`."""
        records, details = _RecordFile(), _RecordFile()
        kept, lengths = array("q"), array("q")
        columns: set[str] = set()
        try:
            for index, row in enumerate(read_rows(source, encoder.columns)):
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
        return cls(
            source=source,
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
        return EncodedPrompt(ids, content, columns, uses_chat_template, answer, origin)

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


def _fingerprinted_content(prompt: EncodedPrompt) -> object:
    """Of a chat's messages, the fingerprints of saved runs cover only the role and the text."""
    content = prompt.content
    if isinstance(content, str) or not prompt.uses_chat_template:
        return content
    return [{"role": message["role"], "content": message["content"]} for message in content]
