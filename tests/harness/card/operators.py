"""Gives the card every ATen operator that has a CPU kernel. The others are composites of these."""

from functools import cache, partial

import torch
from torch import Tensor

from harness.card import log, stream
from harness.card.memory import CPU_KERNEL, HOST, card_view, host_view, is_on_card, pin

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")

# Their result, or its size, depends on values that the host must read.
_READS_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READS_VALUES |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXES = {"index", "_index_put_impl_"}
_ALLOCATES = {"empty", "empty_strided"}
_last_number = None  # the address of the latest tensor that PyTorch made of a Python number


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    special = {"aten::copy_": _copy, "aten::_to_copy": _to_copy}
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if name in special or name == "aten::_grouped_mm" or has_kernel(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            moves_no_data = op.is_view or packet == "set_"
            kernel = partial(op.redispatch, CPU_KERNEL) if moves_no_data else partial(_run, op)
            _LIBRARY.impl(op, special.get(name, kernel), "PrivateUse1")


def _run(op, *args, **kwargs):
    global _last_number
    name, originals, from_host = op._opname, {}, []

    def to_host(value):
        if isinstance(value, Tensor):
            view = value if value.is_cpu else host_view(value)
            originals[id(view)] = value
            if value.is_cpu:
                from_host.append(value)
            return view
        if isinstance(value, list | tuple):
            return [to_host(item) for item in value]
        return HOST if isinstance(value, torch.device) else value

    def to_card(value):
        if not isinstance(value, Tensor):
            return type(value)(map(to_card, value)) if isinstance(value, list | tuple) else value
        original = originals.get(id(value))
        if original is None:
            return card_view(value)
        return original if original.shape == value.shape else card_view(value, original)  # an `out` was resized

    host_args, host_kwargs = to_host(args), {key: to_host(value) for key, value in kwargs.items()}
    stream.note_use(_tensors([*host_args, *host_kwargs.values()]))
    if name in _INDEXES and is_on_card(args[0]):
        _check_indexing(name, from_host, *args[1:3])
    elif from_host and (any(tensor.ndim for tensor in from_host) or any(t.is_cpu for t in _written(op, args, kwargs))):
        log.note_fault(f"{name} mixes devices")  # CUDA takes a host tensor only as a scalar input
    if name in _READS_VALUES or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        stream.wait(name)
    if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:  # CUDA then loops over offsets that it has read
        stream.wait(log.FP32_GROUPED_MM)
    if name == "fill_" and not args[0].ndim and op is aten.fill_.Scalar:
        _last_number = args[0].data_ptr()

    # A Python number that stood for a tensor arrives as a number again, which only another overload may take.
    has_number = any(isinstance(args[index], int | float) for index in _tensor_positions(op) if index < len(args))
    call = partial(op.overloadpacket if has_number else op, *host_args, **host_kwargs)
    if stream.capturing and name not in _ALLOCATES:
        return to_card(_capture(call, _written(op, host_args, host_kwargs)))
    return to_card(call())


def _capture(call, written):
    """A replay writes each result into the memory that it had during the capture."""
    first = []

    def kernel():
        result = call()
        if not first:
            first.append(result)
            return
        for kept, fresh in zip(_tensors(first[0]), _tensors(result), strict=True):
            if kept is not fresh:
                kept.copy_(fresh)

    stream.submit(kernel, written)
    return first[0]


def _check_indexing(name, from_host, indices, values=None):
    if values is not None and values.is_cpu and values.ndim:
        log.note_fault(f"{name} mixes devices")
    # On CUDA, `x[indices] = 0` makes the number a host tensor, and copies it unless a single mask selects the places.
    is_number = values is not None and not values.ndim and values.data_ptr() == _last_number
    masks = [index.dtype == torch.bool for index in indices if index is not None]
    if masks == [True] and is_number and not from_host:
        return
    if from_host or is_number:
        stream.wait(f"{name} with indices or a value from the host")
    elif any(masks):
        stream.wait(f"{name} with a mask")


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if target.is_cpu:
        stream.download(target.detach(), host_view(source), non_blocking)
    elif source.is_cpu:
        stream.upload(host_view(target), source.detach(), non_blocking)
    else:
        view = host_view(target)
        stream.submit(partial(view.copy_, host_view(source)), [view])
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """As on CUDA, a non-blocking copy to the host gets pinned memory."""
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if target.is_meta:
        return target
    return _copy(pin(target) if non_blocking and target.is_cpu else target, source, non_blocking)


@cache
def _tensor_positions(op):
    return [index for index, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


def _written(op, args, kwargs):
    arguments = op._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return _tensors([values.get(argument.name) for argument in arguments if argument.is_write])


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
