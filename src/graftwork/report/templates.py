"""Fills in the pages' templates. Every value is escaped, so a user's text stays text."""

from functools import cache
from typing import Any

import jinja2


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("graftwork.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_page(template: str, /, **values: Any) -> bytes:
    page = _environment().get_template(f"{template}.html.jinja").render(values)
    return page.encode(errors="replace")  # a path may not be UTF-8
