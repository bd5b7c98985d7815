"""What `Tokenizer` needs from the library that runs a model's vocabulary."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

Templates = str | dict[str, str] | None  # one chat template, or several by name


class Vocabulary(Protocol):
    markers: dict[str, int]  # tokens that are matched in text as a whole, such as role markers
    eos_id: int | None
    opening: list[int]  # what is put before any text: BOS, or nothing
    templates: Templates

    @property
    def pretrained(self) -> Any:
        """The transformers tokenizer that renders chat templates."""

    def encode(self, text: str) -> list[int]: ...

    def encode_ordinary(self, text: str) -> list[int]:
        """As `encode`, but the text of a marker is spelt with ordinary tokens."""

    def decode(self, tokens: Sequence[int], special: bool) -> str:
        """Unknown ids are skipped, and a part of a character is U+FFFD."""

    def spelling(self, token: int) -> bytes:
        """What it adds in the middle of a text."""

    def knows(self, token: int) -> bool: ...


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Matches each of `texts`, the longest first; nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
