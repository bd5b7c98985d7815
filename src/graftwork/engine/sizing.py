"""Chooses the micro-batch, the recomputation, the KV cache's limit and the offloading that fit a rank's memory.

It does so for `plan` and for every engine, and `ServerSizer` adds what a server needs. It decides by `MemoryCounter`'s
count and by figures that all ranks share, so they all choose alike. A setting that is given is kept.
"""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from graftwork.config.sections.training import Recompute
from graftwork.distributed import parallel_state
from graftwork.engine.estimator import ALLOCATOR_SLACK, num_snapshots, workload
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.memory_count import MICRO_BATCH_SIZES, MODES, MemoryCounter, RowLengths
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.speed import Speed
from graftwork.engine.teacher_sizing import TeacherSizer
from graftwork.errors import UserError
from graftwork.offload.plan import OffloadPlan

log = logging.getLogger(__name__)

CPU_CACHE_GIB = 4.0  # a CPU shares its memory with other programs, and gains little from a larger batch
_NEGLIGIBLE_GAIN = 1.03  # a micro-batch does not grow for less than this
_MOST_GATHERED = 0.75  # of the KV cache's room, by FSDP's weights if they stay gathered in a rollout
_MOST_FILLED = 0.95  # of the limit, by offloaded weights that merely could stay. The rest covers the count's error


class Sizes(NamedTuple):
    micro_batch_tokens: int
    cache_gib: float


