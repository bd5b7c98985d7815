"""Encodes the forward and backward pass of LoRA projections as jobs for matmul.cpp, and runs them.

The rows are one group, or are sorted into one group per expert, in which case `ends` (int32) says where each group
ends. The activations' dtype decides the arithmetic, and weights of any other are converted as they are read.
Shapes: N rows, T tokens.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.kernels.cpu.program import call_packed
from graftwork.kernels.lora import LoraTerm, ProjectionOperands
from graftwork.kernels.quantization import QuantCodec, QuantizedWeight

_ACTIVATION_DTYPES = (torch.float32, torch.bfloat16)
_WEIGHT_DTYPES = (*_ACTIVATION_DTYPES, torch.uint8, torch.int32)
# These are the structs Matmul and MatmulTerm in matmul_plan.h, and LoraGradient in lora_gradients.cpp.
_MATMUL, _MATMUL_TERM, _LORA_GRADIENT = struct.Struct("8qd3q"), struct.Struct("20q"), struct.Struct("19q")
_COUNT = struct.Struct("q")
_ALL_ROWS = 0, 0

Fields = tuple[int, ...]


class RowView(NamedTuple):
    """N rows of activations. With `indices` [N] into `tensor` [T, width], reads gather and writes scatter-add."""

    tensor: Tensor
    indices: Tensor | None = None

    def __len__(self) -> int:
        return (self.tensor if self.indices is None else self.indices).shape[0]

    def fields(self, first_column: int = 0) -> Fields:
        """Return the fields of Rows in operands.h."""
        tensor, indices = self
        (row_stride, column_stride), size = tensor.stride(), tensor.itemsize
        assert tensor.dtype in _ACTIVATION_DTYPES and (column_stride == 1 or tensor.shape[1] == 1)
        return tensor.data_ptr() + size * first_column, size, row_stride, 0 if indices is None else indices.data_ptr()


def forward(
    x: RowView, projections: Sequence[ProjectionOperands], outputs: Sequence[RowView], ends: Tensor | None = None
) -> Tensor | None:
    """Write each projection of x to its output. Return `scale * x @ A.T` of all LoRA terms, for `backward`."""
    groups, inputs, width = _groups(len(x), ends), x.fields(), x.tensor.shape[1]
    starts, total_rank = _low_rank_columns(projections)
    low_ranks = RowView(x.tensor.new_empty(groups[0], total_rank)) if total_rank else None
    shrinks: list[bytes] = []  # the matmuls with A, which run first
    expands: list[bytes] = []  # the matmuls with B and the base weight
    for projection, output, own_starts in zip(projections, outputs, starts, strict=True):
        weight, out_features = projection.weight, output.tensor.shape[1]
        assert weight.shape[-2:] == (out_features, width)
        updates, edges = [], {0, out_features}
        for term, start in zip(projection.terms, own_starts, strict=True):
            assert low_ranks is not None
            low_rank, rank, rows = low_ranks.fields(start), term.a.shape[-2], _row_filter(term)
            shrinks.append(_matmul(low_rank, rank, groups, [_term(inputs, width, term.a, rows)], True, term.scale))
            updates.append((term, low_rank, rank, rows))
            edges |= {term.columns.start, term.columns.stop}
        # A LoRA term may cover only some columns, so each range of columns with the same terms is its own matmul.
        for first, last in pairwise(sorted(edges)):
            terms = [
                _term(low_rank, rank, term.b, rows, first - term.columns.start)
                for term, low_rank, rank, rows in updates
                if term.columns.start <= first < term.columns.stop
            ]
            terms.append(_term(inputs, width, weight, _ALL_ROWS, first))
            barrier = bool(total_rank) and not expands
            expands.append(_matmul(output.fields(first), last - first, groups, terms, True, barrier=barrier))
    _run("matmuls", shrinks + expands, x.tensor)
    return None if low_ranks is None else low_ranks.tensor


def backward(
    x: RowView | None,
    projections: Sequence[ProjectionOperands],
    low_ranks: Tensor | None,
    d_outputs: Sequence[RowView],
    dx: RowView | None,
    ends: Tensor | None = None,
) -> list[Tensor]:
    """Write dx, and return the gradients of A and B of every LoRA term. x is needed only if there are such terms."""
    groups, (starts, _) = _groups(len(d_outputs[0]), ends), _low_rank_columns(projections)
    d_low_ranks = None if low_ranks is None else torch.empty_like(low_ranks)
    matmuls, dx_terms, gradients, gradient_jobs = [], [], [], []
    for projection, dy, own_starts in zip(projections, d_outputs, starts, strict=True):
        for term, start in zip(projection.terms, own_starts, strict=True):
            assert x is not None and low_ranks is not None and d_low_ranks is not None
            low_rank, d_low_rank = RowView(low_ranks).fields(start), RowView(d_low_ranks).fields(start)
            dy_part, (columns, rank), rows = dy.fields(term.columns.start), term.b.shape[-2:], _row_filter(term)
            matmuls.append(
                _matmul(d_low_rank, rank, groups, [_term(dy_part, columns, term.b, rows)], False, term.scale)
            )
            dx_terms.append(_term(d_low_rank, rank, term.a, rows))
            d_a, d_b = (matrix.new_empty(matrix.shape, dtype=torch.float32) for matrix in (term.a, term.b))
            gradients += [d_a, d_b]
            gradient_jobs.append(_lora_gradient(d_a, d_low_rank, x.fields(), groups, rows))
            gradient_jobs.append(_lora_gradient(d_b.mT, low_rank, dy_part, groups, rows))
        dx_terms.append(_term(dy.fields(), dy.tensor.shape[1], projection.weight, _ALL_ROWS))
    if dx is not None:
        matmuls.append(_matmul(dx.fields(), dx.tensor.shape[1], groups, dx_terms, False, barrier=bool(matmuls)))
    _run("matmuls", matmuls, d_outputs[0].tensor)
    _run("lora_gradients", gradient_jobs, d_outputs[0].tensor)
    return gradients


def _low_rank_columns(projections: Sequence[ProjectionOperands]) -> tuple[list[list[int]], int]:
    """Place every term's `x @ A.T` in one tensor. Different adapters have different rows, so they share columns."""
    used: Counter[int] = Counter()
    starts: list[list[int]] = [[] for _ in projections]
    for projection, own_starts in zip(projections, starts, strict=True):
        for term in projection.terms:
            adapter = term.rows.adapter if term.rows else 0
            own_starts.append(used[adapter])
            used[adapter] += term.a.shape[-2]
    return starts, max(used.values(), default=0)


