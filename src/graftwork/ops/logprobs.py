"""Log-probabilities of target tokens, a chunk of rows at a time: the [rows, vocabulary] logits never exist whole.

Shapes: N rows, H hidden, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from graftwork.batch.targets import KeptTokens

CHUNK_ELEMENTS = 2**25  # logits in one chunk: 128 MiB in fp32


def _chunks(rows: int, vocabulary: int) -> list[slice]:
    count = -(-rows * vocabulary // CHUNK_ELEMENTS)
    size = -(-rows // count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _restrict(logits: Tensor, kept: KeptTokens | None, rows: slice) -> Tensor:
    return logits if kept is None else logits.masked_fill_(kept.excluded(rows, logits.shape[1]), -torch.inf)


def recomputed_logprobs(
    head: Callable[[Tensor, slice], Tensor],
    hidden: Tensor,
    targets: Tensor,
    vocabulary: int,
    kept: KeptTokens | None = None,
) -> Tensor:
    """For any `head(hidden[rows], rows) -> logits`. The backward pass computes each chunk's logits again."""

    def score(chunk: Tensor, rows: slice) -> Tensor:
        return _restrict(head(chunk, rows).float(), kept, rows).log_softmax(1).gather(1, targets[rows, None]).squeeze(1)

    return torch.cat(
        [
            checkpoint(score, hidden[rows], rows, use_reentrant=False, preserve_rng_state=False)
            for rows in _chunks(len(hidden), vocabulary)
        ]
    )


def frozen_head_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, kept: KeptTokens | None = None) -> Tensor:
    """For a head [V, H] with nothing to train. Its twin is `recomputed_logprobs`.

    A row's log-probability is a scalar, so its gradient is formed while the logits are at hand, whatever the loss.
    The backward pass only scales it.
    """
    return _FrozenHead.apply(hidden, weight, targets, kept, torch.is_grad_enabled() and hidden.requires_grad)


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kept: KeptTokens | None, with_gradient: bool
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        descent = torch.empty_like(hidden) if with_gradient else None  # [N, H] minus d logprob / d hidden
        for rows in _chunks(len(hidden), len(weight)):
            scores = _restrict((hidden[rows] @ weight.T).float(), kept, rows)
            torch.log_softmax(scores, 1, out=scores)
            picked = scores.gather(1, targets[rows, None])
            logprobs[rows] = picked.squeeze(1)
            if descent is not None:
                # Probabilities minus the one-hot target; expm1 keeps the digits of a confident prediction.
                errors = scores.exp_().scatter_(1, targets[rows, None], picked.expm1())
                torch.mm(errors.to(weight.dtype), weight, out=descent[rows])
        ctx.save_for_backward(descent)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        (descent,) = ctx.saved_tensors
        return (descent * -d_logprobs[:, None]).to(descent.dtype), None, None, None, None
