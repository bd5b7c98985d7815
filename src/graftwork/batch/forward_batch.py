"""The metadata of one forward pass over flat, unpadded tokens. It is always an argument, never global state."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Result = TypeVar("Result")


class Memoizing:
    """Lets layers share what they would all compute from the same metadata, such as RoPE's angles."""

    def memoize(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    @cached_property
    def _memo(self) -> dict[Hashable, Any]:
        return {}


class Segment(NamedTuple):
    """A run of tokens that continues its parent, an earlier segment. It attends to itself and its ancestors."""

    length: int
    parent: int | None


def segments_by_depth(segments: Sequence[Segment]) -> list[list[int]]:
    """The indices of the root segments, then those of their children, and so on."""
    depths: list[int] = []
    levels: dict[int, list[int]] = {}
    for index, (_, parent) in enumerate(segments):
        depths.append(0 if parent is None else depths[parent] + 1)
        levels.setdefault(depths[-1], []).append(index)
    return list(levels.values())


@dataclass(frozen=True)
class LoraMapping(Memoizing):
    """The adapter of each row, in a batch that mixes several.

    Ranks that exchange rows during the pass list the same adapters, even those for which they have no rows.
    """

    adapters: tuple[str | None, ...]
    adapter_indices: Tensor  # [rows] indices into `adapters`

    @cached_property
    def order(self) -> Tensor:
        """The rows, sorted by adapter."""
        return self.adapter_indices.argsort(stable=True)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of rows of each adapter. On a GPU this synchronizes with the device."""
        return self.adapter_indices.bincount(minlength=len(self.adapters)).tolist()


@dataclass(frozen=True)
class LoraContext:
    """Tells a projection which adapter to apply to its rows. When rows are selected or sorted, so is this."""

    adapter: str | None = None  # None runs the base model alone
    dropout_keys: Tensor | None = None  # [rows]; None turns dropout off
    mapping: LoraMapping | None = None  # for a mixed batch, in place of the two fields above
    # Under sequence parallelism, the rows that this rank has wherever TP splits no weight, such as the residual stream.
    token_shard: slice | None = None

    @classmethod
    def of(cls, adapters: Sequence[str | None], adapter_indices: Callable[[], Tensor]) -> Self:
        return cls(adapters[0]) if len(adapters) == 1 else cls(mapping=LoraMapping(tuple(adapters), adapter_indices()))

    @property
    def adapters(self) -> tuple[str | None, ...]:
        return self.mapping.adapters if self.mapping else (self.adapter,)

    @property
    def is_sharded(self) -> bool:
        return self.token_shard is not None

    @property
    def of_shard(self) -> Self:
        """The context of the rows in `token_shard`."""
        return self if self.token_shard is None else self._of_shard

    @property
    def without_shard(self) -> Self:
        """For a replicated module that is given all rows."""
        return self if self.token_shard is None else replace(self, token_shard=None)

    @cached_property
    def _of_shard(self) -> Self:
        return self.without_shard.select(self.token_shard or slice(None))

    @property
    def row_data(self) -> Tensor | None:
        """[rows] the adapter indices or dropout keys, which must travel with rows that go to another rank."""
        return self.mapping.adapter_indices if self.mapping else self.dropout_keys

    def with_row_data(self, row_data: Tensor | None) -> Self:
        if row_data is None:
            return self
        if self.mapping:
            return replace(self, mapping=LoraMapping(self.mapping.adapters, row_data))
        return replace(self, dropout_keys=row_data)

    def select(self, rows: Tensor | slice) -> Self:
        return self if self.row_data is None else self.with_row_data(self.row_data[rows])

    def for_row(self, row: int) -> "LoraContext":
        return LoraContext(self.mapping.adapters[int(self.mapping.adapter_indices[row])]) if self.mapping else self


class Prefill(NamedTuple):
    """A chunk of one prompt."""

    length: int
    slots: Tensor  # the KV cache slots of the prompt so far; the last `length` are this chunk's


class DecodeBlock(NamedTuple):
    """One new token for each of B sequences, which belong to G prompts.

    The sequences are laid out in a grid of G prompts by N samples, padded with repeats, so that all samples of a
    prompt attend to its one copy of K and V in a single matmul.
    """

    prompt_slots: Tensor  # [G, P] each prompt's KV cache slots, padded
    completion_slots: Tensor  # [B, C] those of each sequence's completion so far, padded
    distances: Tensor  # [B, P + C] from the new token back to each of those slots; negative at padding
    grid: Tensor  # [G * N] the sequence in each cell
    cells: Tensor  # [B] the cell of each sequence

    @property
    def prompts(self) -> Tensor:
        """[B] the prompt of each sequence."""
        return self.cells // (len(self.grid) // len(self.prompt_slots))

    @property
    def slots(self) -> Tensor:
        """[B, P + C] all slots of each sequence, in the order of `distances`."""
        return torch.cat([self.prompt_slots[self.prompts], self.completion_slots], dim=1)


# One sequence's state in each recurrent module. The tensors are never written in place, so a shallow copy forks it.
RecurrentState = dict[Hashable, tuple[Tensor, ...]]


@dataclass(frozen=True)
class KVCacheMetadata(Memoizing):
    """Where each token's K and V are written, and which slots it attends to. Prefill tokens precede decode tokens."""

    layers: Mapping[int, Sequence[Tensor]]  # layer -> its cache tensors, each [heads, slots, width]
    slot_mapping: Tensor  # [tokens]
    prefills: tuple[Prefill, ...]
    decodes: tuple[DecodeBlock, ...]
    recurrent_states: Sequence[RecurrentState]  # of each prefill, then of each decoded sequence; the pass updates them

    @cached_property
    def rows(self) -> list[slice]:
        """A slice for the tokens of all prefills, and then one for each decode block."""
        prefill_tokens = sum(prefill.length for prefill in self.prefills)
        ends = accumulate((len(block.cells) for block in self.decodes), initial=prefill_tokens)
        return [slice(*pair) for pair in pairwise([0, *ends])]


class UnpaddedCounts(NamedTuple):
    """How many of a rank's tokens, and of its rows of the head, belong to the batch. Padding follows them."""

    tokens: int
    outputs: int


@dataclass(frozen=True)
class ForwardBatch(Memoizing):
    """If ranks split the tokens, the tensors are those of this context-parallel rank, and `context` describes all."""

    positions: Tensor  # [tokens]
    context: tuple[Segment, ...] | KVCacheMetadata  # segments in the tokens' order for training, a cache for sampling
    lora: LoraContext
    routes: Tensor | None = None  # [tokens, layers, top-k] experts to replay; -1 leaves the choice to the router
    sequence_lengths: Tensor | None = None  # [tokens] of each one's whole sequence, for LongRoPE; None if it ends there
    unpadded: UnpaddedCounts | None = None  # set if ranks split the tokens, which they never do in sampling

    @cached_property
    def selections(self) -> dict[int, Tensor | None]:
        """By layer, the keys that sparse attention chose for these tokens. Recomputation and later layers read them."""
        return {}

    @property
    def is_split(self) -> bool:
        return self.unpadded is not None

    @property
    def of_shard(self) -> "ForwardBatch":
        """The positions of the tokens in `lora.token_shard`."""
        if (shard := self.lora.token_shard) is None:
            return self
        lengths = None if self.sequence_lengths is None else self.sequence_lengths[shard]
        return self.memoize("shard", lambda: ForwardBatch(self.positions[shard], (), self.lora.of_shard, None, lengths))


@dataclass(frozen=True)
class KeptTokens:
    """For each scored row, the tokens that top-k and top-p left to the sampler. A row with none is unrestricted."""

    ids: Tensor  # row after row
    starts: NDArray[np.int64]  # [rows + 1]

    def excluded(self, rows: slice, columns: range) -> Tensor:
        """[rows, columns of the vocabulary], true where a token could not be sampled."""
        starts = self.starts[rows.start : rows.stop + 1]
        counts = torch.from_numpy(np.diff(starts)).to(self.ids.device, non_blocking=True)
        mask = (counts > 0)[:, None].repeat(1, len(columns) + 1)  # a spare column takes other ranks' tokens
        row_of_id = torch.repeat_interleave(counts, output_size=int(starts[-1] - starts[0]))
        ids = self.ids[starts[0] : starts[-1]] - columns.start
        column_of_id = ids.where((ids >= 0) & (ids < len(columns)), len(columns))
        mask.view(-1).index_fill_(0, row_of_id * mask.shape[1] + column_of_id, False)  # `= False` waits for a GPU
        return mask[:, :-1]


@dataclass(frozen=True)
class PaddedVocabMask:
    """Excludes the columns from `size` on, which only pad the head, as well as those that `kept` excludes."""

    size: int
    kept: KeptTokens | None
    device: torch.device

    def excluded(self, rows: slice, columns: range) -> Tensor:
        padding = torch.arange(columns.start, columns.stop, device=self.device) >= self.size
        return padding if self.kept is None else padding | self.kept.excluded(rows, columns)


VocabMask = KeptTokens | PaddedVocabMask
# Some rows -> a teacher's fp32 log-probabilities [rows, ids] of the first ids of the whole vocabulary, on every rank.
TeacherLogprobs = Callable[[slice], Tensor]


@dataclass(frozen=True)
class Targets:
    """The tokens that a micro-batch scores, and the distribution under which each is scored."""

    tokens: Tensor  # [rows], or [rows, K] if some row has several
    temperatures: Tensor  # [rows]
    kept: KeptTokens | None
    teacher: TeacherLogprobs | None = None  # if set, a row's score is -KL(teacher, model), whatever its token is
