"""Rows in an anonymous temporary file. Memory holds only where each starts."""

import contextlib
import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.errors import RunError

_TOKEN = np.dtype([("id", "<u4"), ("trained", "?")])


class RecordFile:
    """Append every record, `seal`, then read by number."""

    def __init__(self) -> None:
        with _explained():
            self._file = tempfile.TemporaryFile(prefix="graftwork-")  # noqa: SIM115 (open until `close`)
        self._starts = array("q", [0])  # [records + 1], in bytes
        self._hash = hashlib.sha256()

    def append(self, record: bytes) -> None:
        with _explained():
            self._file.write(record)
        self._hash.update(record)
        self._starts.append(self._starts[-1] + len(record))

    def seal(self, more: bytes | memoryview = b"") -> str:
        """Ends writing. Returns a hash of the records, their bounds and `more`."""
        with _explained():
            self._file.flush()
        self._hash.update(self._starts)
        self._hash.update(more)
        return self._hash.hexdigest()

    def digests(self) -> Iterator[int]:
        """Of each record, comparable within this process."""
        return (hash(self[number]) for number in range(len(self)))

    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self._starts)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> bytes:
        start, end = self._starts[number], self._starts[number + 1]
        return os.pread(self._file.fileno(), end - start, start)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing retries the write that failed
            self._file.close()


class ExampleStore:
    """Rows of examples, an example a record. A weight is stored as a flag: trained or not."""

    def __init__(self) -> None:
        self._records = RecordFile()
        self._row_starts = array("q", [0])  # [rows + 1], in examples

    def append(self, examples: Sequence[Example]) -> None:
        for example in examples:
            record = np.zeros(example.tokens.size, _TOKEN)
            record["id"], record["trained"][1:] = example.tokens, example.weights
            self._records.append(record.tobytes())
        self._row_starts.append(len(self._records))

    def seal(self) -> str:
        """Ends writing. Returns a hash of the tokens, their weights and their division into examples and rows."""
        return self._records.seal(memoryview(self._row_starts))

    def digests(self) -> Iterator[int]:
        """Of each row."""
        examples = self._records.digests()
        return (hash(tuple(islice(examples, end - start))) for start, end in pairwise(self._row_starts))

    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example."""
        return self._records.sizes() // _TOKEN.itemsize

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        row = range(len(self))[row]
        records = (np.frombuffer(self._records[each], _TOKEN) for each in range(*self._row_starts[row : row + 2]))
        return [Example(record["id"], record["trained"][1:]) for record in records]

    def close(self) -> None:
        self._records.close()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The tokenised rows cannot be written to {tempfile.tempdir or 'a temporary folder'} ({error.strerror}). "
            f"Free some space, or set TMPDIR to a folder with room for {_TOKEN.itemsize} bytes a token."
        ) from error
