"""Softmax attention under context parallelism: each rank attends over whole rows, for its share of the query heads.

Shapes: t this rank's tokens, T those of all ranks, Q query heads, G KV heads, D head size.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from graftwork.batch.forward_batch import ForwardBatch
from graftwork.batch.token_split import TokenSplit
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.head_split import HeadSplit, all_gather_tokens
from graftwork.kernels.attention import ScoreModifiers

WholeRowAttention = Callable[[Tensor, Tensor, Tensor, ScoreModifiers | None], Tensor]


def splitting_ranks(cp: RankGroup, batch: ForwardBatch) -> RankGroup:
    """In sampling, context-parallel ranks are replicas, and each has whole rows."""
    return cp if batch.is_split else SINGLE_RANK


def attend_by_heads(
    attend: WholeRowAttention, cp: RankGroup, q: Tensor, k: Tensor, v: Tensor, modifiers: ScoreModifiers | None
) -> Tensor:
    """q [t, Q, D], and k and v [t, G, D] -> [t, Q, D]."""
    split, group_size = HeadSplit(cp, q.shape[1]), q.shape[1] // k.shape[1]
    relative = [] if modifiers is None or modifiers.relative is None else [modifiers.relative]
    q, k, v, *relative = split.to_heads(q, k, v, *relative)
    if modifiers is not None:
        sinks = None if modifiers.sinks is None else split.select(modifiers.sinks)
        # Only here is a selection whole. Every layer's is kept until the backward pass, each rank for its own tokens.
        selected = None if modifiers.selected is None else all_gather_tokens(cp, modifiers.selected)
        modifiers = modifiers._replace(sinks=sinks, relative=next(iter(relative), None), selected=selected)
    outputs = [
        attend(q[:, heads], k[:, kv_heads], v[:, kv_heads], modifiers and modifiers.for_heads(heads))
        for heads, kv_heads in _even_groups(split.own, group_size)
    ]
    return split.to_tokens(outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1))


def gather_indexer_keys(cp: RankGroup, batch: ForwardBatch, keys: Tensor) -> tuple[Tensor, slice]:
    """Returns the keys of all T tokens, and which of those tokens this rank selects keys for."""
    ranks = splitting_ranks(cp, batch)
    return all_gather_tokens(ranks, keys), TokenSplit(ranks.rank, ranks.size).own_tokens


def _even_groups(own: range, group_size: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a rank's query heads and KV heads into runs in which every KV head serves equally many query heads.

    The kernels need that. There is one run, unless the share begins or ends within a KV head's group.
    """
    head = kv_head = 0
    for served, alike in groupby(Counter(index // group_size for index in own).values()):
        count = len(list(alike))
        yield slice(head, head + served * count), slice(kv_head, kv_head + count)
        head, kv_head = head + served * count, kv_head + count
