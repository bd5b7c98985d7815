"""Reads a text or Markdown file as one document."""

import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from graftwork.data.readers.decoding import read_text
from graftwork.data.readers.row import MAX_ROW_CHARACTERS, Row
from graftwork.errors import UserError

logger = logging.getLogger(__name__)

_JSON_ROW = re.compile(r'\s*(\[\s*)?\{\s*"([^"\n]+)"\s*:')


def read_document(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    """Yield one row with the column `text`, or none if the file is blank."""
    chunks, size = [], 0
    for chunk in read_text(path):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{path}: a text file is one document, and this one is longer than the limit of "
                f"{MAX_ROW_CHARACTERS:,} characters. Cut it up, as `split -C 1M --additional-suffix=.txt` does."
            )
    text = "".join(chunks)
    if (opening := _JSON_ROW.match(text)) and opening[2].lower() in known_columns:
        logger.warning("%s is read as one document, but seems to hold JSON rows. If so, name it .jsonl.", path)
    if text.strip():
        yield Row({"text": text}, str(path))
