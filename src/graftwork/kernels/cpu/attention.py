"""The binding of attention.cpp. Shapes: T tokens, Q query heads, G KV heads, D head size, V value size."""

import math
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.batch.forward_batch import DecodeBlock
from graftwork.kernels.attention import AttentionPaths, ScoreModifiers
from graftwork.kernels.cpu.program import Field, call, values

_CHUNK = 256  # keys with a softmax of their own, as in attention.cpp
_TASKS_PER_THREAD = 4
_MIN_QUERIES_PER_SPLIT = 256  # with fewer, packing the keys again on another thread costs more than it saves
_NO_PATHS, _NO_DECODE, _NO_GRADIENTS = (None,) * 4, (None,) * 8, (None,) * 18


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None
    soft_cap: float | None = None
    sinks: Tensor | None = None  # fp32 [Q]

    @staticmethod
    def of(scale: float, window: int | None, mods: ScoreModifiers | None) -> "AttentionOptions | None":
        """None if the kernel lacks one of the modifiers."""
        if mods is None:
            return AttentionOptions(scale, window)
        if mods.relative is not None or mods.selected is not None:
            return None
        return AttentionOptions(scale, window, mods.soft_cap, None if mods.sinks is None else mods.sinks.float())


def attend(q: Tensor, k: Tensor, v: Tensor, paths: AttentionPaths, options: AttentionOptions) -> Tensor:
    """q [T, Q, D], k [rows, G, D] and v [rows, G, V] -> [T, Q, V]"""
    q, k, v = map(_with_whole_heads, (q, k, v))
    if torch.is_grad_enabled():
        return _CpuAttention.apply(q, k, v, options.sinks, paths, options)
    return _attend_along_paths(q, k, v, paths, options, None)


def decode(q: Tensor, k: Tensor, v: Tensor, block: DecodeBlock, options: AttentionOptions) -> Tensor:
    """Like `attend`, for one token of each sequence. No value is read here, so that the call can be recorded."""
    q, (sequences, longest), threads = _with_whole_heads(q), block.distances.shape, torch.get_num_threads()
    chunks = -(-longest // _CHUNK)
    split_chunks = chunks if chunks > 1 and threads > 1 and sequences * k.shape[1] < _TASKS_PER_THREAD * threads else 0
    output, states = _allocate(q, v, split_chunks or int(chunks > 1))
    tensors: list[Field] = [tensor.contiguous() for tensor in (*block[:3], block.cells)]
    prompts, prompt_width = block.prompt_slots.shape
    table = *tensors, sequences, prompt_width, longest - prompt_width, block.grid.shape[0] // prompts
    common = _common_fields(q, k, v, output, options, longest)
    call("attention", *common, None, states, split_chunks, 1, *_NO_PATHS, *table, *_NO_GRADIENTS)
    return output


def write_kv_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """k and v are [T, G, width], and the caches [G, slots, width]."""
    fields: list[Field] = []
    for new, cache in ((k, keys), (v, values)):
        assert new.dtype == cache.dtype and slots.is_contiguous()
        fields += [*_heads(_with_whole_heads(new)), *_heads(cache.transpose(0, 1)), slots, *new.shape]
    call("write_kv_cache", *fields)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        paths: AttentionPaths,
        options: AttentionOptions,
    ) -> Tensor:
        logsumexps = q.new_empty(q.shape[:2], dtype=torch.float32)
        output = _attend_along_paths(q, k, v, paths, options, logsumexps)
        ctx.save_for_backward(q, k, v, sinks, output, logsumexps)
        ctx.paths, ctx.options = paths, options._replace(sinks=None)  # the logsumexps include the sinks
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, logsumexps = ctx.saved_tensors
        # The runs of a group add to the same keys, so they stay in one task. Each split gets its own d_k and d_v.
        schedule = _schedule(ctx.paths, k.shape[1], torch.get_num_threads(), may_cut_groups=False)
        d_output, d_q = d_output.contiguous(), q.new_empty(q.shape, dtype=torch.float32)
        d_k, d_v = (tensor.new_zeros(schedule.splits, *tensor.shape, dtype=torch.float32) for tensor in (k, v))
        common = _common_fields(q, k, v, output, ctx.options, schedule.longest_path)
        work = logsumexps, None, 0, *schedule.fields(ctx.paths), *_NO_DECODE
        gradients = [field for tensor in (d_output, d_q, d_k[0], d_v[0]) for field in _heads(tensor)]
        call("attention", *common, *work, *gradients, k.numel(), v.numel())
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sinks - logsumexps).exp() * (d_output.float() * output).sum(2)).sum(0)
        return d_q, reduce(Tensor.add, d_k), reduce(Tensor.add, d_v), d_sinks, None, None


