"""Records a function's kernel calls, which can then be replayed without running Python, as a CUDA graph is.

Consecutive C++ calls become one program, for which the threads stay awake. A PyTorch operation between them is
replayed by calling it again. Both write to fixed addresses, so every tensor that the function makes comes from a pool.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graftwork.kernels.cpu.program import listener, run_program
from graftwork.kernels.cuda.graphs import GraphFunction

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}


@dataclass
class BatchPadding:
    """Of the batch that is replayed next. Its rows from `real_rows` on repeat the first, and are not computed again."""

    real_rows: int = 0
    padded_rows: int = 0


class CpuGraphRecorder:
    """All graphs of one recorder share a memory pool, so a replay's outputs are valid only until the next replay."""

    def __init__(self, padding: BatchPadding) -> None:
        self._padding, self._pool = padding, _MemoryPool()

    def warm_up(self, run: GraphFunction) -> Sequence[Tensor]:
        """Runs it plainly, so that whatever it caches on first use lies outside the pool."""
        return run()

    def capture(self, run: GraphFunction) -> GraphFunction:
        """Returns a function that replays `run`. Reading a tensor's value on the host raises a RuntimeError."""
        recording = _Recording(self._pool)
        token = listener.set(recording.add_call)
        try:
            with recording:
                results = run()
        finally:
            listener.reset(token)
        steps = [b"".join(step) if isinstance(step, list) else step for step in recording.steps]
        return _CpuGraph(steps, results, self._padding, (self._pool, recording.constants))


@dataclass
class _CpuGraph:
    steps: list[bytes | Callable[[], object]]  # C++ programs, and PyTorch's operations
    results: Sequence[Tensor]
    padding: BatchPadding
    memory: object  # which the programs' addresses point into

    def __call__(self) -> Sequence[Tensor]:
        for step in self.steps:
            run_program(step, self.padding.real_rows, self.padding.padded_rows) if isinstance(step, bytes) else step()
        return self.results


class _MemoryPool:
    """Lends blocks to tensors. A block is lent again once its tensor is gone, so all layers use the same few."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by size

    def empty_like(self, tensor: Tensor) -> Tensor:
        size = max(64, 1 << (tensor.untyped_storage().nbytes() - 1).bit_length())
        block = self._free[size].pop() if self._free[size] else torch.empty(size, dtype=torch.uint8).numpy()
        self._blocks[block.ctypes.data] = block
        loan = block[:]  # the tensor's storage holds the only reference to this
        weakref.finalize(loan, self._free[size].append, block)
        return _view_like(loan, tensor)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping it from being lent again."""
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else _view_like(block, tensor)


def _view_like(block: np.ndarray, tensor: Tensor) -> Tensor:
    return torch.from_numpy(block).view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Recording(TorchDispatchMode):
    def __init__(self, pool: _MemoryPool) -> None:
        super().__init__()
        self._pool = pool
        self.steps: list[list[bytes] | Callable[[], object]] = []
        self.constants: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against that would import the compiler, which takes seconds."""
        return False

    def add_call(self, call: bytes) -> None:
        if self.steps and isinstance(self.steps[-1], list):
            self.steps[-1].append(call)
        else:
            self.steps.append([call])

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operation(*args, **kwargs or {})
        if operation.overloadpacket in _ALLOCATIONS:
            return self._pool.empty_like(results)
        if operation.overloadpacket is _aten.lift_fresh:  # a tensor that was made from Python's or NumPy's numbers
            self.constants.append(results)
            return results
        outputs = tree_leaves(results)
        if _storages(args) and not all(isinstance(output, Tensor) for output in outputs):
            raise RuntimeError(f"{operation} reads a value on the host")
        is_mutable = operation._schema.is_mutable
        if not is_mutable and _storages(outputs) <= _storages(args):  # a view, or no tensor at all
            return results
        args, kwargs = tree_map_only(Tensor, self._pool.alias, (args, kwargs or {}))
        again = partial(operation, *args, **kwargs)
        if is_mutable:
            self.steps.append(again)
            return results
        pooled = tree_map_only(Tensor, lambda output: self._pool.empty_like(output).copy_(output), results)
        self.steps.append(partial(_copy_results, again, [self._pool.alias(output) for output in tree_leaves(pooled)]))
        return pooled


def _storages(values: Sequence[Any]) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, Tensor)}


def _copy_results(compute: Callable[[], Any], targets: list[Tensor]) -> None:
    results = compute()
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results, strict=True):
        target.copy_(result)
