"""The signs that a run is going wrong, as one table of checks over its metrics.

A run that has solved its task also loses entropy and has flat groups, so those checks ask whether the reward is near
the best that any sample has had. This module imports no torch, so that `graftwork compare` is quick.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from graftwork.config.settings import Settings
from graftwork.trainers.callbacks import HealthWarning, Metrics
from graftwork.trainers.validations import main_metric

_LEAST_STEPS, _LEAST_GROUPS = 3, 16  # in a window, so that one odd prompt decides nothing
_STARTING_GROUPS = 4
_SOLVED = 0.85  # of the way from the lowest reward of any sample to the highest
_NEARLY_ALL = 0.9
_OPEN_ENDED_ENTROPY = 1.5  # nats for each token


@dataclass
class _HeldOutLoss:
    lowest: float
    lowest_step: int
    latest: float
    latest_step: int
    rises: int = 0  # validations in a row that were clearly above the lowest

    def add(self, step: int, loss: float) -> None:
        self.latest, self.latest_step = loss, step
        if loss < self.lowest:
            self.lowest, self.lowest_step = loss, step
        self.rises = self.rises + 1 if self.is_above_lowest(0.02) else 0

    def is_above_lowest(self, share: float) -> bool:
        """Near 0, a loss doubles by chance, so a small one must rise as far as a loss of 0.5 would."""
        return self.latest - self.lowest > share * max(abs(self.lowest), 0.5)


class Evidence:
    """What the checks read. Adding a step takes the same time however long the run is."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.window = max(_LEAST_STEPS, math.ceil(_LEAST_GROUPS / settings.train.batch_size))
        self.first: list[Metrics] = []  # the run's first window
        self.recent: deque[Metrics] = deque(maxlen=self.window)
        self.lowest_reward, self.highest_reward = math.inf, -math.inf
        self.held_out_key = "eval_teacher_kl" if main_metric(settings) == "teacher_kl" else "eval_loss"
        self.held_out: dict[str, _HeldOutLoss] = {}  # by metric

    def add(self, line: Metrics) -> None:
        self.recent.append(line)
        if len(self.first) < self.window:
            self.first.append(line)
        if "reward" in line:  # earlier releases logged only the mean
            self.lowest_reward = min(self.lowest_reward, line.get("reward_min", line["reward"]))
            self.highest_reward = max(self.highest_reward, line.get("reward_max", line["reward"]))
        self.add_validation(line)

    def add_validation(self, line: Metrics) -> None:
        for prefix, step in ((f"initial_{self.held_out_key}", 0), (self.held_out_key, self.step)):
            for key in [key for key in line if key.startswith(prefix)]:
                start = _HeldOutLoss(line[key], step, line[key], step)
                self.held_out.setdefault(key.removeprefix("initial_"), start).add(step, line[key])

    @property
    def step(self) -> int:
        return int(self.recent[-1]["step"])

    @property
    def span(self) -> str:
        return f"steps {self.recent[0]['step']:,.0f} to {self.step:,}"

    def at_start(self, key: str) -> float:
        """Over few steps, since a collapse may be quick. A missing metric is NaN, so that no comparison holds."""
        return _mean(self.first[: math.ceil(_STARTING_GROUPS / self.settings.train.batch_size)], key)

    def latest(self, key: str) -> float:
        return self.recent[-1].get(key, math.nan)

    def mean(self, key: str) -> float:
        """Over the last window, once there is a whole one."""
        return _mean(self.recent, key) if len(self.recent) == self.window else math.nan

    def reward_level(self, reward: float) -> float:
        """0 at the lowest reward of any sample so far, and 1 at the highest. It is 0 if those are equal."""
        span = self.highest_reward / 2 - self.lowest_reward / 2  # a reward may be any finite float
        return (reward / 2 - self.lowest_reward / 2) / span if span > 0 else 0.0

    @property
    def is_solved(self) -> bool:
        return self.reward_level(self.mean("reward")) >= _SOLVED

    @property
    def lower_the_rate(self) -> str:
        return f"lower optim.lr from {self.settings.learning_rate:g}"

    @property
    def restrain_the_policy(self) -> str:
        kl_coef = self.settings.rl.kl_coef
        penalty = f"raise rl.kl_coef from {kl_coef:g}" if kl_coef else "add a KL penalty such as rl.kl_coef=0.04"
        return f"{self.lower_the_rate}, or {penalty}"

    @property
    def raise_the_limit(self) -> str:
        turns = " or rl.max_turns" if self.settings.rl.has_episodes else ""
        return (
            f"Raise sampling.max_new_tokens from {self.settings.sampling.max_new_tokens:,}{turns}. If the samples "
            "ramble on, check that the model knows its stop token, or set sampling.stop."
        )


