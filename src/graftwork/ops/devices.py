"""The kernels that a runtime names."""

from functools import cache
from importlib.util import find_spec

from graftwork.ops.cpu.kernels import CpuKernels
from graftwork.ops.kernels import PLAIN, Kernels
from graftwork.ops.runtime import Runtime

_CPU = CpuKernels()


def kernels_of(runtime: Runtime) -> Kernels:
    if not runtime.compiled:
        return PLAIN
    if runtime.compiled_on_cpu:
        return _CPU
    return _on_cuda() if find_spec("triton") else PLAIN  # without it, this is a plan for another machine


@cache
def _on_cuda() -> Kernels:
    from graftwork.ops.cuda.checked import Checked
    from graftwork.ops.cuda.kernels import CudaKernels

    return Checked(CudaKernels())
