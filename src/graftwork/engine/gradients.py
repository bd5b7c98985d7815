"""All-reduces gradients over the ranks. Losses are sums over tokens, so every reduction is a sum and not a mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor

from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.sharding import ShardedStateDict, ShardedTensor, ShardSpec

_BUCKET_ELEMENTS = 2**24


@contextmanager
def reduce_gradients(parameters: ShardedStateDict) -> Iterator[None]:
    """All-reduces the gradients computed in the block. Earlier ones are already reduced, and are added back after."""
    local = list(parameters.local.values()) if parameters.world.size > 1 else []
    accumulated = [tensor.grad for tensor, _ in local]
    for tensor, _ in local:
        tensor.grad = None
    yield
    _all_reduce_grads(local, lambda shard: shard.tp_group)
    _all_reduce_grads(local, lambda shard: shard.dp_group)
    _all_reduce_grads(local, lambda shard: shard.pp_group)
    for (tensor, _), grad in zip(local, accumulated, strict=True):
        if grad is not None and tensor.grad is not None:
            tensor.grad += grad


def gradient_norm(parameters: ShardedStateDict) -> Tensor:
    """The global L2 norm, on the host. Replicated elements count once."""
    owned = (tensor.grad for name, (tensor, _) in parameters.local.items() if name in parameters.owned)
    gradients = [grad for grad in owned if grad is not None and grad.numel()]
    by_device = [grad for grad in gradients if grad.is_cpu], [grad for grad in gradients if not grad.is_cpu]
    norms = [torch.linalg.vector_norm(torch.stack(torch._foreach_norm(part))).cpu() for part in by_device if part]
    norm = reduce(torch.hypot, norms, torch.zeros(()))  # of two, if some adapters wait on the host
    if parameters.world.size == 1:
        return norm
    return parameters.world.all_reduce(norm.double().square()).sqrt().float()


def _all_reduce_grads(parameters: list[ShardedTensor], group_of: Callable[[ShardSpec], RankGroup]) -> None:
    by_group: dict[tuple[RankGroup, torch.device], list[Tensor]] = {}
    for tensor, shard in parameters:
        if group_of(shard).size > 1:
            if tensor.grad is None:  # a wrapped model may not have called its module, as for an expert without tokens
                tensor.grad = torch.zeros_like(tensor)
            by_group.setdefault((group_of(shard), tensor.device), []).append(tensor.grad)
    for (group, _), gradients in by_group.items():
        for bucket in _buckets(gradients):
            flat = group.all_reduce(torch.cat([grad.flatten() for grad in bucket]))
            totals = flat.split([grad.numel() for grad in bucket])
            torch._foreach_copy_(bucket, [total.view_as(grad) for grad, total in zip(bucket, totals, strict=True)])


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.numel()
        if size >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
