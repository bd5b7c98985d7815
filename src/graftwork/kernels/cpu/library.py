"""Builds the C++ sources into a shared library, once per instruction set and source version, and loads it."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from graftwork.files import cache_folder

SOURCE = Path(__file__).with_name("source")
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-fPIC")
# Keyed by PyTorch's CPU capability, which ATEN_CPU_CAPABILITY can lower. There is no -march=native, so that different
# machines can share one cache folder.
_INSTRUCTIONS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


class BuildError(Exception):
    pass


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
    capability = torch.backends.cpu.get_cpu_capability()
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *_INSTRUCTIONS.get(capability, ())]
    if capability == "AVX512" and (flags := _bfloat16_flags()):
        with suppress(BuildError):  # an older compiler does not know these instructions
            return _build_and_load(command + flags)
    return _build_and_load(command)


def _build_and_load(command: list[str]) -> ctypes.CDLL:
    digest = hashlib.sha256(repr([command, os.uname().machine]).encode())
    for path in sorted(SOURCE.iterdir()):
        digest.update(path.read_bytes())
    name = f"kernels-{digest.hexdigest()[:20]}.so"
    try:
        return _load(cache_folder() / name, command)
    except OSError:  # the cache folder is read-only, or is mounted noexec
        with tempfile.TemporaryDirectory() as scratch:
            return _load(Path(scratch, name), command)


def _bfloat16_flags() -> list[str]:
    if not torch.cpu._is_avx512_bf16_supported():
        return []
    has_amx = torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()  # Linux must allow a process to use AMX
    return ["-mavx512bf16", *(["-mamx-tile", "-mamx-bf16"] if has_amx else [])]


def _load(path: Path, command: list[str]) -> ctypes.CDLL:
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # several ranks may try to build at once
            if not _is_intact(path):
                _compile(path, command)
    loaded = ctypes.CDLL(str(path))
    loaded.run_program.argtypes, loaded.run_program.restype = [ctypes.c_char_p, *[ctypes.c_int64] * 4], None
    return loaded


def _is_intact(path: Path) -> bool:
    """Check the hash that is appended to the library, since loading a truncated one would crash the process."""
    content = path.read_bytes() if path.exists() else b""
    return content[-32:] == hashlib.sha256(content[:-32]).digest()


def _compile(path: Path, command: list[str]) -> None:
    partial, sources = path.with_suffix(".partial"), sorted(SOURCE.glob("*.cpp"))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(scratch, f"{source.stem}.o") for source in sources]
        list(pool.map(lambda source, target: _run_compiler(command, "-c", source, "-o", target), sources, objects))
        _run_compiler(command, "-shared", *objects, "-o", partial)
    content = partial.read_bytes()
    partial.write_bytes(content + hashlib.sha256(content).digest())
    partial.replace(path)


def _run_compiler(command: list[str], *arguments: str | Path) -> None:
    try:
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
    except OSError:
        raise BuildError(f"there is no C++ compiler ({command[0]})") from None
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), f"exit code {done.returncode}")
        raise BuildError(f"{command[0]} failed: {reason.strip()}")
