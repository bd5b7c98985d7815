"""Encodes the forward and backward pass of LoRA projections as programs for matmul.cpp, and runs them.

A program is a list of packed structs. The rows are one group, or are sorted into one group per expert, in which case
`ends` (int32) says where each group ends. Shapes: N rows, T tokens.
"""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.kernels.cpu.library import call
from graftwork.kernels.lora import ProjectionOperands
from graftwork.kernels.quantization import QuantCodec, QuantizedWeight

_MAX_TERMS = 32  # as in matmul.cpp
_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.uint8, torch.int32)
_MATMUL, _MATMUL_TERM, _LORA_GRADIENT = struct.Struct("7qd3q"), struct.Struct("17q"), struct.Struct("15q")
_levels = cache(QuantCodec.values_by_byte)  # the cache also keeps the table alive while C++ reads it


class RowView(NamedTuple):
    """N rows of activations. With `indices` [N] into `tensor` [T, width], reads gather and writes scatter-add."""

    tensor: Tensor
    indices: Tensor | None = None

    def __len__(self) -> int:
        return (self.tensor if self.indices is None else self.indices).shape[0]

    def fields(self, first_column: int = 0) -> tuple[int, int, int]:
        """Return the fields of Rows in operands.h."""
        tensor, indices = self
        row_stride, column_stride = tensor.stride()
        assert tensor.dtype == torch.float32 and (column_stride == 1 or tensor.shape[1] == 1)
        return tensor.data_ptr() + 4 * first_column, row_stride, 0 if indices is None else indices.data_ptr()


def forward(
    x: RowView, projections: Sequence[ProjectionOperands], outputs: Sequence[RowView], ends: Tensor | None = None
) -> list[Tensor]:
    """Write each projection of x to its output. Return `scale * x @ A.T` of every LoRA term, for `backward`."""
    groups, inputs, width = _groups(len(x), ends), x.fields(), x.tensor.shape[1]
    shrinks: list[bytes] = []  # the matmuls with A, which run first
    expands: list[bytes] = []  # the matmuls with the base weight and B
    low_ranks = []
    for projection, output in zip(projections, outputs, strict=True):
        weight, out_features = projection.weight, output.tensor.shape[1]
        assert weight is None or weight.shape[-2:] == (out_features, width)
        updates = []
        for term in projection.terms:
            rank = term.a.shape[-2]
            low_ranks.append(x.tensor.new_empty(groups[0], rank))
            low_rank = RowView(low_ranks[-1]).fields()
            shrinks.append(_matmul(low_rank, rank, groups, [_term(inputs, width, term.a)], True, term.scale))
            updates.append((term, low_rank, rank))
        # A LoRA term may cover only some columns, so each range of columns with the same terms is its own matmul.
        edges = {edge for term in projection.terms for edge in (term.columns.start, term.columns.stop)}
        for first, last in pairwise(sorted({0, *edges, out_features})):
            terms = [] if weight is None else [_term(inputs, width, weight, first)]
            for term, low_rank, rank in updates:
                if term.columns.start <= first < term.columns.stop:
                    terms.append(_term(low_rank, rank, term.b, first - term.columns.start))
            if terms:
                expands.append(_matmul(output.fields(first), last - first, groups, terms, True, barrier=not expands))
    if not x.tensor.is_meta:
        call("matmuls", b"".join(shrinks + expands), len(shrinks) + len(expands))
    return low_ranks


