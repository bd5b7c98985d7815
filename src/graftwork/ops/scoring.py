"""What some families do to attention's scores beyond masking them. No fused kernel covers these.

Shapes: T tokens, Q query heads, L keys, R the width of a relative query, K selected keys.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class Scoring(NamedTuple):
    sinks: Tensor | None = None  # [Q] the score of a key that every query sees, and whose value is zero
    relative: Tensor | None = None  # [T, Q, R] meets `by_distance`, and the product is added
    by_distance: Tensor | None = None  # [R, reach]
    selected: Tensor | None = None  # [T, K] how far back the only visible keys lie; negative for none

    def at(self, rows: slice) -> Self:
        relative, selected = (None if each is None else each[rows] for each in (self.relative, self.selected))
        return self._replace(relative=relative, selected=selected)

    def weights(self, scores: Tensor, distances: Tensor, window: int | None) -> Tensor:
        """fp32 scores [T, Q, L] -> probabilities. A distance [T, L] is below L, and negative where a key is hidden."""
        hidden, length = is_hidden(distances, window), distances.shape[1]
        if self.relative is not None and self.by_distance is not None:
            table = F.pad(self.by_distance[:, :length].float(), (0, 1))  # zero beyond its reach
            places = distances.clamp(0, table.shape[1] - 1)[:, None].expand_as(scores)
            scores = scores + (self.relative.float() @ table).gather(2, places)
        if self.selected is not None:
            chosen = hidden.new_zeros(len(hidden), 1 + length).scatter_(1, self.selected.long().clamp(min=-1) + 1, True)
            hidden = hidden | ~chosen.gather(1, distances.clamp(min=-1) + 1)
        scores = scores.masked_fill(hidden[:, None], -torch.inf)
        if self.sinks is None:
            return scores.softmax(2)
        return torch.cat([scores, self.sinks[:, None].expand(len(scores), -1, 1)], dim=2).softmax(2)[..., :-1]


def is_hidden(distances: Tensor, window: int | None) -> Tensor:
    return distances < 0 if window is None else (distances < 0) | (distances >= window)


def distances_of_last(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last of the keys' tokens."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
