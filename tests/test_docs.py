"""Checks the docs against the code. `python tests/test_docs.py` writes the table in docs/settings.md again."""

import re
from pathlib import Path

import pytest

from graftwork.cli.main import settings_table
from graftwork.config.fields import TRAINING_READERS
from graftwork.config.settings import SETTINGS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SETTINGS_PAGE = ROOT / "docs/settings.md"


def settings_page():
    """The page's own introduction, followed by a table made from the settings' declarations."""
    lines = [SETTINGS_PAGE.read_text().partition("## Keys\n")[0] + "## Keys", ""]
    lines += ["| Key | Default | Meaning | Read by | On resume |", "|---|---|---|---|---|"]
    for key, default, meaning in settings_table():
        spec = SETTINGS[key]
        readers = "all" if spec.read_by == SETTINGS["model"].read_by else " ".join(spec.read_by)
        on_resume = spec.on_resume.replace("_", " ") if TRAINING_READERS & {*spec.read_by} else ""
        lines.append(f"| `{key}` | {default and f'`{default}`'} | {meaning} | {readers} | {on_resume} |")
    return "\n".join(lines) + "\n"


def test_the_settings_page_matches_the_declarations():
    assert SETTINGS_PAGE.read_text() == settings_page(), "Run python tests/test_docs.py."


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(settings_page())
