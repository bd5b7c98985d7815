"""Frozen weights that are held in less than the compute type, and widened for each product, forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.ops.codecs import Codec

BLOCK_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}  # widened at a time


@dataclass(frozen=True)
class Compact:
    """Indexed along its first axis as a tensor [out, in] or [experts, out, in] of `dtype` would be."""

    values: Tensor  # codes, or without a codec bf16
    dtype: torch.dtype
    columns: range  # among the decoded ones: a rank's share may begin or end inside a group
    codec: Codec | None = None
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], len(self.columns))

    def __getitem__(self, index: int | slice) -> Tensor:
        if self.codec is None or self.scales is None:
            return self.values[index].to(self.dtype)
        decoded = self.codec.decode(self.values[index], self.scales[index], self.dtype)
        return decoded[..., self.columns.start : self.columns.stop]

    def blocks(self) -> list[slice]:
        size = max(1, BLOCK_ELEMENTS[self.values.device.type] * self.shape[0] // torch.Size(self.shape).numel())
        return [slice(start, start + size) for start in range(0, self.shape[0], size)]

    def widened(self) -> Tensor:
        """A block at a time, since decoding takes twice its result's memory."""
        whole = self.values.new_empty(self.shape, dtype=self.dtype)
        for block in self.blocks():
            whole[block] = self[block]
        return whole


def project(x: Tensor, weight: Tensor | Compact) -> Tensor:
    """`x @ weight.T`, outside autograd."""
    if isinstance(weight, Tensor):
        return x @ weight.T
    y = x.new_empty(len(x), weight.shape[0])
    for rows in weight.blocks():
        torch.mm(x, weight[rows].T, out=y[:, rows])
    return y


def project_back(dy: Tensor, weight: Tensor | Compact) -> Tensor:
    """`dy @ weight`, outside autograd."""
    if isinstance(weight, Tensor):
        return dy @ weight
    if dy.dtype != torch.float32:  # a sum over blocks would round at each
        return dy @ weight.widened()
    first, *others = weight.blocks()
    dx = dy[:, first] @ weight[first]
    for rows in others:
        dx.addmm_(dy[:, rows], weight[rows])
    return dx


def compact_linear(x: Tensor, weight: Compact) -> Tensor:
    """`project` under autograd, keeping nothing for the backward pass."""
    return _Product.apply(x, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Compact) -> Tensor:
        ctx.weight = weight
        return project(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return project_back(dy, ctx.weight), None
