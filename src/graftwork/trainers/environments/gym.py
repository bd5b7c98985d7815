"""The tasks of reasoning-gym. A row's seed gives a question, and the task's own scorer grades the one reply."""

import copy
import dataclasses
import hashlib
import os
import random
import re
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from graftwork.config.seed_sources import FIRST_HELD_OUT_SEED
from graftwork.config.sources import REASONING_GYM
from graftwork.errors import UserError, error_summary, suggest
from graftwork.trainers.environments.protocol import (
    Ending,
    Environment,
    EnvironmentTraits,
    Episode,
    Json,
    Opening,
    Reply,
    Task,
)
from graftwork.trainers.rewards.builtin import last_box, without_reasoning
from graftwork.trainers.user_code.calls import seed_generators

_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_HELD_OUT_ONE_IN = 8  # questions
_BATCH = 16  # entries of one data set; some tasks generate them all at once, and others load a file for each data set
_MOST_BATCHES = 32
_CACHED_ENTRIES = 4096
_NOT_OPTIONS = {"seed": "Set seed", "size": "Set data.max_rows"}


class GymEnvironment(Environment):
    """`tasks` has each as NAME or NAME:OPTION=VALUE:..., as a row's `task` column does."""

    traits = EnvironmentTraits(shares_opening=True, gives_state=True, can_replay=True, needs_isolation=False)

    def __init__(self, tasks: Collection[str]) -> None:
        if not find_spec("reasoning_gym"):
            raise UserError(
                f"rl.environment={REASONING_GYM} needs reasoning-gym. Install it with "
                "pip install 'graftwork[environments]'."
            )
        self._generators = {task: TaskGenerator(task) for task in tasks}

    def begin(self, task: Task) -> Episode:
        generator = self._generators[task.row["task"]]
        return _GymEpisode(generator, generator.entry(task.row["seed"]))


class TaskGenerator:
    """One task with its options."""

    def __init__(self, spec: str) -> None:
        self._what = f"{REASONING_GYM}:{spec}"
        self._name, *pairs = re.split(r":(?=\w+=)", spec)
        texts = dict(pair.split("=", 1) for pair in pairs)
        self.instruction = texts.pop("instruction", _INSTRUCTION)
        config = self._config_class()
        self._options = {key: self._parse_option(config, key, text) for key, text in texts.items()}
        try:
            self._scorer = self._dataset(0)
        except Exception as error:  # most tasks check their options with assertions
            raise UserError(f"{self._what}: the task refuses its options ({error_summary(error)}).") from None
        self.entry = lru_cache(_CACHED_ENTRIES)(self._generate)

    def score(self, reply: str, entry: Json) -> float:
        """Scorers give part credit for any text that contains the answer, so only a marked answer may earn that."""
        if (answer := marked_answer(reply)) is not None:
            return self._grade(answer, entry)
        reply = without_reasoning(reply)
        last_line, last_word = reply.rpartition("\n")[2], "".join(reply.split()[-1:]).strip("*$`\"'").rstrip(".!*$`\"'")
        return float(any(self._grade(guess, entry) >= 1 for guess in dict.fromkeys((reply, last_line, last_word))))

    def _grade(self, answer: str, entry: Json) -> float:
        if not answer:
            return 0.0
        with suppress(Exception, SystemExit):
            return float(self._scorer.score_answer(answer, copy.deepcopy(entry)))
        # Some scorers raise on text that they cannot parse. One that also raises on its own answer is at fault itself.
        self._scorer.score_answer(entry["answer"], copy.deepcopy(entry))
        return 0.0

    def _generate(self, seed: int) -> Json:
        """Different seeds can give one question, so its text decides whether it may be trained on or held out."""
        is_held_out, seeds = seed >= FIRST_HELD_OUT_SEED, random.Random(seed)
        seed_generators(seed)
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):  # one task prints its progress
            for _ in range(_MOST_BATCHES):
                dataset = self._dataset(seeds.getrandbits(31))
                for index in range(_BATCH):
                    entry: Json = dataset[index]
                    digest = hashlib.sha256(entry["question"].encode()).digest()
                    if (digest[0] % _HELD_OUT_ONE_IN == 0) == is_held_out:
                        return entry
        raise UserError(
            f"{self._what} has too few different questions to {'hold out' if is_held_out else 'train on'} any. "
            "Give it options that allow more."
        )

    def _dataset(self, seed: int) -> Any:
        from reasoning_gym import create_dataset

        return create_dataset(self._name, size=_BATCH, seed=seed, **self._options)

    def _config_class(self) -> Any:
        from reasoning_gym.factory import DATASETS

        if self._name == "composite":
            raise UserError(f"{self._what}: list tasks to mix in data.train, with rl.environment={REASONING_GYM}.")
        if self._name not in DATASETS:
            names = sorted(DATASETS.keys() - {"composite"})
            hint = suggest(self._name, names) or f" It has {', '.join(names)}."
            if re.search(r"\W", self._name):
                hint = " Write options as NAME:OPTION=VALUE:OPTION=VALUE."
            raise UserError(f"{self._what}: reasoning-gym has no task {self._name!r}.{hint}")
        return DATASETS[self._name][1]

    def _parse_option(self, config: Any, key: str, text: str) -> Any:
        """Reads the text as YAML, or else as it is, and converts it to the type that the task declares."""
        if key in _NOT_OPTIONS:
            raise UserError(f"{self._what}: {key} is not an option of a task. {_NOT_OPTIONS[key]} instead.")
        known = [field.name for field in dataclasses.fields(config) if field.name not in _NOT_OPTIONS]
        if key not in known:
            known.append("instruction")
            raise UserError(
                f"{self._what}: the task has no option {key}.{suggest(key, known)} It has {', '.join(known)}."
            )
        # Some tasks declare a type that their own default does not have, such as an int for 0.2.
        declared, default = get_type_hints(config)[key], getattr(config, key, None)
        adapter = TypeAdapter(declared if default is None else declared | type(default))
        with suppress(yaml.YAMLError, ValidationError):
            return adapter.validate_python(yaml.safe_load(text))
        try:
            return adapter.validate_python(text)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise UserError(f"{self._what}: {key} {reason}. A list is written as [1,2] or ['+','-'].") from None


class _GymEpisode(Episode):
    def __init__(self, generator: TaskGenerator, entry: Json) -> None:
        self._generator, self._entry = generator, entry

    def open(self) -> Opening:
        return Opening(f"{self._entry['question'].rstrip()}\n\n{self._generator.instruction}".rstrip())

    def step(self, reply: Reply) -> Ending:
        state = self._entry | {"marked_answer": marked_answer(reply.text)}
        return Ending(self._generator.score(reply.text, self._entry), state)

    def cut_short(self) -> Ending:
        raise AssertionError("every reply ends its episode")


def marked_answer(reply: str) -> str | None:
    """What the last <answer> tags or else the last \\boxed{} hold, after any reasoning."""
    reply = without_reasoning(reply)
    _, has_tags, tagged = reply.rpartition("</answer>")[0].rpartition("<answer>")
    answer = tagged if has_tags else last_box(reply)
    return None if answer is None else answer.strip()
