"""A function for CPU ranks that run the CUDA kernels of projections and experts, in Triton's interpreter."""

import pytest

from graftwork.kernels.cuda.dense import CudaDense
from graftwork.kernels.cuda.experts import CudaMoe
from graftwork.models import base
from harness import fast_interpreter  # noqa: F401
from harness.engines import rank_engine


class FusedKernels(CudaDense, CudaMoe):
    pass


def fused_and_plain_gradients(_, batch, cases):
    """For each of the settings, the gradient that two calls accumulate on the fused kernels, and on the reference."""

    def gradient(settings):
        engine = rank_engine(settings)
        engine.forward_backward(batch[:1])  # with data replicas, one of them then has no example
        engine.optim_step(1.0)  # so that B is not zero
        for part in (batch[:1], batch[1:]):
            engine.forward_backward(part)
        return engine.gradients()

    expected = list(map(gradient, cases))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "get_kernels", lambda _: FusedKernels(self_check=False))
        return list(zip(map(gradient, cases), expected, strict=True))
