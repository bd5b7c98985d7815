"""A recipe's plan: its pipeline stages, whether they fit a card, and if not, the smallest layout that does."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from graftwork.config.settings import Settings
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.offload_sizing import OffloadSummary
from graftwork.engine.sizing import Sizer
from graftwork.engine.teacher import open_teacher
from graftwork.errors import UserError
from graftwork.kernels.runtime import choose_runtime
from graftwork.planning.layout import ParallelLayout, planning_sizer
from graftwork.planning.layout_search import LayoutSearch

CARDS = {"a100": 79, "h100": 79, "h200": 139, "b200": 179, "gb200": 185}  # GiB that a process can use
DEFAULT_ROW_TOKENS = 512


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
    sizer = planning_sizer(MetaModel(config), limit, row_tokens)
    sizer.choose_offload()
    layout = ParallelLayout.chosen(sizer, row_tokens)
    offloads_teacher = bool(sizer.teacher and sizer.teacher.offload)
    lacks_room = layout.peak > limit or ((sizer.offload or offloads_teacher) and settings.offload == "auto")
    smallest = LayoutSearch(config, row_tokens, limit).smallest() if card and lacks_room else None
    offload = PlannedOffload.of(sizer, layout)
    to_allow = None if offload or config.tunes_base else sizer.why_not_offload()
    return RunPlan(sizer.model, layout, row_tokens, card_bytes, smallest, offload, to_allow, offloads_teacher)


def _card_bytes(card: str) -> int:
    try:
        gib = CARDS.get(card.lower()) or float(card)
    except ValueError:
        gib = 0
    if not 1 / 1024 <= gib < math.inf:
        raise UserError(f"--card {card} should be one of {', '.join(CARDS)}, or a card's memory in GiB.")
    return int(gib * GIB)
