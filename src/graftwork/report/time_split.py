"""Where the time of RL's steps went, and what to try if most of it was spent waiting."""

from collections.abc import Sequence
from typing import NamedTuple

from graftwork.config.settings import Settings
from graftwork.trainers.callbacks import Metrics

PHASES = {phase: f"{phase}_seconds" for phase in ("sampling", "waiting", "scoring", "training")}  # and their metrics

_SECONDS_WORTH_A_HINT = 10


class PhaseTime(NamedTuple):
    name: str
    seconds: float
    share: float


def time_split(history: Sequence[Metrics]) -> list[PhaseTime]:
    """Empty if no step has logged its phases, as outside RL."""
    seconds = {phase: sum(line.get(key, 0) for line in history) for phase, key in PHASES.items()}
    total = sum(seconds.values())
    return [PhaseTime(phase, own, own / total) for phase, own in seconds.items()] if total > 0 else []


def speed_hint(history: Sequence[Metrics], settings: Settings) -> str:
    """Empty unless waiting took most of these steps."""
    slowest = max(time_split(history), key=lambda phase: phase.seconds, default=None)
    if not slowest or slowest.name != "waiting" or slowest.share <= 0.5 or slowest.seconds < _SECONDS_WORTH_A_HINT:
        return ""
    rl, ways = settings.rl, []
    if rl.concurrency < (episodes := settings.train.batch_size * (settings.sampling.n or 1)):
        ways.append(f"raise rl.concurrency from {rl.concurrency:,}, since a step has {episodes:,} episodes")
    if not rl.max_staleness and settings.tuning == "lora":
        ways.append("set rl.max_staleness=1, so that a step need not wait for its slowest episodes")
    if not ways:
        ways.append("raise train.batch_size and rl.concurrency together, so that more episodes wait at once")
    return f"{slowest.share:.0%} of the time went on waiting for the episodes' code. You can {', or '.join(ways)}."
