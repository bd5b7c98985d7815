"""The model's tokenizer and end-of-sequence ids. The only module of this package that imports transformers."""

import re
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from graftwork.errors import UserError
from graftwork.hub import read_json

Encode = Callable[[str], list[int]]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def configured_eos_ids(folder: Path) -> list[int]:
    """The ids that generation_config.json and config.json stop on."""
    ids: list[Any] = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(path) if path.is_file() else {}
        for section in (config, config.get("text_config") or {}):
            value = section.get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
    return [token for token in ids if isinstance(token, int) and token >= 0]


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Matches each of `texts`, the longest first; nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.pretrained = _load(folder)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may have been saved with either switched on
        self._backend.no_padding()
        # Tokens that are matched in text as a whole, such as role markers.
        self.markers: dict[str, int] = {
            text: token for text, token in self.pretrained.get_added_vocab().items() if text.strip()
        }
        own = [] if self.pretrained.eos_token_id is None else [self.pretrained.eos_token_id]
        self.eos_ids: tuple[int, ...] = tuple(dict.fromkeys(own + configured_eos_ids(folder)))
        # What the tokenizer puts before any text: BOS, or nothing.
        sample = self._backend.encode("a", add_special_tokens=True)
        self.opening: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]

    @property
    def eos_id(self) -> int:
        if not self.eos_ids:
            raise UserError("the model has no end-of-sequence token. Set eos_token in its tokenizer_config.json.")
        return self.eos_ids[0]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone, with no BOS or EOS added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"the text has a lone surrogate, half of a character, in {text[max(error.start - 20, 0) : error.end]!a}"
                ". Remove it, or restore the whole character."
            ) from None
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self._backend.decode(tokens, skip_special_tokens=not special)

    def knows(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    def encode_pair(self, prompt: str, reply: str, encode: Encode | None = None) -> tuple[list[int], list[int]]:
        """The prompt's tokens as they are at inference, and tokens that spell the reply after them."""
        encode = encode or self.encode
        head, whole = encode(prompt), encode(prompt + reply)
        if whole[: len(head)] == head:
            return head, whole[len(head) :]
        # A token spans the boundary, so the reply is tokenised apart. SentencePiece would give it a leading space,
        # which a character put in front takes instead.
        text = self.decode(whole)
        for lead in ("", "\n", "\0"):
            skipped, tokens = self.encode(lead), self.encode(lead + reply)
            if tokens[: len(skipped)] == skipped and self.decode(head + tokens[len(skipped) :]) == text:
                return head, tokens[len(skipped) :]
        return head, self.encode(reply)

    def piecewise(self, markers: Sequence[str]) -> Encode:
        """`encode`, remembering the pieces between `markers`: each turn of a chat repeats all that came before."""
        boundary = re.compile(f"(?={any_of([text for text in markers if self._starts_afresh(text)]).pattern})")

        @lru_cache(maxsize=1024)
        def encode_piece(piece: str) -> Sequence[int]:
            return array("I", self.encode(piece))

        def encode(text: str) -> list[int]:
            tokens: list[int] = []
            for piece in boundary.split(text):
                tokens += encode_piece(piece)
            return tokens

        return encode

    def _starts_afresh(self, marker: str) -> bool:
        """Whether text can be cut before `marker` with no change of tokens. Some markers swallow a space."""
        if any(marker in other[1:] for other in self.markers) or self.encode(marker) != [self.markers[marker]]:
            return False
        after = self.encode(marker + "a")
        return all(self.encode(before + marker + "a") == self.encode(before) + after for before in ("a", "a ", "a\n"))


def _load(folder: Path) -> Any:
    mend = "Add the model's tokenizer.json there, or give rows of input_ids."
    if not has_tokenizer(folder):
        raise UserError(f"text needs a tokenizer, and {folder} has none. {mend}")

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # a damaged file raises anything, the Rust library a bare Exception
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"the tokenizer in {folder} cannot be loaded ({reason}). {mend}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"the tokenizer in {folder} is not one that the tokenizers library runs. {mend}")
    return tokenizer
