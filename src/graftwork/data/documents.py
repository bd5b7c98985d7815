"""Splits a document that is longer than `data.max_length` into rows."""

from itertools import pairwise

from graftwork.batch.example import Example
from graftwork.data.row_formats import MaskedTokens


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
