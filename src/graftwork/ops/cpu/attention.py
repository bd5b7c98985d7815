"""Attention along paths, on attention.cpp. Shapes: T tokens, Q query heads, G key/value heads, D head width."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.ops.cpu.library import call
from graftwork.ops.paths import Paths

_JOB = struct.Struct("17qd17q")
_TASKS_A_THREAD = 4


def attend(q: Tensor, k: Tensor, v: Tensor, paths: Paths, scale: float, window: int | None) -> Tensor:
    """q [T, Q, D], k and v [rows, G, D] -> [T, Q, D]"""
    q, k, v = (each if each.stride(2) == 1 else each.contiguous() for each in (q, k, v))
    if torch.is_grad_enabled():
        return _Attention.apply(q, k, v, paths, scale, window)
    _run([q, k, v, output := q.new_empty(q.shape)], None, paths, scale, window)
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, paths: Paths, scale: float, window: int | None) -> Tensor:
        output, log_totals = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        _run([q, k, v, output], log_totals, paths, scale, window)
        ctx.save_for_backward(q, k, v, output, log_totals)
        ctx.rest = paths, scale, window
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_totals = ctx.saved_tensors
        gradients = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        _run([q, k, v, output, d_output.contiguous(), *gradients], log_totals, *ctx.rest)
        return *gradients, None, None, None


def _run(tensors: list[Tensor], log_totals: Tensor | None, paths: Paths, scale: float, window: int | None) -> None:
    q, k, v, *_ = tensors
    assert k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    # In the backward pass a family's runs add to the same keys, so one thread takes them all.
    wanted = 1 if len(tensors) > 4 else -(-_TASKS_A_THREAD * torch.get_num_threads() // k.shape[1])
    runs, bounds, longest = _schedule(paths, wanted)
    heads = [field for each in tensors for field in (each.data_ptr(), *each.stride()[:2])] + [0] * 12
    sizes = k.shape[1], q.shape[1] // k.shape[1], q.shape[2], window or longest
    work = runs.ctypes.data, paths.steps.data_ptr(), longest, bounds.ctypes.data, len(bounds) - 1
    totals = 0 if log_totals is None else log_totals.data_ptr()
    call("attention", _JOB.pack(*heads[:12], totals, *sizes, scale, *work, *heads[12:24]))


@lru_cache(maxsize=8)
def _schedule(paths: Paths, tasks: int) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """The runs by family, the families' bounds, and the longest path. Fewer families than `tasks` are cut up."""
    order, (queries, lengths) = paths.families.argsort(stable=True), (paths.queries, paths.lengths)
    runs = np.stack([queries.cumsum() - queries, queries, lengths.cumsum() - lengths, lengths], axis=1)[order]
    bounds = np.flatnonzero(np.diff(paths.families[order], prepend=-1, append=-1))
    if len(bounds) <= tasks:
        bounds = np.union1d(bounds, np.arange(tasks) * len(runs) // tasks)
    return runs, bounds, int(lengths.max())
