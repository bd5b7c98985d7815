"""Calls reward functions and environments in a child process, and deals with their failures.

In that process the user's code has a main thread, which `signal.alarm` needs, and it can be killed after a time-out.
Only rank 0 has such a process, and every rank gets its answers.
"""

import logging
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any

from graftwork.config.sections.objectives import RlSettings
from graftwork.config.settings import Settings
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt
from graftwork.distributed import parallel_state
from graftwork.errors import RunError, UserError
from graftwork.rng import derive_key
from graftwork.trainers.rewards.answers import AnswerFinder
from graftwork.trainers.rewards.builtin import BUILTINS
from graftwork.trainers.rewards.worker import CALL_KEYS

log = logging.getLogger(__name__)

_LOAD_SECONDS = 600  # a reward function's file may load a model
_TIMEOUTS_TO_GIVE_UP = 5  # in a row, within one batch
_PATIENCE = 3  # batches in a row that mostly fail before the run stops, or that are all None before it warns
# The child process is not a rank, and libraries in it must not take it for one.
_JOB_VARIABLE = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


class CallError(RunError):
    """The call raised, or its process died. The message is the traceback, if there is one."""


class CallTimeoutError(CallError):
    pass


class WorkerProcess(AbstractContextManager[Any]):
    def __init__(self, timeout: float, *setup: Any) -> None:
        """`setup` is the call that loads the code. It is made now, and again whenever the process is replaced."""
        self._timeout, self._setup = timeout, setup
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._loaded = parallel_state.get_world_group().run_on_rank0(self._start)
        except BaseException as error:
            self._kill()
            if isinstance(error, CallError):
                raise UserError(f"{setup[1]} cannot be loaded: {str(error).splitlines()[-1]}") from None
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `worker.UserCodeWorker`."""
        return parallel_state.get_world_group().run_on_rank0(lambda: self._call(method, *arguments))

    def __exit__(self, *_: object) -> None:
        self._kill()

    def _kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._process = None

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._process is None:
            self._start()
        return self._exchange(self._timeout, method, *arguments)

    def _start(self) -> Any:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-u", "-P", "-m", "graftwork.trainers.rewards.worker"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                env={name: value for name, value in os.environ.items() if not _JOB_VARIABLE.fullmatch(name)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # what the user's code prints must not mix with results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        return self._exchange(max(self._timeout, _LOAD_SECONDS), *self._setup)

    def _exchange(self, seconds: float, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(min(seconds, 1e6)):  # a far longer wait overflows
                self._kill()
                raise CallTimeoutError(f"It did not return within rl.timeout={seconds:g} seconds.")
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            self._kill()
            raise CallError("Its process died.") from None
        if kind == "user_error":
            raise UserError(value)
        if kind == "failure":
            raise CallError(value)
        return value


class FailureMonitor:
    """Tells code that fails now and then from code that keeps failing. Calls add their failures to `errors`."""

    def __init__(self, what: str) -> None:
        self.errors: list[CallError] = []
        self._what, self._bad_batches = what, 0
        self._has_worked = self._has_failed = False

    def end_batch(self, left_out: int, samples: int) -> None:
        """Stops the run if nothing has ever worked, or if most of a batch failed several times in a row."""
        self._has_worked |= left_out < samples
        self._bad_batches = self._bad_batches + 1 if 2 * left_out > samples else 0
        if not self.errors:
            return
        traceback = str(self.errors[0]).strip()
        self.errors.clear()
        if not self._has_worked or self._bad_batches >= _PATIENCE:
            raise RunError(f"{self._what} keeps failing, now on {left_out} of {samples} samples:\n\n{traceback}\n\n")
        reason = traceback.splitlines()[-1] if self._has_failed else traceback
        log.warning("%s failed, and %d of %d samples are left out: %s", self._what, left_out, samples, reason)
        self._has_failed = True


@dataclass
class RewardScores:
    """One reward function's results for a batch, or an environment's."""

    values: list[float | None]
    failed: set[int] = field(default_factory=set)  # samples whose call raised or timed out
    failures: int = 0  # the number of calls that failed
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)


class RewardClient(WorkerProcess):
    def __init__(self, settings: Settings, datasets: Sequence[PromptDataset]) -> None:
        rl = settings.rl
        self._columns = all_columns(datasets)
        if (hidden := [name for name in self._columns if name in CALL_KEYS]) and set(rl.reward) - set(BUILTINS):
            log.warning(
                "Reward functions get an argument of the same name in place of the column %s. Rename it to pass it on.",
                " and ".join(hidden),
            )
        self._answers = {spec: AnswerFinder(spec, settings, datasets) for spec in rl.reward if spec in BUILTINS}
        super().__init__(rl.timeout, "load_rewards", rl.reward, self._columns, rl.regex)
        self._monitors = {spec: FailureMonitor(f"rl.reward={spec}") for spec in rl.reward}
        self._none_batches = dict.fromkeys(rl.reward, 0.0)  # since the start; -inf once a function has given a reward

    def score(
        self,
        prompts: Sequence[EncodedPrompt],
        completions: Sequence[tuple[str, list[int]]],
        group_size: int,
        state: Mapping[str, float],
        seed: int,
    ) -> dict[str, RewardScores]:
        """Calls every reward function. There is a prompt for each completion, which is its text and its tokens."""
        # As in TRL, a completion is a list of messages if its prompt is, and a prefill belongs to the prompt.
        arguments: dict[str, list[Any]] = {
            **{column: [prompt.columns.get(column) for prompt in prompts] for column in self._columns},
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
                for prompt, (text, _) in zip(prompts, completions, strict=True)
            ],
            "completion_ids": [ids for _, ids in completions],
        }
        origins, by_function = [prompt.origin for prompt in prompts], {}
        for spec, monitor in self._monitors.items():
            given = arguments
            if finder := self._answers.get(spec):
                given = {"completions": arguments["completions"], "answers": list(map(finder.answers, prompts))}
            by_function[spec] = scores = self._score_with_retries(spec, given, origins, group_size, state, seed)
            monitor.end_batch(len(scores.failed), len(scores.values))
            self._none_batches[spec] = self._none_batches[spec] + 1 if set(scores.values) == {None} else -math.inf
            if self._none_batches[spec] == _PATIENCE:
                log.warning("rl.reward=%s has given None for every sample so far.", spec)
        return by_function

    def _score_with_retries(
        self,
        spec: str,
        arguments: Mapping[str, list[Any]],
        origins: list[str],
        group_size: int,
        state: Mapping[str, float],
        seed: int,
    ) -> RewardScores:
        """Scores the whole batch, or if that fails, each group.

        In a group that fails, calls on single samples only find the bad ones. The rest are then scored together, since
        a reward function may compare a group's samples.
        """
        errors, timeouts, count = self._monitors[spec].errors, 0, len(origins)

        def attempt(indices: Sequence[int]) -> RewardScores | None:
            nonlocal timeouts
            if timeouts == _TIMEOUTS_TO_GIVE_UP or not indices:
                return None
            selected = {key: [values[index] for index in indices] for key, values in arguments.items()}
            rows = [origins[index] for index in indices]
            try:
                values, metrics, extras = self.call("reward", spec, selected, rows, state, derive_key(seed, *indices))
            except CallError as error:
                errors.append(error)
                timeouts += isinstance(error, CallTimeoutError)
                return None
            timeouts = 0
            extras = {name: column for name, column in extras.items() if len(column) == len(values)}
            return RewardScores(values, metrics=metrics, extras=extras)

        if scores := attempt(range(count)):
            return scores
        scores = RewardScores([None] * count, failed=set(range(count)))
        for start in range(0, count, group_size):
            group: Sequence[int] = range(start, start + group_size)
            if not (retried := attempt(group)):
                group = [index for index in group if attempt([index])]
                retried = attempt(group)
            if retried:
                for index, value in zip(group, retried.values, strict=True):
                    scores.values[index] = value
                    scores.failed.remove(index)
        scores.failures = len(errors)
        return scores


class EnvironmentClient(WorkerProcess):
    """An environment is a class, with one instance for each episode. docs/rl.md#episodes describes its interface."""

    def __init__(self, rl: RlSettings, datasets: Sequence[PromptDataset]) -> None:
        self._columns = all_columns(datasets)
        super().__init__(rl.timeout, "load_environment", rl.environment, self._columns)
        self._monitor = FailureMonitor(f"rl.environment={rl.environment}")
        self.role, self.unfinished_reward = self._loaded

    def step(
        self, episode: int, prompt: EncodedPrompt, replies: list[str], seed: int
    ) -> str | float | CallError | None:
        """`replies` are all of the model's turns so far. Returns an observation, the final reward, or the failure."""
        row = {column: prompt.columns.get(column) for column in self._columns}
        try:
            return self.call("step", episode, row, prompt.origin, replies, seed)
        except CallError as error:
            self._monitor.errors.append(error)
            return error

    def end_batch(self, episodes: int) -> None:
        self._monitor.end_batch(len(self._monitor.errors), episodes)
        self.call("forget_episodes")


def all_columns(datasets: Sequence[PromptDataset]) -> list[str]:
    """The user's code is offered each of these for every row, with None where the row has no value."""
    return sorted({column for dataset in datasets for column in dataset.columns})


def rewards_by_sample(by_function: Mapping[str, RewardScores], group: range) -> list[dict[str, float]]:
    """The rewards that add up to the total of each sample of a group. A sample that is left out has none.

    A function that returns None for the whole group does not apply to its prompt, as with TRL's mixed tasks. A None
    for only some samples, or a failure, leaves those out: adding nothing would rank them as if they had scored 0.
    """
    applying = {
        spec: scores.values
        for spec, scores in by_function.items()
        if any(scores.values[index] is not None or index in scores.failed for index in group)
    }
    by_sample = [
        {spec: reward for spec, values in applying.items() if (reward := values[index]) is not None} for index in group
    ]
    return [rewards if len(rewards) == len(applying) else {} for rewards in by_sample]
