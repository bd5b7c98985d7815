"""The samplers that `Engine.sample` keeps between its calls."""

from collections.abc import Callable
from typing import TypeVar

from graftwork.engine.adapters import AdapterRegistry
from graftwork.engine.local_model import LocalModel
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.sampler import Sampler
from graftwork.engine.sizing import decode_step_bytes

Result = TypeVar("Result")


class SamplerPool:
    """A sampler is warm while its KV cache holds sequences, and idle while only its graphs are worth keeping.

    Nothing else refers to a sampler, so dropping one frees its memory.
    """

    def __init__(self, config: ModelConfig, adapters: AdapterRegistry) -> None:
        self._config, self._adapters = config, adapters
        self._warm: dict[LocalModel, Sampler] = {}
        self._idle: dict[LocalModel, Sampler] = {}

    @property
    def has_sequences(self) -> bool:
        return bool(self._warm)

    @property
    def idle_bytes(self) -> int:
        return sum(idle.scheduler.allocated_bytes + decode_step_bytes(self._config) for idle in self._idle.values())

    def run(self, model: LocalModel, use: Callable[[Sampler], Result]) -> Result:
        """The sampler stays warm, unless `use` raises. It must have ended its requests, and keep no reference."""
        sampler = self._warm.pop(model, None) or self._idle.pop(model, None)
        self.drop_idle()  # the memory has room for one KV cache
        result = use(sampler := sampler or Sampler(self._config, model, self._adapters))
        if sampler.busy:  # a GPU has worked ahead, or an aborted request has yet to leave
            sampler.drain()
        self._warm[model] = sampler
        return result

    def forget_sequences(self) -> None:
        """The weights may change after this."""
        for model, sampler in self._warm.items():
            # Optimizer state that comes back from the host needs the KV cache's place.
            if sampler.is_worth_keeping and not self._config.settings.rl.offload_optimizer:
                sampler.clear()
                self._idle[model] = sampler
        self._warm.clear()

    def drop_idle(self) -> None:
        self._idle.clear()
