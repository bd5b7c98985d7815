"""Products with base weights on CUDA, with their probes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from graftwork.kernels import grouped_gemm
from graftwork.kernels.autograd import FrozenMatmul
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.cuda import triton_matmul
from graftwork.kernels.cuda.self_check import CheckedKernels, ProbeInputs
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.quantization import ExpertSlots, QuantCodec, QuantizedWeight, with_zero_points

# With more rows, a dense weight is dequantized once for cuBLAS, and not again for each tile of rows.
MAX_FUSED_ROWS = 256
_MAX_GROUPS = 1023  # of PyTorch's grouped kernel
_PROBE_HEIGHT = 256


class CudaMatmul(CheckedKernels):
    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        if isinstance(weight, QuantizedWeight) and self._fuses(x, weight):
            return triton_matmul.matmul(x, weight)
        return super().matmul(x, weight if isinstance(weight, Tensor) else self.dequantize(weight))

    def matmul_backward(self, dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        if isinstance(weight, QuantizedWeight) and self._fuses(dy, weight):
            return triton_matmul.matmul_backward(dy, weight)
        return super().matmul_backward(dy, weight if isinstance(weight, Tensor) else self.dequantize(weight))

    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        like = _empty(weight.values.device, weight.dtype)
        if weight.codec is None or not self.passes(probe_dequantize, like, *probe_sizes(weight)):
            return super().dequantize(weight)
        return triton_matmul.dequantize(weight)

    def grouped_linear(self, x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
        """Take the first of these that applies and passes its check: `grouped_mm`, Triton, a loop over the experts."""
        is_plain = isinstance(weight, Tensor)
        if routes.kernel == "loop" or (len(weight) == 1 if isinstance(weight, Tensor) else not suits_triton(weight)):
            return super().grouped_linear(x, weight, routes)
        sizes, trains = probe_sizes(weight), getattr(weight, "requires_grad", False)
        if is_plain and _suits_grouped_mm(x, weight.shape) and self.passes(probe_grouped_mm, x, *sizes[1:], trains):
            return _grouped_mm(x, weight, routes)
        tile_rows = triton_matmul.choose_tiling(len(x), weight).rows
        if self.passes(probe_grouped_matmul, x, *sizes, tile_rows, trains, has_slots(weight)):
            return triton_matmul.grouped_linear(x, weight, routes.ends)
        return super().grouped_linear(x, weight, replace(routes, kernel="loop"))

    def _fuses(self, x: Tensor, weight: QuantizedWeight) -> bool:
        if weight.codec is None or len(x) > MAX_FUSED_ROWS:
            return False
        tile_rows = triton_matmul.choose_tiling(len(x), weight).rows
        return self.passes(probe_quantized_matmul, x, *probe_sizes(weight), tile_rows)


def suits_triton(weight: QuantizedWeight) -> bool:
    return weight.codec is not None or has_slots(weight)


def has_slots(weight: Tensor | QuantizedWeight) -> bool:
    """Triton compiles another kernel for these, so they have checks of their own."""
    return isinstance(weight, QuantizedWeight) and weight.slots is not None


def _suits_grouped_mm(x: Tensor, shape: Sequence[int]) -> bool:
    """Its kernel takes rows of a multiple of 16 bytes."""
    experts, height, width = shape
    return experts <= _MAX_GROUPS and height % 8 == width % 8 == 0 and _has_grouped_kernel(x.device)


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    """On other GPUs than the H100's and B200's generations, `grouped_mm` waits for the row counts and loops."""
    if device.type in ("cpu", "meta"):
        return True
    return torch.get_device_module(device).get_device_capability(device)[0] in (9, 10)


def _grouped_mm(x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
    """`grouped_mm` may refuse an operand without rows. One expert's weight then stands for all of them."""
    if not len(x) and isinstance(weight, Tensor):
        weight = weight[:1]
    return grouped_gemm.grouped_linear(x, weight, routes)


@cache
def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, device=device, dtype=dtype)


def probe_sizes(weight: Tensor | QuantizedWeight) -> tuple[QuantCodec | None, int, range]:
    """A kernel is not compiled for a weight's height, so a probe keeps only its remainder, and needs little memory."""
    *_, height, width = weight.shape
    height = min(height, _PROBE_HEIGHT + height % _PROBE_HEIGHT)
    return (None, height, range(width)) if isinstance(weight, Tensor) else (weight.codec, height, weight.columns)


