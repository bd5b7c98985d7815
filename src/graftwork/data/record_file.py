"""The temporary file that holds a data set's rows. It has no name, so nothing is left behind however a run ends."""

import contextlib
import hashlib
import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np

from graftwork.errors import RunError

STORED_TOKEN = np.dtype([("id", "<u4"), ("trained", "i1")])  # -1 in an answer that KTO trains against


class OpenFile(NamedTuple):
    """Where another process of this machine finds a file, for as long as this one keeps it open."""

    link: Path
    status: os.stat_result

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        return cls(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), os.fstat(file.fileno()))

    def open(self) -> IO[bytes]:
        if not os.path.samestat(self.link.stat(), self.status):  # in another container, the pid is another process's
            raise FileNotFoundError(self.link)
        return self.link.open("rb")


class RecordFile:
    """Byte strings in a temporary file. Append them all, call `finish`, and then read them by index."""

    def __init__(self) -> None:
        with explain_temporary_errors():
            self._file: IO[bytes] = tempfile.TemporaryFile(prefix="graftwork-")  # noqa: SIM115 (until `close`)
        self.offsets = array("q", [0])  # [records + 1], in bytes
        self._hash = hashlib.sha256()

    def append(self, record: bytes) -> None:
        with explain_temporary_errors():
            self._file.write(record)
        self._hash.update(record)
        self.offsets.append(self.offsets[-1] + len(record))

    def finish(self, row_index: memoryview) -> str:
        """End writing, and return a hash of the records, their offsets and the caller's `row_index`."""
        with explain_temporary_errors():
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

    def __getstate__(self) -> tuple[OpenFile, "array[int]"]:
        """A finished file is pickled without its records, for another process that reads them where they are."""
        return OpenFile.of(self._file), self.offsets

    def __setstate__(self, state: tuple[OpenFile, "array[int]"]) -> None:
        self._file, self.offsets = state[0].open(), state[1]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing retries the write that failed
            self._file.close()


@contextlib.contextmanager
def explain_temporary_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The tokenized rows cannot be written to {tempfile.tempdir or 'a temporary folder'} ({error.strerror}). "
            f"Free some space, or set TMPDIR to a folder with room for {STORED_TOKEN.itemsize} bytes per token."
        ) from error
