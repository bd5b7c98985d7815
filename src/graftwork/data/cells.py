"""Reads the value of one column or field, and says what is wrong with it."""

import json
import math
import reprlib
from typing import Any

from graftwork.errors import UserError


def describe(value: Any) -> str:
    """A short, printable form of a user's value, for a message."""
    return "null" if value is None else reprlib.repr(value)


def as_text(value: Any, name: str) -> str:
    """Text as it is, and a number as its text."""
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise UserError(f"{name} should be text, but is {describe(value)}.")


def from_json(value: Any, name: str) -> Any:
    """Decodes a value that was stored as JSON text, as in a table's cell. Blank text is no value."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is text that is not JSON ({error}): {describe(value)}. Write it as JSON.") from None


def as_list(value: Any, name: str, of: str) -> list[Any]:
    """A list, given as one or as JSON text. No value is an empty list."""
    decoded = from_json(value, name)
    if decoded is not None and not isinstance(decoded, list):
        raise UserError(f"{name} should be a list of {of}, but is {describe(decoded)}.")
    return decoded or []


def as_object(value: Any, name: str) -> dict[str, Any]:
    """An object, given as one or as JSON text."""
    decoded = from_json(value, name)
    if not isinstance(decoded, dict):
        raise UserError(f"{name} should be a JSON object, but is {describe(decoded)}.")
    return decoded