class Sizer(MemoryCounter):
    """`earlier` sizes are kept where they still fit."""

    def __init__(
        self, model: MetaModel, budget: MemoryBudget, rows: RowLengths | None = None, earlier: Sizes | None = None
    ) -> None:
        super().__init__(model, budget, rows)
        self._earlier, self.speed = earlier, Speed(self._estimator)
        # A host's free memory changes by the second, and a process that passes it may still run. So without memory_gib
        # a CPU keeps its default micro-batch, and with that the last bits of its results, wherever it can.
        self._has_soft_limit = self._on_cpu and not self._settings.memory_gib

    @classmethod
    def for_this_machine(
        cls, config: ModelConfig, rows: RowLengths | None = None, earlier: Sizes | None = None
    ) -> Self:
        """Chooses, refuses a run that cannot fit, and gives `config` the sizes. All ranks call it."""
        world = parallel_state.get_world_group()
        budget = MemoryBudget.at_hand(config.runtime.device, config.settings.memory_gib, world)
        return cls(MetaModel(config), budget, rows, earlier)._applied()

    def _applied(self) -> Self:
        self._config.micro_batch_tokens, self._config.cache_gib = self.choose_or_refuse()
        self._config.offload, self._config.samples_unsharded = self.offload, self.samples_unsharded
        if self.teacher:
            self.teacher.config.offload = self.teacher.offload
        return self

    def choose_or_refuse(self) -> Sizes:
        """Under a soft limit only the exact part of the count refuses a run. The estimated part warns."""
        limit, work = self.budget.limit, self.least_work()
        self.choose_offload()
        if self.offload:
            self._offload_sizer.check_host(self.offload)
        if self._fits_easily() or (needed := self._least_needed(trains=bool(self._rows))) <= limit:
            return self.choose()
        if self._rows:
            what = self._describe_pass(work.micro_batch_tokens)
            stages = self.stages(work, self.leanest_mode)
            exact = max(stage.memory.weights + stage.memory.gradients + stage.memory.optimizer for stage in stages)
        else:  # the caller may never train
            what, exact = "This model", self._weight_bytes
        if not self._has_soft_limit or exact > limit:
            raise self._refusal(what, needed, work.micro_batch_tokens if self._rows else 0)
        log.warning(
            "%s may need %.1f GiB on a rank, and %.1f GiB are free, so the system may end the run. "
            "`graftwork plan` shows where the memory goes.",
            what,
            needed / GIB,
            limit / GIB,
        )
        tokens = self._settings.train.micro_batch_tokens or self._config.default_micro_batch_tokens
        return self._earlier or Sizes(tokens, self._cache_gib(math.inf))

    def choose_offload(self) -> None:
        """Call it before `choose`. It offloads if that is asked for, or if the run does not fit and it would help."""
        settings, limit, trains = self._settings, self.budget.limit, self._config.trainable
        is_asked = settings.offload == "disk" or (settings.offload == "host" and not self._on_cpu)
        if self.teacher and self.teacher.can_offload:
            self._offload_teacher(self.teacher, is_asked)
        if not is_asked and self.why_not_offload():
            return
        fits_resident = not is_asked and (self._fits_easily() or self._least_needed(trains) <= limit)
        if fits_resident and self._fits_a_short_row():
            return
        modes, resident_needs = self._modes, is_asked or self._least_needed(bool(self._rows))
        if self.leanest_mode != "full" and trains:
            log.warning("Offloading recomputes every layer, so train.recompute=%s acts as full.", self.leanest_mode)
        self._modes = ("full",)
        # A plan that holds more is worth a micro-batch of half the size, but no less.
        decent = self.work(settings.train.micro_batch_tokens or self._largest_micro_batch() // 2).micro_batch_tokens
        for plan in self._offload_sizer.least_plans(self.work(decent)):
            self._use(plan)
            if self._least_needed(trains) <= limit and self._peak(decent, "full") <= limit:
                break
        if not is_asked and (self._least_needed(trains) > limit or (fits_resident and not self._fits_a_short_row())):
            needs = self._least_needed(bool(self._rows))
            if resident_needs <= limit or resident_needs <= needs:  # it would not help
                self._modes = modes
                self._use(None)
                return
        # Sampling hides no reading. So that it slows down gradually, what it reserves grows with what is missing.
        self._use(self._grown(plan, math.inf if is_asked or trains else (resident_needs - limit) / 8))

    def choose(self) -> Sizes:
        """If nothing fits, the sizes that take least."""
        if self.keeps_cache:
            cache_gib = self._choose_lasting_cache()
            self._set_aside = self._beyond_least(cache_gib)
            self._choose_gathering(tokens := self._choose_micro_batch(), cache_gib)
            return Sizes(tokens, cache_gib)
        self._choose_gathering(tokens := self._choose_micro_batch(), self._settings.sampling.cache_limit or 0)
        return Sizes(tokens, self._cache_gib(self._room_for_cache(tokens)))

    def check_micro_batch(self, tokens: int) -> None:
        """Refuses one that would pass `memory_gib`. Without that setting it is tried, as the count may be high."""
        mode = self.recompute(tokens)
        settings, limit, what = self._settings, self.budget.limit, self._describe_pass(tokens)
        if not settings.memory_gib or self.fits(tokens, mode) or self._peak(tokens, mode) <= limit:
            return
        if (self.offload or not self.why_not_offload()) and tokens > (settings.train.micro_batch_tokens or 0):
            # More memory alone would go to more resident weights, so the engine must be told of the size.
            work = self._work_of(tokens)
            plans = self._offload_sizer.least_plans(work)
            peak = min(self._offload_sizer.stage(work, plan).memory.peak for plan in plans)
            least = rounded_gib(peak + self.keeps_cache * self._least_cache_room)
            if self.offload or least <= settings.memory_gib:
                more = f" and memory_gib={least:g}" * (least > settings.memory_gib)
                raise UserError(
                    f"{what} does not fit in memory_gib={settings.memory_gib:g} beside the resident weights. Shorten "
                    f"the rows, split them with parallel.cp, or set train.micro_batch_tokens={tokens}{more}, so that "
                    "offloading leaves room for it."
                )
        raise self._refusal(what, self._peak(tokens, mode), tokens)

    def back_off(self, tokens: int, can_split: bool) -> str | None:
        """Makes room after a micro-batch of `tokens` has run out of memory. Returns what changed, if anything can."""
        mode, config = self.recompute(tokens), self._config
        if can_split and config.micro_batch_tokens > 1:
            # Half as many tokens would otherwise be recomputed less, and take as much memory as before.
            self._ran_out_at |= dict.fromkeys(MODES[: MODES.index(mode)], 0)
            config.micro_batch_tokens = max(1, min(config.micro_batch_tokens, tokens) // 2)
            return f"micro-batches of {config.micro_batch_tokens:,} tokens"
        if mode == self.leanest_mode:
            return None
        self._ran_out_at[mode] = tokens
        return f"{self.recompute(tokens)} recomputation from {tokens:,} tokens on"

    def log_choice(self) -> None:
        """A CPU with plenty of room has no choice to report, and a training run has it in its summary."""
        if not self._rows and (self._has_measured or self.offload or not self._on_cpu):
            log.info("Memory: %s", self.describe())

    def describe(self) -> str:
        config, limit = self._config, self.budget.limit / GIB
        parts = [f"micro-batches of {config.micro_batch_tokens:,} tokens" + " a rank" * (self.model.dims.cp > 1)]
        if self._rows:
            mode = self.recompute(self.work(config.micro_batch_tokens).micro_batch_tokens)
            parts.append("no recomputation" if mode == "none" else f"{mode} recomputation")
        if self._settings.is_rl or not self._rows:
            parts.append(f"a KV cache of up to {config.cache_gib:.3g} GiB")
            if self.model.fsdp:
                when = "once to sample" if self.samples_unsharded else "for every sampled token"
                parts.append(f"weights gathered {when}")
        if self.offload:
            summary = self.offload_summary(self.work(config.micro_batch_tokens))
            parts.append(f"{summary.resident / GIB:,.2f} of {summary.total / GIB:,.2f} GiB of frozen weights in memory")
            parts += ["the experts' adapters on the host"] * self.offload.adapters_on_host
        parts += ["the teacher offloaded"] * bool(self.teacher and self.teacher.offload)
        source = f"memory_gib={limit:g}" if self._settings.memory_gib else f"{limit:,.1f} GiB free"
        return f"{source}: {', '.join(parts)}"

    def why_not_offload(self) -> str | None:
        """What keeps `offload=auto` from offloading, as the change that would allow it."""
        settings = self._settings
        obstacles = {
            "use a native family": self._config.source.is_wrapped,
            "set tuning=lora": self._config.tunes_base,
            "use another layout than parallel.pp or fsdp": self.model.dims.pp > 1 or self.model.fsdp,
            "remove batch_invariant": settings.batch_invariant
            and not self._on_cpu
            and bool(self._config.decoder.spec.moe_layers),
            "set offload=auto": settings.offload != "auto",
            "set train.recompute=auto": self._config.trainable and self.leanest_mode != "full",
        }
        return " and ".join(change for change, applies in obstacles.items() if applies) or None

    def _offload_teacher(self, teacher: TeacherSizer, is_asked: bool) -> None:
        """The teacher goes first, since a step reads its weights only once, and never to sample."""
        limit, trains = self.budget.limit, self._config.trainable
        if not is_asked and (self._fits_easily() or self._least_needed(trains) <= limit):
            return
        resident_needs = math.inf if is_asked else self._least_needed(trains)
        work = self.work(self._settings.train.micro_batch_tokens or self._largest_micro_batch())
        for plan in teacher.least_plans(work):
            teacher.offload = plan
            self._use(None)
            if (needs := self._least_needed(trains)) <= limit:
                break
        if resident_needs <= needs:  # it would not help
            teacher.offload = None
        else:  # the other half is for the student's pass and its KV cache
            teacher.grow(work, (limit * _MOST_FILLED - self._peak(work.micro_batch_tokens, self.leanest_mode)) / 2)
        self._use(None)

    def _grown(self, plan: OffloadPlan, most_reserved: float) -> OffloadPlan:
        """Gives the plan what the largest micro-batch leaves, less the shares of the KV cache and of a server.

        The micro-batch and the KV cache each take at most `most_reserved` bytes more than they must.
        """
        settings, limit, rows = self._settings, self.budget.limit, self._rows
        chosen, least = self._choose_micro_batch(), self.least_work().micro_batch_tokens
        if not settings.train.micro_batch_tokens and most_reserved < math.inf:
            most = self._peak(least, "full") + most_reserved
            sizes = (size for size in MICRO_BATCH_SIZES if size <= chosen and self._peak(size, "full") <= most)
            chosen = next(sizes, least)
        tokens = max(self.work(chosen).micro_batch_tokens, least)
        # A row that is longer than a micro-batch may come.
        longest = min(math.ceil(self._config.max_length / self.model.dims.cp), 2 * tokens)
        if not rows and self._config.trainable and self.fits(longest, "full"):  # scoring one takes the cache's share
            tokens = max(tokens, longest)
        work = self._work_of(tokens)
        spare = limit * _MOST_FILLED - self._peak(tokens, "full")
        for_cache = (settings.sampling.cache_limit or 0) * GIB * (1 + ALLOCATOR_SLACK)
        if self.keeps_cache and self._config.trainable:
            spare = (spare - for_cache) / 2
        elif settings.is_rl or not rows:
            (stage,) = self.stages(work, "full")
            beside_cache = limit - stage.forward_peak - for_cache
            spare = min(spare, beside_cache) if for_cache else spare - min(spare / 3, most_reserved)
        if self._has_soft_limit:  # other programs need memory too, and reading is faster with a page cache
            spare *= 3 / 4
        batch_tokens = workload(settings, self.model.dims, chosen, rows.typical).tokens if rows else 0
        return self._offload_sizer.grown(plan, work, batch_tokens, max(0, spare))

    def _describe_pass(self, tokens: int) -> str:
        cp = self.model.dims.cp
        return f"Training on {tokens * cp:,} tokens at once" + f", split over parallel.cp={cp}," * (cp > 1)

    def _ways_to_split_rows(self, tokens: int) -> list[str]:
        """For a micro-batch that its longest row makes too large: the least doubling of cp that fits."""
        model, least, mode = self.model, MICRO_BATCH_SIZES[-1], self.leanest_mode
        if self._config.source.is_wrapped or tokens <= (self._settings.train.micro_batch_tokens or least):
            return []
        if self._peak(least, mode) > self.budget.limit:  # no share of a row would fit
            return []
        ways = ["set parallel.sequence=true"] * (model.dims.tp > 1 and not model.sequence)
        for factor in (2**power for power in range(1, (tokens // least).bit_length())):
            dims = model.dims._replace(cp=factor * model.dims.cp)
            split = MetaModel(self._config, model.runtime, dims, model.fsdp, model.adapter, model.sequence)
            if MemoryCounter(split, self.budget, self._rows).fits(math.ceil(tokens / factor), mode):
                return [f"split each row over more ranks with parallel.cp={dims.cp}", *ways]
        return ["split each row over more ranks with parallel.cp", *ways]

    def _refusal(self, what: str, needed: float, tokens: int) -> UserError:
        """`tokens` are those of the micro-batch that does not fit, if it is one."""
        settings, least = self._settings, rounded_gib(needed)
        if settings.memory_gib:
            cause, ways = f"memory_gib is {settings.memory_gib:g}", [f"set memory_gib={least:g}"]
        else:
            cause, ways = f"{self.budget.limit / GIB:,.1f} GiB are free", [f"set memory_gib={least:g} to try anyway"]
        if self._config.trainable:
            ways += self._ways_to_split_rows(tokens)
            ways += ["lower train.micro_batch_tokens"] * bool(settings.train.micro_batch_tokens)
            ways += ["set train.recompute=auto"] * (self.leanest_mode != "full" and self._config.tunes_base)
            ways += ["lower sampling.max_new_tokens" if settings.is_rl else "lower data.max_length"]
        ways += ["set quantize=mxfp4"] * (not self._config.tunes_base and settings.quantize not in ("mxfp4", "nf4"))
        if (teacher := self._config.teacher) and not teacher.shares_base and settings.distill.teacher:
            ways += ["set distill.teacher_quantize=mxfp4"] * (teacher.model.quantize not in ("mxfp4", "nf4"))
        ways += ["lower rl.max_staleness"] * bool(num_snapshots(self._config))
        ways += ["remove the reward model from rl.reward"] * bool(self._config.reward_models)
        if not self.offload and (change := self.why_not_offload()):
            ways += [f"{change} so that frozen weights can be offloaded"]
        return UserError(
            f"{what} needs at least {least:g} GiB on a rank, and {cause}. You can {', '.join(ways)}, or split the "
            "model with parallel.*. `graftwork plan` shows where the memory goes."
        )

    def _choose_micro_batch(self) -> int:
        if given := self._settings.train.micro_batch_tokens:
            return given
        if self._earlier:
            tokens = self.work(self._earlier.micro_batch_tokens).micro_batch_tokens
            if self.fits(tokens, self.recompute(tokens)):
                return self._earlier.micro_batch_tokens
        top = self._largest_micro_batch()
        if self._bound(top) + self._set_aside <= self.budget.limit:
            return top
        if self._has_soft_limit and any(self.fits(self.work(top).micro_batch_tokens, mode) for mode in self._modes):
            return top
        sizes = [size for size in MICRO_BATCH_SIZES if size <= top]
        best, least_seconds = sizes[-1], math.inf
        for mode in self._modes if self._config.trainable else self._modes[-1:]:
            faster = [size for size in sizes if self._seconds_per_token(size, mode) < least_seconds]
            if size := self._largest_that_fits(faster, mode):
                best, least_seconds = size, self._seconds_per_token(size, mode)
        return best

    def _largest_micro_batch(self) -> int:
        """On a GPU, the size that fills it."""
        if self._on_cpu:
            return self._config.default_micro_batch_tokens
        seconds = {size: self.speed.forward_seconds(size) / size for size in MICRO_BATCH_SIZES}
        return min(size for size in seconds if seconds[size] <= _NEGLIGIBLE_GAIN * min(seconds.values()))

    def _largest_that_fits(self, sizes: Iterable[int], mode: Recompute) -> int | None:
        """A size that does not fit rules out all those that would not either if memory fell in proportion."""
        most = math.inf
        for size in sizes:
            work = self.work(size)
            if (tokens := work.micro_batch_tokens) > most:
                continue
            if self.fits(tokens, mode):
                return size
            fixed = max(stage.memory.peak for stage in self.stages(work, mode, measure=False))
            room = self.budget.limit - self._set_aside - fixed
            most = tokens * room / max(self._peak(tokens, mode) - fixed, 1)
        return None

    def _seconds_per_token(self, size: int, mode: Recompute) -> float:
        return self.speed.training_seconds_per_token(self.work(size).micro_batch_tokens, mode)

    def _choose_gathering(self, tokens: int, cache_gib: float) -> None:
        """FSDP's weights stay gathered to sample if that leaves such a cache, or else every token gathers them anew."""
        given = self._settings.parallel.samples_unsharded
        if not self.model.fsdp or given is not None:
            self.samples_unsharded = bool(given)
            return
        limit, cache = self.budget.limit, self._least_cache_room + self._beyond_least(cache_gib)
        if self._bound(tokens) + cache <= limit:
            self.samples_unsharded = True
            return
        work = self.work(tokens)
        stages = self.stages(work, self.recompute(work.micro_batch_tokens))
        rooms = ((stage.fsdp.kept_bytes, limit - stage.forward_peak) for stage in stages)
        self.samples_unsharded = all(kept <= min(room - cache, _MOST_GATHERED * room) for kept, room in rooms)

    def _room_for_cache(self, tokens: int) -> float:
        settings, limit = self._settings, self.budget.limit
        if settings.sampling.cache_limit or (self._rows and not settings.is_rl):
            return math.inf
        room = limit - self._bound(tokens)
        if room >= (2 * CPU_CACHE_GIB * GIB if self._on_cpu else limit * 3 / 4):  # measuring would add little
            return room
        work = self.work(tokens)
        stages = self.stages(work, self.recompute(work.micro_batch_tokens))
        can_train = self._rows or all(stage.memory.peak <= limit for stage in stages)
        return limit - max(self.sampling_peak(stage) - (0 if can_train else stage.memory.optimizer) for stage in stages)

    def _choose_lasting_cache(self) -> float:
        """A KV cache that stays during training gets half of what the least pass leaves."""
        tokens, limit = self._least_tokens, self.budget.limit
        if (room := limit - self._bound(tokens)) < (2 * CPU_CACHE_GIB * GIB if self._on_cpu else limit * 3 / 4):
            room = limit - self._peak(tokens, self.leanest_mode)
        return self._choose_cache(max(0, room) / 2)

    @property
    def _least_tokens(self) -> int:
        return self.least_work().micro_batch_tokens

    def _choose_cache(self, part: float) -> float:
        """`sampling.cache_gib` is an upper limit too, so the cache gets less where that would pass the memory."""
        tokens, mode, given = self._least_tokens, self.leanest_mode, self._settings.sampling.cache_limit
        if given and self.fits(tokens, mode, beside=self._beyond_least(given)):
            return given
        if not self.fits(tokens, mode, beside=part):
            part = max(0, self.budget.limit - self._peak(tokens, mode))
        cache_gib = self._cache_gib_within(part)
        if given and cache_gib < given:
            message = "sampling.cache_gib=%g does not fit in the memory, so the KV cache of %s gets %.3g GiB."
            log.warning(message, given, self._settings.model, cache_gib)
        return min(cache_gib, given or cache_gib)

    def _cache_gib(self, room: float) -> float:
        sampling = self._settings.sampling
        if sampling.cache_limit or math.isinf(room):
            return sampling.cache_limit or max(CPU_CACHE_GIB, self.least_cache_bytes() / GIB)
        return self._cache_gib_within(room)

    def _cache_gib_within(self, room: float) -> float:
        logits, least = decode_step_bytes(self._config), self.least_cache_bytes()
        usable = max((room - min(logits, room / 2)) / (1 + ALLOCATOR_SLACK), least, 2**20) / GIB
        if self._earlier and self._earlier.cache_gib <= usable:
            return self._earlier.cache_gib
        rounded = math.floor(usable * 4) / 4 if usable > 1 else usable  # so that runs on one machine choose alike
        return max(least / GIB, min(rounded, CPU_CACHE_GIB) if self._on_cpu else rounded)


def rounded_gib(needed: float) -> float:
    """With some room, since a process's own size varies."""
    return math.ceil(needed / GIB * 10 + 0.5) / 10


def decode_step_bytes(config: ModelConfig) -> int:
    """A decode step holds several copies of the batch's logits, and more if it sorts them for top-p."""
    sampling = config.settings.sampling
    may_sort = sampling.top_p < 1 or not config.settings.is_rl  # a caller or a client may ask for it later
    return (48 if may_sort else 16) * sampling.max_batch * config.vocab_size
