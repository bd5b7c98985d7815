"""Shares host work out between ranks, and exchanges its results as arrays.

Unpickling an object from each of 256 ranks takes longer than packing a rank's own rows, so only errors are pickled.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from graftwork.distributed.collectives import RankGroup
from graftwork.errors import UserError


def gather_table(group: RankGroup, count: int, describe: Callable[[range], NDArray[Any]]) -> NDArray[Any]:
    """Gives every rank `describe(range(count))`, though each calls it only for its own stretch of those numbers.

    `describe` returns any number of rows. Of the UserErrors that it raises, the first is raised on every rank.
    """
    if group.size == 1:
        return describe(range(count))
    try:
        own, error = describe(group.shard_range(count)), None
    except UserError as raised:
        own, error = np.empty(0), raised
    lengths = _all_gather(group, np.array([-1 if error else len(own)]))[:, 0]
    if lengths.min() < 0:
        raise next(filter(None, group.all_gather_object(error)))
    padded = np.zeros((max(lengths.max(), 1), *own.shape[1:]), own.dtype)
    padded[: len(own)] = own
    table = _all_gather(group, padded).reshape(-1, *own.shape[1:])
    if lengths.min() == len(padded):
        return table
    return table.compress((np.arange(len(padded)) < lengths[:, None]).ravel(), 0)


def gather_on_rank0(group: RankGroup, content: bytes) -> memoryview:
    """Joins the ranks' bytes in their order. The other ranks get none."""
    if group.size == 1:
        return memoryview(content)
    lengths, none = _all_gather(group, np.array([len(content)]))[:, 0].tolist(), [0] * group.size
    own = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
    return group.all_to_all(own, [len(content), *none[1:]], none if group.rank else lengths).numpy().data


def sum_over(group: RankGroup, *values: float) -> list[float]:
    """Each value's sum over the ranks, in float64, which counts exactly up to 2 ** 53."""
    return _all_reduce(group, values, dist.ReduceOp.SUM)


def max_over(group: RankGroup, *values: float) -> list[float]:
    return _all_reduce(group, values, dist.ReduceOp.MAX)


def _all_reduce(group: RankGroup, values: tuple[float, ...], operation: Any) -> list[float]:
    array = np.array(values, np.float64)
    if group.size > 1:
        dist.all_reduce(torch.from_numpy(array), operation, group.process_group)
    return array.tolist()


def _all_gather(group: RankGroup, own: NDArray[Any]) -> NDArray[Any]:
    """[ranks, *own.shape]. It is sent as bytes, since torch lacks some of NumPy's dtypes."""
    gathered = group.all_gather_rows(torch.from_numpy(own.reshape(-1).view(np.uint8)))
    return gathered.numpy().view(own.dtype).reshape(group.size, *own.shape)
