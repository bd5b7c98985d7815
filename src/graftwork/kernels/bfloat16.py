"""Tries a bf16 product on this CPU: whether it is right, and whether it is faster than one in fp32."""

import time
from functools import cache

import torch
from torch import Tensor

from graftwork.kernels.base import Kernels

_MIN_SPEEDUP = 1.25  # bf16 arithmetic is about twice as fast or no faster, so noise does not reach this threshold
_TRIALS = 7


@cache
def bfloat16_is_faster(kernels: Kernels) -> bool:
    """Having bf16 instructions is not enough: on some processors they are slower than those for fp32."""
    if not torch.cpu._is_avx512_bf16_supported():
        return False
    threads, best = torch.get_num_threads(), {torch.float32: torch.inf, torch.bfloat16: torch.inf}
    operands = {dtype: _operands(dtype) for dtype in best}
    torch.set_num_threads(1)  # one thread's own time does not depend on what else is running
    try:
        for dtype in list(best) * _TRIALS:
            start = time.thread_time()
            kernels.matmul(*operands[dtype])
            best[dtype] = min(best[dtype], time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
    return best[torch.float32] > _MIN_SPEEDUP * best[torch.bfloat16]


@cache
def bfloat16_is_right(kernels: Kernels) -> bool:
    """The operands are small integers, so every sum is exact in any order."""
    x, weight = _operands(torch.bfloat16)
    return torch.equal(kernels.matmul(x[:21], weight), (x[:21].float() @ weight.float().T).bfloat16())


def _operands(dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-4, 5, (rows, 512), generator=generator, device="cpu").to(dtype) for rows in (192, 512)]
