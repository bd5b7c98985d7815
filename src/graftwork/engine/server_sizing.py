"""Divides a rank's memory among a server's bases, and within each among its KV cache, its passes and its adapters.

A server's KV cache keeps the prefixes of finished requests. So in time it fills its limit, and it stays full while
training batches and other bases run. Every cache is therefore counted whole, beside everything else.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

from graftwork.distributed import parallel_state
from graftwork.engine.estimator import Estimator
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.sizing import CPU_CACHE_GIB, Sizer, Sizes, decode_step_bytes, rounded_gib
from graftwork.errors import UserError

_LEAST_TOKENS = 512  # in a micro-batch. With fewer, prompts are computed in tiny chunks
_TRAINED_PARTS, _FROZEN_PARTS = 3, 2  # equal ones: a KV cache, a pass, and on the base that trains, the adapters
_TRAINED_SHARE_WHEN_SHORT = 0.25  # of what is left beside the base that trains, when others must be offloaded
_MARGIN_BYTES = 2**22  # so that rounding cannot leave a base short of what it was counted to need


class ServerSizer(Sizer):
    """Sizes one base. To it, the other bases' memory is part of what the process takes."""

    _serves = True

    @classmethod
    def for_bases(cls, configs: Sequence[ModelConfig]) -> list[Self]:
        """Chooses, or refuses, for the base that trains and the frozen ones after it. All ranks call it."""
        first, world = configs[0], parallel_state.get_world_group()
        budget = MemoryBudget.at_hand(first.runtime.device, first.settings.memory_gib, world)
        return cls.within(budget, [MetaModel(config) for config in configs])

    @classmethod
    def within(cls, budget: MemoryBudget, models: Sequence[MetaModel]) -> list[Self]:
        """The base that trains also gets whatever the frozen ones leave of their shares."""
        parameters = sum(model.config.parameters for model in models)

        def budget_of(model: MetaModel, taken: float) -> MemoryBudget:
            return budget._replace(process=int(taken), host=budget.host * model.config.parameters / parameters)

        frozen, taken = [], float(budget.process)
        for model, share in zip(models[1:], cls._frozen_shares(budget, models), strict=True):
            frozen.append(sizer := cls(model, budget_of(model, budget.limit - share))._applied())
            taken += min(share, sizer._most_bytes())
        return [cls(models[0], budget_of(models[0], taken))._applied(), *frozen]

    def choose(self) -> Sizes:
        parts = _TRAINED_PARTS if self._config.trainable else _FROZEN_PARTS
        part = max(0, self.budget.limit - self.budget.process - self._weight_bytes) / parts
        if self._has_soft_limit and (room := self._room_beside_default_pass()) >= part:
            self._set_aside = self._beyond_least(cache_gib := self._choose_cache(room))
            return Sizes(self._choose_micro_batch(), cache_gib)
        cache_gib = self._choose_cache(part)
        cache = self._beyond_least(cache_gib)
        # The adapters take from the pass's part what one client of `serve.max_rank` needs, or else half of that part.
        for adapters in (max(part, self._client_bytes), 1.5 * part, part) if self._config.trainable else (0,):
            self._set_aside = cache + adapters
            if self.fits(_LEAST_TOKENS, self.leanest_mode):
                return Sizes(self._choose_micro_batch(), cache_gib)
        self._set_aside = cache  # a pass then takes from the adapters' part
        return Sizes(min(self._choose_micro_batch(), self._least_tokens), cache_gib)

    def check_micro_batch(self, tokens: int) -> None:
        super().check_micro_batch(tokens)
        cache_gib, memory_gib = self._config.cache_gib, self._settings.memory_gib
        if not memory_gib or self.fits(tokens, mode := self.recompute(tokens)):
            return
        if self._peak(tokens, mode) + self._beyond_least(cache_gib) > self.budget.limit:
            raise UserError(
                f"{self._describe_pass(tokens)} does not fit in memory_gib={memory_gib:g} beside a KV cache of "
                f"{cache_gib:.3g} GiB. Shorten the rows, or start the server with train.micro_batch_tokens={tokens}, "
                "so that the cache leaves room for them."
            )

    def describe(self) -> str:
        most = self._config.max_adapter_parameters
        adapters = f", adapters of up to {most:,.0f} parameters" * (most < math.inf)
        return super().describe() + adapters + f", for {self._settings.model}" * bool(self._settings.serve.bases)

    def _applied(self) -> Self:
        """A client is refused if it would not fit even alone, beside the full KV cache and the least pass."""
        super()._applied()
        if not self._config.trainable or self._has_soft_limit:
            return self
        room = self.budget.limit - self._beyond_least(self._config.cache_gib)
        tokens = self.least_work().micro_batch_tokens
        if self._bound(tokens) + self._client_bytes > room:
            share = max(0, room - self._peak(tokens, self.leanest_mode)) / self._client_bytes
            if share < 1:
                self._config.max_adapter_parameters = share * self.model.with_largest_client.adapter.num_parameters
        return self

    @cached_property
    def _client_bytes(self) -> int:
        """A rank's share of the largest adapter, with its gradient, its moments and one copy to sample from."""
        (stage,) = Estimator(self.model.with_largest_client, 0).stages(self._work_of(1), "none", measure=False)
        memory = stage.memory
        return memory.weights - self._estimator.frozen_bytes + 2 * memory.gradients + memory.optimizer

    @classmethod
    def _frozen_shares(cls, budget: MemoryBudget, models: Sequence[MetaModel]) -> list[float]:
        """Each base gets what it needs with its weights resident, and its parts of the rest.

        If they do not all fit, they are offloaded from the last one backward.
        """
        if len(models) == 1:
            return []
        room, resident = budget.limit - budget.process, [cls(model, budget)._least_bytes() for model in models]
        if (spare := room - sum(resident)) >= 0:
            part = spare / (_TRAINED_PARTS + _FROZEN_PARTS * (len(models) - 1))
            return [needed + _FROZEN_PARTS * part for needed in resident[1:]]
        sizers = [cls(model, budget._replace(limit=0)) for model in models]
        for sizer in sizers:
            sizer.choose_offload()
        least = [sizer._least_bytes() for sizer in sizers]
        if (spare := room - sum(least)) < 0:
            raise _too_little_memory(budget, [model.config for model in models], least)
        spare = max(0, spare - (resident[0] - least[0])) * (1 - _TRAINED_SHARE_WHEN_SHORT)
        shares = []
        for needed, wanted in zip(least[1:], resident[1:], strict=True):
            shares.append(min(max(needed, wanted), needed + spare))
            spare -= shares[-1] - needed
        return shares

    @property
    def _least_tokens(self) -> int:
        return self._settings.train.micro_batch_tokens or _LEAST_TOKENS

    def _least_bytes(self) -> float:
        """What this base needs beside the process: its weights, a small pass, and a KV cache for one short request."""
        return self._peak(self._least_tokens, self.leanest_mode) - self.budget.process + _MARGIN_BYTES

    def _most_bytes(self) -> float:
        """What a frozen base takes beside the process, with the sizes that it has chosen."""
        config = self._config
        peak = self._peak(config.micro_batch_tokens, self.leanest_mode) + decode_step_bytes(config)
        return peak + self._beyond_least(config.cache_gib) - self.budget.process

    def _room_beside_default_pass(self) -> float:
        """A CPU without `memory_gib` keeps its default micro-batch if it can, and sets nothing aside for adapters."""
        tokens = self._settings.train.micro_batch_tokens or self._config.default_micro_batch_tokens
        if (room := self.budget.limit - self._bound(tokens)) >= 2 * CPU_CACHE_GIB * GIB:  # measuring would add little
            return room
        return self.budget.limit - self._peak(tokens, self.leanest_mode)


def _too_little_memory(budget: MemoryBudget, configs: Sequence[ModelConfig], needs: Sequence[float]) -> UserError:
    least, memory_gib = rounded_gib(budget.process + sum(needs)), configs[0].settings.memory_gib
    each = ", ".join(
        f"{need / GIB:.2f} for {config.settings.model}" for config, need in zip(configs, needs, strict=True)
    )
    cause = f"memory_gib is {memory_gib:g}" if memory_gib else f"{budget.limit / GIB:,.1f} GiB are free"
    return UserError(
        f"These bases need at least {least:g} GiB on a rank ({each}, and the process's own), and {cause}. You can set "
        f"memory_gib={least:g}{'' if memory_gib else ' to try anyway'}, give an entry of serve.bases quantize: mxfp4, "
        "or split the models with parallel.tp."
    )
