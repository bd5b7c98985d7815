"""The tokens that a micro-batch scores, and the distribution that each is scored under."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class KeptTokens:
    """For each scored row, the tokens that top-k and top-p left to the sampler. A row with none is unrestricted."""

    ids: Tensor  # row after row
    starts: NDArray[np.int64]  # [rows + 1]

    def excluded(self, rows: slice, columns: range) -> Tensor:
        """[rows, columns of the vocabulary], true where a token could not be sampled."""
        starts = self.starts[rows.start : rows.stop + 1]
        counts = torch.from_numpy(np.diff(starts)).to(self.ids.device)
        mask = (counts > 0)[:, None].repeat(1, len(columns) + 1)  # a spare column takes other ranks' tokens
        owners = torch.repeat_interleave(counts, output_size=int(starts[-1] - starts[0]))
        ids = self.ids[starts[0] : starts[-1]] - columns.start
        mask[owners, ids.where((ids >= 0) & (ids < len(columns)), len(columns))] = False
        return mask[:, :-1]


@dataclass(frozen=True)
class Unpadded:
    """Also leaves out the columns that only pad the head."""

    size: int
    kept: KeptTokens | None
    device: torch.device

    def excluded(self, rows: slice, columns: range) -> Tensor:
        padding = torch.arange(columns.start, columns.stop, device=self.device) >= self.size
        return padding if self.kept is None else padding | self.kept.excluded(rows, columns)


Exclusion = KeptTokens | Unpadded


@dataclass(frozen=True)
class Targets:
    tokens: Tensor  # [rows]
    temperatures: Tensor  # [rows]
    kept: KeptTokens | None
