"""A folder's manifest: the files that graftwork wrote to it, each with its SHA-256.

It tells damaged files from sound ones, and graftwork's files from the user's.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from graftwork.errors import RunError, UserError
from graftwork.files import read_json, write_atomically

MANIFEST_FILE = "graftwork_manifest.json"
CARD_FILE = "README.md"  # of a result, which its user is free to edit
FORMAT_VERSION = 1

Value = TypeVar("Value")
Checksums = dict[str, str | None]  # by path within the folder. None marks a file that `rewrite_file` is changing


class NewerFormatError(UserError):
    """A later version wrote this folder. It is not damaged, so callers must not fall back to an older one."""


class Ranks(Protocol):
    """The part of `RankGroup` that is needed to share out the reading of files."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def run_on_all(self, function: Callable[[], Value]) -> list[Value]: ...
    def run_on_rank0(self, function: Callable[[], Value]) -> Value: ...


class _OneProcess:
    rank, size = 0, 1

    def run_on_all(self, function: Callable[[], Value]) -> list[Value]:
        return [function()]

    def run_on_rank0(self, function: Callable[[], Value]) -> Value:
        return function()


ONE_PROCESS: Ranks = _OneProcess()


def files_in(folder: Path) -> list[str]:
    """The paths within `folder` of its files, at any depth. Links are neither listed nor followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.is_symlink()]


def checksums_of(folder: Path, names: Iterable[str], world: Ranks = ONE_PROCESS) -> dict[str, str]:
    """The ranks take the files in turn, in an order that gives each rank its own shard of a checkpoint."""

    def checksum(path: Path) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:  # not a UserError, which would pass for damage
            raise RunError(f"Cannot read {path}: {error.strerror}.") from error

    ordered = sorted(names, key=lambda name: (not name.endswith(".safetensors"), name.rpartition(".")))
    shares = world.run_on_all(lambda: {name: checksum(folder / name) for name in ordered[world.rank :: world.size]})
    return {name: value for share in shares for name, value in share.items()}


def write_manifest(folder: Path, checksums: Mapping[str, str | None]) -> None:
    listed = {name: checksums[name] for name in sorted(checksums) if name != MANIFEST_FILE}
    text = json.dumps({"format_version": FORMAT_VERSION, "sha256": listed}, indent=2) + "\n"
    write_atomically(folder / MANIFEST_FILE, [text.encode()])


def read_manifest(folder: Path) -> Checksums:
    content = read_json(folder / MANIFEST_FILE)
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise NewerFormatError(f"{folder} has a manifest in format {version}, from a later graftwork. Upgrade it.")
    if version != FORMAT_VERSION or not isinstance(content.get("sha256"), dict):
        raise UserError(f"{folder / MANIFEST_FILE} is damaged.")
    return content["sha256"]


def verify_folder(
    folder: Path, world: Ranks = ONE_PROCESS, *, required: bool = False, only: str | None = None, skip: str = ""
) -> set[str]:
    """Raises UserError if a file is not as it was written, and returns the names of those that were checked.

    A folder without a manifest passes, unless one is `required`. `only` limits the check to one file, and `skip`
    leaves one out.
    """

    def expected() -> dict[str, str]:
        listed = read_manifest(folder) if required or (folder / MANIFEST_FILE).exists() else {}
        checksums = {name: value for name, value in listed.items() if value is not None and only in (None, name)}
        checksums.pop(skip, None)
        if missing := [name for name in checksums if not os.path.isfile(folder / name)]:  # noqa: PTH113
            raise UserError(f"{folder / missing[0]} is missing.")
        return checksums

    checksums = world.run_on_rank0(expected)
    for name, found in checksums_of(folder, checksums, world).items():
        if found != checksums[name]:
            raise UserError(f"{folder / name} is damaged or was changed: it does not match its checksum.")
    return set(checksums)


def rewrite_file(folder: Path, name: str, content: bytes) -> None:
    """Changes one file of a folder. Its checksum is withdrawn meanwhile, so that a kill leaves the folder sound."""
    listed = read_manifest(folder) if (folder / MANIFEST_FILE).exists() else None
    if listed:
        write_manifest(folder, listed | {name: None})
    write_atomically(folder / name, [content])
    if listed:
        write_manifest(folder, listed | checksums_of(folder, [name]))
