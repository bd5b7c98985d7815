"""Logprobs of target tokens, computed a chunk of rows at a time so that the full logits are never materialized.

Under tensor parallelism each rank has the logits of its shard of the vocabulary. One all-reduce of the target's logit
and each rank's logsumexp gives the logprob. Shapes: N rows, H hidden size, V this rank's vocabulary.

A teacher's distribution p can take the target's place. The score is then -KL(p, model), which is the logprob again if p
is certain of one token. The target's logit becomes the sum of p * (logit - log p), and the rest stays the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.batch.forward_batch import TeacherLogprobs, VocabMask
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.quantization import QuantizedWeight

CHUNK_ELEMENTS = 2**25  # logits in one chunk: 128 MiB in fp32
_MASKED_LOGIT = -1e30  # finite, since a rank's whole shard may be masked and its gradient must not become NaN


class LogitCap(NamedTuple):
    """A soft cap on the logits. It is not linear, so the temperatures apply after it and not to the head's input."""

    limit: float
    temperatures: Tensor  # [N]

    def __call__(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return (logits.float() / self.limit).tanh() * (self.limit / self.temperatures[rows, None])

    def with_slopes(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the capped logits and their derivatives, outside autograd. `logits` may be overwritten."""
        squashed, temperatures = logits.float().div_(self.limit).tanh_(), self.temperatures[rows, None]
        return squashed * (self.limit / temperatures), squashed.square_().sub_(1).div_(-temperatures)


class ReplacedLogits(NamedTuple):
    """The logits of the tokens whose rows an adapter trains, which take the place of the frozen head's."""

    columns: Tensor  # [K] among this rank's
    logits: Tensor  # [N, K]


def _chunks(rows: int, vocab_size: int, group: RankGroup) -> list[slice]:
    count = -(-rows * vocab_size // (CHUNK_ELEMENTS * group.size))
    size = -(-rows // count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _row_size_with_teacher(vocab_size: int, group: RankGroup) -> int:
    """A rank holds the teacher's whole row beside its shard of the model's."""
    return vocab_size * (1 + group.size)


def _apply_mask(logits: Tensor, mask: VocabMask | None, rows: slice, columns: range) -> Tensor:
    return logits if mask is None else logits.masked_fill_(mask.excluded(rows, columns), _MASKED_LOGIT)


def _local_targets(targets: Tensor, columns: range) -> tuple[Tensor, Tensor]:
    """Return each target's column, clamped into this rank's shard, and whether it lies there. Both are [N, K]."""
    targets = targets[:, None] if targets.ndim == 1 else targets
    local = (targets - columns.start).clamp(0, len(columns) - 1)
    return local, local == targets - columns.start


def _all_reduce_scores(target_logits: Tensor, logsumexp: Tensor, group: RankGroup) -> tuple[Tensor, Tensor]:
    """Combine the ranks' target logits [N, K] (0 where another rank has the target) and logsumexps [N, 1]."""
    by_rank = [logsumexp if rank == group.rank else torch.zeros_like(logsumexp) for rank in range(group.size)]
    summed = group.reduce_from_tp(torch.cat([target_logits, *by_rank], dim=1))
    return summed[:, : -group.size], summed[:, -group.size :].logsumexp(1, keepdim=True)


def recomputed_logprobs(
    head: Callable[[Tensor, slice], Tensor],
    hidden: Tensor,
    targets: Tensor,
    vocab_size: int,
    mask: VocabMask | None = None,
    group: RankGroup = SINGLE_RANK,
    kernels: Kernels = TORCH_KERNELS,
    teacher: TeacherLogprobs | None = None,
) -> Tensor:
    """Compute logprobs through any `head(hidden[rows], rows) -> logits`. The backward pass recomputes the logits.

    `targets` are [N], or [N, K] for K in each row. The result is flat.
    """
    columns = group.shard_range(vocab_size)
    local, is_local = _local_targets(targets, columns)

    def score(chunk: Tensor, rows: slice) -> Tensor:
        logits = _apply_mask(head(chunk, rows).float(), mask, rows, columns)
        if teacher:
            expected = teacher(rows)[:, columns.start : columns.stop]
            matched = ((logits[:, : expected.shape[1]] - expected) * expected.exp()).sum(1, keepdim=True)
            return torch.cat([matched, logits.logsumexp(1, keepdim=True)], dim=1)
        if group.size == 1:
            with_gradient = torch.is_grad_enabled() and logits.requires_grad
            logprobs, d_logits = kernels.target_logprobs(logits.detach().clone(), local[rows, 0], with_gradient)
            first = _PrecomputedGradient.apply(logits, logprobs, d_logits)[:, None]
            if local.shape[1] == 1:
                return first
            return torch.cat([first, logits.log_softmax(1).gather(1, local[rows, 1:])], dim=1)
        return torch.cat([logits.gather(1, local[rows]) * is_local[rows], logits.logsumexp(1, keepdim=True)], dim=1)

    chunks = _chunks(len(hidden), _row_size_with_teacher(vocab_size, group) if teacher else vocab_size, group)
    scores = torch.cat([maybe_checkpoint(score, hidden[rows], rows) for rows in chunks])
    if group.size > 1 or teacher:
        scores = torch.sub(*_all_reduce_scores(scores[:, :-1], scores[:, -1:], group))
    return scores.flatten().clone()  # FSDP warns if a module returns a view


def frozen_head_logprobs(
    hidden: Tensor,
    weight: Tensor | QuantizedWeight,
    targets: Tensor,
    vocab_size: int,
    mask: VocabMask | None = None,
    group: RankGroup = SINGLE_RANK,
    kernels: Kernels = TORCH_KERNELS,
    cap: LogitCap | None = None,
    replaced: ReplacedLogits | None = None,
    teacher: TeacherLogprobs | None = None,
) -> Tensor:
    """Compute the same as `recomputed_logprobs` for a frozen LM head [V, H] without LoRA, with no recomputation.

    A row's logprob is a scalar, so its gradient can be computed in the forward pass while the logits exist, whatever
    the loss. The backward pass only scales it.
    """
    with_gradient = torch.is_grad_enabled() and (replaced.logits if replaced else hidden).requires_grad
    columns = group.shard_range(vocab_size)
    local, is_local = _local_targets(targets, columns)
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden) if with_gradient else None  # [N, H] the gradient of each row's -logprob
    d_replaced = torch.empty_like(replaced.logits) if replaced and with_gradient else None
    with torch.no_grad():
        # Each chunk reads the whole head twice. A GPU keeps bf16 logits as they are, so twice the rows fit in a chunk.
        # A cap makes two fp32 tensors of them.
        row_size = 2 * vocab_size if cap else vocab_size if hidden.is_cpu else vocab_size * hidden.itemsize // 4
        row_size = _row_size_with_teacher(vocab_size, group) if teacher else row_size
        for rows in _chunks(len(hidden), row_size, group):
            logits, slopes = kernels.matmul(hidden[rows], weight), None
            if replaced:
                logits.index_copy_(1, replaced.columns, replaced.logits[rows].to(logits.dtype))
            if cap:
                logits, slopes = cap.with_slopes(logits, rows)
            logits = _apply_mask(logits, mask, rows, columns)
            if teacher:
                logprobs[rows], d_logits = _negative_kl(logits, teacher(rows), columns, group, with_gradient)
            elif group.size == 1:
                logprobs[rows], d_logits = kernels.target_logprobs(logits, local[rows, 0], with_gradient)
            else:
                logprobs[rows], d_logits = _tp_logprobs(logits, local[rows], is_local[rows], group, with_gradient)
            if d_hidden is not None:
                d_logits = d_logits if slopes is None else d_logits.mul_(slopes)
                if replaced and d_replaced is not None:
                    d_replaced[rows] = d_logits.index_select(1, replaced.columns)
                    d_logits.index_fill_(1, replaced.columns, 0)
                d_hidden[rows] = kernels.matmul_backward(d_logits.to(weight.dtype), weight)
            del logits, d_logits, slopes  # free them before the next chunk is allocated
    if not with_gradient:
        return logprobs
    logprobs = _PrecomputedGradient.apply(hidden, logprobs, d_hidden)
    if replaced:  # this term is zero, and carries only the gradient of the replaced logits
        logprobs = logprobs + _PrecomputedGradient.apply(replaced.logits, torch.zeros_like(logprobs), d_replaced)
    return logprobs


def _tp_logprobs(
    logits: Tensor, local: Tensor, is_local: Tensor, group: RankGroup, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Like `Kernels.target_logprobs`, for this rank's shard of the vocabulary."""
    logits = logits.float()
    logit, logsumexp = _all_reduce_scores(logits.gather(1, local) * is_local, logits.logsumexp(1, keepdim=True), group)
    logprobs = logit - logsumexp
    if with_gradient:
        logits.sub_(logsumexp).exp_()
        logits.scatter_(1, local, logprobs.expm1().where(is_local, logits.gather(1, local)))
    return logprobs.squeeze(1), logits


def _negative_kl(
    logits: Tensor, teacher: Tensor, columns: range, group: RankGroup, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Like `_tp_logprobs`, for a teacher's logprobs. It overwrites both tensors."""
    logits, expected = logits.float(), teacher[:, columns.start : columns.stop]
    logsumexp = logits.logsumexp(1, keepdim=True)
    probabilities, shared = expected.exp(), logits[:, : expected.shape[1]]
    matched = expected.neg_().add_(shared).mul_(probabilities).sum(1, keepdim=True)
    matched, logsumexp = _all_reduce_scores(matched, logsumexp, group)
    if with_gradient:
        logits.sub_(logsumexp).exp_()
        shared.sub_(probabilities)
    return (matched - logsumexp).squeeze(1), logits


class _PrecomputedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logprobs: Tensor, d_hidden: Tensor) -> Tensor:
        ctx.save_for_backward(d_hidden)
        return logprobs.clone()  # autograd would return an input as a view, and FSDP warns of those

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden,) = ctx.saved_tensors
        return (d_hidden * -d_logprobs[:, None]).to(d_hidden.dtype), None, None
