"""What one parallel layout takes and sends, with the sizes that a run would choose or with the least."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Self

from graftwork.config.sections.training import Recompute
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.estimator import StagePlan, Workload, sequences_per_row
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.memory_count import RowLengths
from graftwork.engine.sizing import Sizer, Sizes
from graftwork.models.partition import stage_specs
from graftwork.sampling.kv_cache import CacheCapacity, pages_for


class RolloutSize(NamedTuple):
    """Of one sampling replica. There are dp x cp of them."""

    samples: int
    concurrent_samples: int  # as many as the KV cache and sampling.max_batch allow
    cache_bytes: list[int]  # for each pipeline stage
    decode_steps: int  # if every completion reaches its limit
    gathered_per_step: int  # the bytes that a rank sends for FSDP, unless the weights stay gathered

    @classmethod
    def of(cls, sizer: Sizer, stages: Sequence[StagePlan], row_tokens: int, cache_gib: float) -> Self:
        model, settings = sizer.model, sizer.model.config.settings
        n, dims = sequences_per_row(settings), model.dims
        capacity = model.cache_capacity(cache_gib)
        samples = math.ceil(settings.train.batch_size * n / dims.dp_cp)

        def pages(running: int, state_pages: int = capacity.state_pages) -> int:
            prompt_pages = pages_for(row_tokens) + state_pages
            completion_pages = pages_for(settings.token_limit - 1) + state_pages
            return math.ceil(running / n) * prompt_pages + running * completion_pages

        def wanted_pages(state_pages: int) -> int:
            """An episode stays in the KV cache between its turns, for as long as there is room."""
            if settings.rl.has_episodes:
                return pages(samples, state_pages) + samples * state_pages
            return pages(wanted, state_pages)

        wanted = min(samples, settings.sampling.max_batch)
        concurrent = bisect_right(range(1, wanted + 1), capacity.pages, key=pages)
        # All stages have as many pages and states as fit on the one where they take most, each of its own layers.
        # Under rl.max_staleness the cache is never emptied, so in time finished prefixes fill it.
        counted = wanted_pages(capacity.state_pages)
        used = capacity.pages if settings.rl.max_staleness else min(capacity.pages, counted)
        specs = stage_specs(model.config.decoder.spec, dims.pp)
        own = (CacheCapacity.of(spec, model.runtime, 0, dims.tp) for spec in specs)
        cache_bytes = [wanted_pages(stage.state_pages) * stage.page_bytes * used // counted for stage in own]
        steps = math.ceil(samples / max(1, concurrent)) * settings.token_limit
        # A pipeline has a group of samples in flight for each stage, and each group's pass gathers the weights.
        gathered = 0 if sizer.samples_unsharded else dims.pp * max(stage.fsdp.sent_per_pass for stage in stages)
        return cls(samples, concurrent, cache_bytes, steps, gathered)


class ParallelLayout(NamedTuple):
    dims: ParallelDims
    fsdp: bool
    sequence: bool
    stages: list[StagePlan]
    sizes: Sizes
    work: Workload
    recompute: Recompute
    rollout: RolloutSize | None

    @classmethod
    def chosen(cls, sizer: Sizer, row_tokens: int) -> Self:
        """With the sizes that a run would choose."""
        sizes = sizer.choose()
        work = sizer.work(sizes.micro_batch_tokens)
        mode = sizer.recompute(work.micro_batch_tokens)
        return cls._of(sizer, sizer.stages(work, mode), row_tokens, sizes, work, mode)

    @classmethod
    def leanest(cls, sizer: Sizer, row_tokens: int, measure: bool = True) -> Self:
        """With the sizes that take least. If these do not fit, no others do."""
        work, mode = sizer.least_work(), sizer.leanest_mode
        cache_gib = sizer.model.config.settings.sampling.cache_limit or sizer.least_cache_bytes() / GIB
        sizes = Sizes(work.micro_batch_tokens, cache_gib)
        return cls._of(sizer, sizer.stages(work, mode, measure), row_tokens, sizes, work, mode)

    @classmethod
    def _of(
        cls, sizer: Sizer, stages: list[StagePlan], row_tokens: int, sizes: Sizes, work: Workload, mode: Recompute
    ) -> Self:
        model, rollout = sizer.model, None
        if model.config.settings.is_rl:
            rollout = RolloutSize.of(sizer, stages, row_tokens, sizes.cache_gib)
            stages = [_with_cache(sizer, *pair) for pair in zip(stages, rollout.cache_bytes, strict=True)]
        return cls(model.dims, model.fsdp, model.sequence, stages, sizes, work, mode, rollout)

    @property
    def peak(self) -> int:
        return max(stage.memory.peak for stage in self.stages)

    @property
    def traffic(self) -> int:
        return max(sum(stage.sent) for stage in self.stages)

    @property
    def settings(self) -> dict[str, int | bool]:
        """The keys of `parallel` that select this layout, whatever the recipe says."""
        return self.dims._asdict() | {"fsdp": self.fsdp, "sequence": self.sequence}

    def __str__(self) -> str:
        return " ".join(f"parallel.{key}={str(value).lower()}" for key, value in self.settings.items())


def planning_sizer(model: MetaModel, limit: float, row_tokens: int) -> Sizer:
    return Sizer(model, MemoryBudget.assumed(model.runtime.device, limit), RowLengths(row_tokens, row_tokens))


def _with_cache(sizer: Sizer, stage: StagePlan, cache_bytes: int) -> StagePlan:
    peak = max(stage.memory.peak + sizer.keeps_cache * cache_bytes, sizer.sampling_peak(stage) + cache_bytes)
    return stage._replace(memory=stage.memory._replace(cache=cache_bytes, peak=peak))
