"""The draw, with top-k and top-p, on weights in fixed point. Shapes: B rows, V vocabulary.

PyTorch's sums on CUDA take their order from the number of rows. A sum of integers is the same in any order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.kernels.base import Kernels
from graftwork.kernels.draw import ScoredTokens, TokenFilter

_LOWEST = -200.0  # its exponential is 0, as that of -inf is, but their product is no NaN


class _Weights(NamedTuple):
    shifted: Tensor  # [B, V] each logit less its row's largest
    counts: Tensor  # [B, V] int64: `exp(shifted) * unit`, rounded down
    unit: float  # as large as lets a row's sum fit: 2**44 for 150,000 tokens


def draw_tokens(
    kernels: Kernels, logits: Tensor, token_filter: TokenFilter, uniform: Tensor | None, num_top: int
) -> ScoredTokens:
    thresholds = None
    if token_filter.removes_any(logits.shape[1]):
        thresholds = _thresholds(logits, token_filter)
        logits = logits.masked_fill(logits < thresholds, -torch.inf)
    weights = _weigh(logits)
    if uniform is None:
        tokens = logits.argmax(1, keepdim=True)
    else:
        cumulative = weights.counts.cumsum(1)
        totals = cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, (uniform * totals).long().minimum(totals - 1), right=True)
        tokens.clamp_(max=logits.shape[1] - 1)  # only a row of NaN needs the clamp
    return _describe(kernels, logits, weights, tokens, num_top)._replace(thresholds=thresholds)


def score_tokens(kernels: Kernels, logits: Tensor, tokens: Tensor, num_top: int) -> ScoredTokens:
    return _describe(kernels, logits, _weigh(logits), tokens[:, None], num_top)


def _weigh(logits: Tensor) -> _Weights:
    shifted = (logits - logits.amax(1, keepdim=True)).clamp_(min=_LOWEST)
    unit = 2.0 ** (62 - logits.shape[1].bit_length())
    return _Weights(shifted, shifted.exp().mul_(unit).long(), unit)


def _thresholds(logits: Tensor, token_filter: TokenFilter) -> Tensor:
    top_k, top_p = token_filter
    best = logits.topk(top_k).values if 0 < top_k < logits.shape[1] else logits.sort(descending=True).values
    if top_p == 1:
        return best[:, -1:]
    cumulative = _weigh(best).counts.cumsum(1)
    below = (cumulative < (cumulative[:, -1:].double() * top_p).long()).sum(1, keepdim=True)
    return best.gather(1, below.clamp_(max=best.shape[1] - 1))


def _describe(kernels: Kernels, logits: Tensor, weights: _Weights, tokens: Tensor, num_top: int) -> ScoredTokens:
    """The tokens' log-probabilities come from the trainer's own kernel."""
    logprobs = kernels.target_logprobs(logits, tokens[:, 0], with_gradient=False)[0][:, None]
    totals = weights.counts.sum(1, keepdim=True).double()
    log_totals = (totals / weights.unit).log()
    mean_shifted = (weights.counts * weights.shifted).long().sum(1, keepdim=True) / totals
    top: tuple[Tensor, ...] = ()
    if num_top:  # `topk` would leave the order of equal logits to the algorithm that it picks for the batch
        best, ids = (column[:, :num_top] for column in logits.sort(descending=True, stable=True))
        top = logprobs.where(ids == tokens, (best - best[:, :1] - log_totals).float()), ids.contiguous()
    return ScoredTokens(tokens, logprobs, (mean_shifted - log_totals)[:, 0].float(), top)
