"""Parses one tool call out of marked text. A call that is malformed, or not yet complete, raises ValueError."""

import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graftwork.data.chat.formats import CallFormat
from graftwork.data.chat.marked_text import MARKS, Markers, Pattern
from graftwork.data.chat.tool_schema import Schema, admits
from graftwork.data.messages import ToolCall

# From a tool's name and an argument's key to the alternatives of its schema, or to none if it has no schema.
BranchLookup = Callable[[str, str], list[Schema]]

NESTED_KEY = re.compile(rf"""[^\s:,"'{{}}\[\]{MARKS}][^\n:,"'{{}}\[\]{MARKS}]*""")
_SPACE = re.compile(r"\s*")
# The group is atomic and not possessive, since Python 3.11.2 matches the possessive form wrongly.
_STRING = re.compile(r"""(["'])((?>(?:\\.|(?!\1)[^\\])*))\1""", re.DOTALL)
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.', re.DOTALL)
_SCALAR = re.compile(r"[\w.+-]+")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def _finite_float(text: str) -> float:
    """JSON allows 1e999 but not the Infinity that it would be written back as, so it becomes the largest float."""
    value = float(text)
    return value if math.isfinite(value) else math.copysign(sys.float_info.max, value)


_JSON = json.JSONDecoder(parse_float=_finite_float, parse_constant=int, strict=False)  # int refuses NaN


@dataclass(frozen=True)
class CallStart:
    """One way to write a call: the pattern up to its $arguments or $object, and the pattern after."""

    head: Pattern
    tail: Pattern
    last_character: str  # until this has come, the call is not complete
    is_object: bool
    has_tag: bool  # without one, it is a call only where a part of the reply starts
    is_bare: bool  # nothing but JSON, which is a call only if it names one of the tools


