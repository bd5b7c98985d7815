"""A recipe's plan: its pipeline stages, whether they fit a card, and if not, the smallest layout that does."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from graftwork.config.parse import with_overrides
from graftwork.config.sections.training import Recompute
from graftwork.config.settings import Settings
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.estimator import StagePlan, Workload, sequences_per_row
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.memory_count import RowLengths
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.offload_sizing import OffloadSummary
from graftwork.engine.sizing import Sizer, Sizes
from graftwork.engine.teacher import open_teacher, teacher_dims
from graftwork.errors import UserError
from graftwork.kernels.runtime import choose_runtime
from graftwork.models.partition import valid_parallel_dims
from graftwork.sampling.kv_cache import CacheCapacity, pages_for

CARDS = {"a100": 79, "h100": 79, "h200": 139, "b200": 179, "gb200": 185}  # GiB that a process can use
DEFAULT_ROW_TOKENS = 512
WORLD_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_MAX_TP, _MAX_PP = 8, 32


class RolloutSize(NamedTuple):
    samples: int
    concurrent_samples: int  # as many as the KV cache and sampling.max_batch allow
    cache_bytes: int


class ParallelLayout(NamedTuple):
    dims: ParallelDims
    fsdp: bool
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
        return cls._of(sizer, row_tokens, sizes, work, sizer.recompute(work.micro_batch_tokens), measure=True)

    @classmethod
    def leanest(cls, sizer: Sizer, row_tokens: int, measure: bool = True) -> Self:
        """With the sizes that take least. If these do not fit, no others do."""
        work = sizer.least_work()
        cache_gib = sizer.model.config.settings.sampling.cache_limit or sizer.least_cache_bytes() / GIB
        return cls._of(sizer, row_tokens, Sizes(work.micro_batch_tokens, cache_gib), work, sizer.leanest_mode, measure)

    @classmethod
    def _of(cls, sizer: Sizer, row_tokens: int, sizes: Sizes, work: Workload, mode: Recompute, measure: bool) -> Self:
        model, stages, rollout = sizer.model, sizer.stages(work, mode, measure), None
        if model.config.settings.is_rl:
            rollout = _rollout_size(model, row_tokens, sizes.cache_gib)
            stages = [_with_cache(stage, rollout.cache_bytes, sizer.keeps_cache) for stage in stages]
        return cls(model.dims, model.fsdp, stages, sizes, work, mode, rollout)

    @property
    def peak(self) -> int:
        return max(stage.memory.peak for stage in self.stages)

    @property
    def traffic(self) -> int:
        return max(sum(stage.sent) for stage in self.stages)

    def __str__(self) -> str:
        """The command-line overrides that select this layout, whatever the recipe says."""
        sizes = " ".join(f"parallel.{name}={size}" for name, size in self.dims._asdict().items())
        return f"{sizes} parallel.fsdp={str(self.fsdp).lower()}"


class PlannedOffload(NamedTuple):
    sizes: OffloadSummary
    resident_layers: int  # apart from their routed experts
    resident_experts: int
    adapters_on_host: bool
    tokens_that_hide_reading: int

    @classmethod
    def of(cls, sizer: Sizer, layout: ParallelLayout) -> Self | None:
        if not (plan := sizer.offload):
            return None
        layers = sizer.model.config.decoder.spec.num_layers - len(plan.streamed_layers)
        sizes = sizer.offload_summary(layout.work, layout.rollout.concurrent_samples if layout.rollout else 0)
        tokens = sizer.speed.tokens_that_hide_reading(sizes, layout.work.updates)
        return cls(sizes, layers, plan.expert_slots, plan.adapters_on_host, tokens)


@dataclass(frozen=True)
class RunPlan:
    model: MetaModel
    layout: ParallelLayout
    row_tokens: int
    card_bytes: int | None  # the card's memory, or memory_gib if that is less
    # The smallest layout that holds all weights. It is searched for only if the recipe's own has no room for them.
    smallest: ParallelLayout | None
    offload: PlannedOffload | None
    to_allow_offloading: str | None  # the change of settings, where they rule it out
    offloads_teacher: bool

    @property
    def fits(self) -> bool | None:
        return None if self.card_bytes is None else self.layout.peak <= self.card_bytes


def make_plan(settings: Settings, card: str | None = None, row_tokens: int | None = None) -> RunPlan:
    card_bytes = None if card is None else _card_bytes(card)
    if card and settings.device == "cpu":
        raise UserError("--card plans for a GPU, and the recipe has device=cpu. Add device=auto.")
    needs_gpu = bool(card) or settings.device == "cuda" or settings.moe.dispatcher == "hybridep"
    config = ModelConfig(settings, runtime=choose_runtime(settings, assume_gpu=needs_gpu))
    open_teacher(config)
    if settings.is_rl:
        config.find_reward_models()
    longest = config.max_length
    if row_tokens and row_tokens > longest:
        raise UserError(f"--row-tokens {row_tokens} is past data.max_length, which is {longest}. Raise that.")
    row_tokens = row_tokens or settings.data.max_length or min(longest, DEFAULT_ROW_TOKENS)
    if settings.is_rl:
        config.completion_limit(row_tokens, settings.sampling.max_new_tokens, f"--row-tokens {row_tokens}")
    if settings.memory_gib:
        card_bytes = min(card_bytes or 2**63, int(settings.memory_gib * GIB))
    device = config.runtime.device
    if card_bytes or needs_gpu:
        limit = card_bytes or CARDS["h100"] * GIB
    else:  # on a CPU, the ranks share this machine's memory
        ranks = config.parallel_dims.world_size if device.type == "cpu" else 1
        limit = int(MemoryBudget.at_hand(device, None).limit / ranks)
    sizer = _sizer(MetaModel(config), limit, row_tokens)
    sizer.choose_offload()
    layout = ParallelLayout.chosen(sizer, row_tokens)
    offloads_teacher = bool(sizer.teacher and sizer.teacher.offload)
    lacks_room = layout.peak > limit or ((sizer.offload or offloads_teacher) and settings.offload == "auto")
    smallest = _smallest_layout(config, row_tokens, limit) if card and lacks_room else None
    offload = PlannedOffload.of(sizer, layout)
    to_allow = None if offload or config.tunes_base else sizer.why_not_offload()
    return RunPlan(sizer.model, layout, row_tokens, card_bytes, smallest, offload, to_allow, offloads_teacher)


def _sizer(model: MetaModel, limit: float, row_tokens: int) -> Sizer:
    return Sizer(model, MemoryBudget.assumed(model.runtime.device, limit), RowLengths(row_tokens, row_tokens))


def _with_cache(stage: StagePlan, cache_bytes: int, is_kept: bool) -> StagePlan:
    peak = max(stage.memory.peak + is_kept * cache_bytes, stage.forward_peak + cache_bytes)
    return stage._replace(memory=stage.memory._replace(cache=cache_bytes, peak=peak))


def _rollout_size(model: MetaModel, row_tokens: int, cache_gib: float) -> RolloutSize:
    settings, n = model.config.settings, sequences_per_row(model.config.settings)
    capacity = CacheCapacity.of(model.config.decoder.spec, model.runtime, cache_gib, model.dims.tp)
    samples = math.ceil(settings.train.batch_size * n / model.dims.dp_cp)

    def pages(running: int) -> int:
        prompt_pages = pages_for(row_tokens) + capacity.state_pages
        completion_pages = pages_for(settings.token_limit - 1) + capacity.state_pages
        return math.ceil(running / n) * prompt_pages + running * completion_pages

    wanted = min(samples, settings.sampling.max_batch)
    concurrent = bisect_right(range(1, wanted + 1), capacity.pages, key=pages)
    # An episode stays in the KV cache between its turns, for as long as there is room.
    used = pages(samples) + samples * capacity.state_pages if settings.rl.has_episodes else pages(wanted)
    if settings.rl.max_staleness:  # the cache is never emptied, so in time finished prefixes fill it
        used = capacity.pages
    return RolloutSize(samples, concurrent, min(capacity.pages, used) * capacity.page_bytes)


def _card_bytes(card: str) -> int:
    try:
        gib = CARDS.get(card.lower()) or float(card)
    except ValueError:
        gib = 0
    if not 1 / 1024 <= gib < math.inf:
        raise UserError(f"--card {card} should be one of {', '.join(CARDS)}, or a card's memory in GiB.")
    return int(gib * GIB)


def _smallest_layout(config: ModelConfig, row_tokens: int, card_bytes: int) -> ParallelLayout | None:
    """Of the layouts that fit on the fewest ranks, the one that sends least."""
    one_rank = _sizer(MetaModel(config, dims=ParallelDims(), fsdp=False), card_bytes, row_tokens)
    (unsharded,) = ParallelLayout.leanest(one_rank, row_tokens, measure=False).stages
    for world_size in WORLD_SIZES:
        if world_size * card_bytes < unsharded.memory.weights + unsharded.memory.optimizer:
            continue
        # Measuring is slow, so lower bounds first rule out the layouts that cannot fit or cannot win.
        sizers = (_sizer(model, card_bytes, row_tokens) for model in _candidates(config, world_size))
        bounds = {sizer: ParallelLayout.leanest(sizer, row_tokens, measure=False) for sizer in sizers}
        best, least_traffic = None, math.inf
        for sizer, bound in sorted(bounds.items(), key=lambda item: item[1].traffic):
            can_sample = bound.rollout is None or bound.rollout.concurrent_samples
            if can_sample and bound.peak <= card_bytes and bound.traffic < least_traffic:
                layout = ParallelLayout.leanest(sizer, row_tokens)
                if layout.peak <= card_bytes and layout.traffic < least_traffic:
                    best, least_traffic = sizer, layout.traffic
        if best:
            return ParallelLayout.chosen(best, row_tokens)
    return None


def _candidates(config: ModelConfig, world_size: int) -> Iterator[MetaModel]:
    """The layouts on `world_size` ranks that the recipe's other settings allow."""
    sequences = config.settings.train.batch_size * sequences_per_row(config.settings)
    # A larger ep never costs memory, so only the largest is tried.
    widest = {(dims.dp, dims.tp, dims.pp): dims for dims in valid_parallel_dims(config.decoder.spec, world_size)}
    teacher = config.teacher.model.decoder.spec if config.teacher else None
    for dims in widest.values():
        if dims.tp > _MAX_TP or dims.pp > _MAX_PP or dims.dp > sequences:
            continue
        if teacher and teacher_dims(teacher, dims) not in valid_parallel_dims(teacher, world_size):
            continue
        for fsdp in (False, True):
            try:
                settings = with_overrides(config.settings, {"parallel": dims._asdict() | {"fsdp": fsdp}})
                runtime = choose_runtime(settings, assume_gpu=True)
            except UserError:
                continue
            yield MetaModel(config, runtime, dims, fsdp)
