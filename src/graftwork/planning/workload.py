"""The tokens that one data replica computes in a step. No data is read, so a row's length is given."""

from typing import NamedTuple, Self

from graftwork.config.settings import Settings
from graftwork.parallel.degrees import Degrees


class Workload(NamedTuple):
    sequences: int
    sequence_tokens: int
    tokens: int  # in one optimizer step, a shared prompt counted once
    micro_batch_tokens: int
    micro_batches: int
    updates: int  # optimizer steps on one batch

    @classmethod
    def of(cls, settings: Settings, degrees: Degrees, budget: int, row_tokens: int) -> Self:
        """In RL a row is a prompt, and every completion is taken to reach its limit."""
        rl, rows = settings.rl, settings.train.batch_size
        if settings.is_rl:
            sequences = -(-rows * group_size(settings) // (degrees.dp * rl.minibatches))
            length = longest = row_tokens + settings.token_limit
            tokens = -(-sequences // group_size(settings)) * row_tokens + sequences * settings.token_limit
        else:
            in_a_row = 2 if settings.algorithm == "dpo" else 1  # a pair shares a micro-batch
            sequences, length, longest = -(-rows // degrees.dp) * in_a_row, row_tokens, row_tokens * in_a_row
            tokens = sequences * length
        micro = max(longest, min(budget, -(-tokens // degrees.pp)))
        updates = rl.epochs * rl.minibatches if settings.is_rl else 1
        return cls(sequences, length, tokens, micro, max(degrees.pp, -(-tokens // micro)), updates)


def group_size(settings: Settings) -> int:
    return settings.sampling.n or 8
