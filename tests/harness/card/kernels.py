"""Runs a Triton kernel on the card's memory, in Triton's interpreter. As on CUDA, a launch is no wait."""

import torch
from torch import Tensor
from triton.runtime.interpreter import GridExecutor

from harness import fast_interpreter  # noqa: F401
from harness.card import log, stream
from harness.card.memory import host_view, is_on_card

_interpret = GridExecutor.__call__


def register():
    GridExecutor.__call__ = _launch


def _launch(executor, *args, **kwargs):
    name, views = executor.fn.__name__, []

    def to_host(value):
        if is_on_card(value):
            views.append(host_view(value))
            return views[-1]
        if isinstance(value, Tensor):
            log.note_fault(f"the Triton kernel {name} mixes devices")
        return value

    log.launches[name] += 1
    host_args, host_kwargs = _map(to_host, args, kwargs)
    dense_views = [view for view in views if 0 not in view.stride()]  # an expanded one cannot be an output
    stream.submit(lambda: _interpret_in_fp32(executor, host_args, host_kwargs), dense_views)


def _interpret_in_fp32(executor, args, kwargs):
    """The interpreter computes wrongly in bf16, so it gets an fp32 copy of each bf16 storage, which is rounded back."""
    copies = {}

    def widen(value):
        if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in copies:
            whole = value.new_empty(0).set_(storage)
            copies[storage.data_ptr()] = whole, (before := whole.float()).clone(), before
        return copies[storage.data_ptr()][1].as_strided(value.shape, value.stride(), value.storage_offset())

    args, kwargs = _map(widen, args, kwargs)
    _interpret(executor, *args, **kwargs)
    for whole, widened, before in copies.values():  # only what the kernel wrote, since an upload may have the rest
        is_written = widened.view(torch.int32) != before.view(torch.int32)
        whole[is_written] = widened[is_written].bfloat16()


def _map(function, args, kwargs):
    def apply(value):
        return tuple(map(apply, value)) if type(value) is tuple else function(value)

    return apply(tuple(args)), {key: apply(value) for key, value in kwargs.items()}
