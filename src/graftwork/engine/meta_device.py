"""Lets the real forward and backward passes run on the meta device, whose tensors have shapes but no data."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graftwork.distributed.collectives import all_gather_single, reduce_scatter_single

CONTEXT_GROUP = "cp"  # stands for the process group of the context-parallel ranks, to tell their traffic apart
_MAX_REAL_ARANGE = 4096  # more than any model has experts
_META = torch.device("meta")
_RESULT_LAYOUTS: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
aten = torch.ops.aten


def run_cached(func: Any, args: Any, kwargs: dict[str, Any], real_indices: bool) -> Any:
    """Most of PyTorch's meta kernels are slow Python, so the shapes of their results are remembered."""
    if func.is_view:
        return func(*args, **kwargs)
    key = func, real_indices, _signature([*args, *kwargs.items()])
    if known := _RESULT_LAYOUTS.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device=_META)
    result = _run_on_meta(func, args, kwargs, real_indices)
    if isinstance(result, Tensor) and result.is_meta and not func._schema.is_mutable:
        inputs = [arg.untyped_storage() for arg in args if isinstance(arg, Tensor)]
        if result.untyped_storage() not in inputs:
            _RESULT_LAYOUTS[key] = result.shape, result.stride(), result.dtype
    return result


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _run_on_meta(func: Any, args: Any, kwargs: dict[str, Any], real_indices: bool) -> Any:
    """Where the host reads the experts' token counts, indices need values, and the caller asks for `real_indices`.

    `topk` then returns real indices that load the experts evenly, and a short `arange` is real too. A result is real
    if all its inputs are.
    """
    if real_indices and func.overloadpacket is aten.arange and max(args) <= _MAX_REAL_ARANGE:
        return func(*args, **kwargs | {"device": torch.device("cpu")})
    on_meta = [leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if any(on_meta) and func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags:
        if isinstance(args[0], list):  # a foreach operation
            return None
        return args[0] if args[0].is_meta else args[0].zero_()  # an unknown index must still be in range
    if any(on_meta) and not all(on_meta):
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(_META), (args, kwargs))
    if func is aten._local_scalar_dense.default and args[0].is_meta:  # transformers' code asks if it may skip a mask
        return args[0].new_zeros((), device="cpu").item()
    if func is aten._grouped_mm.default:  # its meta kernel takes bf16 alone
        left, right, offsets = args[:3]
        return left.new_empty(*(offsets.shape if right.ndim == 2 else ()), len(left), right.shape[-1])
    result = func(*args, **kwargs)
    if real_indices and func is aten.topk.default:
        values, choices = result[0], args[0].shape[args[2] if len(args) > 2 else -1]
        return values, torch.arange(values.numel(), device="cpu").view(values.shape) % choices
    return result


class DeviceEmulation(TorchFunctionMode):
    """Makes meta tensors take the branches of the run's device, and counts collectives instead of running them."""

    def __init__(self, device: torch.device, on_collective: Callable[[str, int], None]) -> None:
        self._is_cuda, self._on_collective = device.type != "cpu", on_collective

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is dist.all_reduce:
            self._on_collective("all_reduced", args[0].nbytes)
            return None
        if func in (all_gather_single, reduce_scatter_single):
            return self._gather_or_scatter(args[0], args[1], kwargs["group"])
        if func is dist.all_to_all_single and kwargs["group"] == CONTEXT_GROUP:  # the first rank keeps the first part
            self._on_collective("context", args[1][kwargs["input_split_sizes"][0] :].nbytes)
            return None
        if func is dist.all_to_all_single:  # under even routing, a rank receives as much as it sends
            self._on_collective("all_to_all", args[1].nbytes)
            return args[0].copy_(args[1])
        if func is F.scaled_dot_product_attention:  # every device's fused kernel saves the same tensors
            q, k, v, mask = (*args, (kwargs or {}).get("attn_mask"))[:4]
            if args[0].shape[-1] == args[2].shape[-1]:  # or else no fused kernel takes them
                mask = None if mask is None else mask.detach().to(args[0].dtype)
                return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return self._is_cuda
        if func == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return not self._is_cuda
        return func(*args, **kwargs or {})

    def _gather_or_scatter(self, output: Tensor, given: Tensor, group: object) -> None:
        if group == CONTEXT_GROUP:
            self._on_collective("context", abs(output.nbytes - given.nbytes))
        else:  # either is half of an all-reduce
            self._on_collective("all_reduced", max(output.nbytes, given.nbytes) // 2)
        if not output.is_meta:  # the experts' real indices, which every rank is taken to have chosen alike
            output.view(-1, *given.shape).copy_(given)
