"""Rows of a JSON file: objects one after another, or an array of them. The content decides, not the file's name."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from graftwork.data.readers.decoding import read_text
from graftwork.data.readers.row import MAX_ROW_CHARACTERS, Row, column_names, reason, row_too_long
from graftwork.errors import UserError

# Joining files leaves byte-order marks between rows.
_CONTENT = re.compile(r"[^\s\ufeff]")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*[{\]])')
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_parse = json.JSONDecoder().raw_decode


def read_json_lines(path: Path, columns: Collection[str]) -> Iterator[Row]:
    return _rows(_Scanner(path))


def read_json(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """As `read_json_lines`, and also looks inside a wrapper such as {"data": [...]}."""
    scanner = _Scanner(path)
    scanner.peek()
    wrapper = _WRAPPER.match(scanner.text, scanner.position)
    if not wrapper or wrapper[1] in columns:
        yield from _rows(scanner)
        return
    scanner.advance(wrapper.end())
    yield from _array(scanner)
    if not scanner.skip("}") or scanner.peek():
        raise scanner.unexpected(
            f'the file should end with a }} after the rows in "{wrapper[1]}"',
            "Keep that one array or, if each line is a row, name the file .jsonl.",
        )


def _rows(scanner: "_Scanner") -> Iterator[Row]:
    if scanner.peek() == "[":
        yield from _array(scanner)
        if scanner.peek():
            raise scanner.unexpected(
                "the file should end after its array", 'Write one array, or one object a line: {"messages": [...]}.'
            )
    while character := scanner.peek():
        if character == ",":
            scanner.skip(",")
        else:
            yield scanner.row()


def _array(scanner: "_Scanner") -> Iterator[Row]:
    scanner.skip("[")
    while scanner.peek() not in ("]", ""):
        yield scanner.row()
        if not scanner.skip(","):
            break
    if not scanner.skip("]"):
        raise scanner.unexpected("a comma or ] should follow a row", "Add it or, if the file was cut, copy it again.")


class _Scanner:
    """A window that slides over the text and holds little more than one row."""

    def __init__(self, path: Path) -> None:
        self.text = ""
        self.position = 0
        self._name = str(path)
        self._pieces = read_text(path)
        self._line = 1
        self._plain_names: set[str] = set()

    def advance(self, position: int) -> None:
        self._line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Moves past white space to the next character, which is "" at the end of the file."""
        while not (found := _CONTENT.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self._read_more():
                return ""
        self.advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def row(self) -> Row:
        if self.text[self.position] != "{":
            raise self.unexpected("a row should be a JSON object", 'Write it as {"column": value}, or remove it.')
        origin = f"{self._name}, line {self._line}"
        fields = self._object(origin)
        if not self._plain_names.issuperset(fields):
            fields = dict(zip(column_names(fields, origin), fields.values(), strict=True))
            self._plain_names = set(fields)
        return Row(fields, origin)

    def unexpected(self, rule: str, mend: str) -> UserError:
        found = repr(self._excerpt(self.position)) if self.peek() else "the end of the file"
        return UserError(f"{self._name}, line {self._line}: {rule}, but here is {found}. {mend}")

    def _object(self, origin: str) -> dict[str, Any]:
        while True:
            try:
                fields, end = _parse(self.text, self.position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - _LONGEST_TOKEN
                if may_go_on and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise row_too_long(origin) from None
                if not (may_go_on and self._read_more()):
                    raise UserError(
                        f"{origin}: not valid JSON ({self._cause(error)}). Mend or remove the row."
                    ) from None
            except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
                raise UserError(f"{origin}: the row cannot be parsed ({reason(error)}). Mend or remove it.") from None
            else:
                if end - self.position > MAX_ROW_CHARACTERS:
                    raise row_too_long(origin)
                self.advance(end)
                return fields

    def _cause(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self.text) or error.msg.startswith("Unterminated"):
            return "the file ends before the row is closed"
        line = self._line + self.text.count("\n", self.position, error.pos)
        if self.text[error.pos] == "\n":
            return f"a string is still open at the end of line {line}; write a line break as \\n"
        return f"{error.msg.removesuffix(' at')} at {self._excerpt(error.pos)!r} on line {line}"

    def _excerpt(self, position: int) -> str:
        return self.text[position : position + 30].partition("\n")[0]

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long row is parsed only a few times."""
        unread = self.text[self.position :]
        wanted = min(len(unread), MAX_ROW_CHARACTERS - len(unread))
        pieces = []
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted < 0:
                break
        if pieces:
            self.text, self.position = "".join([unread, *pieces]), 0
        return bool(pieces)
