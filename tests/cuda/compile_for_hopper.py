"""Compiles every Triton kernel for sm_90, in bf16 and at the sizes of real models. It needs no GPU.

The sizes are the `HOPPER_CASES` of the tests beside this file. They run on a file's `BACKEND`, if it has one.
Name some of those files to compile only their cases.
"""

import re
import runpy
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from graftwork.kernels.cuda import self_check
from graftwork.kernels.cuda.backend import CudaKernels

SHARED_BYTES = 227 * 1024  # the shared memory that one Triton program may use
POINTERS = {
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.bool: "*u1",
    torch.float16: "*fp16",
    torch.float64: "*fp64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int16: "*i16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
}
compiled_kernels = set()


def compile_instead(kernel, *arguments, grid, warmup, **named):
    """Specialize the kernel as a real launch would: None becomes a constant, and multiples of 16 are marked so."""
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value, is_specialized = values[parameter.name], not parameter.do_not_specialize
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = POINTERS[value.dtype] if is_tensor else "i32" if type(value) is int else "fp32"
        if is_specialized and not isinstance(value, float) and (value.data_ptr() if is_tensor else value) % 16 == 0:
            hints[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, hints)
    options = {name: value for name, value in named.items() if name not in kernel.arg_names}
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES
    print(kernel.__name__, compiled.metadata.shared)
    compiled_kernels.add(kernel.__name__)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for test_file in sys.argv[1:] or sorted(Path(__file__).parent.glob("test_*.py")):
        tests = runpy.run_path(str(test_file))
        for probe, *sizes in tests.get("HOPPER_CASES", ()):
            inputs = self_check.ProbeInputs(torch.device("cpu"), torch.bfloat16, upcast=False)
            probe(tests.get("BACKEND", CudaKernels)(self_check=False), inputs, *sizes)
    sources = "".join(path.read_text() for path in Path(self_check.__file__).parent.rglob("*.py"))
    if not sys.argv[1:] and (missed := set(re.findall(r"launch\(\s*(_\w+_kernel)", sources)) - compiled_kernels):
        sys.exit(f"No case launches {sorted(missed)}.")
