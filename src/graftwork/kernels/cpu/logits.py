"""The bindings of logits.cpp. Shapes: B rows, V vocabulary."""

import torch
from torch import Tensor

from graftwork.kernels.cpu.program import call, values
from graftwork.kernels.draw import ScoredTokens, TokenFilter


def target_logprobs(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    logits, logprobs = logits.contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
    call("target_logprobs", *values(logits), targets.contiguous(), logprobs, *logits.shape, with_gradient)
    return logprobs, logits


def draw_or_score(
    logits: Tensor, token_filter: TokenFilter, uniform: Tensor | None, given: Tensor | None, num_top: int
) -> ScoredTokens:
    """Score the `given` tokens [B], or else draw them."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, 1, dtype=torch.int64) if given is None else given.contiguous()[:, None]
    results = logits.new_empty(5, rows, 1, dtype=torch.float32)
    options = min(token_filter.top_k, vocab_size), float(token_filter.top_p), uniform, given is not None
    call("draw_tokens", *values(logits), logits.stride(0), rows, vocab_size, *options, tokens, results)
    logprobs, negative_entropies, thresholds, maxima, log_totals = results.unbind()
    top: tuple[Tensor, ...] = ()
    if num_top:
        best, ids = logits.topk(min(num_top, vocab_size))
        top = (best - maxima - log_totals).masked_fill_(best < thresholds, -torch.inf), ids
    is_filtered = token_filter.removes_any(vocab_size)
    return ScoredTokens(tokens, logprobs, negative_entropies[:, 0], top, thresholds if is_filtered else None)
