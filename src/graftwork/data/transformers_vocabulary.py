"""A vocabulary that transformers loads and the tokenizers library runs."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from graftwork.data.vocabulary import Templates
from graftwork.errors import UserError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
MEND = "Add the model's tokenizer.json there, or give rows of input_ids."


class TransformersVocabulary:
    def __init__(self, folder: Path) -> None:
        self.pretrained = _load(folder)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may have been saved with either switched on
        self._backend.no_padding()
        self.markers: dict[str, int] = {
            text: token for text, token in self.pretrained.get_added_vocab().items() if text.strip()
        }
        self.eos_id: int | None = self.pretrained.eos_token_id
        sample = self._backend.encode("a", add_special_tokens=True)
        self.opening: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        self.templates: Templates = self.pretrained.chat_template

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_ordinary(self, text: str) -> list[int]:
        return self._without_markers.encode(text).ids

    def decode(self, tokens: Sequence[int], special: bool) -> str:
        return self._backend.decode(tokens, skip_special_tokens=not special)

    def spelling(self, token: int) -> bytes:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        before = self.encode("a")
        text = self.decode([*before, token], special=True).removeprefix(self.decode(before, special=True))
        if "\ufffd" not in text:
            return text.encode()
        # A part of a character: SentencePiece's <0xAB>, or a byte-level vocabulary's letters.
        piece, values = self._backend.id_to_token(token), {letter: byte for byte, letter in bytes_to_unicode().items()}
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(values.__getitem__, piece)) if values.keys() >= set(piece) else text.encode()

    def knows(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    @cached_property
    def _without_markers(self) -> Any:
        """The library's own switch would still match the added tokens that are not marked special."""
        bare = type(self._backend)(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return bare


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # a damaged file raises anything, the Rust library a bare Exception
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"the tokenizer in {folder} cannot be loaded ({reason}). {MEND}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"the tokenizer in {folder} is not one that the tokenizers library runs. {MEND}")
    return tokenizer