def _mean(lines: Iterable[Metrics], key: str) -> float:
    values = [line[key] for line in lines if key in line]
    return sum(value / len(values) for value in values) if values else math.nan


class Symptom(NamedTuple):
    figures: str
    advice: str


def _length_collapse(run: Evidence) -> Symptom | None:
    start, length, empty = run.at_start("length"), run.mean("length"), run.latest("empty_share")
    if empty >= 1 / 3:
        figures = f"{empty:.0%} of the samples of step {run.step:,} are empty."
    elif length <= start / 4:
        figures = f"The mean length fell from {start:,.1f} tokens at first to {length:,.1f} in {run.span}."
    else:
        return None
    source = "reward" if run.settings.uses_reward else "teacher"
    advice = f"Check in rollouts.jsonl that the {source} does not favour saying little or nothing."
    return Symptom(figures, f"{advice} If it does not, {run.restrain_the_policy}.")


def _entropy_collapse(run: Evidence) -> Symptom | None:
    start, entropy, repeated = run.at_start("entropy"), run.mean("entropy"), run.mean("repeat_share")
    # A high reward does not excuse one answer to every prompt, or the loss of all variety in open-ended text.
    is_one_answer = repeated >= _NEARLY_ALL and run.settings.train.batch_size > 1
    if not entropy < start / 10 or (run.is_solved and not is_one_answer and start < _OPEN_ENDED_ENTROPY):
        return None
    metric = main_metric(run.settings)
    outcome = f"{repeated:.0%} of the samples alike" if is_one_answer else f"a {metric} of {run.mean(metric):.3g}"
    return Symptom(
        f"Entropy fell from {start:.3g} at first to {entropy:.2g} in {run.span}, with {outcome}.",
        f"The model has stopped exploring. Unless its samples are what you want, {run.restrain_the_policy}, and start "
        "again.",
    )


def _no_gradient(run: Evidence) -> Symptom | None:
    cut, is_masked = run.latest("truncated_share"), run.settings.rl.mask_truncated
    has_only_penalties = cut == run.latest("flat_group_share") == 1  # a KL penalty has a gradient all the same
    if not (
        (has_only_penalties and not run.settings.has_teacher) or (cut >= _NEARLY_ALL and run.latest("grad_norm") == 0)
    ):
        return None
    best = run.recent[-1].get("reward_max", run.latest("reward"))
    if not is_masked and run.reward_level(best) >= _SOLVED:  # a cut sample can be right, so the cut is not at fault
        return None
    cause = "rl.mask_truncated leaves those out" if is_masked else "no sample beat the others of its group"
    return Symptom(
        f"Step {run.step:,} learnt nothing: {cut:.0%} of its samples were cut off at the limit, and {cause}.",
        run.raise_the_limit,
    )


def _cut_samples(run: Evidence) -> Symptom | None:
    cut = run.mean("truncated_share")
    # A teacher scores each token, so a cut sample teaches as much as a whole one.
    if not cut >= 0.5 or not (run.settings.uses_reward or run.settings.rl.mask_truncated):
        return None
    # A run may read only the start of each sample, and so cut them all by design. That is fine while it learns.
    if _mean(run.first, "truncated_share") >= _NEARLY_ALL and not run.settings.rl.mask_truncated:
        gain = run.reward_level(run.mean("reward")) - run.reward_level(_mean(run.first, "reward"))
        if run.step < 3 * run.window or gain >= 0.1 or run.is_solved:
            return None
    return Symptom(f"{cut:.0%} of the samples of {run.span} were cut off at the limit.", run.raise_the_limit)


def _flat_groups(run: Evidence) -> Symptom | None:
    is_flat_from_the_start = run.step >= _LEAST_STEPS and _mean(run.first, "flat_group_share") == 1
    flat = 1.0 if is_flat_from_the_start and len(run.recent) < run.window else run.mean("flat_group_share")
    if not flat >= _NEARLY_ALL or run.is_solved or run.settings.has_teacher:
        return None
    return Symptom(
        f"In {flat:.0%} of the groups of {run.span} all rewards are equal, so they teach nothing. The mean reward is "
        f"{_mean(run.recent, 'reward'):.3g}.",
        "Check the reward in rollouts.jsonl. If the prompts are too hard or too easy, choose others, reward partial "
        "progress, or raise sampling.n or rl.resample.",
    )


