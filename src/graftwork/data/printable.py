"""Makes a user's text safe to print on a terminal."""

import re

# Control characters other than tab and newline, line separators, and overrides of the writing direction.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_unprintable(text: str, encoding: str) -> str:
    escaped = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
