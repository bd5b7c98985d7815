"""Calls the C++ kernels. A call is encoded as bytes, and is run at once or as part of a recorded program."""

import ctypes
import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from graftwork.kernels.cpu.library import library

Field = Tensor | int | float | None  # 8 bytes of a job: an address, an int64, a double, or a null pointer

_CALL = struct.Struct("2q")  # KernelCall in program.cpp
_VALUE_BYTES = {torch.float32: 4, torch.bfloat16: 2}

# While a pass is being recorded, this is given every call.
listener: ContextVar[Callable[[bytes], None] | None] = ContextVar("listener", default=None)


def values(tensor: Tensor | None) -> tuple[Field, int]:
    """Return the fields of Values in values.h."""
    return (None, 0) if tensor is None else (tensor, _VALUE_BYTES[tensor.dtype])


def call(kernel: str, *fields: Field) -> None:
    """Run a kernel on the job with these fields. The caller must check its tensors' shapes, dtypes and strides."""
    if isinstance(fields[0], Tensor) and fields[0].is_meta:  # a pass that only measures memory
        return
    layout = "".join(["d" if type(field) is float else "q" for field in fields])
    numbers = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    call_packed(kernel, struct.pack(layout, *numbers))


def call_packed(kernel: str, job: bytes) -> None:
    program = _CALL.pack(_address_of(kernel), len(job)) + job
    if record := listener.get():
        record(program)
    run_program(program)


def run_program(program: bytes, real_rows: int = 0, padded_rows: int = 0) -> None:
    """If the batch is padded with repeats of its first row, the costly kernels copy that row's results."""
    library().run_program(program, len(program), torch.get_num_threads(), real_rows, padded_rows)


@cache
def _address_of(kernel: str) -> int:
    return ctypes.cast(getattr(library(), kernel), ctypes.c_void_p).value or 0
