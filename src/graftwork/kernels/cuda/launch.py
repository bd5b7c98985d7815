"""Launches Triton kernels. On the meta device nothing runs, and the launch is reported with what it would cost.

So `graftwork plan` and `benchmarks/roofline.py` follow the real CUDA code, even on a machine without Triton. A module
of kernels imports `jit` and `tl` from here, and has `from __future__ import annotations`.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING or find_spec("triton"):
    import triton.language as tl
    from triton import jit
else:
    tl = None

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit


__all__ = [
    "KernelCost",
    "aligned",
    "bytes_of",
    "cdiv",
    "jit",
    "launch",
    "meta_observers",
    "next_power_of_2",
    "report",
    "tl",
]


class KernelCost(NamedTuple):
    name: str
    nbytes: float  # read from and written to the device's memory
    flop: float  # on tensor cores
    launches: int = 1


meta_observers: list[Callable[[KernelCost], None]] = []


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, flop: float = 0, extra_bytes: float = 0, **options: Any
) -> None:
    """The first argument is a tensor. Each tensor is taken to be read or written once, which `extra_bytes` corrects."""
    if args[0].is_meta:
        report(KernelCost(kernel.__name__.strip("_").removesuffix("_kernel"), bytes_of(args) + extra_bytes, flop))
    else:
        kernel[grid](*args, **options)


def report(cost: KernelCost) -> None:
    for observer in meta_observers:
        observer(cost)


def bytes_of(values: Iterable[Any]) -> int:
    """An expanded tensor counts with the size of its storage."""
    return sum(min(value.nbytes, value.untyped_storage().nbytes()) for value in values if isinstance(value, Tensor))


def aligned(x: Tensor) -> Tensor:
    """Return x contiguous and at a multiple of 16 bytes.

    Triton compiles another kernel for other addresses, which spreads a sum over its threads in another way.
    """
    x = x.contiguous()
    return x.clone() if x.storage_offset() * x.itemsize % 16 else x


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
