"""The key selection of Qwen4's sparse attention, which scores groups of consecutive keys and not single ones.

Groups are counted from the start of a sequence. A query sees its best complete groups, and the keys after the last one.
Shapes: T tokens, N indexer heads, D head size, L keys, G groups, S keys in a group.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, KVCacheMetadata, Segment
from graftwork.kernels.attention import AttentionPaths, prefill_paths, tree_paths
from graftwork.kernels.blockwise_attention import as_tensor, block_rows


class GroupSelector(NamedTuple):
    group_size: int
    top_groups: int
    finish_keys: Callable[[Tensor], Tensor]  # from the groups' mean keys [sequences, G, D] to those that are scored

    def __call__(self, q: Tensor, keys: Tensor, context: Sequence[Segment] | KVCacheMetadata, own: slice) -> Tensor:
        """fp32 q [T, N, D] and keys [tokens or slots, D] -> [T, keys], as in `select_top_keys`."""
        if not isinstance(context, KVCacheMetadata):
            return torch.cat(list(self._along_paths(q, keys, tree_paths(tuple(context), q.device), own)))
        selected = list(self._along_paths(q, keys, prefill_paths(context), own)) if context.prefills else []
        for rows, block in zip(context.rows[1:], context.decodes, strict=True):
            selected += self._decode(q[rows], keys, block)
        return torch.cat(selected)

    def _along_paths(self, q: Tensor, keys: Tensor, paths: AttentionPaths, own: slice) -> Iterator[Tensor]:
        for rows, positions, path in paths.runs(own):
            group_keys, size = self._group_keys(keys[path][None])[0], block_rows(q.shape[1], len(path))
            blocks = q[rows].split(size), as_tensor(positions, q.device).split(size)
            for block, block_positions in zip(*blocks, strict=True):
                yield self._select(block, group_keys, block_positions)

    def _decode(self, q: Tensor, keys: Tensor, block: DecodeBlock) -> Iterator[Tensor]:
        """A block has padding between a prompt and its completion, so the slots are first put in order of position."""
        distances, width = block.distances, block.distances.shape[1]
        positions = distances.amax(1)
        columns = (positions[:, None] - distances).where(distances >= 0, width)
        ordered = distances.new_zeros(len(q), width + 1).scatter_(1, columns, block.slots)[:, :width]
        size = block_rows(q.shape[1] + q.shape[2], width)  # a row needs its scores and its keys
        for queries, slots, own_positions in zip(*(rows.split(size) for rows in (q, ordered, positions)), strict=True):
            yield self._select(queries, self._group_keys(keys[slots]), own_positions)

    def _group_keys(self, keys: Tensor) -> Tensor:
        """[sequences, L, D] -> [sequences, G, D]. The last group may be incomplete, and is then never selected."""
        padded = F.pad(keys.float(), (0, 0, 0, -keys.shape[1] % self.group_size))
        return self.finish_keys(padded.unflatten(1, (-1, self.group_size)).mean(2))

    def _select(self, q: Tensor, group_keys: Tensor, positions: Tensor) -> Tensor:
        """`group_keys` is [G, D], or [T, G, D] if each query has its own. In a tie the earlier group wins."""
        size, complete = self.group_size, (positions[:, None] + 1) // self.group_size
        scores = (q @ group_keys.mT).relu_().sum(1)
        scores.masked_fill_(torch.arange(scores.shape[1], device=q.device) >= complete, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.top_groups]
        # A start beyond the query gives negative distances, which are padding.
        starts = torch.cat([complete, best.where(best < complete, complete + 1)], dim=1) * size
        distances = (positions[:, None] - starts)[:, :, None] - torch.arange(size, device=q.device)
        return F.pad(distances.flatten(1).clamp(min=-1), (0, (self.top_groups - best.shape[1]) * size), value=-1).int()