def _runaway_kl(run: Evidence) -> Symptom | None:
    # One unlikely token can make a step's estimate huge, so a single step decides nothing.
    values = [line["kl"] for line in run.recent if "kl" in line][-_LEAST_STEPS:]
    if len(values) < _LEAST_STEPS or not (kl := median(values)) >= 1:
        return None
    return Symptom(
        f"The KL from the starting policy has reached {kl:.3g} for each token, at step {run.step:,}.",
        f"Read the samples in rollouts.jsonl. If they have degraded, {run.restrain_the_policy}.",
    )


def _held_out_loss_rising(run: Evidence) -> Symptom | None:
    for key, loss in sorted(run.held_out.items(), key=lambda entry: entry[1].lowest - entry[1].latest):  # worst first
        if loss.rises < 2 and not loss.is_above_lowest(0.1):
            continue
        when = f"after step {loss.lowest_step:,}" if loss.lowest_step else "before training"
        figures = f"{key} rose from {loss.lowest:.4g} {when} to {loss.latest:.4g} after step {loss.latest_step:,}."
        if not loss.lowest_step:
            return Symptom(figures, f"Check that the training rows resemble those, and {run.lower_the_rate}.")
        advice = "The model is overfitting. Train for fewer steps, or on more rows."
        if key != run.held_out_key:
            advice += " If training has few rows like that source's, give them more weight."
        if not run.settings.train.keep_best:
            advice += " train.keep_best=true keeps the best step, and train.patience stops soon after it."
        return Symptom(figures, advice)
    return None


def _dead_experts(run: Evidence) -> Symptom | None:
    if not (dead := run.latest("dead_expert_share")) >= 0.25:
        return None
    coef = run.settings.moe.aux_loss_coef
    if run.settings.tuning == "full":
        balance = f"Raise moe.aux_loss_coef from {coef:g}" if coef else "Set moe.aux_loss_coef=0.01"
        advice = f"{balance}, or {run.lower_the_rate}."
    else:
        advice = (
            f"Those experts learn nothing. Train on more varied rows, or if the share has grown, {run.lower_the_rate}."
        )
    return Symptom(f"{dead:.0%} of the experts got no token in the count that ended at step {run.step:,}.", advice)


class Check(NamedTuple):
    metric: str  # it runs at the steps that log this
    find: Callable[[Evidence], Symptom | None]


CHECKS = {
    "Length collapse": Check("length", _length_collapse),
    "Entropy collapse": Check("entropy", _entropy_collapse),
    "No gradient": Check("truncated_share", _no_gradient),
    "Cut samples": Check("truncated_share", _cut_samples),
    "Flat groups": Check("flat_group_share", _flat_groups),
    "Runaway KL": Check("kl", _runaway_kl),
    "Held-out loss rising": Check("eval_loss", _held_out_loss_rising),
    "Held-out KL rising": Check("eval_teacher_kl", _held_out_loss_rising),
    "Dead experts": Check("dead_expert_share", _dead_experts),
}


class HealthMonitor:
    """Follows a run step by step. Its warnings depend only on the metrics, so a resume finds the same ones again."""

    def __init__(self, settings: Settings, history: Iterable[Metrics] = ()) -> None:
        self._evidence = Evidence(settings)
        self._warnings: dict[str, HealthWarning] = {}
        for line in history:
            self.add(line)

    @property
    def warnings(self) -> list[HealthWarning]:
        """Each with its latest figures, in the order in which they arose."""
        return list(self._warnings.values())

    def add(self, line: Metrics) -> list[HealthWarning]:
        """Returns the warnings that this step is the first to give."""
        self._evidence.add(line)
        return self._check(line)

    def add_to_last(self, validation: Metrics) -> list[HealthWarning]:
        """For a step whose validation was interrupted, and is made up for after a resume."""
        self._evidence.add_validation(validation)
        return self._check(validation)

    def _check(self, line: Metrics) -> list[HealthWarning]:
        step, known = self._evidence.step, set(self._warnings)
        for title, check in CHECKS.items():
            if check.metric not in line:
                continue
            earlier = self._warnings.get(title)
            if symptom := check.find(self._evidence):
                self._warnings[title] = HealthWarning(title, *symptom, earlier.first_step if earlier else step)
            elif earlier:
                self._warnings[title] = earlier._replace(has_passed=True)
        return [warning for title, warning in self._warnings.items() if title not in known]
