"""Continuous batching on one data replica: sequences join the batch when the KV cache has room, and leave when done.

A sequence is admitted only when the pages for its longest completion can be reserved, so none is ever preempted.

On a GPU the host works one step ahead: it launches a step, fed by the last one's tokens on the device, and only then
reads those tokens. A sequence that turns out to have stopped has been decoded once more, and that token is dropped.
The device runs its work in order, so whatever the sequence frees can be given to the next step at once.

Under pipeline parallelism every stage runs this same scheduler, and a step takes only one group of the sequences. Its
decisions must then depend on nothing that differs between stages, such as how far a batch in flight has come.
"""

import sys
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from itertools import product

import numpy as np
import torch

from graftwork.config.sections.sampling import SamplingSettings
from graftwork.distributed.collectives import RankGroup
from graftwork.models.protocol import CausalLM
from graftwork.rng import derive_key
from graftwork.sampling.chunked_prefill import next_chunks
from graftwork.sampling.graphs import MAX_CPU_SPARE_BYTES
from graftwork.sampling.kv_cache import PAGE_SIZE, KVCache, pages_for
from graftwork.sampling.model_runner import LaunchedStep, ModelRunner
from graftwork.sampling.pipeline import SamplingPipeline
from graftwork.sampling.prefix_cache import BlockPrefixCache, RecurrentPrefixCache, no_prefix
from graftwork.sampling.request import FinishReason, TokenOutput
from graftwork.sampling.scheduled_batch import PrefillChunk, ScheduledBatch
from graftwork.sampling.sequence import Sequence, SequenceGroup
from graftwork.sampling.token_sampler import SampledToken


