"""Resolves a data source to files or a hub data set, and picks each file's reader by its suffix."""

import glob
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from graftwork.config.sources import REASONING_GYM, gym_task
from graftwork.data.readers.arrow_rows import HUB_SOURCE, read_hub, read_parquet
from graftwork.data.readers.csv_rows import read_csv
from graftwork.data.readers.json_rows import read_json, read_json_lines
from graftwork.data.readers.row import Row
from graftwork.data.readers.text_rows import read_document
from graftwork.errors import UserError, error_summary, suggest
from graftwork.files import user_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileReader:
    read: Callable[[Path, Collection[str]], Iterator[Row]]  # takes the file and the `known_columns` of `read_rows`
    accepts_gzip: bool = True  # true of every reader that gets its text from `decoding.read_text`
    is_document: bool = False  # the file is one text, and may be just a note on the data beside it


# To add a file format, write a function that yields its rows and list it here. Folders, globs and error messages
# all follow this table.
READERS = {
    ".jsonl": FileReader(read_json_lines),
    ".ndjson": FileReader(read_json_lines),
    ".json": FileReader(read_json),
    ".csv": FileReader(partial(read_csv, default_delimiter=",")),
    ".tsv": FileReader(partial(read_csv, default_delimiter="\t")),
    ".parquet": FileReader(read_parquet, accepts_gzip=False),
    ".txt": FileReader(read_document, is_document=True),
    ".md": FileReader(read_document, is_document=True),
}

# A source with one of these suffixes is a file that we cannot read, rather than the name of a hub data set.
_OTHER_SUFFIXES = (".gz", ".xlsx", ".xls", ".ods", ".arrow", ".zip", ".zst", ".bz2", ".xz")
_NOTES = ("readme", "license", "licence")  # documents that describe a folder, and alone do not make it a source


def read_rows(source: str, known_columns: Collection[str] = (), max_rows: int | None = None) -> Iterator[Row]:
    """Stream the rows of a file, a folder, a glob or a hub data set (owner/name[:config][@split]).

    `known_columns` are the lower-case column names that the caller can use. They help to find a CSV file's header.
    What follows the first `max_rows` rows is not read.
    """
    return islice(_read_source(source, known_columns, max_rows), max_rows)


def _read_source(source: str, known_columns: Collection[str], max_rows: int | None) -> Iterator[Row]:
    path = user_path(source)
    try:
        if not source.strip():
            raise UserError("The data source is empty. Give a file, a folder, a glob or a hub data set.")
        if path.is_dir():
            files = _data_files(source, (entry for entry in path.iterdir() if not entry.name.startswith(".")))
        elif path.exists():
            files = [path]
        elif gym_task(source):
            raise UserError(f"{source} is a task for RL, with no rows to read. Set rl.environment={REASONING_GYM}.")
        elif (hub := HUB_SOURCE.fullmatch(source)) and (hub["split"] or hub["config"] or not _looks_local(path)):
            yield from read_hub(**hub.groupdict(), max_rows=max_rows)
            return
        elif any(wildcard in source for wildcard in "*?["):
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute path)
            files = _data_files(source, (match for match in matches if not match.is_dir()))
        else:
            hint = suggest(path.name, (neighbor.name for neighbor in path.parent.glob("*")))
            if "," in source:
                hint = f" Several sources go in brackets: [{source}]."
            raise UserError(
                f"{source}: the file does not exist. Check the path; a hub data set is owner/name@split.{hint}"
            )
        blank = []
        for path in files:
            rows = _read_file(path, known_columns)
            if first := next(rows, None):
                yield first
                yield from rows
            elif _is_document(path):
                blank.append(path.name)
            else:
                raise UserError(
                    f"{path}: the file has no rows. Add some (in a table, below the header), or leave it out."
                )
        if len(blank) == len(files):
            raise UserError(f"{source}: there is no text, only white space. Add some, or give another source.")
        if blank:
            logger.warning("%s: skipping %d that are blank: %s", source, len(blank), ", ".join(blank[:10]))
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


def _is_document(path: Path) -> bool:
    return bool((reader := _reader_for(path)) and reader.is_document)


def _supported_suffixes() -> str:
    with_gzip = ", ".join(suffix for suffix, reader in READERS.items() if reader.accepts_gzip)
    without_gzip = ", ".join(suffix for suffix, reader in READERS.items() if not reader.accepts_gzip)
    return f"{with_gzip} (each also as .gz) or {without_gzip}"


def _data_files(source: str, candidates: Iterable[Path]) -> list[Path]:
    """Documents count only where there is no file of rows, since a README often lies beside those."""
    paths = sorted(set(candidates))
    readable = [path for path in paths if _reader_for(path) and not path.is_dir()]
    files = [path for path in readable if not _is_document(path)]
    has_documents = any(_is_document(path) and path.name.lower().partition(".")[0] not in _NOTES for path in readable)
    advice = ". To read the text files instead, give a glob such as *.md." if files and has_documents else ""
    if has_documents and not files:
        files = readable
    skipped = [path.name for path in sorted(set(paths) - set(files))]
    if not files:
        note = f", other than {readable[0].name}" if readable else ""
        raise UserError(
            f"{source}: no data file exists there{note}. Check the path; a data file ends in "
            f"{_supported_suffixes()}, and a glob with ** looks in subfolders."
        )
    if skipped:
        names = ", ".join(skipped[:10])
        logger.warning("%s: skipping %d that are not data files: %s%s", source, len(skipped), names, advice)
    return files


def _read_file(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    reader = _reader_for(path)
    if reader is None:
        raise UserError(f"{path}: this type of file is not supported. Save it as {_supported_suffixes()}.")
    return reader.read(path, known_columns)
