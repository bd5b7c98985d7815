"""What `data.train` and `data.eval` take: one source, or a list of them with options of their own."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_serializer

from graftwork.config.fields import PositiveAmount, PositiveCount, Text, as_text
from graftwork.errors import suggest

REASONING_GYM = "reasoning-gym"


def gym_task(spec: str | None) -> str | None:
    """What follows `reasoning-gym:` in a source or in `rl.environment`, or None if `spec` is something else."""
    kind, _, task = (spec or "").partition(":")
    return task if kind == REASONING_GYM else None


class DataSource(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    path: Text
    weight: PositiveAmount | None = None
    max_rows: PositiveCount | None = None
    name: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None

    @model_serializer
    def _given_keys(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def default_name(self) -> str:
        """The last part of the path that is no pattern, without its suffixes or a hub data set's config and split."""
        if task := gym_task(self.path):
            return task.partition(":")[0]
        parts = PurePath(re.split("[:@]", self.path)[0]).parts
        stems = (part.partition(".")[0] for part in reversed(parts) if not re.search(r"[*?\[]", part))
        return next(filter(None, (re.sub(r"\W+", "-", stem).strip("-") for stem in stems)), "data")


def _parse_entry(entry: Any, label: str) -> str | DataSource:
    entry, keys = as_text(entry), list(DataSource.model_fields)
    if isinstance(entry, DataSource) or (isinstance(entry, str) and entry):
        return entry
    if not isinstance(entry, Mapping):
        raise ValueError(f"{label} should be a source, or a map such as {{path: rows.jsonl, weight: 2}}")
    if unknown := [str(key) for key in entry if key not in keys]:
        hint = " Put a space after each colon." if ":" in unknown[0] else suggest(unknown[0], keys)
        raise ValueError(f"{label} has the key {unknown[0]}, and takes only {', '.join(keys)}.{hint}")
    if entry.get("path") is None:
        raise ValueError(f"{label} has no path. Give it one, and in a recipe only one dash, before its first key")
    fields = {key: value if key in ("weight", "max_rows") else as_text(value) for key, value in entry.items()}
    try:
        source = DataSource(**fields)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise ValueError(f"the {detail['loc'][0]} of {label} {reason.replace('String should', 'should')}") from None
    if source.name and not source.name.isprintable():
        raise ValueError(f"the name of {label} has a line break or an invisible character. Remove it")
    return source


def _parse_sources(value: Any) -> Any:
    entries = [value] if isinstance(value, Mapping | DataSource) else value
    if not isinstance(entries, list | tuple):
        return value
    if not entries:
        raise ValueError("the list is empty. Give a source, or null for none")
    parsed = tuple(_parse_entry(entry, f"entry {number}") for number, entry in enumerate(entries, 1))
    names = [entry.name for entry in parsed if isinstance(entry, DataSource) and entry.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two entries are named {repeated[0]}. Rename one")
    return parsed


Sources = Annotated[Text | tuple[Text | DataSource, ...] | None, BeforeValidator(_parse_sources)]


def resolve_sources(given: str | Sequence[str | DataSource] | None, max_rows: int | None) -> list[DataSource]:
    """Every entry as a `DataSource`, with `max_rows` unless it has its own. Of several, each gets a distinct name."""
    entries = [given] if isinstance(given, str) else given or ()
    sources = [DataSource(path=entry) if isinstance(entry, str) else entry for entry in entries]
    taken, resolved = {source.name for source in sources}, []
    for source in sources:
        name = source.name
        if name is None and len(sources) > 1:
            numbered = (f"{source.default_name}-{number}" for number in range(2, len(sources) + 2))
            name = next(free for free in (source.default_name, *numbered) if free not in taken)
            taken.add(name)
        resolved.append(source.model_copy(update={"name": name, "max_rows": source.max_rows or max_rows}))
    return resolved
