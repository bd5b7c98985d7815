"""Gives `tl.dot` in Triton's interpreter one property of a tensor core: every element of a tile is summed alike.

The interpreter calls BLAS, which on AVX2 adds in another order near a tile's edges.
"""

from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _dot(_builder, a, b, accumulator, *_options):
    left, right = (np.ascontiguousarray(operand.data, accumulator.data.dtype) for operand in (a, b))
    return TensorHandle(np.einsum("ik,kj->ij", left, right) + accumulator.data, accumulator.dtype.scalar)


def ordered_dot():
    return patch.object(InterpreterBuilder, "create_dot", _dot)
