"""Runs a model of any size in a moment and in no memory, on weights that stand in for its own.

The results mean nothing, but they depend on the inputs in the same ways as the real model's do. That is enough to see
which tokens affect which, before any weight is downloaded, and a weight that happens to be near zero hides nothing.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_REAL_ELEMENTS = 2**16  # a larger weight is a view of the pool
_POOL_ELEMENTS = 2**20  # more than the sizes of any weight's axes add up to
aten = torch.ops.aten


class StandInWeights(TorchDispatchMode):
    """Gives a model its stand-in weights. While this mode is on, a matmul with a large one only picks columns."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        sizes = max(sum(parameter.shape) for parameter in model.parameters())
        self._pool = 0.05 * torch.randn(max(sizes, _POOL_ELEMENTS), generator=generator)
        for name, parameter in model.named_parameters():
            if not parameter.is_meta:  # a stored buffer, such as a causal mask, which transformers has computed
                continue
            if not parameter.is_floating_point():  # a table of indices
                values = torch.zeros_like(parameter, device="cpu")
            elif parameter.numel() > _MOST_REAL_ELEMENTS:
                values = self._pool.as_strided(parameter.shape, [1] * parameter.ndim)
            else:
                values = torch.randn(parameter.shape, generator=generator)
                # Blocks that add little keep the tokens apart through any number of layers.
                values *= 0.02 if parameter.ndim == 1 else 0.5 * parameter.shape[-1] ** -0.5
                values += parameter.ndim == 1 and not name.endswith("bias")
            torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.mm.default, aten.bmm.default, aten.addmm.default):
            *bias, left, right = args
            if self._is_in_pool(right):
                return sum(bias, _pick_columns(left, right))
            if self._is_in_pool(left):
                return sum(bias, _pick_columns(right.mT, left.mT).mT.contiguous())
        return func(*args, **kwargs or {})

    def _is_in_pool(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self._pool.untyped_storage()


def _pick_columns(x: Tensor, weight: Tensor) -> Tensor:
    """Stands in for `x @ weight`. Each expert of a stack starts elsewhere in the pool, and so picks other columns."""
    columns, signs = _columns_and_signs(*weight.shape[-2:])
    return x[..., (columns + weight.storage_offset()) % x.shape[-1]] * signs


@cache
def _columns_and_signs(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(inputs)
    return torch.randint(inputs, (outputs,), generator=generator), torch.randn(outputs, generator=generator).tanh()
