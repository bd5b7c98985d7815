"""Logprobs and their gradient in Triton. The kernel works in place, so the logits are never upcast in memory."""

from __future__ import annotations

import torch
from torch import Tensor

from graftwork.kernels.cuda.launch import jit, launch, tl

_COLUMNS = 8192


def target_logprobs(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    logits, logprobs = logits.contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
    rows, vocab_size = logits.shape
    launch(
        _logprobs_kernel,
        (rows,),
        logits,
        targets.contiguous(),
        logprobs,
        int(with_gradient),
        vocab_size,
        _COLUMNS,
        num_warps=16,
        extra_bytes=2 * logits.nbytes * with_gradient,  # the gradient's pass reads them again, and writes them
    )
    return logprobs, logits


@jit(do_not_specialize=["with_gradient"])  # so that the same code gives the logprobs with and without it
def _logprobs_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    with_gradient: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    values, target = logits + row * WIDTH, tl.load(targets + row)
    target_logit = tl.load(values + target).to(tl.float32)
    # The target is left out of the running sum, so that its gradient stays accurate when its probability is near 1.
    row_max, others = target_logit, tl.zeros_like(target_logit)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        block = tl.load(values + columns, columns < WIDTH, float("-inf")).to(tl.float32)
        block = tl.where(columns == target, float("-inf"), block)
        new_max = tl.maximum(row_max, tl.max(block))
        others = others * tl.exp(row_max - new_max) + tl.sum(tl.exp(block - new_max))
        row_max = new_max
    total = others + tl.exp(target_logit - row_max)
    tl.store(logprobs + row, target_logit - row_max - tl.log(total))
    if with_gradient != 0:
        tl.debug_barrier()  # every thread must read the target's logit before one overwrites it
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            weights = tl.exp(tl.load(values + columns, columns < WIDTH, float("-inf")).to(tl.float32) - row_max)
            tl.store(values + columns, tl.where(columns == target, -others, weights) / total, columns < WIDTH)
