"""Builds the C++ sources into a shared library, once per instruction set and source version, and calls it."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from graftwork.files import cache_folder

SOURCE = Path(__file__).with_name("source")
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
# Keyed by PyTorch's CPU capability, which ATEN_CPU_CAPABILITY can lower. There is no -march=native, so that different
# machines can share one cache folder.
_INSTRUCTIONS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "f": ctypes.c_double}
_SIGNATURES = {  # each function also takes the number of threads, as its last argument
    "matmuls": "pn",
    "lora_gradients": "pn",
    "multi_lora": "pnppppnnn",
    "attention": "p",
    "rms_norm": "ppppnnf",
    "rms_norm_backward": "pppppnn",
    "apply_rotary": "ppppnnnf",
    "swiglu": "ppnppnn",
    "swiglu_backward": "ppnpppppnn",
    "target_logprobs": "pppnnn",
}


class BuildError(Exception):
    pass


def call(name: str, *arguments: Any) -> None:
    """Call a C++ kernel. Tensors are passed as raw pointers, so the caller must check shapes, dtypes and strides."""
    if isinstance(arguments[0], torch.Tensor) and arguments[0].is_meta:  # a pass that only measures memory
        return
    addresses = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
    getattr(library(), name)(*addresses, torch.get_num_threads())


@cache
def build_error() -> str | None:
    """Build and load the library. Return the reason if that fails."""
    try:
        library()
    except (BuildError, OSError) as error:
        return str(error)
    except ValueError as error:
        return f"CXX cannot be read ({error})"
    return None


@cache
def library() -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    command += _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())
    digest = hashlib.sha256(repr([command, os.uname().machine]).encode())
    for path in sorted(SOURCE.iterdir()):
        digest.update(path.read_bytes())
    name = f"kernels-{digest.hexdigest()[:20]}.so"
    try:
        return _load(cache_folder() / name, command)
    except OSError:  # the cache folder is read-only, or is mounted noexec
        with tempfile.TemporaryDirectory() as scratch:
            return _load(Path(scratch, name), command)


def _load(path: Path, command: list[str]) -> ctypes.CDLL:
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # several ranks may try to build at once
            if not _is_intact(path):
                _compile(path, command)
    loaded = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in f"{signature}n"], None
    return loaded


def _is_intact(path: Path) -> bool:
    """Check the hash that is appended to the library, since loading a truncated one would crash the process."""
    content = path.read_bytes() if path.exists() else b""
    return content[-32:] == hashlib.sha256(content[:-32]).digest()


def _compile(path: Path, command: list[str]) -> None:
    partial = path.with_suffix(".partial")
    try:
        done = subprocess.run(
            [*command, *sorted(SOURCE.glob("*.cpp")), "-o", partial], capture_output=True, text=True, errors="replace"
        )
    except OSError:
        raise BuildError(f"there is no C++ compiler ({command[0]})") from None
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), f"exit code {done.returncode}")
        raise BuildError(f"{command[0]} failed: {reason.strip()}")
    content = partial.read_bytes()
    partial.write_bytes(content + hashlib.sha256(content).digest())
    partial.replace(path)
