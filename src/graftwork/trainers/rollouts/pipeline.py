"""Decides which groups a step starts and which it trains on, so that none lags by more than `rl.max_staleness`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from graftwork.config.settings import Settings
from graftwork.data.encoder import EncodedPrompt
from graftwork.engine import DEFAULT_ADAPTER, Engine
from graftwork.rng import derive_key
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rollouts.collector import RolloutCollector
from graftwork.trainers.rollouts.records import RolloutGroup

NumberedRows = dict[int, EncodedPrompt]  # by their position in the run's stream of rows


class GroupOrigin(NamedTuple):
    position: int  # of its row
    step: int  # that started it
    adapter: str  # that it samples from


class GroupPipeline:
    """Keeps this step's groups in flight, and those of the next `rl.max_staleness` steps.

    `restarted` are the rows of groups that were in flight when a checkpoint was saved. They come before any new row.
    """

    def __init__(
        self,
        settings: Settings,
        collector: RolloutCollector,
        next_rows: Callable[[int], NumberedRows],
        restarted: NumberedRows,
    ) -> None:
        self._settings, self._collector, self._next_rows, self._restarted = settings, collector, next_rows, restarted
        self._in_flight: dict[int, GroupOrigin] = {}  # by the group's seed, oldest first
        self._snapshots: set[str] = set()

    @property
    def carried_rows(self) -> list[int]:
        """The positions of the rows that have been taken, and that a later step will train on."""
        return [origin.position for origin in self._in_flight.values()] + list(self._restarted)

    def take(self, engine: Engine, step: int, steps_left: int) -> tuple[dict[GroupOrigin, RolloutGroup], Metrics]:
        """A batch of finished groups. Their adapters last until the next step."""
        settings, size = self._settings, self._settings.train.batch_size
        wanted = size * (1 + min(settings.rl.max_staleness, steps_left)) - len(self._in_flight)
        rows = {position: self._restarted.pop(position) for position in list(islice(self._restarted, wanted))}
        rows |= self._next_rows(wanted - len(rows))
        adapter = self._snapshot(engine, step) if settings.rl.max_staleness else DEFAULT_ADAPTER
        new = {}
        for position, prompt in rows.items():
            seed = derive_key(settings.seed, "rollout", position)
            new[seed], self._in_flight[seed] = prompt, GroupOrigin(position, step, adapter)
        assert settings.sampling.n
        groups, metrics = self._collector.advance(
            engine, new, settings.sampling.n, adapter, partial(self._choose, step)
        )
        return {self._in_flight.pop(seed): group for seed, group in groups.items()}, metrics

    def _choose(self, step: int, finished: Collection[int]) -> Sequence[int] | None:
        """The oldest groups that have finished, provided that the next steps can take all others in time."""
        size, staleness = self._settings.train.batch_size, self._settings.rl.max_staleness
        chosen = dict.fromkeys(islice((seed for seed in self._in_flight if seed in finished), size))
        left = (origin for seed, origin in self._in_flight.items() if seed not in chosen)
        is_in_time = all(step + 1 + place // size <= origin.step + staleness for place, origin in enumerate(left))
        return list(chosen) if len(chosen) == size and is_in_time else None

    def _snapshot(self, engine: Engine, step: int) -> str:
        name = f"step {step}"
        if name not in self._snapshots:
            for unused in sorted(self._snapshots - {origin.adapter for origin in self._in_flight.values()}):
                engine.remove_adapter(unused)
                self._snapshots.remove(unused)
            engine.snapshot(name)
            self._snapshots.add(name)
        return name
