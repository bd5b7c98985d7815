import html
import math
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness.run_events import line, start, watch

from graftwork import Settings
from graftwork.report.page import ReportPage
from graftwork.trainers.callbacks import RunState


def page_of(run, history, expert_load=None):
    watch(ReportPage(), run, history, expert_load)
    return (run.folder / "report.html").read_text(encoding="utf-8")


def test_the_page_holds_the_run_and_refers_to_nothing_outside(tmp_path):
    run = start(tmp_path, 5, facts={"Kernel": "torch_mm"})
    page = page_of(run, [line(1, initial_eval_loss=3.0), line(2, eval_loss=1.25)], {0: [3, 0, 1, 0]})
    words = " ".join(re.sub("<[^>]*>", " ", page).split())
    for expected in (
        "Steps 2 of 5",
        "Training loss 1.5000",
        "Held-out loss 1.2500 from 3.0000 before training",
        "Tokens 2,000 1,200 trained on",
        "2,000 tokens/s",
        "Kernel torch_mm",
        "Experts 0 to 3 0 3.00× 2",
    ):
        assert expected in words
    recipe = yaml.safe_load(html.unescape("".join(re.findall("<pre>(.*?)</pre>", page, re.DOTALL))))
    assert Settings(**recipe) == run.settings
    assert not re.search(r'<script|<link|href=|url\(|@import|src="(?!data:)', page)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_users_text_is_escaped(tmp_path):
    page = page_of(start(tmp_path, 1, facts={"<b>": "<b>\udcff"}, model="<b>"), [line(1)])
    assert "<b>" not in page
    assert "&lt;b&gt;" in page


def test_a_run_that_ends_before_its_first_step_has_a_page(tmp_path):
    page = page_of(start(tmp_path, 5), [])
    assert "No step has finished" in page
    assert "Expert load" not in page


def test_a_diverged_run_has_only_finite_coordinates(tmp_path):
    page = page_of(start(tmp_path, 3), [line(1), line(2, loss=math.inf), line(3, loss=math.nan, eval_loss=math.nan)])
    assert "3 not finite" in page
    assert not re.search(r"\b(nan|inf)\b", "".join(re.findall("<[^>]*>", page)))


def test_a_long_run_of_a_wide_model_stays_small(tmp_path):
    random = np.random.default_rng(0)
    history = [line(step, loss=x, grad_norm=x, seconds=x) for step, x in enumerate(random.lognormal(size=100_000), 1)]
    page = page_of(start(tmp_path, 100_000), history, dict(enumerate(random.integers(0, 99, (92, 896)).tolist())))
    assert page.count("<img") == 92
    assert len(page) < 200_000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_keeps_the_last_page_and_only_warns(tmp_path, caplog):
    page = ReportPage()
    page.on_train_begin(start(tmp_path, 2))
    page.on_save(RunState([line(1)], {}))
    before = (tmp_path / "report.html").read_bytes()
    (tmp_path / ".report.html.partial").symlink_to("/dev/full")
    page.on_train_end(RunState([line(1), line(2)], {}))
    assert "report.html was not written" in caplog.text
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"report.html": before}


def words_of(page):
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", page.partition("<body>")[2]).split()))


def test_an_episode_is_shown_as_its_messages_which_stay_text(tmp_path):
    calls = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "<b>"}}},
        {"type": "function", "function": {"name": "<b>", "arguments": '{"a": 2'}},
    ]
    messages = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm <b>", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": {"sum": 3}},
        {"role": '"><b>', "content": [{"type": "text", "text": "Go "}, {"type": "text", "text": "on <b>"}]},
        {"role": "assistant", "content": " "},
    ]
    long = [{"role": "user", "content": f"turn{number} " + "x" * 10_000} for number in range(1000)]
    samples = [{"prompt": "Add.", "text": "raw", "reward": 1, "messages": one} for one in (messages, long)]
    report = ReportPage()
    report.on_train_begin(start(tmp_path, 1))
    report.on_train_end(RunState([line(1)], {}, [*samples, {"prompt": "Say.", "text": "plain", "reward": 0}]))
    page = (tmp_path / "report.html").read_text()
    episode = 'assistant Hm <b> add(a=1, b="<b>") <b>({"a": 2) tool · add {"sum": 3} "><b> Go on <b> assistant No text.'
    for expected in (f"Add. {episode}", "turn14 ", "970 more messages", "turn985 ", "Say. plain"):
        assert expected in words_of(page)
    assert "<b>" not in page and "turn15 " not in page and len(page) < 100_000


def test_the_time_of_rl_steps_is_split_and_only_what_occurred_is_charted(tmp_path):
    seconds = {"sampling_seconds": 2, "waiting_seconds": 14, "scoring_seconds": 1, "training_seconds": 3}
    more = {"reward": 1, "rewards/judge": 2, "rewards/brief": -1, "tool_calls": 1.5, "tool_errors": 0}
    words = words_of(page_of(start(tmp_path, 3), [line(1), line(2, **seconds, **more), line(3, **seconds, **more)]))
    assert "sampling 10% (4s) waiting 70% (28s) scoring 5% (2s) training 15% (6s) 70% of the time" in words
    assert "Seconds of a step sampling waiting scoring training" in words and "unweighted judge brief" in words
    assert "Tool calls" in words and "that failed" not in words
    assert "Where the time went" not in page_of(start(tmp_path, 1), [line(1)])