def backward(
    x: RowView | None,
    projections: Sequence[ProjectionOperands],
    low_ranks: Sequence[Tensor],
    d_outputs: Sequence[RowView],
    dx: RowView | None,
    ends: Tensor | None = None,
) -> list[Tensor]:
    """Write dx, and return the gradients of A and B of every LoRA term. x is needed only if there are such terms."""
    groups, remaining = _groups(len(d_outputs[0]), ends), iter(low_ranks)
    program, dx_terms, gradients, gradient_jobs = [], [], [], []
    d_low_ranks = []  # keeps these tensors alive until the kernels have run
    for projection, dy in zip(projections, d_outputs, strict=True):
        if projection.weight is not None:
            dx_terms.append(_term(dy.fields(), dy.tensor.shape[1], projection.weight))
        for term in projection.terms:
            assert x is not None
            low_rank, dy_part = next(remaining), dy.fields(term.columns.start)
            columns, rank = term.b.shape[-2:]
            d_low_ranks.append(torch.empty_like(low_rank))
            d_low_rank = RowView(d_low_ranks[-1]).fields()
            program.append(_matmul(d_low_rank, rank, groups, [_term(dy_part, columns, term.b)], False, term.scale))
            dx_terms.append(_term(d_low_rank, rank, term.a))
            d_a, d_b = low_rank.new_empty(term.a.shape), low_rank.new_empty(term.b.shape)
            gradients += [d_a, d_b]
            gradient_jobs.append(_lora_gradient(d_a, d_low_rank, x.fields(), groups))
            gradient_jobs.append(_lora_gradient(d_b.mT, RowView(low_rank).fields(), dy_part, groups))
    if dx is not None:
        program.append(_matmul(dx.fields(), dx.tensor.shape[1], groups, dx_terms, False, barrier=True))
    if d_outputs[0].tensor.is_meta:
        return gradients
    call("matmuls", b"".join(program), len(program))
    if gradient_jobs:
        call("lora_gradients", b"".join(gradient_jobs), len(gradient_jobs))
    return gradients


def _groups(rows: int, ends: Tensor | None) -> tuple[int, int, int]:
    assert ends is None or ends.dtype == torch.int32
    return (rows, 1, 0) if ends is None else (rows, len(ends), ends.data_ptr())


def _matmul(
    out: tuple[int, ...],
    columns: int,
    groups: tuple[int, ...],
    terms: list[bytes],
    is_transposed: bool,
    scale: float = 1.0,
    barrier: bool = False,
) -> bytes:
    assert len(terms) <= _MAX_TERMS
    return _MATMUL.pack(*out, columns, *groups, scale, is_transposed, barrier, len(terms)) + b"".join(terms)


def _term(left: tuple[int, ...], depth: int, right: Tensor | QuantizedWeight, first_row: int = 0) -> bytes:
    if isinstance(right, Tensor):
        return _MATMUL_TERM.pack(*left, depth, *_stack(right, first_row), 8 * right.itemsize, *[0] * 9)
    codec, scales, values = right.codec, right.scales, _stack(right.values, first_row)
    slots = right.slots.on_device.data_ptr() if right.slots else 0
    if codec is None or scales is None:
        return _MATMUL_TERM.pack(*left, depth, *values, 8 * right.values.itemsize, *[0] * 8, slots)
    coding = codec.bits, _levels(codec).data_ptr(), *_stack(scales, first_row), scales.itemsize, codec.group_size
    return _MATMUL_TERM.pack(*left, depth, *values, *coding, right.columns.start, codec.has_zero_points, slots)


def _stack(matrices: Tensor, first_row: int) -> tuple[int, int, int]:
    """Return the address of `first_row`, and the strides in bytes to the next matrix and to the next row."""
    *outer, row_stride, column_stride = matrices.stride()
    assert matrices.dtype in _WEIGHT_DTYPES and (column_stride == 1 or matrices.shape[-1] == 1)
    size = matrices.itemsize
    return matrices.data_ptr() + first_row * row_stride * size, outer[0] * size if outer else 0, row_stride * size


def _lora_gradient(out: Tensor, narrow: tuple[int, ...], wide: tuple[int, ...], groups: tuple[int, ...]) -> bytes:
    return _LORA_GRADIENT.pack(out.data_ptr(), *(0, *out.stride())[-3:], *narrow, *wide, *out.shape[-2:], *groups)
