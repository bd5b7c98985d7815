"""Reward functions as people write them, and as they fail."""

import asyncio
from contextlib import contextmanager

import pytest
from harness.chat import prompt_dataset
from harness.rows import write_rows
from harness.runs import column

from graftwork import RunError, UserError, load_settings
from graftwork.engine import Replay, Sample
from graftwork.trainers.rewards.scorer import RewardScorer, RewardScores, rewards_by_sample
from graftwork.trainers.rollouts.records import Rollout
from graftwork.trainers.user_code.failures import FailureMonitor

CODE = """
import asyncio, glob, os, signal, sys, time
import numpy as np

def length(completions, **_):
    return np.array([len(text) for text in completions])

def named(completions, scale):
    return [len(text) * factor for text, factor in zip(completions, scale)]

async def awaited(completions, **_):
    return await asyncio.gather(*(asyncio.sleep(0, len(text)) for text in completions))

def alarmed(completions, **_):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.alarm(0)
    return length(completions)

def logging(completions, trainer_state, log_metric, log_extra, **_):
    log_metric("at", trainer_state.global_step)
    log_extra("upper", [text.upper() for text in completions])
    return length(completions)

def raises(completions, **_):
    return [len(text) + 0 / (text != "bb") for text in completions]

def hangs(completions, **_):
    time.sleep(600 * ("bb" in completions))
    return length(completions)

def dies(completions, **_):
    return os._exit(1) if "bb" in completions else length(completions)

def ranks(completions, **_):
    return [sorted(completions).index(text) + 0 / (text != "bb") for text in completions]

def single(completions, **_):
    (only,) = completions
    return [1]

def abstains(completions, **_):
    return [None] * len(completions)

def broken(**_):
    return {}["the missing key"]

def imports(completions, **_):
    return [sum(name in sys.modules for name in ("torch", "graftwork.engine"))] * len(completions)

def meets(completions, **_):
    open(f"{__file__}.here.{completions[0]}", "w").close()
    while len(others := glob.glob(f"{__file__}.here.*")) < 3:
        time.sleep(0.05)
    return [len(others)]

async def meets_async(completions, **_):
    return await asyncio.to_thread(meets, completions)

def counts(completions, seen=[], **_):
    seen.append(sum(range(10**6)))
    return [len(seen)]

def needs_more(completions, gold):
    pass
"""


@pytest.fixture
def scoring(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    rows = prompt_dataset(write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "scale": 1}]))

    @contextmanager
    def make(*names, **rl):
        rl["reward"] = [f"{tmp_path}/mine.py:{name}" for name in names]
        scorer = RewardScorer(load_settings(model="m", rl=rl), [rows])

        async def score_group(texts):
            group = [Rollout(rows[0], [Sample([], [], [], text, "stop", 0, [], Replay())]) for text in texts]
            return list((await scorer.score(group, {"global_step": 4}, seed=0)).values())

        async def score_all(groups):
            scored = await asyncio.gather(*map(score_group, groups or [("a", "bb", "ccc")]))
            return [scores for by_function in scored for scores in by_function]

        with asyncio.Runner() as runner:
            try:
                runner.run(scorer.start())
                yield lambda *groups: runner.run(score_all(groups))
            finally:
                runner.run(scorer.close())

    with rows:
        yield make


def sum_rewards(scores):
    by_sample = rewards_by_sample(dict(enumerate(scores)), len(scores[0].values))
    return [sum(rewards.values()) if rewards else None for rewards in by_sample]


def test_functions_of_every_style_are_summed(scoring):
    with scoring("length", "named", "awaited", "alarmed", "logging", "abstains") as score:
        scores = score()
    assert sum_rewards(scores) == [5, 10, 15]
    assert (scores[4].metrics, scores[4].extras) == ({"at": 4}, {"upper": {0: "A", 1: "BB", 2: "CCC"}})


def test_a_column_that_an_argument_hides_is_named(tmp_path, caplog):
    (tmp_path / "mine.py").write_text(CODE)
    settings = load_settings(model="m", rl={"reward": [f"{tmp_path}/mine.py:length"]})
    source = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "completions": ["a"]}])
    with prompt_dataset(source) as rows:
        RewardScorer(settings, [rows])
    assert "in place of the column completions" in caplog.text


@pytest.mark.parametrize(("name", "timeout"), [("raises", 60), ("dies", 60), ("hangs", 1)])
def test_a_failure_is_counted_and_left_out_and_never_scored_0(scoring, name, timeout):
    with scoring("length", name, timeout=timeout) as score:
        scores = score()
        assert sum_rewards(scores) == [2, None, 6] and len(scores[1].errors) == 2
        assert sum_rewards(score(["a"])) == [2]


def test_a_failure_of_code_that_gives_no_reward_costs_only_its_own_sample():
    assert sum_rewards([RewardScores([None] * 3, failed={1}), RewardScores([1, 2, 3])]) == [1, None, 3]


def test_samples_are_scored_together_also_after_a_failure(scoring):
    with scoring("ranks") as score:
        assert score()[0].values == [0, None, 1]
    with scoring("single") as score:
        assert score()[0].failed == {0, 1, 2}


@pytest.mark.parametrize("name", ["meets", "meets_async"])
def test_groups_wait_side_by_side(scoring, name):
    with scoring(name, timeout=20) as score:
        assert [scores.values for scores in score(["a"], ["b"], ["c"])] == [[3]] * 3


def test_a_reward_that_only_computes_keeps_its_state_in_one_process(scoring):
    with scoring("counts") as score:
        assert [scores.values for scores in score(["a"], ["b"], ["c"])] == [[1], [2], [3]]


def test_code_may_fail_on_most_of_a_batch_twice_but_not_three_times(caplog):
    monitor = FailureMonitor("f")
    for _ in range(2):
        monitor.end_batch(["ZeroDivisionError"], 2, 3)
    assert "2 of 3 samples are left out" in caplog.text
    with pytest.raises(RunError, match="ZeroDivisionError"):
        monitor.end_batch(["ZeroDivisionError"], 2, 3)


def test_a_reward_that_keeps_failing_stops_the_run_with_its_traceback(command, rl_recipe, scoring, tmp_path):
    said = command("train", rl_recipe, {"rl.reward": f"{tmp_path}/mine.py:broken"}, expect=1).err
    assert "KeyError: 'the missing key'" in said and "in broken" in said


def test_a_reward_that_raises_once_costs_no_sample(command, rl_recipe, tmp_path):
    (tmp_path / "once.py").write_text(
        "calls = []\n"
        "def reward(completion_ids, **_):\n"
        "    calls.append(0)\n"
        "    assert len(calls) != 3\n"
        "    return [1 + sum(ids) for ids in completion_ids]\n"
    )
    command("train", rl_recipe, {"rl.reward": f"{tmp_path}/once.py:reward"})
    assert column(rl_recipe["output"], "reward_failures") == [0, 1]
    assert all(column(rl_recipe["output"], "reward", "rollouts.jsonl"))


def test_the_reward_process_imports_neither_torch_nor_the_engine(scoring):
    with scoring("imports") as score:
        assert score()[0].values == [0, 0, 0]


def test_an_argument_that_is_no_column_is_named(scoring):
    with pytest.raises(UserError, match="takes gold, which is no column"), scoring("needs_more"):
        pass
