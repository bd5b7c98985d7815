"""Runs the model for one scheduler step: chunks of prompts and one token of each running sequence, in one pass.

`forward` and `sample` only queue work on the device. `read` brings back all that the host needs of it, in one copy and
one wait. Under pipeline parallelism every stage runs `forward` on its own layers, and only the last runs the others.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from graftwork.batch.forward_batch import DecodeBlock, ForwardBatch, KVCacheMetadata, LoraContext, Prefill, Segment
from graftwork.distributed.collectives import RankGroup
from graftwork.layers.recurrent import PooledCacheMetadata
from graftwork.models.protocol import CausalLM
from graftwork.models.wrapped.own_cache import count_runs
from graftwork.models.wrapped.spec import WrappedSpec
from graftwork.sampling.graphs import DecodeGraphs, supports_graphs
from graftwork.sampling.kv_cache import KVCache, Slots
from graftwork.sampling.logits_processor import LogitsProcessor, process_logits
from graftwork.sampling.scheduled_batch import PrefillChunk, ScheduledBatch
from graftwork.sampling.sequence import Sequence, SequenceGroup
from graftwork.sampling.state_pool import RecurrentStatePool
from graftwork.sampling.token_sampler import Draw, SampledToken, sample_tokens, score_tokens, with_extra_draws
from graftwork.sampling.transfers import Download, upload

_MAX_BLOCK_SLOTS = 2**15  # padded slots that one decode block reads, which bounds a layer's temporary copies
_MAX_SCORED_ROWS = 128  # prompt positions whose logits exist at once
_MIN_KEPT_ROOM = 2**15  # a step's copy has room for so many of the tokens that top-k and top-p keep

_LoraRuns = list[tuple[str | None, int]]  # an adapter's id, and the number of consecutive rows that use it
_Scores = list[tuple[SequenceGroup, Draw]]  # of tokens of the group's prompt


class PassOutput(NamedTuple):
    """Of this pipeline stage, with the routes of the earlier ones too."""

    hidden: Tensor  # [outputs, hidden size] after the last stage, and otherwise the next stage's input for every token
    topk_ids: Tensor | None  # as in `ChosenExperts`
    lengths: list[int]


class ChosenExperts(NamedTuple):
    topk_ids: Tensor  # [rows, top-k], one MoE layer after another
    lengths: list[int]  # each layer's rows, with any padding at their end
    slots: Slots  # of the pass's tokens
    outputs: list[int]  # the tokens on which a pruned last layer ran


class LaunchedStep(NamedTuple):
    sequences: list[Sequence]  # that got a token
    draws: list[Draw]
    scores: _Scores
    experts: ChosenExperts | None
    download: Download


class ModelRunner:
    def __init__(self, model: CausalLM, cache: KVCache, max_batch: int, allows_graphs: bool, peers: RankGroup) -> None:
        """`peers` are the replicas that must join in this one's passes, since they hold some of its weights."""
        self._model, self._cache, self._device, self._peers = model, cache, model.runtime.device, peers
        self._on_gpu = self._device.type != "cpu"
        # On a CPU, scattering states back into a pool would cost more than the launches that it saves.
        is_pooled = model.spec.is_recurrent and self._on_gpu and not model.spec.pads_rows
        self.states = RecurrentStatePool(cache, max_batch, self._device) if is_pooled else None
        self.graphs = DecodeGraphs(model, cache, self.states) if allows_graphs and supports_graphs(model) else None
        self._drawn = torch.empty(0)  # the last step's tokens, on the device
        self._drawn_copy = Download([])  # of those, if a logits processor needs them
        self._kept_room = _MIN_KEPT_ROOM

    @property
    def uses_graphs(self) -> bool:
        return self.graphs is not None and self.graphs.is_usable

    def forward(self, batch: ScheduledBatch, received: PassOutput | None = None) -> PassOutput | None:
        """Runs this stage's layers, on what it has `received` from the one before. None if the batch has no tokens."""
        runs = [(chunk.group.lora_id, chunk.length) for chunk in batch.chunks]
        runs += [(sequence.group.lora_id, 1) for sequence in batch.decoding]
        adapters, missing_passes = self._agree_with_peers(batch, runs)
        for _ in range(missing_passes):
            self._dummy_forward(adapters)
        if not runs:
            return None
        if batch.chunks or not self.graphs or not self.uses_graphs:
            output = self._forward_eagerly(batch, received, self._lora_context(runs, adapters))
        else:
            hidden, *topk_ids = self.graphs.decode(batch.decoding, *self._inputs_of(batch.decoding, received), adapters)
            lengths = [len(hidden)] * (len(topk_ids[0]) // len(hidden)) if topk_ids else []
            output = PassOutput(hidden[: len(batch.decoding)], topk_ids[0] if topk_ids else None, lengths)
        if received is None or received.topk_ids is None:
            return output
        joined = received.topk_ids if output.topk_ids is None else torch.cat([received.topk_ids, output.topk_ids])
        return PassOutput(output.hidden, joined, received.lengths + output.lengths)

    def sample(self, batch: ScheduledBatch, output: PassOutput | None) -> LaunchedStep:
        """Scores the batch's prompts and draws its tokens, from what `forward` gave on the last stage."""
        decoded, scores, experts = None, _Scores(), None
        if output:
            if output.topk_ids is not None:
                experts = ChosenExperts(output.topk_ids, output.lengths, batch.slots(), batch.outputs())
            sizes = [*(len(chunk.scored) + 1 for chunk in batch.chunks), len(batch.decoding)]
            *prefilled, decoded = output.hidden.split(sizes)
            for chunk, rows in zip(batch.chunks, prefilled, strict=True):
                scores += [(chunk.group, draw) for draw in self._score_prompt(chunk.group, chunk.scored, rows)]
                chunk.group.last_hidden = rows[-1].clone() if chunk.end == len(chunk.group.prompt) else None
        draws, ready = [], batch.ready
        if ready:
            if decoded is None or len(ready) > len(batch.decoding):
                decoded_rows = iter(() if decoded is None else decoded)
                states = [next(decoded_rows) if seq.num_drawn else seq.group.last_hidden for seq in ready]
                decoded = torch.stack([state for state in states if state is not None])
            draws = self._sample(ready, decoded)
            batch.count_draws()
        results = [tensor for draw in (*draws, *(draw for _, draw in scores)) for tensor in draw.results]
        return LaunchedStep(ready, draws, scores, experts, Download(results + ([experts.topk_ids] if experts else [])))

    def read(self, step: LaunchedStep) -> list[SampledToken]:
        """Waits for the step, stores its routes and its prompts' scores, and returns each sequence's token."""
        host = step.download.wait()
        if step.experts:
            self._record_routes(step.experts, host[step.experts.topk_ids])
        for group, draw in step.scores:
            group.prompt_logprobs += draw.read(host)
        tokens = [token for draw in step.draws for token in draw.read(host)]
        num_kept = sum(len(token.kept) for token in tokens if token.kept is not None)
        self._kept_room = max(_MIN_KEPT_ROOM, 4 * num_kept, self._kept_room * 7 // 8)
        return tokens

    def _agree_with_peers(self, batch: ScheduledBatch, runs: _LoraRuns) -> tuple[list[str | None], int]:
        """The adapters whose rows may reach this rank, and how many passes the busiest peer makes beyond its own."""
        peers, dispatch, spec = self._peers, self._model.mesh.dispatch, self._model.spec
        passes = int(bool(runs))
        if peers.size > 1 and isinstance(spec, WrappedSpec) and spec.pads_rows:
            states = (sequence.recurrent_state for sequence in batch.decoding)
            passes = count_runs(spec.own_cache_use, runs[: len(batch.chunks)], states)
        adapters, counts = zip(*peers.all_gather_object(({adapter for adapter, _ in runs}, passes)), strict=True)
        first = peers.rank - dispatch.rank  # the ranks that exchange tokens are neighbours
        reaching = set().union(*adapters[first : first + dispatch.size]) or {None}
        return sorted(reaching, key=lambda adapter: adapter or ""), max(counts) - passes

    def _dummy_forward(self, adapters: list[str | None]) -> None:
        """A one-token pass of an idle replica, whose experts or whose shards of the weights its peers still need."""
        model, lora = self._model, self._lora_context([(adapters[0], 1)], adapters)
        inputs = position = self._tensor([0])
        if not model.mesh.is_first_stage:
            inputs = position.new_zeros(1, model.spec.stage_input_width(model.stage.start), dtype=model.runtime.dtype)
        model(inputs, ForwardBatch(position, (Segment(1, None),), lora))

    def _inputs_of(self, decoding: list[Sequence], received: PassOutput | None) -> tuple[Tensor, list[int]]:
        """A tensor that holds this stage's input for each of the sequences, and their rows in it."""
        if self._model.mesh.pp.size == 1:  # the host may not have read these tokens yet
            return self._drawn, [sequence.draw_row for sequence in decoding]
        inputs = received.hidden if received else self._tensor([sequence.tokens[-1] for sequence in decoding])
        return inputs, list(range(len(decoding)))

    def _forward_eagerly(self, scheduled: ScheduledBatch, received: PassOutput | None, lora: LoraContext) -> PassOutput:
        chunks, decoding = scheduled.chunks, scheduled.decoding
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        positions += [sequence.position for sequence in decoding]
        batch = ForwardBatch(self._tensor(positions), self._cache_metadata(scheduled), lora)
        if self._model.spec.short_context:  # a sample stays on the same side of it as its prompt
            lengths = [len(chunk.group.prompt) for chunk in chunks for _ in range(chunk.length)]
            batch = replace(batch, sequence_lengths=self._tensor(lengths + [seq.position + 1 for seq in decoding]))
        inputs = received.hidden if received else self._input_tokens(chunks, decoding)
        hidden, routings = self._model(inputs, batch, self._tensor(scheduled.outputs()))
        for chunk in chunks:
            if chunk.kept_state is not None:
                chunk.kept_state.update(chunk.group.recurrent_state)
        topk_ids = [routing.topk_ids for routing in routings.values()]
        return PassOutput(hidden, torch.cat(topk_ids) if topk_ids else None, [len(ids) for ids in topk_ids])

    def _input_tokens(self, chunks: list[PrefillChunk], decoding: list[Sequence]) -> Tensor:
        tokens = [token for group, start, end, _ in chunks for token in group.prompt[start:end]]
        inputs = [self._tensor(tokens)] if chunks else []
        if decoding:
            drawn, rows = self._inputs_of(decoding, None)
            inputs.append(drawn.index_select(0, self._tensor(rows)))
        return torch.cat(inputs)

    def _cache_metadata(self, batch: ScheduledBatch) -> KVCacheMetadata:
        chunks, decoding = batch.chunks, batch.decoding
        prefills = tuple(Prefill(chunk.length, self._tensor(chunk.group.slots[: chunk.end])) for chunk in chunks)
        reads_in_place = self._on_gpu and self._model.kernels.has_paged_decode
        splits = _split_into_blocks(decoding, math.inf if reads_in_place else _MAX_BLOCK_SLOTS)
        blocks = () if self._model.spec.pads_rows else tuple(self._decode_block(groups) for groups in splits)
        common = self._cache.layers, self._tensor(batch.slots()), prefills, blocks
        states = [chunk.group.recurrent_state for chunk in chunks]
        if self.states and decoding:
            rows = self._tensor([sequence.state_row for sequence in decoding])
            return PooledCacheMetadata(*common, states, self.states.tensors, rows, rows)
        return KVCacheMetadata(*common, states + [sequence.recurrent_state for sequence in decoding])

    def _sample(self, sequences: list[Sequence], hidden: Tensor) -> list[Draw]:
        """The next token of each sequence, from its row of `hidden`."""
        groups = [sequence.group for sequence in sequences]
        asked = [group.request.sampling.temperature or 1.0 for group in groups]
        temperatures = None if set(asked) == {1} else self._tensor(asked, np.float32)
        adapters = [group.lora_id for group in groups]
        lora = self._lora_context([(adapter, 1) for adapter in adapters], list(dict.fromkeys(adapters)))
        logits = self._model.compute_logits(hidden, temperatures, lora)
        if processors := self._advance_processors(sequences):
            process_logits(logits, processors)
        batches = [list(alike) for _, alike in groupby(sequences, lambda sequence: sequence.group.batching_key)]
        kernels, draws = self._model.kernels, []
        parts = logits.split([len(alike) for alike in batches]) if len(batches) > 1 else [logits]
        for alike, rows in zip(batches, parts, strict=True):
            uniform = [sequence.next_uniform() for sequence in alike]
            request, room = alike[0].group.request, 0
            if any(sequence.group.request.record_kept_tokens for sequence in alike):
                room = max(self._kept_room * len(alike) // len(sequences), _MIN_KEPT_ROOM // 8)
            draw = sample_tokens(kernels, rows, request.sampling, uniform, request.top_logprobs, room)
            draws.append(with_extra_draws(draw, rows, request.sampling, uniform, request.extra_draws))
        tokens = [draw.scored.tokens for draw in draws]
        self._drawn = (tokens[0] if len(tokens) == 1 else torch.cat(tokens))[:, 0]
        self._drawn_copy = Download([self._drawn] if processors else [])
        return draws

    def _advance_processors(self, sequences: list[Sequence]) -> dict[int, LogitsProcessor]:
        """The logits processors by row. They take in the last step's tokens while a GPU runs this step's pass."""
        processors: dict[int, LogitsProcessor] = {}
        drawn = self._drawn_copy.wait().get(self._drawn)
        for row, sequence in enumerate(sequences):
            if sequence.processor and len(sequence.tokens) == sequence.num_drawn:
                sequence.processor.append(sequence.tokens[-1])
            elif sequence.processor:
                assert drawn is not None
                sequence.processor.append(int(drawn[sequence.draw_row]))
            elif sequence.group.processes_logits:
                sequence.processor = LogitsProcessor(sequence.group.request, sequence.group.matcher)
            if sequence.processor:
                processors[row] = sequence.processor
        return processors

    def _lora_context(self, runs: _LoraRuns, adapters: list[str | None]) -> LoraContext:
        indices, lengths = zip(*((adapters.index(adapter), length) for adapter, length in runs), strict=True)
        return LoraContext.of(adapters, lambda: self._tensor(np.repeat(indices, lengths)))

    def _score_prompt(self, group: SequenceGroup, positions: range, hidden: Tensor) -> Iterator[Draw]:
        """Scores the token after each of `positions`, whose hidden states are the first rows of `hidden`."""
        for start in range(0, len(positions), _MAX_SCORED_ROWS):
            span = positions[start : start + _MAX_SCORED_ROWS]
            logits = self._model.compute_logits(hidden[start : start + len(span)], None, LoraContext(group.lora_id))
            tokens, targets = group.prompt[span.start + 1 : span.stop + 1], group.request.prompt_targets
            targets = targets and targets[span.start - group.first_output : span.stop - group.first_output]
            yield score_tokens(self._model.kernels, logits, tokens, group.request.top_logprobs, targets)

    def _record_routes(self, experts: ChosenExperts, topk_ids: np.ndarray) -> None:
        routes, spec = self._cache.routes, self._model.spec
        assert routes is not None
        routes[experts.slots] = -1
        for layer, start in zip(spec.moe_layers, accumulate(experts.lengths, initial=0), strict=False):
            ran_on_outputs_only = layer == spec.num_layers - 1 and spec.prunes_last_block
            slots = experts.slots[experts.outputs] if ran_on_outputs_only else experts.slots
            routes[slots, layer] = topk_ids[start : start + len(slots)]

    def _decode_block(self, groups: list[list[Sequence]]) -> DecodeBlock:
        sequences = [sequence for group in groups for sequence in group]
        prompt_lengths = np.array([len(sequence.group.prompt) for sequence in sequences])[:, None]
        completion_lengths = np.array([sequence.num_drawn for sequence in sequences])[:, None]
        prompt_slots = np.zeros((len(groups), prompt_lengths.max()), np.int64)
        completion_slots = np.zeros((len(sequences), completion_lengths.max()), np.int64)
        for row, (first, *_) in zip(prompt_slots, groups, strict=True):
            row[: len(first.group.slots)] = first.group.slots
        for row, sequence in zip(completion_slots, sequences, strict=True):
            row[: sequence.num_drawn] = sequence.slots[: sequence.num_drawn]

        to_prompt_end = prompt_lengths - 1 - np.arange(prompt_slots.shape[1])
        to_prompt = np.where(to_prompt_end < 0, -1, to_prompt_end + completion_lengths)
        distances = np.concatenate([to_prompt, completion_lengths - 1 - np.arange(completion_slots.shape[1])], axis=1)
        width = max(map(len, groups))
        cells = [row * width + column for row, group in enumerate(groups) for column in range(len(group))]
        grid = np.zeros(len(groups) * width, np.int64)
        grid[cells] = np.arange(len(sequences))
        return DecodeBlock(*map(self._tensor, [prompt_slots, completion_slots, distances, grid, np.array(cells)]))

    def _tensor(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return upload(values, self._device, dtype)


def _split_into_blocks(decoding: list[Sequence], max_slots: float) -> Iterator[list[list[Sequence]]]:
    """Splits the groups into decode blocks, each ending where padding to its longest would read too many slots."""
    block: list[list[Sequence]] = []
    size = max_prompt = max_completion = 0
    for group, members in groupby(decoding, lambda sequence: sequence.group):
        sequences = list(members)
        prompt, completion = len(group.prompt), max(sequence.num_drawn for sequence in sequences)
        padded = (len(block) + 1) * max(max_prompt, prompt) + (size + len(sequences)) * max(max_completion, completion)
        if block and padded > max_slots:
            yield block
            block = []
            size = max_prompt = max_completion = 0
        block.append(sequences)
        size += len(sequences)
        max_prompt, max_completion = max(max_prompt, prompt), max(max_completion, completion)
    if block:
        yield block
