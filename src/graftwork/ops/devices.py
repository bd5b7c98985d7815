"""The kernels that a runtime names."""

from graftwork.ops.cpu.kernels import CpuKernels
from graftwork.ops.kernels import PLAIN, Kernels
from graftwork.ops.runtime import Runtime

_CPU = CpuKernels()


def kernels_of(runtime: Runtime) -> Kernels:
    return _CPU if runtime.compiled else PLAIN
