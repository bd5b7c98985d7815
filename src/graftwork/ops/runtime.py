"""The one place that picks the device, the compute type and the kernels."""

from dataclasses import dataclass
from typing import Literal

import torch

from graftwork.config.settings import Settings
from graftwork.errors import UserError

GroupedKernel = Literal["torch_mm", "loop"]
ExpertKernel = Literal["torch_mm", "loop", "streamed"]


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    experts: ExpertKernel

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_runtime(settings: Settings) -> Runtime:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but PyTorch sees no CUDA device. Install a CUDA build, or set device=cpu.")
    on_cuda = settings.device != "cpu" and torch.cuda.is_available()
    bfloat16 = _has_fast_bfloat16(on_cuda) if settings.dtype == "auto" else settings.dtype == "bfloat16"
    experts = settings.moe.experts
    if experts == "auto":
        experts = "torch_mm" if on_cuda else "streamed"
    return Runtime(torch.device("cuda" if on_cuda else "cpu"), torch.bfloat16 if bfloat16 else torch.float32, experts)


def _has_fast_bfloat16(on_cuda: bool) -> bool:
    """Emulated bf16 GEMM is several times slower than fp32, and far worse in the backward layout."""
    if on_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has it too
