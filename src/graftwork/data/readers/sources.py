"""Resolves a data source to files or a hub data set, and picks each file's reader by its suffix."""

import glob
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from graftwork.data.readers.arrow_rows import HUB_SOURCE, read_hub, read_parquet
from graftwork.data.readers.csv_rows import read_csv
from graftwork.data.readers.json_rows import read_json, read_json_lines
from graftwork.data.readers.row import Row
from graftwork.errors import UserError, error_summary, suggest
from graftwork.files import user_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileReader:
    read: Callable[[Path, Collection[str]], Iterator[Row]]  # takes the file and the `known_columns` of `read_rows`
    accepts_gzip: bool = True  # true of every reader that gets its text from `decoding.read_text`


# To add a file format, write a function that yields its rows and list it here. Folders, globs and error messages
# all follow this table.
READERS = {
    ".jsonl": FileReader(read_json_lines),
    ".ndjson": FileReader(read_json_lines),
    ".json": FileReader(read_json),
    ".csv": FileReader(partial(read_csv, default_delimiter=",")),
    ".tsv": FileReader(partial(read_csv, default_delimiter="\t")),
    ".parquet": FileReader(read_parquet, accepts_gzip=False),
}

# A source with one of these suffixes is a file that we cannot read, rather than the name of a hub data set.
_OTHER_SUFFIXES = (".gz", ".txt", ".xlsx", ".xls", ".ods", ".arrow", ".zip", ".zst", ".bz2", ".xz")


def read_rows(source: str, known_columns: Collection[str] = ()) -> Iterator[Row]:
    """Stream the rows of a file, a folder, a glob or a hub data set (owner/name[:config][@split]).

    `known_columns` are the lower-case column names that the caller can use. They help to find a CSV file's header.
    """
    path = user_path(source)
    try:
        if not source.strip():
            raise UserError("The data source is empty. Give a file, a folder, a glob or a hub data set.")
        if path.is_dir():
            files = _data_files(source, (entry for entry in path.iterdir() if not entry.name.startswith(".")))
        elif path.exists():
            files = [path]
        elif (hub := HUB_SOURCE.fullmatch(source)) and (hub["split"] or hub["config"] or not _looks_local(path)):
            yield from read_hub(**hub.groupdict())
            return
        elif any(wildcard in source for wildcard in "*?["):
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute path)
            files = _data_files(source, (match for match in matches if not match.is_dir()))
        else:
            hint = suggest(path.name, (neighbor.name for neighbor in path.parent.glob("*")))
            raise UserError(
                f"{source}: the file does not exist. Check the path; a hub data set is owner/name@split.{hint}"
            )
        for path in files:
            yield from _read_file(path, known_columns)
    except OSError as error:
        reason = error.strerror or error_summary(error)
        raise UserError(f"{path}: cannot be read ({reason}). Check the path and its permissions.") from None


def _looks_local(path: Path) -> bool:
    return path.name.lower().endswith((*READERS, *_OTHER_SUFFIXES)) or path.parent.is_dir()


def _reader_for(path: Path) -> FileReader | None:
    name = path.name.lower()
    for suffix, reader in READERS.items():
        if name.endswith(suffix) or (reader.accepts_gzip and name.endswith(f"{suffix}.gz")):
            return reader
    return None


def _supported_suffixes() -> str:
    with_gzip = ", ".join(suffix for suffix, reader in READERS.items() if reader.accepts_gzip)
    without_gzip = ", ".join(suffix for suffix, reader in READERS.items() if not reader.accepts_gzip)
    return f"{with_gzip} (each also as .gz) or {without_gzip}"


def _data_files(source: str, candidates: Iterable[Path]) -> list[Path]:
    files, skipped = [], []
    for path in sorted(set(candidates)):
        if _reader_for(path) and not path.is_dir():
            files.append(path)
        else:
            skipped.append(path.name)
    if not files:
        raise UserError(
            f"{source}: no data file exists there. Check the path; a data file ends in {_supported_suffixes()}, "
            "and a glob with ** looks in subfolders."
        )
    if skipped:
        logger.warning("%s: skipping %d that are not data files: %s", source, len(skipped), ", ".join(skipped[:10]))
    return files


def _read_file(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    reader = _reader_for(path)
    if reader is None:
        raise UserError(f"{path}: this type of file is not supported. Save it as {_supported_suffixes()}.")
    rows = reader.read(path, known_columns)
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path}: the file has no rows. Add some (in a table, below the header), or leave it out.")
    yield first
    yield from rows
