"""The bindings of rowwise.cpp: sums and casts, RMSNorm and rotary embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.kernels.autograd import needs_gradient
from graftwork.kernels.cpu.program import call, values
from graftwork.kernels.rowwise import NormOperands


def _write_sum(out: Tensor, x: Tensor | None = None, update: Tensor | None = None, scale: float = 1.0) -> Tensor:
    rows = out.shape[0]
    call("add", *values(out), *values(x), *values(update), float(scale), rows, out.numel() // max(1, rows))
    return out


def zeros_like(x: Tensor) -> Tensor:
    """fp32 zeros. Unlike PyTorch's, this and `cast` do not interrupt a recorded program."""
    return _write_sum(x.new_empty(x.shape, dtype=torch.float32))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else _write_sum(x.new_empty(x.shape, dtype=dtype), x.contiguous())


def add(x: Tensor, update: Tensor, scale: float) -> Tensor:
    assert x.shape == update.shape
    return _CpuAdd.apply(x, update, scale) if needs_gradient(x, update) else _add_forward(x, update, scale)


def _add_forward(x: Tensor, update: Tensor, scale: float) -> Tensor:
    out = x.new_empty(x.shape, dtype=x.dtype if x.dtype == update.dtype else torch.float32)
    return _write_sum(out, x.contiguous(), update.contiguous(), scale)


class _CpuAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return _add_forward(x, update, scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, dy if ctx.scale == 1 else dy * ctx.scale, None


def normalize(x: Tensor, norm: NormOperands) -> Tensor:
    x, weight = x.contiguous(), norm.weight.contiguous()
    assert weight.shape == x.shape[-1:]
    constants = float(norm.eps), float(norm.zero_centered)  # the second is added to the weight
    return _CpuRmsNorm.apply(x, weight, constants) if needs_gradient(x, weight) else _rms_norm(x, weight, constants)[0]


def _rms_norm(x: Tensor, weight: Tensor, constants: tuple[float, float]) -> tuple[Tensor, Tensor]:
    y, inverse_rms = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
    sizes = inverse_rms.numel(), x.shape[-1]
    call("rms_norm", *values(x), *values(weight), *values(y), inverse_rms, *constants, *sizes, *values(None))
    return y, inverse_rms


class _CpuRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, constants: tuple[float, float]) -> Tensor:
        y, inverse_rms = _rms_norm(x, weight, constants)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.constants = constants
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        dy, dx, sizes = dy.contiguous(), torch.empty_like(x), (inverse_rms.numel(), x.shape[-1])
        inputs = *values(x), *values(weight), *values(dy), inverse_rms
        call("rms_norm_backward", *inputs, *ctx.constants, *sizes, *values(dx))
        d_weight = inverse_rms.flatten() @ (dy.float() * x).view(sizes) if ctx.needs_input_grad[1] else None
        return dx, d_weight, None


def cos_and_sin(angles: Tensor, magnitude: float, dtype: torch.dtype) -> list[Tensor]:
    assert angles.dtype == torch.float32
    cos, sin = (angles.new_empty(angles.shape, dtype=dtype) for _ in range(2))
    call("cos_and_sin", angles.contiguous(), float(magnitude), *values(cos), *values(sin), angles.numel())
    return [cos, sin]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    x = x.contiguous()
    tokens, heads, head_dim = x.shape
    assert cos.shape == sin.shape == (tokens, 1, head_dim // 2)
    y = torch.empty_like(x)
    call("apply_rotary", *values(x), *values(cos), *values(sin), *values(y), tokens, heads, head_dim // 2, direction)
    return y
