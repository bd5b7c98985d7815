"""Turns a file's bytes into text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from graftwork.errors import UserError, error_summary

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**16

# Spreadsheets save in the code page of their locale. The Western one is read, and those of other scripts are refused.
_CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gbk")
_MIN_CONFIDENCE = 0.3  # below it, chardet takes a lone "à" or "£" in English text for a Russian word


def read_text(path: Path) -> Iterator[str]:
    """Yield the text in non-empty chunks of bounded size, with no byte-order mark and every line end as LF."""
    line = 1
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for chunk in _decode(path):
            if text := line_ends.decode(chunk, final=not chunk):
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise UserError(
                        f"{path}, line {line}: a zero byte, so the file is damaged or is not text. "
                        "Save it again as UTF-8 text."
                    )
                line += text.count("\n")
                yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line += line_ends.decode(before, final=True).count("\n")
        raise UserError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}. "
            "Save the file as UTF-8 (in Excel, as CSV UTF-8)."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{path}, line {line}: the gzip data is cut or damaged ({error_summary(error)}). "
            "Copy or compress the file again."
        ) from None


def _decode(path: Path) -> Iterator[str]:
    """Yield decoded chunks. An empty one marks the end of the file."""
    decoder: codecs.IncrementalDecoder | None = None
    for block in _read_blocks(path):
        if decoder is None:
            encoding = json.detect_encoding(block)  # it goes by byte-order marks and zero bytes, so it suits CSV too
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            if encoding != "utf-8" or not _is_windows_1252(path, error.object[max(error.start - 100, 0) :]):
                raise
            decoder = codecs.getincrementaldecoder("cp1252")()
            text = decoder.decode(error.object)
            logger.warning(
                "%s is not UTF-8, so it is read as Windows-1252: %r. If that looks wrong, save it as UTF-8.",
                path,
                text[max(error.start - 20, 0) : error.start + 20],
            )
        if text:
            yield text
    yield ""


def _is_windows_1252(path: Path, sample: bytes) -> bool:
    """Tell whether a file is Western text. `sample` holds its first byte that is not valid UTF-8."""
    if not all(block.decode(errors="ignore").isascii() for block in _read_blocks(path)):
        return False  # it has UTF-8 characters too, so it is damaged or was joined from two files
    guess = chardet.detect(sample, include_encodings=_CODE_PAGES)
    return guess["encoding"] in (None, "Windows-1252") or guess["confidence"] < _MIN_CONFIDENCE


def _read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the uncompressed bytes. An empty block marks the end of the file."""
    with path.open("rb") as file:
        # Browsers unpack downloads and keep the .gz name, so gzip is detected from the content.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while block := stream.read(BLOCK_BYTES):
            yield block
    yield b""
