"""Finds the answers in a row that a built-in reward compares a completion with."""

import json
import logging
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from graftwork.config.settings import Settings
from graftwork.config.sources import DataSource
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt
from graftwork.data.messages import describe
from graftwork.data.nested import decode_cell, look_up
from graftwork.errors import UserError
from graftwork.trainers.rewards.builtin import is_readable

log = logging.getLogger(__name__)

_OWN_ANSWER = "last assistant turn"  # stands for `EncodedPrompt.answer` among the names of columns
_ANSWER_COLUMNS = (
    *("answer", "ground_truth", "reward_model.ground_truth", "solution"),
    *("completion", "output", "response", "target", "label"),
    *("answers", "extra_info.answer", "final_answer", "expected_answer", "reference_answer", _OWN_ANSWER),
)
_ANSWER_KEYS = ("text", "value", "aliases", "target")  # of an answer that is an object, as in SQuAD and TriviaQA


class AnswerFinder:
    """The answers for the built-in reward `name`. Making one checks every row, so that no mistake waits for a step."""

    def __init__(self, name: str, settings: Settings, datasets: Sequence[PromptDataset]) -> None:
        self._name, self._pattern = name, settings.rl.regex if name == "regex" else None
        self._named = settings.data.completion
        self._chosen: dict[DataSource | None, str] = {}
        if self._pattern:
            return
        # Each data set has one answer column. A row that leaves it empty is not graded against some other column.
        self._chosen = {dataset.entry: column for dataset in datasets if (column := self._choose_column(dataset))}
        unanswered = [self._unanswered_rows(dataset) for dataset in datasets]
        are_useless = [len(rows) == len(dataset.trainable) for dataset, rows in zip(datasets, unanswered, strict=True)]
        is_only_reward = len(settings.rl.reward) == 1 and not settings.rl.has_episodes
        for dataset, rows, is_useless in zip(datasets, unanswered, are_useless, strict=True):
            if is_useless and (is_only_reward or all(are_useless)):
                raise self._no_answer_error(dataset)
            if rows:
                problem = self._problem(dataset[rows[0]])
                log.warning("rl.reward=%s gives no reward to %d of the rows. The first is %s", name, len(rows), problem)

    def answers(self, prompt: EncodedPrompt) -> list[str]:
        """Any of these texts is right. For `regex` they are patterns."""
        if self._pattern:
            return [self._pattern]
        column, value = self._first_value(prompt, self._columns(prompt))
        # A list in a CSV cell is text. But such text may also be just what `exact_match` wants the model to write.
        if self._name in ("number", "math") or column.lower().endswith("answers"):
            decoded = decode_cell(value)
            is_list_of_texts = isinstance(decoded, list) and all(isinstance(entry, str | dict) for entry in decoded)
            value = decoded if is_list_of_texts or isinstance(decoded, dict) else value
        return [text for text in _as_texts(value) if is_readable(self._name, text)]

    def _candidates(self, dataset: PromptDataset) -> Sequence[str]:
        named = "pattern" if self._name == "regex" else dataset.entry.completion or self._named
        return (named,) if named else _ANSWER_COLUMNS

    def _columns(self, prompt: EncodedPrompt) -> list[str]:
        """The answer column of the prompt's data set. If that has none, it is those that the others have."""
        if prompt.source in self._chosen:
            return [self._chosen[prompt.source]]
        own = prompt.source and self._name != "regex" and prompt.source.completion
        return [own] if own else list(dict.fromkeys(self._chosen.values()))

    def _first_value(self, prompt: EncodedPrompt, columns: Sequence[str]) -> tuple[str, Any]:
        for column in columns:
            value = prompt.answer if column == _OWN_ANSWER else look_up(prompt.columns, column)
            if not _is_empty(value):
                return column, value
        return "", None

    def _choose_column(self, dataset: PromptDataset) -> str | None:
        """The first of the candidates that is filled in some row."""
        candidates = self._candidates(dataset)
        filled = {self._first_value(dataset[row], candidates)[0] for row in dataset.trainable}
        return next((column for column in candidates if column in filled), None)

    def _unanswered_rows(self, dataset: PromptDataset) -> list[int]:
        return [row for row in map(int, dataset.trainable) if not self.answers(dataset[row])]

    def _problem(self, prompt: EncodedPrompt) -> str:
        column, value = self._first_value(prompt, self._columns(prompt))
        if column:
            return f"{prompt.origin}, whose {column} cannot be read: {describe(value)}."
        return f"{prompt.origin}, which has no {' or '.join(self._columns(prompt))}."

    def _no_answer_error(self, dataset: PromptDataset) -> UserError:
        if self._choose_column(dataset):
            problem = f"can grade no row. The first is {self._problem(dataset[dataset.trainable[0]])}"
        else:
            problem = (
                f"needs the column {self._candidates(dataset)[0]}, which no row of {dataset.source} fills. "
                f"The rows have {', '.join(sorted(dataset.columns))}."
            )
        fix = "Name the answer's column with data.completion, as COLUMN or COLUMN.KEY, or choose another reward."
        return UserError(f"rl.reward={self._name} {problem} {'Set rl.regex.' if self._name == 'regex' else fix}")


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _as_texts(value: Any) -> list[str]:
    match value:
        case str():
            return [value]
        case bool():
            return [json.dumps(value), str(value)]
        case int():
            return [str(value)]
        case float() if math.isfinite(value):  # a table with gaps stores 72 as 72.0
            return list(dict.fromkeys([format(Decimal(repr(value)), "f").removesuffix(".0"), repr(value)]))
        case [*_, {"role": _} | {"from": _} as last_message]:
            return _as_texts(last_message)
        case [*entries]:
            return [text for entry in entries for text in _as_texts(entry)]
        case {"content": list(parts)}:
            return ["".join(_as_texts(parts))]
        case {"content": content}:
            return _as_texts(content)
        case dict():
            return _as_texts([value.get(key) for key in _ANSWER_KEYS])
    return []
