"""Kimi's vocabulary, run by tiktoken. It stands in for the tokenizer code in the model's folder, which is never run."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from graftwork.data.tiktoken_files import RANKS_FILE, read_tiktoken_files
from graftwork.data.vocabulary import any_of
from graftwork.errors import UserError

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}|\p{{N}}{{1,3}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A long run overflows the stack of tiktoken's regex engine. Kimi's own tokenizer cuts text at these two lengths, in
# characters, so the tokens beside a cut are the same.
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


class TiktokenVocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            import tiktoken
        except ImportError:
            raise UserError(
                f"{folder / RANKS_FILE} needs the tiktoken package. Install graftwork with its `kimi` extra."
            ) from None

        files = read_tiktoken_files(folder)
        self.markers, self.templates = files.markers, files.templates
        self.eos_id = files.markers.get(files.roles.get("eos_token", "[EOS]"))
        self.opening: list[int] = []
        self._roles, self._silent, self._size = files.roles, files.silent, len(files.ranks) + len(files.markers)
        self._any_marker = re.compile(f"({any_of(list(files.markers)).pattern})")
        self._encoding = tiktoken.Encoding(
            RANKS_FILE, pat_str=_SPLIT, mergeable_ranks=files.ranks, special_tokens=files.markers
        )

    @cached_property
    def pretrained(self) -> Any:
        """It has no vocabulary. Rendering a template takes only the special tokens' names."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), **self._roles)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        # Markers are found first, so that no cut falls inside one.
        for index, piece in enumerate(self._any_marker.split(text)):  # text, marker, text, ...
            tokens += [self.markers[piece]] if index % 2 else self.encode_ordinary(piece)
        return tokens

    def encode_ordinary(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in _safe_pieces(text):
            tokens += self._encoding.encode_ordinary(piece)
        return tokens

    def decode(self, tokens: Sequence[int], special: bool) -> str:
        size, hidden = self._size, frozenset() if special else self._silent
        return self._encoding.decode([token for token in tokens if 0 <= token < size and token not in hidden])

    def spelling(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if self.knows(token) else b""

    def knows(self, token: int) -> bool:
        return 0 <= token < self._size


def _safe_pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_TEXT):
        block, start = text[offset : offset + _LONGEST_TEXT], 0
        for run in _LONG_RUN.finditer(block) if len(block) > _LONGEST_RUN else ():
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield block[start:cut]
                start = cut
        yield block[start:]
