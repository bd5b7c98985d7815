"""The sources of a run whose environment or agent brings its own tasks. Each of their rows is only a seed."""

from collections.abc import Sequence

from graftwork.config.reward_specs import BUILTIN_REWARDS
from graftwork.config.settings import Settings
from graftwork.config.sources import REASONING_GYM, DataSource, gym_task, resolve_sources
from graftwork.errors import UserError

# Seeds to train on are below this, and held-out ones from it up to twice as much. All fit in an int32.
FIRST_HELD_OUT_SEED = 2**30
_TRAINING_ROWS = 1_000_000
_EVAL_ROWS = 100
_MOST_ROWS = 20_000_000  # their order is held in memory


class SeedSource(DataSource):
    """Its `path` names a task of reasoning-gym, or else the environment or the agent."""

    is_held_out: bool = False

    @property
    def size(self) -> int:
        return self.max_rows or (_EVAL_ROWS if self.is_held_out else _TRAINING_ROWS)


def train_sources(settings: Settings) -> Sequence[DataSource]:
    """Those of `data.train`, or without any, the seeds for `rl.environment` or `rl.agent`."""
    data, rl = settings.data, settings.rl
    if data.train and gym_task(rl.environment):
        raise UserError(
            f"rl.environment={rl.environment} generates its own tasks. Remove data.train, or list tasks there and set "
            f"rl.environment={REASONING_GYM}."
        )
    if data.train or not rl.has_episodes:
        return [_resolved(settings, source, "data.train") for source in data.train_sources]
    if rl.environment == REASONING_GYM and not data.eval:
        raise UserError(f"rl.environment names no task. Give one, as in rl.environment={REASONING_GYM}:chain_sum.")
    if rl.environment == REASONING_GYM:
        return []
    return [_as_seeds(settings, *resolve_sources(rl.environment or rl.agent, data.max_rows), is_held_out=False)]


def eval_sources(settings: Settings) -> Sequence[DataSource]:
    return [_resolved(settings, source, "data.eval") for source in settings.data.eval_sources]


def endless_sources(settings: Settings) -> list[DataSource]:
    """Those to train on for which neither an epoch nor a share of the rows has a meaning."""
    return [source for source in train_sources(settings) if isinstance(source, SeedSource) and not source.max_rows]


def check_run_length(settings: Settings) -> None:
    if settings.train.steps or not (endless := endless_sources(settings)):
        return
    problem = f"{endless[0].path} has no end. Set train.steps"
    if not gym_task(endless[0].path):
        problem = f"data.train is not set. Give it, or if {endless[0].path} brings its own tasks, set train.steps"
    raise UserError(f"{problem}, or give the number of tasks as data.max_rows.")


def _resolved(settings: Settings, source: DataSource, key: str) -> DataSource:
    is_task, is_gym = gym_task(source.path) is not None, gym_task(settings.rl.environment) is not None
    if is_gym and not is_task:
        raise UserError(
            f"{key} has {source.path}, and rl.environment={settings.rl.environment} scores only its own tasks. "
            f"Give those as {REASONING_GYM}:NAME."
        )
    return _as_seeds(settings, source, is_held_out=key == "data.eval") if is_gym else source


def _as_seeds(settings: Settings, source: DataSource, *, is_held_out: bool) -> SeedSource:
    data, rl = settings.data, settings.rl
    if data.prompt or source.prompt:
        raise UserError(f"data.prompt or a source's prompt names a column, and {source.path} has none. Remove it.")
    for name in BUILTIN_REWARDS:
        if name in rl.reward and not (name == "regex" and rl.regex):
            raise UserError(f"rl.reward={name} reads a column of the data, and {source.path} has none. Remove it.")
    if (source.max_rows or 0) > _MOST_ROWS:
        raise UserError(f"max_rows={source.max_rows} is past the limit of {_MOST_ROWS:,} tasks. Lower it.")
    return SeedSource(**source.model_dump(), is_held_out=is_held_out)
