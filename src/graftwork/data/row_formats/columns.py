"""A row's columns, and the names that data sets give them."""

import math
from collections.abc import Iterable
from typing import Any

from graftwork.data.nested import decode_cell, look_up
from graftwork.errors import UserError, suggest

CHAT_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOLS_COLUMNS = ("tools", "functions")
INPUT_COLUMNS = ("input", "context")  # what an instruction or a question is about, as Alpaca's `input`
PROMPT_COMPLETION_COLUMNS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("problem", "solution"),
    ("input", "output"),
)
PROMPT_COLUMNS = (*dict.fromkeys(prompt for prompt, _ in PROMPT_COMPLETION_COLUMNS), *CHAT_COLUMNS, "query")
COMPLETION_COLUMNS = tuple(dict.fromkeys(completion for _, completion in PROMPT_COMPLETION_COLUMNS))
PREFERENCE_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("preferred_completion", "non_preferred_completion"),
)
LABEL_COLUMNS = ("kto_tag", "label")
_MAY_HOLD_MESSAGES = {"prompt", "completion", *CHAT_COLUMNS}.union(*PREFERENCE_COLUMNS)


class Columns(dict[str, Any]):
    """A row's non-null values, under their own names and in lower case. It records which columns are read."""

    def __init__(self, fields: dict[str, Any], *, is_all_text: bool = False) -> None:
        present = {name: value for name, value in fields.items() if value is not None}
        if is_all_text:
            present = {name: _decode_messages(name.lower(), cell) for name, cell in present.items()}
        request = present.get("input")
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preference rows nest messages and tools
            del present["input"]
            present |= {name: value for name, value in request.items() if value is not None}
        super().__init__({name.lower(): value for name, value in present.items()} | present)  # an exact name wins
        self.fields = fields  # the row as it is in the file
        self.present = present
        self.read: set[str] = set()
        self.warnings: list[str] = []  # they quote no values, so that each is shown once for a whole file

    def __getitem__(self, column: str) -> Any:
        self.read.add(column.lower())
        return super().__getitem__(column)

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401 (dict.get would not record the read)

    def peek(self, column: str) -> Any:
        """Return a value, or None, without recording the column as read."""
        return super().get(column)

    def has_value(self, column: str) -> bool:
        """Spreadsheets write a missing value as empty text, and pandas as NaN."""
        value = super().get(column, "")
        return value != "" if isinstance(value, str) else not (isinstance(value, float) and math.isnan(value))

    def first_with_value(self, columns: Iterable[str]) -> str | None:
        return next(filter(self.has_value, columns), None)

    def names(self) -> str:
        """List the columns for an error message."""
        listed = (repr(name) + (" (null)" if value is None else "") for name, value in self.fields.items())
        return ", ".join(listed) or "(none)"

    def find(self, key: str, setting: str | None, defaults: Iterable[str]) -> str:
        """Return the column that `setting`, the value of `data.{key}`, names, or else the first of `defaults`."""
        if setting and setting not in self and (value := look_up(self.present, setting)) is not None:
            self[setting] = value
            self.read.add(setting.partition(".")[0].lower())
        for name in (setting, setting.lower()) if setting else defaults:
            if name in self:
                return name
        problem = f"data.{key}={setting} names no column with a value" if setting else f"no column holds the {key}"
        raise UserError(
            f"{problem}; the row has {self.names()}. Set data.{key} to one of them."
            + suggest(setting or key, self.present)
        )

    def find_prompt(self, setting: str | None, excluded: str | None = None) -> str:
        defaults = [name for name in PROMPT_COLUMNS if name != (excluded or "").lower()]
        defaults.sort(key=lambda name: not self.has_value(name))  # empty columns go last
        return self.find("prompt", setting, defaults)


def _decode_messages(column: str, cell: str) -> Any:
    """Return the messages that a CSV cell holds, or else its text."""
    if column == "input":
        request = decode_cell(cell) if "messages" in cell else None
        return request if isinstance(request, dict) and isinstance(request.get("messages"), list) else cell
    if column not in _MAY_HOLD_MESSAGES:
        return cell
    match decoded := decode_cell(cell):
        case [{"role": "system" | "user"} | {"from": "system" | "human"}, *_] if column == "completion":
            return cell  # the model may be meant to write a dialogue as JSON
        case [{"role": _, "content": _} | {"role": _, "tool_calls": _} | {"from": _, "value": _}, *_]:
            return decoded
        case {"role": "assistant", "content": _} | {"from": "gpt", "value": _} if column != "completion":
            return decoded  # one side of a preference pair
    return cell