class CallParser:
    def __init__(self, call_format: CallFormat, markers: Markers) -> None:
        self.format, self._markers = call_format, markers
        self._json_shown = {code: json.dumps(text)[1:-1] for code, text in markers.shown.items()}
        openings = call_format.opening, *call_format.other_openings
        self.first_starts = [start for opening in openings for start in self._starts(opening)]
        self.next_starts = self._starts(call_format.separator)
        self.closing = Pattern(markers.mark(call_format.closing)) if call_format.closing.strip() else None
        if arguments := call_format.arguments:
            before, _, after = markers.mark(arguments.pattern).partition("$value")
            self._key, self._separator = Pattern(before), arguments.separator.strip()
            self._value_end, self._is_padded = after.lstrip("\n"), after.startswith("\n")
            self._quote = markers.mark(arguments.quote)

    def parse(
        self, start: CallStart, head: re.Match[str], lookup: BranchLookup, *, is_finished: bool
    ) -> tuple[ToolCall, int]:
        """Return the call whose `head` has matched, and the position of its end."""
        text = head.string
        if start.is_object:
            fields, position = self._json(text, head.start("body"))
            call = self._call_from_object(fields, default=None if start.is_bare else {})
        elif self.format.arguments:
            call, position = ToolCall(head["name"], {}), _skip_space(text, head.end())
            while not start.tail.match(text, position):
                if call.arguments:
                    position = _skip_space(text, _expect(text, position, self._separator))
                position = self._add_argument(call, text, position, lookup, is_finished)
        elif start.last_character != "}" and start.tail.match(text, _skip_space(text, head.end())):
            call, position = ToolCall(head["name"], {}), head.end()
        else:
            arguments, position = self._json(text, _skip_space(text, head.end()))
            call = ToolCall(head["name"], arguments)
        tail = start.tail.match(text, _skip_space(text, position))
        if not (tail and isinstance(call.name, str) and call.name and isinstance(call.arguments, dict)):
            raise ValueError("not a call")
        json.dumps([call.name, call.arguments], ensure_ascii=False).encode()  # an escape can give a lone surrogate
        return call, tail.end() if tail[0] else position

    def _starts(self, lead: str) -> tuple[CallStart, ...]:
        starts = []
        for pattern in (*self.format.patterns, *self.format.variants):
            is_object = "$object" in pattern
            before, _, after = (lead + pattern).partition("$object" if is_object else "$arguments")
            tail = self._markers.mark(after).strip()
            is_bare, has_tag = not before.strip(), before.startswith(("<", "["))
            # Of bare JSON, only what starts as a call does is withheld from a stream.
            for body in ('$body{"name"', '$body{"type"') if is_bare else ("$body{" if is_object else "",):
                head = Pattern(self._markers.mark(before) + body)
                starts.append(CallStart(head, Pattern(tail), tail[-1:] or "}", is_object, has_tag, is_bare))
        return tuple(starts)

    def _call_from_object(self, fields: dict[str, Any], default: dict[str, Any] | None) -> ToolCall:
        keys = {slot: key for key, slot in self.format.fields.items()}
        given = [fields[key] for key in (keys["$arguments"], "arguments", "parameters") if key in fields]
        arguments: Any = given[0] if given else default
        return ToolCall(
            fields.get(keys["$name"], ""), _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        )

    def _add_argument(self, call: ToolCall, text: str, position: int, lookup: BranchLookup, is_finished: bool) -> int:
        assert self.format.arguments
        if not (found := self._key.match(text, position)):
            raise ValueError("not an argument")
        key, position = found["key"].rstrip(), found.end()
        if not self._value_end:
            call.arguments[key], position = self._literal(text, position)
            return _skip_space(text, position)
        if type_names := self.format.arguments.type_names:
            branches = [{"type": "string"}] if found["type"] == type_names["string"] else []
        else:
            branches = lookup(call.name, key)
        call.arguments[key], position = self._tagged_value(text, position, branches, is_finished)
        return _skip_space(text, position + len(self._value_end))

    def _tagged_value(self, text: str, position: int, branches: list[Schema], is_finished: bool) -> tuple[Any, int]:
        """Read a value up to its closing tag. Strings have no quotes, so only the schema tells "7" from a number."""
        end = text.index(self._value_end, position)
        raw = text[position:end].translate(self._markers.shown)
        if self._is_padded:
            raw = raw.removeprefix("\n").removesuffix("\n")
        strings = [branch for branch in branches if branch["type"] == "string"]
        if strings and (strings == branches or any(raw in branch.get("enum", ()) for branch in strings)):
            return raw, end
        try:
            value, value_end = self._literal(text, position)
        except ValueError:
            may_hold_tag = not is_finished and not strings and raw.lstrip().startswith(("[", "{"))
            if may_hold_tag:  # in a string of the JSON, which then goes on
                raise
            return raw, end
        value_end = _skip_space(text, value_end)
        fits = not strings or (not isinstance(value, str) and any(admits(branch, value) for branch in branches))
        if fits and not is_finished and value_end > end and not text.startswith(self._value_end, value_end):
            raise ValueError("the closing tag may be yet to come")
        return (value, value_end) if fits and text.startswith(self._value_end, value_end) else (raw, end)

    def _json(self, text: str, position: int) -> tuple[Any, int]:
        value, end = _JSON.raw_decode(text, position)
        shown = text[position:end].translate(self._json_shown)  # a string may hold a marker
        return value if shown == text[position:end] else _JSON.decode(shown), end

    def _literal(self, text: str, position: int) -> tuple[Any, int]:
        """Read a value as JSON, Python or Gemma writes it."""
        position = _skip_space(text, position)
        if self._quote and text.startswith(self._quote, position):
            start = position + len(self._quote)
            end = text.index(self._quote, start)
            return text[start:end].translate(self._markers.shown), end + len(self._quote)
        if text.startswith(("[", "{"), position):
            return self._container(text, position)
        if string := _STRING.match(text, position):
            body = _QUOTE_OR_ESCAPE.sub(lambda found: {'"': '\\"', "\\'": "'"}.get(found[0], found[0]), string[2])
            return self._json(f'"{body}"', 0)[0], string.end()
        if not (word := _SCALAR.match(text, position)):
            raise ValueError("not a value")
        return _PYTHON_CONSTANTS[word[0]] if word[0] in _PYTHON_CONSTANTS else _JSON.decode(word[0]), word.end()

    def _container(self, text: str, position: int) -> tuple[Any, int]:
        if not self._quote:
            with suppress(ValueError):
                return self._json(text, position)
        closing = "]" if text[position] == "[" else "}"
        entries: list[Any] = []
        position = _skip_space(text, position + 1)
        while not text.startswith(closing, position):
            if entries:
                position = _skip_space(text, _expect(text, position, ","))
            key = None
            if closing == "}":
                bare = (
                    None if self._quote and text.startswith(self._quote, position) else NESTED_KEY.match(text, position)
                )
                key, position = (bare[0].rstrip(), bare.end()) if bare else self._literal(text, position)
                position = _expect(text, _skip_space(text, position), ":")
            value, position = self._literal(text, position)
            entries.append(value if key is None else (str(key), value))
            position = _skip_space(text, position)
        return entries if closing == "]" else dict(entries), position + 1


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _expect(text: str, position: int, expected: str) -> int:
    if not text.startswith(expected, position):
        raise ValueError(f"{expected} is missing")
    return position + len(expected)
