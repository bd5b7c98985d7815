"""Counts the tokens that each expert is given: over the whole run for the report, and lately for a metric."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graftwork.engine import add_expert_loads
from graftwork.trainers.callbacks import Metrics

_EVEN_SHARE = 100  # tokens for each expert, with which it is no accident to have got none


class ExpertUse:
    def __init__(self, notes: Mapping[str, Any]) -> None:
        """`notes` are those of the checkpoint that the run resumes from, if any."""
        self._total, self._recent = (
            {int(layer): torch.tensor(counts) for layer, counts in notes.get(key, {}).items()}
            for key in ("expert_load", "recent_expert_load")
        )

    def add(self, load: dict[int, Tensor]) -> Metrics:
        """Gives `dead_expert_share` whenever enough tokens have been counted, and then begins the count again."""
        self._total, self._recent = add_expert_loads(self._total, load), add_expert_loads(self._recent, load)
        # The last layer routes only the trained tokens, and may have seen too few to be judged.
        judged = [counts for counts in self._recent.values() if counts.sum() >= _EVEN_SHARE * len(counts)]
        if not judged:
            return {}
        self._recent = {}
        return {"dead_expert_share": float((torch.cat(judged) == 0).double().mean())}

    @property
    def total(self) -> dict[int, list[int]]:
        return _as_lists(self._total)

    @property
    def notes(self) -> dict[str, Any]:
        return {"expert_load": self.total, "recent_expert_load": _as_lists(self._recent)}


def _as_lists(load: dict[int, Tensor]) -> dict[int, list[int]]:
    return {layer: counts.tolist() for layer, counts in load.items()}
