"""Products with base weights, which may be quantized. Shapes: E experts, N rows sorted by expert."""

from torch import Tensor

from graftwork.kernels import quantization
from graftwork.kernels.grouped_gemm import SortedRoutes, grouped_linear
from graftwork.kernels.quantization import QuantizedWeight


class MatmulKernels:
    def matmul(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        """Compute `x @ weight.T` outside autograd."""
        return quantization.matmul(x, weight)

    def matmul_backward(self, dy: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        """Compute `dy @ weight` outside autograd."""
        return quantization.matmul_backward(dy, weight)

    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        return weight.dequantize()

    def grouped_linear(self, x: Tensor, weight: Tensor | QuantizedWeight, routes: SortedRoutes) -> Tensor:
        """Multiply each row of x [N, in] by its expert's weight in [E, out, in]."""
        return grouped_linear(x, weight, routes)
