"""Which of a micro-batch's tokens a rank computes, under context parallelism and sequence parallelism.

Token i goes to context-parallel rank i % cp. So every rank gets an equal part of each prompt and of each answer, and
with it of the work of the head, the experts and a sparse attention's indexer. Sequence parallelism cuts a rank's tokens
again, into one contiguous shard for each tensor-parallel rank.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TokenSplit(NamedTuple):
    cp_rank: int = 0
    cp_size: int = 1
    sequence_rank: int = 0
    sequence_size: int = 1

    @property
    def ranks(self) -> int:
        """A micro-batch is padded to a multiple of this many tokens."""
        return self.cp_size * self.sequence_size

    @property
    def own_tokens(self) -> slice:
        return slice(self.cp_rank, None, self.cp_size)

    def token_shard(self, own_tokens: int) -> slice | None:
        """The value for `LoraContext.token_shard`."""
        length = own_tokens // self.sequence_size
        return slice(self.sequence_rank * length, (self.sequence_rank + 1) * length) if self.sequence_size > 1 else None

    def own_outputs(self, outputs: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows of the head whose token is on this rank. There may be none."""
        return np.flatnonzero(outputs % self.cp_size == self.cp_rank)
