"""Reads Parquet files and Hugging Face hub data sets, which both arrive as Arrow batches."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from graftwork.data.readers.row import Row, clean_column_names
from graftwork.errors import UserError, error_summary

# The owner is required: `datasets` takes a bare "json" or "text" to mean the files of the working folder.
HUB_SOURCE = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^:@/*?]+))?(@(?P<split>[\w.+%:\[\] -]+))?")

_BATCH_ROWS = 128


def read_parquet(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise _missing_extra(str(path), "pyarrow") from None

    with path.open("rb") as stream:
        try:
            # With no buffer size, or with pre-buffering, a whole row group is read at once.
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
            )
            yield from _read_batches(file.iter_batches(_BATCH_ROWS, use_threads=False), str(path))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"{path}: the file is cut, damaged or not Parquet ({error_summary(error)}). Copy or write it again."
            ) from None


def read_hub(name: str, config: str | None, split: str | None, max_rows: int | None) -> Iterator[Row]:
    """With `max_rows` the rows are streamed, so the rest is not downloaded. The library cannot stream a slice."""
    split = split or "train"
    label = f"{name}:{config}@{split}" if config else f"{name}@{split}"
    try:
        import datasets
    except ImportError:
        raise _missing_extra(f"{label} (no such file or folder, so taken as a hub data set)", "datasets") from None

    is_empty, streams = True, max_rows is not None and not re.search(r"[\[+]", split)
    try:
        rows = datasets.load_dataset(name, config, split=split, streaming=streams)
        batch_rows = min(max_rows or _BATCH_ROWS, _BATCH_ROWS)
        for row in _read_batches(rows.with_format("arrow").iter(batch_rows), label):
            is_empty = False
            yield row
    except UserError:
        raise
    except Exception as error:  # the library raises its own errors, and those of its HTTP client, Arrow and the OS
        detail = " ".join(str(error).split())[:400].rstrip(".")  # its later lines list the configs to choose from
        raise UserError(
            f"{label}: there is no such file or folder, and the hub did not give it ({detail}). Check the path or "
            "the name (owner/name:config@split), the network and, for a gated data set, `hf auth login`."
        ) from error
    if is_empty:
        raise UserError(f"{label}: there are no rows. Choose another split or slice.")


def _missing_extra(source: str, package: str) -> UserError:
    return UserError(
        f"{source}: reading this needs the {package} package. "
        "Install graftwork with its `data` extra: run `pip install '.[data]'` in its source folder."
    )


def _read_batches(batches: Iterable[Any], source: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        names = clean_column_names(batch.schema.names, source)
        converters = [_json_converter(field.type) for field in batch.schema]
        for values in zip(*batch.columns, strict=True):
            number += 1
            origin = f"{source}, row {number}"
            try:
                cells = zip(names, converters, values, strict=True)
                fields = {column: convert(value.as_py()) for column, convert, value in cells if value.is_valid}
            except (ValueError, OverflowError) as error:
                reason = error_summary(error)
                raise UserError(f"{origin}: a cell cannot be read ({reason}). Fix or remove the row.") from None
            yield Row(fields, origin)


def _identity(value: Any) -> Any:
    return value


def _json_converter(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that turns a non-null value of this Arrow type into JSON types."""
    from pyarrow import types

    if types.is_struct(arrow_type):
        # Arrow fills the keys that a row lacked with null. Nulls in lists and maps are the user's own, and stay.
        members = {field.name: _json_converter(field.type) for field in arrow_type}
        return lambda struct: {key: members[key](value) for key, value in struct.items() if value is not None}
    if types.is_map(arrow_type):
        convert = _json_converter(arrow_type.item_type)
        return lambda pairs: {str(key): None if value is None else convert(value) for key, value in pairs}
    if types.is_nested(arrow_type) and not types.is_union(arrow_type):
        convert = _json_converter(arrow_type.value_type)
        if convert is not _identity:
            return lambda values: [None if value is None else convert(value) for value in values]
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_temporal(arrow_type) or types.is_decimal(arrow_type):
        return str
    return _identity
