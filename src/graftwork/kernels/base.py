"""The interface through which layers call kernels."""

from graftwork.kernels.reference.attention import AttentionKernels
from graftwork.kernels.reference.dense import DenseKernels
from graftwork.kernels.reference.experts import MoeKernels
from graftwork.kernels.reference.sampling import SamplingKernels


class Kernels(AttentionKernels, DenseKernels, MoeKernels, SamplingKernels):
    """Every method here is plain PyTorch. A device backend overrides some of them, and is tested against these."""


TORCH_KERNELS = Kernels()