def probe_dequantize(
    kernels: Kernels, inputs: ProbeInputs, codec: QuantCodec, height: int, columns: range
) -> Sequence[Tensor]:
    return [kernels.dequantize(random_quantized(inputs, codec, (height,), columns))]


def probe_quantized_matmul(
    kernels: Kernels, inputs: ProbeInputs, codec: QuantCodec, height: int, columns: range, tile_rows: int
) -> Sequence[Tensor]:
    x, weight = inputs.normal(tile_rows - 3, len(columns)), random_quantized(inputs, codec, (height,), columns)
    return inputs.with_gradients(FrozenMatmul.apply(x, kernels.matmul, kernels.matmul_backward, weight), x)


def probe_grouped_matmul(
    kernels: Kernels,
    inputs: ProbeInputs,
    codec: QuantCodec | None,
    height: int,
    columns: range,
    tile_rows: int,
    trains: bool,
    in_slots: bool = False,
) -> Sequence[Tensor]:
    """One expert has no rows, and one has several tiles of them."""
    routes, x = inputs.routes(4 * tile_rows - 3, 1), inputs.normal(4 * tile_rows - 3, len(columns))
    weight = random_experts(inputs, codec, height, columns, in_slots)
    variables = [x, weight.requires_grad_()] if trains and isinstance(weight, Tensor) else [x]
    if kernels is TORCH_KERNELS:
        return inputs.with_gradients(kernels.grouped_linear(x, weight, routes), *variables)
    return inputs.with_gradients(triton_matmul.grouped_linear(x, weight, routes.ends), *variables)


def probe_grouped_mm(
    kernels: Kernels, inputs: ProbeInputs, height: int, columns: range, trains: bool
) -> Sequence[Tensor]:
    """The reference is the loop. The rows go to all experts, to three with small and with large tiles, and to none.

    An idle expert's weight gradient must be exactly zero, which it was not on a B200 (pytorch#172439). The first
    routing leaves other values in the memory that the later ones reuse.
    """
    weight, results = inputs.normal(4, height, len(columns)).requires_grad_(trains), list[Tensor]()
    every_expert = SortedRoutes.sort(inputs.integers(4, 40, 1), experts=4)
    for routes in (every_expert, inputs.routes(37, 1), inputs.routes(601, 1), inputs.routes(0, 1)):
        x = inputs.normal(len(routes.order), len(columns))
        y = _grouped_mm(x, weight, routes if kernels is TORCH_KERNELS else replace(routes, kernel="torch_mm"))
        results += inputs.with_gradients(y, x, weight) if trains else inputs.with_gradients(y, x)
        if trains:  # each expert is compared alone, with a copy so that the gradient's own memory is freed
            results += results.pop().clone().unbind()
    return results


def random_experts(
    inputs: ProbeInputs, codec: QuantCodec | None, height: int, columns: range, in_slots: bool
) -> Tensor | QuantizedWeight:
    """Return the frozen weights of four experts. With `in_slots`, they lie out of order among six.

    Their values are small, so that they do not hide an error in a LoRA update.
    """
    shape = 6 if in_slots else 4, height
    weight: Tensor | QuantizedWeight
    if codec:
        weight = random_quantized(inputs, codec, shape, columns)
    else:
        weight = inputs.normal(*shape, len(columns)).detach() / 16
    if not in_slots:
        return weight
    cache = QuantizedWeight(weight, weight.dtype, columns) if isinstance(weight, Tensor) else weight
    return replace(cache, slots=ExpertSlots(slots := [5, 0, 3, 1], torch.tensor(slots).to(inputs.device)))


def random_quantized(inputs: ProbeInputs, codec: QuantCodec, shape: Sequence[int], columns: range) -> QuantizedWeight:
    """Return a weight [*shape, len(columns)] in which every finite code occurs."""
    groups = len(codec.groups_covering(columns))
    codes, noise = inputs.integers(256, *shape, groups * codec.bytes_per_group), inputs.normal(*shape, groups).detach()
    if codec.name == "fp8":
        codes = codes.where(codes % 128 != 127, 0)
    scales = 122 + inputs.integers(4, *shape, groups) if codec.scale_dtype == torch.uint8 else noise / 256
    if codec.has_zero_points:
        zero_points = inputs.integers(2**codec.bits, *shape, groups).int() - 2 ** (codec.bits - 1)
        scales = with_zero_points(scales.bfloat16().float(), zero_points)
    return QuantizedWeight(codes.to(torch.uint8), noise.dtype, columns, codec, scales.to(codec.scale_dtype))
