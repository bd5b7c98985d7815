"""Modules that pass a recurrent state from token to token, such as short causal convolutions.

Shapes: T tokens, B sequences, C channels, W the convolution's kernel size.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, KVCacheMetadata, Segment, segments_by_depth
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.head_split import HeadSplit
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.layers.base import ShardedModule
from graftwork.layers.context_parallel import splitting_ranks

State = tuple[Tensor, ...]
PrefillStep = Callable[[Sequence[Tensor], list[int], Sequence[State]], tuple[Tensor, list[State]]]


@dataclass(frozen=True)
class PooledCacheMetadata(KVCacheMetadata):
    """The decoded sequences' states are rows of a pool, and `recurrent_states` holds only those of the prefills."""

    pool: Mapping[Hashable, State]  # of each recurrent module
    read_rows: Tensor  # [B]
    write_rows: Tensor  # [B]


class RecurrentModule(ShardedModule):
    """A subclass defines the recurrence, and `scan` runs it. `inputs` are tensors that have one row per token."""

    def __init__(self, cp: RankGroup) -> None:
        super().__init__()
        self.cp = cp

    @abstractmethod
    def initial_state(self, inputs: Sequence[Tensor]) -> State: ...

    @abstractmethod
    def prefill(
        self, inputs: Sequence[Tensor], lengths: list[int], states: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        """Run concatenated sequences, each from its own state, and return the outputs and the final states."""

    @abstractmethod
    def decode(self, inputs: Sequence[Tensor], states: State) -> tuple[Tensor, State]:
        """Run one token of each of several sequences. Their states are stacked, and may be overwritten."""

    @abstractmethod
    def scan_by_heads(self, inputs: Sequence[Tensor], segments: Sequence[Segment]) -> Tensor:
        """Under context parallelism: run `scan_tree` on whole rows of this rank's share of the heads or channels."""

    def scan(self, inputs: Sequence[Tensor], batch: ForwardBatch) -> Tensor:
        if isinstance(batch.context, KVCacheMetadata):
            return self._scan_cached(inputs, batch.context)
        if splitting_ranks(self.cp, batch).size > 1:
            return self.scan_by_heads(inputs, batch.context)
        return self.scan_tree(inputs, batch.context, self.prefill)

    def scan_tree(self, inputs: Sequence[Tensor], segments: Sequence[Segment], prefill: PrefillStep) -> Tensor:
        """Start each segment from its parent's final state. Segments of one depth are independent, and run together."""
        split_inputs = [tensor.split([segment.length for segment in segments]) for tensor in inputs]
        states: dict[int | None, State] = {None: self.initial_state(inputs)}
        outputs: dict[int, Tensor] = {}
        for level in segments_by_depth(segments):
            lengths = [segments[i].length for i in level]
            level_inputs = [torch.cat([pieces[i] for i in level]) for pieces in split_inputs]
            output, final_states = prefill(level_inputs, lengths, [states[segments[i].parent] for i in level])
            states.update(zip(level, final_states, strict=True))
            outputs.update(zip(level, output.split(lengths), strict=True))
        return torch.cat([outputs[index] for index in range(len(segments))])

    def _scan_cached(self, inputs: Sequence[Tensor], cache: KVCacheMetadata) -> Tensor:
        """Replace each sequence's state instead of writing into it, because a prompt's samples share its state."""
        lengths = [prefill.length for prefill in cache.prefills]
        num_prefills, prefill_tokens = len(lengths), sum(lengths)
        initial = self.initial_state(inputs) if lengths else ()
        states = [by_module.get(self, initial) for by_module in cache.recurrent_states]
        outputs: list[Tensor] = []
        new_states: list[State] = []
        if lengths:
            output, finals = self.prefill([x[:prefill_tokens] for x in inputs], lengths, states[:num_prefills])
            outputs.append(output)
            # A view would keep the whole pass's activations alive.
            new_states += [tuple(map(Tensor.clone, state)) for state in finals]
        if decoding := states[num_prefills:]:
            stacked = tuple(torch.stack(tensors) for tensors in zip(*decoding, strict=True))
            output, stacked = self.decode([x[prefill_tokens:] for x in inputs], stacked)
            outputs.append(output)
            new_states += zip(*stacked, strict=True)
        if isinstance(cache, PooledCacheMetadata):
            stacked = tuple(tensor.index_select(0, cache.read_rows) for tensor in cache.pool[self])
            output, stacked = self.decode([x[prefill_tokens:] for x in inputs], stacked)
            outputs.append(output)
            for tensor, rows in zip(cache.pool[self], stacked, strict=True):
                tensor.index_copy_(0, cache.write_rows, rows)
        for by_module, state in zip(cache.recurrent_states, new_states, strict=True):
            by_module[self] = state
        return torch.cat(outputs) if states else outputs[0]


class CausalConv1d(RecurrentModule):
    """A depthwise causal convolution of the first input, with fp32 outputs. Its state is the last W - 1 inputs."""

    def __init__(self, channels: ShardSpec, kernel_size: int, cp: RankGroup) -> None:
        """The first axis of `channels` says which channels this rank holds."""
        super().__init__(cp)
        region = Region.full([1, 1, kernel_size]).with_axis(0, channels.region.shape[0], channels.region.spans[0])
        self.add_parameter("weight", replace(channels, region=region), "fp32")
        self.history_length = kernel_size - 1

    def initial_state(self, inputs: Sequence[Tensor]) -> State:
        return (inputs[0].new_zeros(self.history_length, inputs[0].shape[1]),)

    def prefill(
        self, inputs: Sequence[Tensor], lengths: list[int], states: Sequence[State], weight: Tensor | None = None
    ) -> tuple[Tensor, list[State]]:
        """Give `weight` if the inputs have only some of the channels."""
        weight = self.weight if weight is None else weight
        output, histories = self.kernels.causal_conv1d(inputs[0], lengths, [state[0] for state in states], weight)
        return output, [(history,) for history in histories]

    def scan_by_heads(self, inputs: Sequence[Tensor], segments: Sequence[Segment]) -> Tensor:
        split = HeadSplit(self.cp, len(self.weight))
        prefill = partial(self.prefill, weight=split.select(self.weight))
        return split.to_tokens(self.scan_tree(split.to_heads(inputs[0]), segments, prefill))

    def decode(self, inputs: Sequence[Tensor], states: State) -> tuple[Tensor, State]:
        windows = torch.cat([states[0], inputs[0][:, None]], dim=1)  # [B, W, C]
        return self.kernels.convolve(windows, self.weight)[:, 0], (windows[:, 1:],)


class ShortConvolution(nn.Module):
    """Computes `x + conv1d(x)`."""

    def __init__(self, channels: ShardSpec, kernel_size: int, cp: RankGroup) -> None:
        super().__init__()
        self.conv1d = CausalConv1d(channels, kernel_size, cp)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return (self.conv1d.scan([x], batch) + x).to(x.dtype)
