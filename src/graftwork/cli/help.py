"""The table of settings that `--help` prints."""

import json
from typing import Any, Literal, get_args, get_origin

from graftwork.config.parse import fields


def default_text(default: Any) -> str:
    """A default as it would be typed after `key=`. Empty where there is none."""
    if isinstance(default, tuple) and all(isinstance(entry, str) for entry in default):
        return ",".join(default)
    return (
        "" if default is None else default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
    )


def settings_table() -> list[tuple[str, str, str]]:
    """Each setting's key, default and meaning."""
    table = []
    for key, field in fields().items():
        choices = f" ({', '.join(get_args(field.annotation))})" if get_origin(field.annotation) is Literal else ""
        table.append((key, "" if field.is_required() else default_text(field.default), f"{field.description}{choices}"))
    return table


def settings_help() -> str:
    rows = [(f"{key}={default}", meaning) for key, default, meaning in settings_table()]
    width = max(len(setting) for setting, _ in rows)
    # \b keeps the lines from being wrapped into a paragraph.
    return "\b\nSettings and their defaults:\n" + "\n".join(
        f"{setting:{width}}  {meaning}" for setting, meaning in rows
    )
