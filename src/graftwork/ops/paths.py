"""Attention's work as runs of queries, each the end of a path through the keys. Kernels take a pass in this form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.layout import CacheUse, DecodeBlock, Prefill, Segment


@dataclass(frozen=True, eq=False)
class Paths:
    """The runs are in the order of their queries."""

    queries: NDArray[np.int64]  # [runs] tokens in each
    lengths: NDArray[np.int64]  # [runs] of their paths
    families: NDArray[np.int64]  # [runs] equal for runs that share keys in training, or a prompt in decoding
    steps: Tensor  # rows of the keys, path after path


@lru_cache(maxsize=8)  # every layer asks for the same
def tree_paths(segments: Sequence[Segment], device: torch.device) -> Paths:
    paths: list[NDArray[np.int64]] = []
    roots: list[int] = []
    size = 0
    for index, (length, parent) in enumerate(segments):
        own = np.arange(size, size := size + length)
        paths.append(own if parent is None else np.concatenate([paths[parent], own]))
        roots.append(index if parent is None else roots[parent])
    queries, lengths = np.array([each.length for each in segments]), np.array([len(each) for each in paths])
    return Paths(queries, lengths, np.array(roots), torch.from_numpy(np.concatenate(paths)).to(device))


def prefill_paths(cache: CacheUse) -> Paths:
    return cache.shared("prefills", lambda: cached_paths(cache.prefills, ()))


def cached_paths(prefills: Sequence[Prefill], decodes: Sequence[DecodeBlock]) -> Paths:
    """Reads the decode blocks on the host."""
    queries, steps = [each.length for each in prefills], [each.path for each in prefills]
    lengths, families = [len(each) for each in steps], list(range(len(steps)))
    for block in decodes:
        prompts, is_real = block.prompts, block.distances >= 0
        steps.append(block.slots[is_real])
        families += (prompts + len(queries)).tolist()
        queries, lengths = queries + [1] * len(prompts), lengths + is_real.sum(1).tolist()
    return Paths(np.array(queries), np.array(lengths), np.array(families), torch.cat(steps))
