import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.rows import random_examples, write_rows
from harness.runs import column, contents

RELEASED = Path(__file__).parents[1] / "golden/formats/one_rank"
MARKUP = "<img src=x>[bold]\x1b[2J"


def table_of(outcome):
    """By label. The header's label is empty."""
    rows = [re.split(" {2,}", line) for line in outcome.out.splitlines() if line]
    return {row[0]: row[1:] for row in reversed(rows)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_runs_are_compared_by_what_differs(command, model, rl_recipe, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    recipe = {"model": model("qwen3_moe"), "data.train": rows, "data.holdout": 1, "train.steps": 2}
    for name, lr in {"slow": 0.001, MARKUP: 0.01}.items():
        command("train", recipe, {"optim.lr": lr, "output": f"runs/{name}"})
    command("train", rl_recipe, {"output": "runs/rl"})
    before = contents(tmp_path / "runs")
    outcome = command("compare runs/slow/adapter", {f"runs/{MARKUP}".partition("=")[0]: MARKUP.partition("=")[2]})
    table = table_of(outcome)
    assert table[""] == ["slow", MARKUP.replace("\x1b", "\\x1b")]
    assert [label for label in table if "." in label] == ["optim.lr"] and table["optim.lr"] == ["0.001", "0.01"]
    start, end = (column(tmp_path / "runs/slow", key)[at] for key, at in (("initial_eval_loss", 0), ("eval_loss", 1)))
    assert table["eval_loss"][0] == f"{start:.4f} -> {end:.4f}" and table["status"] == ["finished"] * 2
    page = Path("compare.html").read_text()
    assert not re.search(r"<script|<img|<link|href=|url\(|@import", page) and "&lt;img src=x&gt;" in page

    table = table_of(command("compare runs/slow runs/rl"))
    assert table["algorithm"] == ["sft", "grpo"] and table["training reward"][0] == "-"
    assert {"Loss (sft)", "Loss (grpo)", "Reward"} <= set(re.findall("<h3>([^<]*)", Path("compare.html").read_text()))
    assert contents(tmp_path / "runs") == before


def test_released_unfinished_and_damaged_runs_are_shown_as_they_are(command):
    names = ["a/run", "b/run", "garbled", "empty"]
    for name in names:
        shutil.copytree(RELEASED, name, ignore=shutil.ignore_patterns("checkpoints"))
    first, second = Path("b/run/metrics.jsonl").read_text().splitlines()
    Path("b/run/metrics.jsonl").write_text(f"{first}\na note\n{second[:30]}")
    Path("garbled/recipe.yaml").write_bytes(b"\0\xff")
    Path("garbled/.result.json").write_text("[")
    Path("empty/metrics.jsonl").unlink()
    Path("notes.txt").touch()
    outcome = command(f"compare {' '.join(names)} notes.txt")
    table = table_of(outcome)
    assert table[""] == names and table["steps"] == ["2", "1", "2", "-"]
    assert table["status"] == ["unfinished", "unfinished", "unknown", "no steps logged"]
    assert "The settings of garbled are left out" in outcome.err and "notes.txt is not the folder" in outcome.err


def test_only_an_unedited_page_of_its_own_is_replaced(command):
    for _ in range(2):
        assert "Curves: compare.html" in command(f"compare {RELEASED}").err
    Path("compare.html").write_text(edited := Path("compare.html").read_text().replace("Results", "My results"))
    assert "Curves: compare-2.html" in command(f"compare {RELEASED}").err
    assert "Give another file name" in command(f"compare {RELEASED} output=compare.html", expect=2).err
    assert Path("compare.html").read_text() == edited


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to compare"),
        ("absent", "absent does not exist"),
        (".", "has no metrics.jsonl"),
        (f"{RELEASED} optim.lr=1", "the only setting of compare"),
        (f"{RELEASED} output=absent/page.html", "a folder that does not exist"),
    ],
)
def test_mistakes_are_refused(command, arguments, message):
    assert message in command(f"compare {arguments}", expect=2).err
    assert not list(Path().iterdir())


def test_it_does_not_wait_for_torch():
    script = f"import sys; from graftwork.cli.compare import compare; compare(['{RELEASED}']); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
