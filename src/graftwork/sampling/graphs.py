"""Decoding by replaying a recorded pass, which is a CUDA graph on a GPU and a list of kernel calls on a CPU.

There is one graph for each set of adapters, and each power of two in batch size and in length.
A graph holds the addresses of the weights, the KV cache and the recurrent states. An optimizer step moves none of them,
and an adapter's cast copies are refreshed in place when a request is added. So a graph lasts until the cache grows.

Shapes: B padded sequences, L padded length.
"""

import logging
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, ForwardBatch, KVCacheMetadata, LoraContext
from graftwork.kernels.cpu.graphs import BatchPadding, CpuGraphRecorder
from graftwork.kernels.cuda.graphs import CudaGraphRecorder, GraphFunction
from graftwork.layers.recurrent import PooledCacheMetadata
from graftwork.models.protocol import CausalLM
from graftwork.sampling.kv_cache import KVCache
from graftwork.sampling.sequence import Sequence
from graftwork.sampling.state_pool import SPARE_ROW, RecurrentStatePool
from graftwork.sampling.transfers import staged

log = logging.getLogger(__name__)

# Graphs last longer if the KV cache is allocated ahead and outlives a call. On a CPU that is worth only so much memory.
MAX_CPU_SPARE_BYTES = 2**28
_MIN_GPU_BATCH_SIZE, _MIN_LENGTH = 8, 256
_MAX_GRAPHS = 64  # a server meets ever new sets of adapters
_TOLERANCE = 0.02
# A graph's table starts with these fields, [B] each, and goes on with the slots of each sequence's path, [B, L].
_INPUT_ROW, _POSITION, _SLOT, _ADAPTER, _READ_STATE, _WRITE_STATE = _FIELDS = range(6)


def supports_graphs(model: CausalLM) -> bool:
    """A graph cannot hold collectives, nor expert kernels that read the routing on the host."""
    spec, runtime, dims = model.spec, model.runtime, model.mesh.dims
    on_cpu = runtime.device.type == "cpu"
    # A CPU keeps recurrent states outside any pool, and would attend to selected keys on padded copies.
    if on_cpu and (spec.is_recurrent or spec.selects_keys):
        return False
    has_static_experts = not spec.moe_layers or runtime.experts == ("streamed" if on_cpu else "torch_mm")
    return has_static_experts and dims.tp == dims.ep == 1 and runtime.compiled


class GraphInputs(NamedTuple):
    adapters: tuple[str | None, ...]
    tokens: Tensor  # [B], or after the first pipeline stage their activations [B, width]
    table: Tensor
    counting: Tensor  # 0, 1, 2 and so on, for as many as there are rows or columns