class Scheduler:
    def __init__(
        self, model: CausalLM, limits: SamplingSettings, prefill_tokens: int, allows_graphs: bool, peers: RankGroup
    ) -> None:
        """`peers` are the replicas that step together with this one, as in `ModelRunner`."""
        self.cache = KVCache(model, limits.cache_gib)
        self.prefix_cache = (RecurrentPrefixCache if model.spec.is_recurrent else BlockPrefixCache)(self.cache)
        self.runner = ModelRunner(model, self.cache, limits.max_batch, allows_graphs, peers)
        self._pipeline = SamplingPipeline(model, self.runner) if model.mesh.pp.size > 1 else None
        self.num_computed_tokens = 0
        self._reports = model.mesh.is_last_stage  # the others know only the ids of the tokens
        self._has_own_cache = model.spec.pads_rows
        self._max_batch, self._prefill_tokens = limits.max_batch, prefill_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # in the order of arrival, which keeps a group together
        self._short_context = model.spec.short_context
        self._reserved_pages = 0  # promised to running sequences, and not yet allocated
        self._works_ahead = model.runtime.device.type != "cpu"
        self.max_spare_bytes = sys.maxsize if self._works_ahead else MAX_CPU_SPARE_BYTES  # to hold for the graphs' sake
        self._unread: LaunchedStep | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._unread)

    @property
    def serves_graphs(self) -> bool:
        """Whether the cache should keep its addresses. A stage whose graphs have failed allocates as the others do."""
        return self.runner.graphs is not None if self._pipeline else self.runner.uses_graphs

    @property
    def allocated_bytes(self) -> int:
        """Of the tensors that outlast the sequences: the KV cache, and any pool of recurrent states."""
        capacity, states = self.cache.capacity, self.runner.states.size if self.runner.states else 0
        return (self.cache.num_allocated_pages + states * capacity.state_pages) * capacity.page_bytes

    @property
    def num_sequences(self) -> int:
        return len(self._waiting) + len(self._running)

    def cached_length(self, group: SequenceGroup) -> int:
        """How many of the prompt's tokens the prefix cache has now."""
        return len(self.prefix_cache.find(self._cache_key(group), group.prompt[: group.first_output]).slots)

    def add(self, group: SequenceGroup, indices: Iterable[int]) -> None:
        """Queues the group's samples with these indices. The prompt and one whole completion must fit in the cache."""
        assert pages_for(len(group.prompt)) + group.completion_pages <= self.cache.capacity.for_one_sample
        if self._has_own_cache:  # there, each sample has a copy of the prompt
            spare = self.cache.capacity.for_one_sample - pages_for(len(group.prompt)) - group.completion_pages
            group.copied_pages = min(pages_for(len(group.prompt)), spare)
        sequences = [Sequence(group, index, derive_key(group.request.seed, index)) for index in indices]
        group.num_unfinished = len(sequences)
        self._waiting += sequences

    def abort(self, group: SequenceGroup) -> None:
        """Running sequences end at their next token and not at once, since other prompts may rely on this prefill."""
        group.is_aborted, num_waiting = True, len(self._waiting)
        self._waiting = deque(sequence for sequence in self._waiting if sequence.group is not group)
        self._count_finished(group, num_waiting - len(self._waiting))

    def forget_prefixes(self) -> None:
        while self.prefix_cache.evict():
            pass

    def keep_prefixes_of(self, weights_versions: Collection[Hashable]) -> None:
        kept = set(product(weights_versions, (False, True)))  # as in `_cache_key`
        self.prefix_cache.drop([key for key, version in self.prefix_cache.versions() if version not in kept])

    @torch.inference_mode(False)  # the cache and the graphs may outlive a caller's inference mode
    @torch.no_grad()
    def step(self) -> list[TokenOutput]:
        """Runs one forward pass, and samples a token for every sequence whose prompt is fully prefilled.

        On a GPU, the next call returns those tokens. In a pipeline, it is the call in which they pass the last stage.
        """
        batch, runner = self._schedule(), self.runner
        if self._pipeline:
            finished, tokens = self._pipeline.step(batch)
            self._cache_prompt_states(finished)
            return self._collect(finished.ready, tokens)
        output = runner.forward(batch)
        launched = runner.sample(batch, output) if batch else None
        self._cache_prompt_states(batch)
        if self._works_ahead:
            launched, self._unread = self._unread, launched
        return self._collect(launched.sequences, runner.read(launched)) if launched else []

    def _schedule(self) -> ScheduledBatch:
        self._admit()
        if self.serves_graphs:  # growing the cache later would move it, and invalidate every graph
            self.cache.reserve(min(self._reserved_pages, self.max_spare_bytes // self.cache.capacity.page_bytes))
        chunks = self._schedule_prefills()
        running = self._pipeline.next_group(self._running) if self._pipeline else self._running
        ready = [sequence for sequence in running if sequence.may_continue]
        ready.sort(key=lambda sequence: sequence.group.lora_id or "")  # one read of each adapter
        decoding = [sequence for sequence in ready if sequence.num_drawn]
        for sequence in decoding:
            if sequence.num_drawn > len(sequence.slots):
                self._evict_for(1)
                sequence.slots = np.concatenate([sequence.slots, self.cache.allocate(PAGE_SIZE)])
                self._reserved_pages -= 1
        if self.runner.states:
            self.runner.states.add(decoding)
        batch = ScheduledBatch(chunks, decoding, ready)
        self.num_computed_tokens += batch.num_tokens
        return batch

    def _schedule_prefills(self) -> list[PrefillChunk]:
        groups, chunks = list(dict.fromkeys(sequence.group for sequence in self._running)), []
        budget = self._pipeline.prefill_budget(groups, self._prefill_tokens) if self._pipeline else self._prefill_tokens
        for group, length in next_chunks(groups, budget, whole_prompts=self._has_own_cache):
            start, end = group.num_computed_tokens, group.num_computed_tokens + length
            chunks.append(PrefillChunk(group, start, end, {} if end in group.state_stops else None))
            group.num_computed_tokens, group.state_stops = end, [stop for stop in group.state_stops if stop > end]
        return chunks

    def _collect(self, sequences: list[Sequence], tokens: list[SampledToken]) -> list[TokenOutput]:
        outputs = []
        for sequence, token in zip(sequences, tokens, strict=True):
            if sequence.sample is not None:  # it stopped at the step before
                continue
            group, final_only = sequence.group, sequence.group.request.final_only
            if reason := sequence.append(token):
                self._finish(sequence, reason)
            if self._reports and not group.is_aborted and (reason or not final_only):
                scores = group.prompt_logprobs if final_only or len(sequence.tokens) == 1 else ()
                token = token._replace(kept=None)
                cached = group.num_cached_tokens
                outputs.append(TokenOutput(group.request_id, sequence.index, token, scores, sequence.sample, cached))
        self._running = [sequence for sequence in self._running if sequence.sample is None]
        return outputs

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_batch:
            group = self._waiting[0].group
            fits = self._fits(group.completion_pages, 1) if len(group.slots) else self._allocate_prompt(group)
            if not fits:
                assert self._running, "an idle cache has room for any one sample"
                return
            self._reserved_pages += group.completion_pages
            self.cache.num_recurrent_states += 1
            self._evict_for(0)
            self._running.append(self._waiting.popleft())

    def _allocate_prompt(self, group: SequenceGroup) -> bool:
        """Allocates the prompt's slots, reusing a cached prefix. False if it and one completion do not fit yet."""
        cached, state = self.prefix_cache.find(self._cache_key(group), group.prompt[: group.first_output])

        def new_pages() -> int:
            return pages_for(len(group.prompt) - len(cached)) + group.completion_pages

        # A prefix that earlier completions left may straddle more pages than computing it afresh would take.
        if len(np.unique(cached // PAGE_SIZE)) + new_pages() > self.cache.capacity.for_one_sample:
            cached, state = no_prefix()
        self.cache.retain(cached)
        if not self._fits(new_pages(), 2):
            self.cache.release(cached)
            return False
        self._evict_for(pages_for(len(group.prompt) - len(cached)))
        group.slots = np.concatenate([cached, self.cache.allocate(len(group.prompt) - len(cached))])
        group.num_computed_tokens = group.num_cached_tokens = len(cached)
        group.recurrent_state = dict(state)
        if group.request.keep_prompt_state and not self._has_own_cache:
            group.state_stops = self.prefix_cache.state_stops(self._cache_key(group), group.prompt, len(cached))
        self.cache.num_recurrent_states += 1
        # These slots are not written yet. A later prompt that shares them is not prefilled before they are.
        group.prefix_keys = self.prefix_cache.add(self._cache_key(group), group.prompt, group.slots, None)
        return True

    def _cache_key(self, group: SequenceGroup) -> Hashable:
        """What a prefix's keys and values depend on beside its tokens: the weights, and LongRoPE's frequencies."""
        return group.weights_version, len(group.prompt) > (self._short_context or np.inf)

    def _fits(self, pages: int, recurrent_states: int) -> bool:
        """Cached prefixes are no obstacle. They stay until their pages are needed, which for most reserved is never."""
        needed = self._reserved_pages + pages + recurrent_states * self.cache.capacity.state_pages
        return needed <= self.cache.num_obtainable_pages

    def _evict_for(self, pages: int) -> None:
        while pages > self.cache.num_available_pages and self.prefix_cache.evict():
            pass

    def _cache_prompt_states(self, batch: ScheduledBatch) -> None:
        for group, _, end, state in batch.chunks:
            if state is not None:
                self.prefix_cache.add(self._cache_key(group), group.prompt[:end], group.slots[:end], state)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        group, slots, routes = sequence.group, sequence.written_slots, self.cache.routes
        pool, row = self.runner.states, sequence.state_row
        if group.request.keep_cache and not self._has_own_cache:
            # A step that was launched ahead has taken in the last token too, so the prefix must then include it.
            tokens = group.prompt + sequence.tokens[: sequence.num_drawn - 1]
            state = pool.view(row) if pool and row else sequence.recurrent_state
            self.prefix_cache.add(self._cache_key(group), tokens, slots, state)
        if pool and row:
            pool.release(row)
        inputs = slots[: len(group.prompt) + len(sequence.tokens) - 1]
        sequence.finish(reason, routes[inputs] if routes is not None and group.request.record_routes else None)
        self.cache.num_recurrent_states -= 1
        self._reserved_pages -= group.completion_pages - len(sequence.slots) // PAGE_SIZE
        self.cache.release(sequence.slots)
        self._count_finished(group, 1)

    def _count_finished(self, group: SequenceGroup, count: int) -> None:
        """Frees the prompt when its last sequence has finished."""
        group.num_unfinished -= count
        if count and not group.num_unfinished and len(group.slots):
            self.cache.release(group.slots)
            self.prefix_cache.drop([] if group.request.keep_cache else group.prefix_keys)
            self.cache.num_recurrent_states -= 1
            group.last_hidden, group.recurrent_state = None, {}
