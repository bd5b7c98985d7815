"""Counts what a step takes of a rank's memory under given sizes, and says whether it fits. `Sizer` chooses them."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, get_args

from graftwork.config.sections.training import Recompute
from graftwork.engine.estimator import ALLOCATOR_SLACK, Estimator, StagePlan, Workload, num_snapshots, workload
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.offload_sizing import OffloadSizer, OffloadSummary
from graftwork.engine.teacher_sizing import TeacherSizer
from graftwork.offload.plan import OffloadPlan
from graftwork.sampling.kv_cache import pages_for

MODES: tuple[Recompute, ...] = get_args(Recompute)  # from the one that costs least time
MICRO_BATCH_SIZES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 128)  # in tokens
_SHORT_ROW_TOKENS = 512  # where the data is not known, a row or a prompt of this length should find room
_ASSUMED_ROW_TOKENS = 2048  # the longest row in a full micro-batch, where the data is not known
# A generous bound on a pass's memory: so many fp32 copies of the hidden state in each layer, and room for the logits.
_BOUND_STATES, _BOUND_BYTES = 64, 2 * GIB


class RowLengths(NamedTuple):
    """In tokens. In RL they are those of the prompts, and every completion is taken to reach its limit."""

    typical: int
    longest: int


class MemoryCounter:
    """`rows` are those that the run will train on. Without them, training is checked only when a batch arrives.

    A micro-batch's `tokens` are those of one context-parallel rank, as in `train.micro_batch_tokens`.
    """

    _serves = False  # a server's adapters come and go, and its KV cache stays while it trains them

    def __init__(self, model: MetaModel, budget: MemoryBudget, rows: RowLengths | None = None) -> None:
        judges = sum(judge.memory_bytes for judge in model.config.reward_models.values())
        budget = budget._replace(process=budget.process + judges)  # their processes may share this rank's device
        self.model, self.budget, self._rows = model, budget, rows
        self._config, self._settings = model.config, model.config.settings
        self._on_cpu = model.runtime.device.type == "cpu"
        self._estimator = Estimator(model, budget.process)
        self.teacher = TeacherSizer(model, budget) if self._config.teacher else None
        # Unfinished episodes keep their place in the KV cache while a step trains.
        self.keeps_cache = self._serves or bool(num_snapshots(self._config))
        asked = self._settings.train.recompute
        possible: tuple[Recompute, ...] = ("none", "full") if self._config.source.is_wrapped else MODES
        self._modes = possible if asked == "auto" else (asked,)
        self._peaks: dict[Recompute, dict[int, int]] = {mode: {} for mode in MODES}  # as measured, by tokens
        self._ran_out_at = dict.fromkeys(MODES, math.inf)  # the fewest tokens with which a mode has really failed
        self._set_aside = 0.0  # for a server's adapters and KV cache
        self._has_measured = False
        self.offload: OffloadPlan | None = None  # until `Sizer.choose_offload` finds that it is needed
        # Whether FSDP's weights stay gathered while it samples. `Sizer.choose` prefers that where it fits.
        self.samples_unsharded = bool(self._settings.parallel.samples_unsharded)

    @property
    def leanest_mode(self) -> Recompute:
        return self._modes[-1]

    def recompute(self, tokens: int) -> Recompute:
        """The least recomputation under which a micro-batch fits, or else the most that is allowed."""
        return next((mode for mode in self._modes[:-1] if self.fits(tokens, mode)), self.leanest_mode)

    def fits(self, tokens: int, mode: Recompute, beside: float = 0) -> bool:
        """Whether a micro-batch fits beside so many bytes. It measures only if earlier counts leave a doubt."""
        limit, peaks = self.budget.limit - self._set_aside - beside, self._peaks[mode]
        if tokens >= self._ran_out_at[mode]:
            return False
        if self._bound(tokens) <= limit or any(size >= tokens and peak <= limit for size, peak in peaks.items()):
            return True
        if any(size <= tokens and peak > limit for size, peak in peaks.items()):
            return False
        return self._peak(tokens, mode) <= limit

    def fits_samples(self, lengths: Sequence[int]) -> bool:
        """Whether a run that was not sized for sampling has room between its steps for sequences of these lengths."""
        config, capacity = self._config, self._config.cache_capacity
        pages = sum(pages_for(length) + 1 + 2 * capacity.state_pages for length in lengths)
        # A cache that grows is held twice for a moment. A run on token ids has not loaded its tokenizer yet.
        needed = 3 * pages * capacity.page_bytes + 48 * len(lengths) * config.vocab_size + self._on_cpu * GIB / 2
        room, tokens = self.budget.limit - needed, min(sum(lengths), config.micro_batch_tokens)
        if self._bound(tokens) <= room:
            return True
        return max(map(self.sampling_peak, self.stages(self._work_of(tokens), self.leanest_mode))) <= room

    def set_hybridep_capacity(self, tokens: int) -> None:
        """Counts anew, with the buffer that was really made. It is 0 if HybridEP cannot run after all."""
        self.model.set_hybridep_capacity(tokens)
        self._use(self.offload)

    def sampling_peak(self, stage: StagePlan) -> int:
        """Without the KV cache."""
        return stage.forward_peak + self.samples_unsharded * stage.fsdp.kept_bytes

    def work(self, micro_batch_tokens: int) -> Workload:
        """A step under that setting. A micro-batch holds at least a typical row, and at most the longest step."""
        settings, dims, rows = self._settings, self.model.dims, self._rows
        if not rows:
            return self._work_of(micro_batch_tokens)
        least = workload(settings, dims, 1, rows.typical).micro_batch_tokens
        longest = workload(settings, dims, micro_batch_tokens, rows.longest)
        return self._work_of(max(least, min(micro_batch_tokens, longest.micro_batch_tokens)))

    def least_work(self) -> Workload:
        """The step with the smallest micro-batches that the settings and the longest row allow."""
        budget = self._settings.train.micro_batch_tokens or MICRO_BATCH_SIZES[-1]
        if not self._rows:
            return self._work_of(min(budget, MICRO_BATCH_SIZES[-1]))
        return workload(self._settings, self.model.dims, budget, self._rows.longest)

    def stages(self, work: Workload, mode: Recompute, measure: bool = True) -> list[StagePlan]:
        self._has_measured |= measure
        if self.offload:
            stages = [self._offload_sizer.stage(work, self.offload, measure)]
        else:
            stages = self._estimator.stages(work, mode, measure)
        return self.teacher.added_to(stages, work, measure) if self.teacher else stages

    def offload_summary(self, work: Workload, samples: int = 0) -> OffloadSummary:
        assert self.offload
        return self._offload_sizer.summary(self.offload, work, samples)

    def least_cache_bytes(self) -> int:
        """What the longest prompt and one completion need, in a run that may sample."""
        settings, context = self._settings, self._config.context_length
        if self._rows and not settings.is_rl:
            return 0
        capacity = self.model.cache_capacity(0)
        prompt = self._rows.longest if self._rows else min(_SHORT_ROW_TOKENS, context)
        pages = pages_for(prompt) + pages_for(min(settings.token_limit, context)) + 2 * capacity.state_pages
        if not self._rows and (given := settings.sampling.cache_limit):
            return min(pages * capacity.page_bytes, int(given * GIB))
        return pages * capacity.page_bytes

    def _fits_a_short_row(self) -> bool:
        """Where the data is not known, whether training fits one, or else the micro-batch that was given."""
        row = math.ceil(min(_SHORT_ROW_TOKENS, self._config.max_length) / self.model.dims.cp)
        tokens = self._settings.train.micro_batch_tokens or row
        return bool(self._rows) or not self._config.trainable or self.fits(tokens, self.leanest_mode)

    def _fits_easily(self) -> bool:
        return self._bound(self.least_work().micro_batch_tokens) + self._least_cache_room <= self.budget.limit

    @property
    def _least_cache_room(self) -> float:
        return (self.least_cache_bytes() + 2**20) * (1 + ALLOCATOR_SLACK)

    def _least_needed(self, trains: bool) -> float:
        stages, cache = self.stages(self.least_work(), self.leanest_mode), self._least_cache_room
        if trains:
            return self._peak_with_cache(stages, int(cache))
        return max(stage.forward_peak - stage.memory.optimizer + cache for stage in stages)

    @cached_property
    def _offload_sizer(self) -> OffloadSizer:
        return OffloadSizer(self._estimator, self.budget, knows_batch=bool(self._rows))

    def _use(self, plan: OffloadPlan | None) -> None:
        self.offload, self._peaks = plan, {mode: {} for mode in MODES}
        vars(self).pop("_weight_bytes", None)

    @cached_property
    def _weight_bytes(self) -> int:
        return max(stage.memory.weights for stage in self.stages(self._work_of(1), "none", measure=False))

    def _beyond_least(self, cache_gib: float) -> float:
        """The bytes of a full KV cache that `_peak` does not count."""
        return max(0, cache_gib * GIB - self.least_cache_bytes()) * (1 + ALLOCATOR_SLACK)

    def _work_of(self, tokens: int) -> Workload:
        """A step whose micro-batches have exactly so many tokens."""
        dims = self.model.dims
        if not self._rows:
            row = tokens if tokens > self._config.micro_batch_tokens else min(tokens, _ASSUMED_ROW_TOKENS)
            return Workload(row * dims.cp, tokens * dims.pp, tokens, dims.pp, 1)
        work = workload(self._settings, dims, tokens, self._rows.longest)
        return work._replace(
            sequence_tokens=min(tokens * dims.cp, work.sequence_tokens),
            micro_batch_tokens=tokens,
            micro_batches=max(dims.pp, math.ceil(work.tokens / tokens)),
        )

    def _peak(self, tokens: int, mode: Recompute) -> int:
        if tokens not in self._peaks[mode]:
            stages = self.stages(self._work_of(tokens), mode)
            cache = int(self.least_cache_bytes() * (1 + ALLOCATOR_SLACK))
            self._peaks[mode][tokens] = self._peak_with_cache(stages, cache)
        return self._peaks[mode][tokens]

    def _peak_with_cache(self, stages: Iterable[StagePlan], cache: int) -> int:
        return max(max(stage.memory.peak + self.keeps_cache * cache, stage.forward_peak + cache) for stage in stages)

    def _bound(self, tokens: int) -> float:
        """Far more than a rank takes, and found without building or running anything."""
        config, spec = self._config, self._config.decoder.spec
        states = _BOUND_STATES * 4 * tokens * spec.hidden_size * spec.num_layers
        weights = 6 * config.parameters + (32 + 8 * num_snapshots(config)) * config.trainable_parameters
        teacher = self.teacher.upper_bound(self._work_of(tokens)) if self.teacher else 0
        return self.budget.process + _BOUND_BYTES + weights + states + teacher
