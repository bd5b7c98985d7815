"""A second device, "card", which runs graftwork's CUDA branches on a CPU and holds them to CUDA's rules.

    card.run(function, *args)   calls a module-level function in the process that has the device

There, `device=auto` and `device=cuda` pick the card, and `device=cpu` still picks the CPU. The device cannot be
removed from a process, so one subprocess serves all the tests of a session.

    log         The waits and the faults so far, and the budgets that tests hold them to.
    memory      Tensors on the card, which are host memory under another device's name.
    operators   Runs each ATen operator with its CPU kernel, and notes what CUDA would refuse or wait for.
    stream      Copies in flight, a stream for uploads, events, and CUDA graphs.
    kernels     Triton launches, in Triton's interpreter.
    device      Importing it registers all of these with PyTorch, and points graftwork at the card.
    workloads   Trains, samples, saves and serves on the card, and compares with the CPU.

It cannot show a race with a Triton kernel, a fault of a compiled kernel, the rounding inside a bf16 Triton kernel, or a
collective. An exception inside a backward pass ends the subprocess, so faults are logged and raised afterwards.
"""

import inspect
import runpy
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing import get_context


def run(function, *args, **kwargs):
    """Returns the function's result. Fails if it mixed devices, or if graftwork warned that it fell back."""
    try:
        return _subprocess().submit(_call, inspect.getfile(function), function.__name__, args, kwargs).result()
    except BrokenProcessPool:
        _subprocess.cache_clear()
        raise


@cache
def _subprocess():
    return ProcessPoolExecutor(1, get_context("spawn"))


@cache
def _module(path):
    """pytest imports test files under names that another process could not import."""
    return runpy.run_path(path)


def _call(path, name, args, kwargs):
    from harness.card import device, log  # noqa: F401

    with log.no_faults():
        return _module(path)[name](*args, **kwargs)
