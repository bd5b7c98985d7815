"""Rows of examples in an anonymous temporary file. Memory holds only where each starts."""

import contextlib
import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.errors import RunError

_TOKEN = np.dtype([("id", "<u4"), ("trained", "?")])


class ExampleStore:
    """Append every row, `seal`, then read. A weight is stored as a flag: trained or not."""

    def __init__(self) -> None:
        with _explained():
            self._file = tempfile.TemporaryFile(prefix="graftwork-")  # noqa: SIM115 (open until `close`)
        self._row_starts = array("q", [0])  # [rows + 1], in examples
        self._example_starts = array("q", [0])  # [examples + 1], in tokens
        self._hash = hashlib.sha256()

    def append(self, examples: Sequence[Example]) -> None:
        for example in examples:
            record = np.zeros(example.tokens.size, _TOKEN)
            record["id"], record["trained"][1:] = example.tokens, example.weights
            data = record.tobytes()
            with _explained():
                self._file.write(data)
            self._hash.update(data)
            self._example_starts.append(self._example_starts[-1] + record.size)
        self._row_starts.append(self._row_starts[-1] + len(examples))

    def seal(self) -> str:
        """Ends writing. Returns a hash of the tokens, their weights and their division into examples and rows."""
        with _explained():
            self._file.flush()
        self._hash.update(self._example_starts)
        self._hash.update(self._row_starts)
        return self._hash.hexdigest()

    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example."""
        return np.diff(self._example_starts)

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        row = range(len(self))[row]
        starts = self._example_starts[self._row_starts[row] : self._row_starts[row + 1] + 1]
        return [self._read(start, end) for start, end in pairwise(starts)]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing retries the write that failed
            self._file.close()

    def _read(self, start: int, end: int) -> Example:
        data = os.pread(self._file.fileno(), (end - start) * _TOKEN.itemsize, start * _TOKEN.itemsize)
        record = np.frombuffer(data, _TOKEN)
        return Example(record["id"], record["trained"][1:])


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The tokenised rows cannot be written to {tempfile.tempdir or 'a temporary folder'} ({error.strerror}). "
            f"Free some space, or set TMPDIR to a folder with room for {_TOKEN.itemsize} bytes a token."
        ) from error