def _run(kernel: str, items: list[bytes], like: Tensor) -> None:
    if items and not like.is_meta:
        call_packed(kernel, b"".join([_COUNT.pack(len(items)), *items]))


def _groups(rows: int, ends: Tensor | None) -> Fields:
    assert ends is None or ends.dtype == torch.int32
    return (rows, 1, 0) if ends is None else (rows, ends.shape[0], ends.data_ptr())


def _row_filter(term: LoraTerm) -> Fields:
    if term.rows is None:
        return _ALL_ROWS
    indices, adapter = term.rows
    assert indices.dtype == torch.int64 and indices.is_contiguous()
    return indices.data_ptr(), adapter


def _matmul(
    out: Fields,
    columns: int,
    groups: Fields,
    terms: list[bytes],
    is_transposed: bool,
    scale: float = 1.0,
    barrier: bool = False,
) -> bytes:
    return _MATMUL.pack(*out, columns, *groups, scale, is_transposed, barrier, len(terms)) + b"".join(terms)


def _term(left: Fields, depth: int, right: Tensor | QuantizedWeight, rows: Fields, first_row: int = 0) -> bytes:
    if isinstance(right, Tensor):
        return _MATMUL_TERM.pack(*left, depth, *_stack(right, first_row), 8 * right.itemsize, *[0] * 9, *rows)
    codec, scales, values = right.codec, right.scales, _stack(right.values, first_row)
    slots = right.slots.on_device.data_ptr() if right.slots else 0
    if codec is None or scales is None:
        return _MATMUL_TERM.pack(*left, depth, *values, 8 * right.values.itemsize, *[0] * 8, slots, *rows)
    levels, scaling = _levels(codec, right.dtype), (*_stack(scales, first_row), scales.itemsize, codec.group_size)
    coding = codec.bits, levels.data_ptr(), *scaling, right.columns.start, codec.has_zero_points
    return _MATMUL_TERM.pack(*left, depth, *values, *coding, slots, *rows)


@cache  # which also keeps the table alive while C++ reads it
def _levels(codec: QuantCodec, dtype: torch.dtype) -> Tensor:
    return codec.levels(dtype, torch.device("cpu")).float()


def _stack(matrices: Tensor, first_row: int) -> Fields:
    """Return the address of `first_row`, and the strides in bytes to the next matrix and to the next row."""
    *outer, row_stride, column_stride = matrices.stride()
    assert matrices.dtype in _WEIGHT_DTYPES and (column_stride == 1 or matrices.shape[-1] == 1)
    size = matrices.itemsize
    return matrices.data_ptr() + first_row * row_stride * size, outer[0] * size if outer else 0, row_stride * size


def _lora_gradient(out: Tensor, narrow: Fields, wide: Fields, groups: Fields, rows: Fields) -> bytes:
    strides = (0, *out.stride())[-3:]
    return _LORA_GRADIENT.pack(out.data_ptr(), *strides, *narrow, *wide, *out.shape[-2:], *groups, *rows)
