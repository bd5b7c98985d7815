"""Finds the Jinja text that data.template selects, and checks data.template_args against it."""

import json
import re
import string
from datetime import datetime

from graftwork.config.settings import DataSettings
from graftwork.data.tokenizer import Tokenizer
from graftwork.errors import UserError, suggest
from graftwork.paths import user_path

_SET_BY_ROWS = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_CLOCK = """\
{% macro strftime_now(format) -%}
    {% for part in format.split("%%") -%}
        {{ "" if loop.first else "%" -}}
        {% for piece in part.split("%") -%}
            {% set size = 2 if piece.startswith("-") else 1 -%}
            {{ piece if loop.first else FIELDS[piece[:size]] + piece[size:] -}}
        {% endfor -%}
    {% endfor -%}
{% endmacro %}
"""


def template_sources(settings: DataSettings, tokenizer: Tokenizer) -> tuple[str, str] | None:
    """The templates for rows without and with tools, which are mostly one. None if the model has no template."""
    found = tokenizer.templates if settings.template == "auto" else _read(settings.template)
    if not found:
        return None
    if isinstance(found, str):
        found = {"default": found}
    if "default" not in found:
        raise UserError(
            f"the model has the chat templates {', '.join(found)}, and no default. Pick one with data.template=FILE."
        )
    sources = found["default"], found.get("tool_use", found["default"])

    settable = sorted({name for source in set(sources) for name in _variables(source, settings)} - _SET_BY_ROWS)
    for name in settings.template_args:
        if name not in settable:
            raise UserError(
                f"data.template_args has {name}, which is not a variable to set in this chat template. "
                f"It takes {', '.join(settable) or 'none'}.{suggest(name, settable)}"
            )
    return sources


def with_clock(source: str, now: datetime) -> str:
    """The template with its clock stopped at `now`. A template can be passed no function, so a macro hides it."""
    if "strftime_now" not in source:
        return source
    codes = [flag + letter for flag in ("", "-") for letter in string.ascii_letters]
    return _CLOCK.replace("FIELDS", json.dumps({code: now.strftime(f"%{code}") for code in codes})) + source


def _read(name: str) -> str:
    try:
        source = user_path(name).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"data.template={name} cannot be read ({error}). Give auto, none or a Jinja file.") from error
    if "messages" not in source:
        raise UserError(f"data.template={name} is not a chat template: it never reads messages. Give a Jinja file.")
    return source


def _variables(source: str, settings: DataSettings) -> set[str]:
    import jinja2.meta

    # The generation block is transformers' own tag. As a condition it parses anywhere, and reads no variable.
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    try:
        return jinja2.meta.find_undeclared_variables(
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        )
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"the chat template (data.template={settings.template}) is not valid Jinja at line {error.lineno}: "
            f"{error.message} Mend it, or give another with data.template=FILE."
        ) from error