class DecodeGraphs:
    def __init__(self, model: CausalLM, cache: KVCache, states: RecurrentStatePool | None) -> None:
        self._model, self._cache, self._states = model, cache, states
        self._on_cpu, self._padding = model.runtime.device.type == "cpu", BatchPadding()
        self._recorder: CudaGraphRecorder | CpuGraphRecorder | None = None
        self._has_checked = False
        self.graphs: OrderedDict[Hashable, tuple[GraphInputs, GraphFunction]] = OrderedDict()  # oldest use first
        self._sizes, self._has_failed = (0, 0), False

    @property
    def is_usable(self) -> bool:
        """Without the paged decode kernel, attention would copy every sequence's padded K and V."""
        return not self._has_failed and self._model.kernels.has_paged_decode

    def drop_adapter(self, adapter: str) -> None:
        self.graphs = OrderedDict(item for item in self.graphs.items() if adapter not in item[1][0].adapters)

    def decode(
        self, decoding: list[Sequence], source: Tensor, rows: list[int], adapters: list[str | None]
    ) -> list[Tensor]:
        """The stage's output [B, width], and if it has MoE layers the chosen experts [MoE layers * B, top-k].

        The sequences' inputs are these `rows` of `source`. The results are valid until the next call.
        """
        sizes = self._cache.num_allocated_pages, self._states.size if self._states else 0
        if sizes != self._sizes:  # the tensors have grown, and so have moved
            self.graphs, self._sizes = OrderedDict(), sizes
        size, device = _round_up(len(decoding), 1 if self._on_cpu else _MIN_GPU_BATCH_SIZE), self._model.runtime.device
        self._padding.real_rows, self._padding.padded_rows = len(decoding), size
        dtype = np.int64 if self._on_cpu else np.int32  # the kernels take int64, and a GPU's copy should be small
        table = staged(_make_table(decoding, rows, adapters, size, dtype), device, dtype)
        key = tuple(adapters), size, len(table)
        inputs, replay = self.graphs.get(key) or (None, None)
        if inputs is None:
            counting = torch.arange(max(size, len(table) // size), device=device)
            tokens = source.new_empty(size, *source.shape[1:])
            inputs = GraphInputs(key[0], tokens, torch.empty_like(table, device=device), counting)
        inputs.table.copy_(table, non_blocking=True)
        torch.index_select(source, 0, inputs.table.view(-1, size)[_INPUT_ROW], out=inputs.tokens)
        replay = replay or self._capture(inputs)
        self.graphs[key] = inputs, replay
        self.graphs.move_to_end(key)
        if len(self.graphs) > _MAX_GRAPHS:
            self.graphs.popitem(last=False)
        if self._has_failed:
            self.graphs.clear()
        return list(replay())

    def _run(self, inputs: GraphInputs) -> list[Tensor]:
        size, table = len(inputs.tokens), inputs.table.long()
        fields, paths = table.view(-1, size), table[len(_FIELDS) * size :].view(size, -1)
        samples, steps = (inputs.counting[:length] for length in paths.shape)
        # No prompt is shared here: the block has one empty prompt, and all slots count as the completion's.
        distances = F.pad(fields[_POSITION, :, None] - steps, (1, 0), value=-1)
        block = DecodeBlock(paths[:1, :1], paths, distances, samples, samples)
        common = self._cache.layers, fields[_SLOT], (), (block,), ()
        cache = KVCacheMetadata(*common)
        if self._states:
            cache = PooledCacheMetadata(*common, self._states.tensors, fields[_READ_STATE], fields[_WRITE_STATE])
        batch = ForwardBatch(fields[_POSITION], cache, LoraContext.of(inputs.adapters, lambda: fields[_ADAPTER]))
        hidden, routings = self._model(inputs.tokens, batch)
        return [hidden, torch.cat([routing.topk_ids for routing in routings.values()])] if routings else [hidden]

    def _capture(self, inputs: GraphInputs) -> GraphFunction:
        """Records a graph and checks it. Returns the eager pass if recording fails or the graph's result differs."""
        run = partial(self._run, inputs)
        if inputs.tokens.is_meta:
            return run
        if not self.graphs or self._recorder is None:  # a memory pool is freed with the last of its graphs
            self._recorder = CpuGraphRecorder(self._padding) if self._on_cpu else CudaGraphRecorder()
        tokens, table = inputs.tokens.clone(), inputs.table.clone()
        try:
            # The check takes two more passes, which are costly on a CPU, so there only the first graph gets it.
            if self._on_cpu and self._has_checked:
                return self._recorder.capture(run)
            # These passes may write the same K and V again, but must not advance a recurrent state.
            inputs.table.view(-1, len(tokens))[_WRITE_STATE].fill_(SPARE_ROW)
            expected = self._recorder.warm_up(run)[0].float()
            inputs.tokens.copy_((tokens + 1) % self._model.spec.vocab_size)  # catches a graph that ignores its input
            replay = self._recorder.capture(run)
            inputs.tokens.copy_(tokens)
            error = float((replay()[0].float() - expected).norm() / expected.norm())
            if error <= _TOLERANCE:
                self._has_checked = True
                return replay
            problem = f"differs from the plain pass by {error:.1%}"
        except RuntimeError as failure:
            problem = f"could not be recorded ({str(failure).strip().splitlines()[0]})"
        finally:
            inputs.tokens.copy_(tokens)
            inputs.table.copy_(table)
        log.warning("Decoding goes on without graphs: one %s.", problem)
        self._has_failed = True
        return run


def _make_table(
    decoding: list[Sequence], input_rows: list[int], adapters: list[str | None], size: int, dtype: DTypeLike
) -> np.ndarray:
    length = _round_up(1 + max(sequence.position for sequence in decoding), _MIN_LENGTH)
    table = np.zeros(size * (len(_FIELDS) + length), dtype)
    fields, paths = table[: len(_FIELDS) * size].reshape(-1, size).T, table[len(_FIELDS) * size :].reshape(size, -1)
    for row, sequence in enumerate(decoding):
        group, position, state = sequence.group, sequence.position, sequence.state_row
        fields[row] = input_rows[row], position, sequence.slot, adapters.index(group.lora_id), state, state
        paths[row, : len(group.slots)] = group.slots
        paths[row, len(group.slots) : position + 1] = sequence.slots[: sequence.num_drawn]
    # Padding rows repeat the first, and so write the same K, V and state.
    fields[len(decoding) :], paths[len(decoding) :] = fields[0], paths[0]
    return table


def _round_up(size: int, minimum: int) -> int:
    return max(minimum, 1 << (size - 1).bit_length())
