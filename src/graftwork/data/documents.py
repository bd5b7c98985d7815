"""Tokenizes a long document a part at a time, and splits one that is longer than `data.max_length` into rows."""

import re
from itertools import islice, pairwise

from graftwork.batch.example import Example
from graftwork.data.row_formats import MaskedTokens
from graftwork.data.tokenizer import EncodeFunction

_PART_CHARACTERS = 2**18  # while it works, a tokenizer holds about 170 bytes for each character
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\S)\s")
_CUTS_TO_TRY = 50


def encode_in_parts(encode: EncodeFunction, text: str, part_characters: int = _PART_CHARACTERS) -> list[int]:
    """Give the tokens of `encode(text)` in less memory, by cutting the text at ends of words that no token spans.

    Each part is encoded after the end of the one before, since SentencePiece treats the start of a text specially.
    """

    def context(cut: int) -> str:
        return text[max(cut - _CONTEXT_CHARACTERS, 0) : cut]

    def is_between_tokens(cut: int) -> bool:
        before = encode(context(cut))
        return encode(context(cut) + text[cut : cut + _CONTEXT_CHARACTERS])[: len(before)] == before

    if len(text) <= part_characters:
        return encode(text)
    ids, start = [], 0
    while start < len(text):
        cuts = (found.start() for found in islice(_WORD_END.finditer(text, start + part_characters), _CUTS_TO_TRY))
        end = next(filter(is_between_tokens, cuts), len(text))
        ids += encode(context(start) + text[start:end])[len(encode(context(start))) :]
        start = end
    return ids


def split_document(document: MaskedTokens, bos_ids: list[int], max_length: int) -> list[Example]:
    """Cut a document into the fewest pieces that fit, of even length, which together train each of its tokens once.

    Nothing predicts a sequence's first token, so a piece opens with the last token of the one before, as context.
    `bos_ids` go in front of that, since a model that was pretrained with them reads poorly without.
    """
    bos_ids = bos_ids if len(bos_ids) + 2 <= max_length else []
    ids, first = document.ids, len(bos_ids) + 1  # every piece has `first` tokens before those that are counted here
    count = -(-(len(ids) - first) // (max_length - first))
    bounds = [first + (len(ids) - first) * index // count for index in range(count + 1)]
    pieces = [Example(ids[: bounds[1]], document.loss_mask[1 : bounds[1]])]
    for start, end in pairwise(bounds[1:]):
        pieces.append(Example(bos_ids + ids[start - 1 : end], [False] * len(bos_ids) + document.loss_mask[start:end]))
    return pieces
