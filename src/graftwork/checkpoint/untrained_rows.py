"""Finds the tokens that pretraining never used, from their rows of the head.

A token that is never a target is only ever pushed down, by the same gradient as every other such token. So their rows
end up nearly equal, and no hidden state can make one of them likelier than the rest.
"""

from collections.abc import Sequence

import torch

from graftwork.checkpoint.added_rows import row_blocks
from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor

# A row's distance to the nearest other, over the rows' median distance to their mean. In SmolLM2 and Granite, it is at
# most 0.03 for unused special tokens, and at least 0.11 for those that only instruction tuning has trained.
_TWIN_DISTANCE = 0.06


def untrained_tokens(head: StoredTensor, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row has a near twin. The head is read twice, a block at a time."""
    if head.dtype_name not in FLOAT_DTYPES or not (tokens := [token for token in tokens if token < head.shape[0]]):
        return []
    rows = torch.cat([head.read((slice(token, token + 1), slice(None))) for token in tokens]).float()
    mean = torch.stack([block.sum(0) for block in row_blocks(head)]).sum(0) / head.shape[0]
    spreads, nearest = [], torch.full((len(tokens), 2), torch.inf)  # the nearest of all is the row itself
    for block in row_blocks(head):
        spreads.append((block - mean).norm(dim=1))
        nearest = torch.cat([nearest, torch.cdist(rows - mean, block - mean)], dim=1).topk(2, largest=False).values
    has_twin = nearest[:, 1] <= _TWIN_DISTANCE * torch.cat(spreads).median()
    return [token for token, is_untrained in zip(tokens, has_twin.tolist(), strict=True) if is_untrained]
