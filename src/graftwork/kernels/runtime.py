"""The one place that picks the device, the compute dtype and the kernels."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

from graftwork.config.settings import Settings
from graftwork.distributed import hybridep
from graftwork.errors import UserError
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.bfloat16 import bfloat16_is_faster, bfloat16_is_right
from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.cpu.library import build_error

log = logging.getLogger(__name__)

ExpertKernel = Literal["torch_mm", "loop", "streamed"]
DispatcherName = Literal["all_to_all", "hybridep"]

GPU_TYPE = "cuda"  # PyTorch's device type for `device=cuda`. The tests put their second device here.

_CPU_KERNELS = CpuKernels()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    experts: ExpertKernel
    dispatcher: DispatcherName = "all_to_all"
    compiled: bool = False  # whether the C++ or Triton kernels are used
    batch_invariant: bool = False  # whether every sum must be taken in an order that no batch can change
    exports_float32: bool = False  # whether trained weights are exported in fp32, whatever `dtype` is

    @property
    def compiled_on_cpu(self) -> bool:
        return self.compiled and self.device.type == "cpu"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def export_dtype(self) -> torch.dtype:
        return torch.float32 if self.exports_float32 else self.dtype


def choose_runtime(settings: Settings, assume_gpu: bool = False) -> Runtime:
    """Resolve the `auto` settings. `assume_gpu` plans for a machine with a recent GPU and every optional kernel."""
    has_cuda = assume_gpu or torch.get_device_module(GPU_TYPE).is_available()
    if settings.device == "cuda" and not has_cuda:
        raise UserError("device=cuda, but PyTorch sees no CUDA device. Install a CUDA build, or set device=cpu.")
    on_cuda = settings.device != "cpu" and has_cuda
    # bf16 arithmetic, flash attention and grouped_mm all begin with Ampere (compute capability 8.0).
    is_old_gpu = on_cuda and not assume_gpu and not _gpu_has_bfloat16()
    if is_old_gpu:
        _explain_old_gpu(settings.dtype, settings.kernels, torch.get_device_module(GPU_TYPE).get_device_name())
    bfloat16 = settings.dtype == "bfloat16"
    if settings.dtype == "auto":
        bfloat16 = not is_old_gpu if on_cuda else assume_gpu or _cpu_prefers_bfloat16(settings)
    experts = settings.moe.experts
    if experts == "auto":
        experts = "loop" if is_old_gpu else "torch_mm" if on_cuda else "streamed"
    return Runtime(
        device=torch.device(GPU_TYPE if on_cuda else "cpu"),
        dtype=torch.bfloat16 if bfloat16 else torch.float32,
        experts=experts,
        dispatcher="hybridep" if hybridep.is_chosen(settings, on_cuda, bfloat16, assume_gpu) else "all_to_all",
        compiled=not is_old_gpu and _use_compiled(settings, on_cuda, bfloat16, assume_gpu),
        batch_invariant=settings.batch_invariant,
        exports_float32=settings.dtype == "auto" and not on_cuda,  # so that the processor does not decide what is kept
    )


def get_kernels(runtime: Runtime) -> Kernels:
    if not runtime.compiled:
        return TORCH_KERNELS
    if runtime.compiled_on_cpu:
        return _CPU_KERNELS
    return _cuda_kernels(runtime.batch_invariant)


@cache
def _cuda_kernels(batch_invariant: bool) -> Kernels:
    from graftwork.kernels.cuda.backend import CudaKernels
    from graftwork.kernels.cuda.invariant.backend import InvariantCudaKernels

    return InvariantCudaKernels() if batch_invariant else CudaKernels()


def _cpu_prefers_bfloat16(settings: Settings) -> bool:
    kernels = TORCH_KERNELS if settings.kernels == "torch" or build_error() else _CPU_KERNELS
    return bfloat16_is_faster(kernels) and bfloat16_is_right(kernels)


def _use_compiled(settings: Settings, on_cuda: bool, bfloat16: bool, assume_gpu: bool) -> bool:
    if settings.kernels == "torch":
        return False
    if on_cuda and not bfloat16:
        if settings.kernels == "compiled":
            raise UserError("kernels=compiled needs dtype=bfloat16 on CUDA.")
        return False
    if on_cuda:
        problem = None if assume_gpu or find_spec("triton") else "Triton is not installed"
    elif not (problem := build_error()) and bfloat16 and not bfloat16_is_right(_CPU_KERNELS):
        problem = "the compiled bfloat16 product gives wrong results on this processor"
    if problem and settings.kernels == "compiled":
        raise UserError(f"kernels=compiled, but {problem}. Fix that, or set kernels=torch.")
    if problem:
        log.warning("Running on PyTorch's kernels, which are slower: %s. kernels=torch silences this.", problem)
    return not problem


def _gpu_has_bfloat16() -> bool:
    return torch.get_device_module(GPU_TYPE).is_bf16_supported(including_emulation=False)


@cache  # so that it warns once
def _explain_old_gpu(dtype: str, kernels: str, name: str) -> None:
    if kernels == "compiled":
        raise UserError(
            f"kernels=compiled needs a GPU with bfloat16 (Ampere or later), and {name} has none. Set kernels=auto."
        )
    if dtype == "auto":
        log.warning(
            "%s has no bfloat16, so the model runs in float32, which takes twice the memory. quantize=nf4 shrinks the "
            "weights, and dtype=float32 silences this.",
            name,
        )
    if dtype == "bfloat16":
        log.warning(
            "%s has no bfloat16, so dtype=bfloat16 is emulated, without flash attention or the Triton kernels. "
            "dtype=float32 is faster if the model fits.",
            name,
        )
