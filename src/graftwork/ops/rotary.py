"""Rotation of each head's two halves. Shapes: T tokens, D head width."""

import torch
from torch import Tensor


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x [T, heads, D] by the angles whose cos and sin are [T, 1, D / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


rotate = plain_rotate
