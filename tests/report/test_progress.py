import io
import sys
from dataclasses import replace

import pytest
from harness.run_events import line, start, watch
from rich.console import Console
from rich.text import Text

from graftwork import Settings
from graftwork.report.callbacks import ProgressDisplay
from graftwork.trainers.callbacks import RunState

FACTS = {"Data": "/data/[bold]/:smile:/" + "deep/" * 20 + "[/rows].jsonl", "Targets": "q_proj\nv_proj"}


def shown(run, history, durations=None, terminal=False):
    """Returns the lines printed for a run, with a fake clock that advances by each step's duration."""
    now, screen = 0.0, io.StringIO()
    console = Console(file=screen, width=80, force_terminal=terminal, force_interactive=terminal, get_time=lambda: now)
    display = ProgressDisplay(console)
    display.on_train_begin(run)
    for metrics in history:
        now += (durations or {}).get(metrics["step"], metrics["seconds"])
        display.on_step_end(metrics)
    display.on_train_end(RunState(history, {}))
    return [Text.from_ansi(row).plain.rstrip() for row in screen.getvalue().splitlines()]


def test_facts_are_aligned_unwrapped_and_not_markup(tmp_path):
    assert shown(start(tmp_path, 1, facts=FACTS), []) == [
        f"Data     {FACTS['Data']}",
        "Targets  q_proj",
        "         v_proj",
    ]


def test_plain_lines_cover_the_ends_each_validation_and_every_few_seconds(tmp_path):
    history = [line(step) for step in range(1, 21)]
    history[0]["initial_eval_loss"], history[2]["eval_loss"], history[-1]["eval_loss"] = 3.0, 2.5, 1.25
    assert shown(start(tmp_path, 20), history) == [
        "validation loss 3.0000 before training",
        "step 1/20  loss 2.0000  lr 2e-4  grad norm 0.5  2,000 tokens/s  10s left",
        "step 3/20  loss 1.3333  lr 2e-4  grad norm 0.5  2,000 tokens/s  8s left",
        "validation loss 2.5000 after step 3",
        "step 13/20  loss 1.0769  lr 2e-4  grad norm 0.5  2,000 tokens/s  4s left",
        "step 20/20  loss 1.0500  lr 2e-4  grad norm 0.5  2,000 tokens/s  0s left",
        "validation loss 1.2500 after step 20",
        "Held-out loss: 3.0000 before training, 1.2500 after step 20",
    ]


@pytest.mark.parametrize(
    ("seconds", "total_steps", "left"), [(60, 1103, "1h 40m"), (0.001, 91_003, "1m 30s"), (0, 2000, "0s")]
)
def test_time_left_after_a_resume_leaves_out_the_warm_up(tmp_path, seconds, total_steps, left):
    history = [line(1001, seconds=300 * seconds), line(1002, seconds=seconds), line(1003, seconds=seconds, eval_loss=1)]
    rows = shown(start(tmp_path, total_steps, steps_done=1000), history)
    assert next(row for row in rows if row.startswith("step 1,003/")).endswith(f" {left} left")


def test_time_left_counts_the_time_between_steps(tmp_path):
    rows = shown(start(tmp_path, 12), [line(1), line(2)], durations={2: 6.0})
    assert rows[-1].endswith(" 1m 00s left")


def test_a_terminal_gets_a_bar_under_the_validations(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    stderr = sys.stderr
    history = [line(1, initial_eval_loss=3.0), line(2, eval_loss=2.0)]
    rows = shown(start(tmp_path, 4, facts=FACTS), history, terminal=True)
    assert FACTS["Data"] in "".join(row.strip() for row in rows)
    assert "validation loss 2.0000 after step 2" in rows[:-3]
    assert rows[-3].startswith("step 2/4 ━") and rows[-3].endswith(" 1s left")
    assert rows[-2] == "loss 1.5000  lr 2e-4  grad norm 0.5  2,000 tokens/s"
    assert rows[-1] == "Held-out loss: 3.0000 before training, 2.0000 after step 2"
    assert sys.stderr is stderr


def test_the_closing_line_includes_validations_from_before_a_resume(tmp_path):
    screen = io.StringIO()
    history = [line(1, initial_eval_loss=3.0), line(2, eval_loss=2.0)]
    watch(ProgressDisplay(Console(file=screen, force_terminal=False)), start(tmp_path, 2, steps_done=2), history)
    assert screen.getvalue() == "Held-out loss: 3.0000 before training, 2.0000 after step 2\n"


@pytest.mark.parametrize(
    ("rl", "waiting", "advice"),
    [
        ({"concurrency": 4}, 6, "raise rl.concurrency from 4, since a step has 32 episodes, or set rl.max_staleness=1"),
        ({"max_staleness": 1}, 6, "raise train.batch_size and rl.concurrency together"),
        ({}, 3, None),
    ],
)
def test_a_run_that_mostly_waits_is_told_once_what_to_try(tmp_path, rl, waiting, advice):
    settings = Settings(model="tiny", rl=rl, train={"batch_size": 4}, sampling={"n": 8})
    history = [line(step, sampling_seconds=4, waiting_seconds=waiting if step > 1 else 99) for step in range(1, 9)]
    hints = [row for row in shown(replace(start(tmp_path, 8), settings=settings), history) if "waiting" in row]
    assert len(hints) == bool(advice) and all(hint.startswith("60% ") and advice in hint for hint in hints)
