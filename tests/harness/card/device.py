"""Importing this module adds the card to the process, for good. It describes itself as an H100."""

import os
import traceback
from functools import wraps
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from graftwork.kernels import runtime
from harness import flash_stand_in  # noqa: F401
from harness.card import kernels, memory, operators, stream

# A test may change these, to play another card.
properties = SimpleNamespace(name="Test card", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132)
allocator = SimpleNamespace(fraction=1.0)

_DESCRIPTION = {
    "get_device_properties": lambda device=None: properties,
    "get_device_name": lambda device=None: properties.name,
    "get_device_capability": lambda device=None: (properties.major, properties.minor),
    "is_bf16_supported": lambda including_emulation=True: including_emulation or properties.major >= 8,
    "mem_get_info": lambda device=None: (properties.total_memory, properties.total_memory),
    "get_per_process_memory_fraction": lambda device=None: allocator.fraction,
    "set_per_process_memory_fraction": lambda fraction, device=None: setattr(allocator, "fraction", fraction),
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda device=None: None,
    "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
}
# The card keeps no count of its allocations.
_DESCRIPTION |= dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda device=None: 0)


def _with_pinning(factory):
    @wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        return memory.pin(factory(*args, **kwargs)) if pin_memory else factory(*args, **kwargs)

    return make


def _printing_errors(function):
    """PyTorch aborts on an exception in a backward pass on this kind of device, and would not say what it was."""

    @wraps(function)
    def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except Exception:
            traceback.print_exc()
            raise

    return call


_setup_privateuseone_for_python_backend(memory.NAME)
operators.register()
kernels.register()
for name, value in (stream.CUDA_API | _DESCRIPTION).items():
    setattr(torch.get_device_module(memory.NAME), name, value)
# CUDA graphs have no interface that is common to all devices, so graftwork takes them from `torch.cuda`.
vars(torch.cuda).update(stream.CUDA_API)
vars(torch.accelerator).update({name: stream.CUDA_API[name] for name in ("synchronize", "current_stream")})
torch.Event = stream.Event

# A device that is written in Python cannot give PyTorch an allocator for pinned memory.
_device_constructors()  # remembers the originals, for `with torch.device(...)` to find
torch.empty, torch.zeros = _with_pinning(torch.empty), _with_pinning(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())
torch.Tensor.is_pinned = memory.is_pinned

BackwardCFunction.apply = _printing_errors(BackwardCFunction.apply)
torch.utils.checkpoint._enable_checkpoint_early_stop = False  # which ends a recomputation with an exception
torch.autograd.set_multithreading_enabled(False)  # so that a wait in a backward pass has its caller's stack
torch.set_num_threads(1)
runtime.GPU_TYPE = memory.NAME
