"""Finds what the user's code holds that does not carry over to forked processes: threads, open files and globals."""

import fcntl
import gc
import io
import os
import stat
import sys
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from graftwork.trainers.user_code.calls import user_modules


class ImportWatch:
    """Make it before the user's code is imported."""

    def __init__(self) -> None:
        self._threads, self._descriptors = set(threading.enumerate()), _open_descriptors()

    def fork_obstacle(self) -> str | None:
        """What would not work in several forked processes at once."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return "starts CUDA"
        if set(threading.enumerate()) - self._threads:
            return "starts a thread"
        for descriptor in sorted(self._opened()):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):  # an answer would go to whichever process reads first
                return "opens a connection or a pipe"
            if stat.S_ISREG(mode) and not _only_appends(descriptor):  # all would share its offset, and none its locks
                paths = (file.path for file in psutil.Process().open_files() if file.fd == descriptor)
                return f"opens {next(paths, 'a file')}"
        return None

    def open_files(self) -> list[io.IOBase]:
        """Those that it writes to. A worker is killed in the end, and would take their buffers with it."""
        if not (opened := self._opened()):
            return []
        # `isinstance` would ask each object for its class, which makes a lazy proxy load.
        files = (found for found in gc.get_objects() if type(found) in (io.TextIOWrapper, io.BufferedWriter))
        return [file for file in files if _is_among(file, opened)]

    def _opened(self) -> set[int]:
        return _open_descriptors() - self._descriptors


def global_state() -> dict[str, int]:
    """A digest of each number, text and container that the user's files and their classes hold, by its name."""
    found = {name: value for module in user_modules for name, value in vars(module).copy().items()}
    own = {module.__name__ for module in user_modules}
    for name, value in list(found.items()):
        if issubclass(type(value), type) and value.__module__ in own:
            found |= {f"{name}.{attribute}": held for attribute, held in vars(value).items()}
    return {
        name: hash(value) if type(value) in (bool, int, float, str) else len(value)
        for name, value in found.items()
        if type(value) in (bool, int, float, str) or issubclass(type(value), (list, dict, set, deque))
        if not name.endswith("__")
    }


def _open_descriptors() -> set[int]:
    """The listing has a descriptor of its own, which is closed by the time that it is looked at."""
    return {int(path.name) for path in list(Path("/dev/fd").iterdir()) if path.exists()}


def _only_appends(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND


def _is_among(file: io.IOBase, descriptors: Collection[int]) -> bool:
    with suppress(OSError, ValueError):  # it is closed, or is no file
        return file.writable() and file.fileno() in descriptors
    return False
