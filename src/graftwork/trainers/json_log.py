"""The logs of a run's folder. People edit them and add to them, so only graftwork's own lines are ever changed."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from graftwork.files import explain_write_errors, fsync, write_atomically
from graftwork.trainers.callbacks import Metrics

Record = dict[str, Any]


class JsonLog:
    """A file of JSON lines. A line is graftwork's if it has a whole number as its `step`, and all of `keys`."""

    def __init__(self, path: Path, keys: Sequence[str]) -> None:
        """`keys` starts with the one that is written after `step`."""
        self.path, self._keys = path, keys
        self._appending: Future[None] | None = None

    def read(self) -> Iterator[Record]:
        return filter(None, map(self._parse, self._lines()))

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        self._wait()
        self._write(encode_lines(records))

    def start_append(self, lines: bytes | memoryview) -> None:
        """Writes on a thread, since the lines of all ranks can be hundreds of MB. The next call raises its error."""
        self._wait()
        if lines:
            executor = ThreadPoolExecutor(1, thread_name_prefix="log")
            self._appending = executor.submit(self._write, lines)
            executor.shutdown(wait=False)

    def rewind(self, step: int) -> None:
        """Drops the lines after `step`, which will be trained again, and one that a kill cut short."""

        def edit(line: bytes) -> bytes:
            record = self._parse(line)
            return b"" if (record["step"] > step if record else self._is_cut_short(line)) else line

        self._rewrite(edit)

    def amend(self, step: int, more: Mapping[str, Any]) -> None:
        """Adds `more` to the line of `step`."""

        def edit(line: bytes) -> bytes:
            record = self._parse(line)
            return _encode(record | dict(more)) if record and record["step"] == step else line

        self._rewrite(edit)

    def sync(self) -> None:
        """Call this before saving a checkpoint, so that no checkpoint is ahead of the lines on disk."""
        self._wait()
        if self.path.exists():
            with explain_write_errors(self.path):
                fsync(self.path)

    def _wait(self) -> None:
        appending, self._appending = self._appending, None
        if appending:
            appending.result()

    def _write(self, lines: bytes | memoryview) -> None:
        if lines:
            with explain_write_errors(self.path), self.path.open("a+b") as file:
                size = file.seek(0, os.SEEK_END)
                is_line_open = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.writelines([b"\n", lines] if is_line_open else [lines])

    def _lines(self) -> Iterator[bytes]:
        self._wait()
        if self.path.exists():
            with explain_write_errors(self.path), self.path.open("rb") as file:
                yield from file

    def _rewrite(self, edit: Callable[[bytes], bytes]) -> None:
        if any(edit(line) != line for line in self._lines()):
            write_atomically(self.path.resolve(), map(edit, self._lines()))  # if it is a link, it stays one

    def _parse(self, line: bytes) -> Record | None:
        record = _decode(line)
        is_own = isinstance(record, dict) and type(record.get("step")) is int and record.keys() >= set(self._keys)
        return record if is_own else None

    def _is_cut_short(self, line: bytes) -> bool:
        opening, found = f'{{"step": 0, "{self._keys[0]}": '.encode(), re.sub(rb"\d+", b"0", line, count=1)
        return opening.startswith(found[: len(opening)]) and not line.endswith(b"\n") and _decode(line) is None


class MetricsLog(JsonLog):
    def __init__(self, path: Path) -> None:
        super().__init__(path, ("loss", "lr", "epoch", "seconds", "tokens", "trained_tokens"))  # every algorithm's

    def history(self) -> list[Metrics]:
        """The numbers of each step's last line, in the order of the steps."""
        numbers = ({k: v for k, v in line.items() if _is_number(v)} for line in self.read())
        by_step = {line["step"]: line for line in numbers if line.keys() >= set(self._keys) and line.get("step", 0) > 0}
        return [by_step[step] for step in sorted(by_step)]


def encode_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(map(_encode, records))


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)  # JSON's integers have no limit


def _encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