def _attend_along_paths(
    q: Tensor, k: Tensor, v: Tensor, paths: AttentionPaths, options: AttentionOptions, logsumexps: Tensor | None
) -> Tensor:
    schedule = _schedule(paths, k.shape[1], torch.get_num_threads())
    output, states = _allocate(q, v, int(schedule.longest_path > _CHUNK))
    common = _common_fields(q, k, v, output, options, schedule.longest_path)
    call("attention", *common, logsumexps, states, 0, *schedule.fields(paths), *_NO_DECODE, *_NO_GRADIENTS)
    return output


def _allocate(q: Tensor, v: Tensor, states: int) -> tuple[Tensor, Tensor | None]:
    """Return the output, and room for so many of softmax_state.h's SoftmaxState for each token and query head."""
    output = q.new_empty(*q.shape[:2], v.shape[2])
    return output, q.new_empty(*q.shape[:2], states, v.shape[2] + 2, dtype=torch.float32) if states else None


def _with_whole_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> tuple[Field, ...]:
    return *values(tensor), *tensor.stride()[:2]


def _common_fields(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, options: AttentionOptions, longest_path: int
) -> tuple[Field, ...]:
    """Those of AttentionJob in attention_job.h, up to the sinks."""
    assert k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    sizes = k.shape[1], q.shape[1] // k.shape[1], k.shape[2], v.shape[2], options.window or longest_path
    scores = float(options.scale), float(options.soft_cap or 0), options.sinks
    return *_heads(q), *_heads(k), *_heads(v), *_heads(output), *sizes, *scores


class _AttentionSchedule(NamedTuple):
    runs: NDArray[np.int64]  # [runs, 4] as in PathTable of attention_job.h, sorted by group
    bounds: NDArray[np.int64]  # [groups + 1] where each group starts among the runs
    longest_path: int
    splits: int  # how many threads divide the queries of one group and KV head

    def fields(self, paths: AttentionPaths) -> tuple[Field, ...]:
        return self.splits, self.runs.ctypes.data, paths.key_rows, self.bounds.ctypes.data, len(self.bounds) - 1


@lru_cache(maxsize=8)
def _schedule(paths: AttentionPaths, kv_heads: int, threads: int, may_cut_groups: bool = True) -> _AttentionSchedule:
    """If there are too few groups to keep the threads busy, cut the groups up and split long runs among threads."""
    queries, lengths = paths.query_lengths, paths.path_lengths
    order = paths.groups.argsort(stable=True)
    runs = np.stack([queries.cumsum() - queries, queries, lengths.cumsum() - lengths, lengths], axis=1)[order]
    bounds = np.flatnonzero(np.diff(paths.groups[order], prepend=-1, append=-1))
    wanted = -(-_TASKS_PER_THREAD * threads // kv_heads)
    if may_cut_groups and len(bounds) <= wanted:
        bounds = np.union1d(bounds, np.arange(wanted) * len(runs) // wanted)
    balanced_splits = threads // math.gcd((len(bounds) - 1) * kv_heads, threads) if len(bounds) <= wanted else 1
    splits = max(1, min(balanced_splits, int(queries.max()) // _MIN_QUERIES_PER_SPLIT))
    return _AttentionSchedule(runs, bounds, int(lengths.max()), splits)
