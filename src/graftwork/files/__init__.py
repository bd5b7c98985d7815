"""File helpers whose failures become messages for the user. This package does not import torch."""

import json
import logging
import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from graftwork.errors import RunError, UserError

log = logging.getLogger(__name__)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. Like a shell, and unlike `Path.expanduser`, it leaves an unknown `~name` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """For files that graftwork can make again, and that may be deleted between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "graftwork")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns a failed write, most often caused by a full disk, into a RunError that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replaces a file so that a kill, or a full disk, leaves either all of the old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    with explain_write_errors(path):
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
            fsync(partial)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def raise_open_file_limit(needed: int, setting: str) -> None:
    """Raises the limit as far as a process may, and warns if that is less than `setting` needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        soft = max(soft, wanted)
    if soft < needed:
        log.warning("%d open files are too few for %s. Raise ulimit -n.", soft, setting)
