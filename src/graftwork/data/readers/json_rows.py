"""Reads JSON files as a stream. Whatever its suffix, a file may hold one object after another, or an array of them."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from graftwork.data.readers.decoding import read_text
from graftwork.data.readers.row import MAX_ROW_CHARACTERS, Row, clean_column_names, row_too_long
from graftwork.errors import UserError, error_summary

# Concatenating files leaves byte-order marks between rows.
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*[{\]])')
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # a parse error this near the end of the window may be a token cut in two
_raw_decode = json.JSONDecoder().raw_decode


def read_json_lines(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    return _read_top_level(_JsonScanner(path))


def read_json(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    """Read like `read_json_lines`, and also look inside a wrapper such as {"data": [...]}."""
    scanner = _JsonScanner(path)
    scanner.peek()
    wrapper = _WRAPPER.match(scanner.text, scanner.position)
    if not wrapper or wrapper[1] in known_columns:
        yield from _read_top_level(scanner)
        return
    scanner.advance(wrapper.end())
    yield from _read_array(scanner)
    if not scanner.skip("}") or scanner.peek():
        raise scanner.unexpected(
            f'the file should end with a }} after the rows in "{wrapper[1]}"',
            "Keep that one array or, if each line is a row, name the file .jsonl.",
        )


def _read_top_level(scanner: "_JsonScanner") -> Iterator[Row]:
    if scanner.peek() == "[":
        yield from _read_array(scanner)
        if scanner.peek():
            raise scanner.unexpected(
                "the file should end after its array", 'Write one array, or one object per line: {"messages": [...]}.'
            )
    while scanner.peek():
        if not scanner.skip(","):
            yield scanner.read_row()


def _read_array(scanner: "_JsonScanner") -> Iterator[Row]:
    scanner.skip("[")
    while scanner.peek() not in ("]", ""):
        yield scanner.read_row()
        if not scanner.skip(","):
            break
    if not scanner.skip("]"):
        raise scanner.unexpected("a comma or ] should follow a row", "Add it or, if the file was cut, copy it again.")


class _JsonScanner:
    """Parses a file through a sliding window of text, which holds little more than one row."""

    def __init__(self, path: Path) -> None:
        self.text = ""
        self.position = 0
        self._name = str(path)
        self._chunks = read_text(path)
        self._line = 1
        self._clean_names: set[str] = set()

    def advance(self, position: int) -> None:
        self._line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while not (found := _NOT_BLANK.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self._read_more():
                return ""
        self.advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def read_row(self) -> Row:
        if self.text[self.position] != "{":
            raise self.unexpected("a row should be a JSON object", 'Write it as {"column": value}, or remove it.')
        origin = f"{self._name}, line {self._line}"
        fields = self._parse_object(origin)
        if not self._clean_names.issuperset(fields):  # most rows repeat the last one's columns
            fields = dict(zip(clean_column_names(fields, origin), fields.values(), strict=True))
            self._clean_names = set(fields)
        return Row(fields, origin)

    def unexpected(self, rule: str, advice: str) -> UserError:
        found = repr(self._excerpt(self.position)) if self.peek() else "the end of the file"
        return UserError(f"{self._name}, line {self._line}: {rule}, but here is {found}. {advice}")

    def _parse_object(self, origin: str) -> dict[str, Any]:
        while True:
            try:
                fields, end = _raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - _LONGEST_TOKEN
                if may_be_incomplete and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise row_too_long(origin) from None
                if not (may_be_incomplete and self._read_more()):
                    reason = self._describe_error(error)
                    raise UserError(f"{origin}: not valid JSON ({reason}). Fix or remove the row.") from None
            except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
                reason = error_summary(error)
                raise UserError(f"{origin}: the row cannot be parsed ({reason}). Fix or remove it.") from None
            else:
                if end - self.position > MAX_ROW_CHARACTERS:
                    raise row_too_long(origin)
                self.advance(end)
                return fields

    def _describe_error(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self.text) or error.msg.startswith("Unterminated"):
            return "the file ends before the row is closed"
        line = self._line + self.text.count("\n", self.position, error.pos)
        if self.text[error.pos] == "\n":
            return f"a string is still open at the end of line {line}; write a line break as \\n"
        return f"{error.msg.removesuffix(' at')} at {self._excerpt(error.pos)!r} on line {line}"

    def _excerpt(self, position: int) -> str:
        return self.text[position : position + 30].partition("\n")[0]

    def _read_more(self) -> bool:
        """Double the unread text, so that a long row is parsed only a few times."""
        unread = self.text[self.position :]
        wanted = min(len(unread), MAX_ROW_CHARACTERS - len(unread))
        chunks = []
        for chunk in self._chunks:
            chunks.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        if chunks:
            self.text, self.position = "".join([unread, *chunks]), 0
        return bool(chunks)
