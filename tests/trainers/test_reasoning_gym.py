"""reasoning-gym's tasks, and the rows of seeds that stand in for data. check_reasoning_gym.py tries every task."""

import re

import pytest
from harness.rows import read_rows
from harness.runs import RESUME, assert_same_run, column
from transformers import AutoTokenizer

from graftwork.config.seed_sources import FIRST_HELD_OUT_SEED
from graftwork.errors import UserError
from graftwork.trainers.environments.gym import TaskGenerator

SUMS = "chain_sum:max_terms=2:max_digits=1"  # which has 200 questions
REWARD = """
def reward(completions, environments, task, seed):
    with open(__file__ + ".log", "a") as log:
        print(task[0], seed[0], environments[0].question, environments[0].answer, sep="|", file=log)
    return [len(text) % 3 for text in completions]
"""
DRAWING = """
import random

class Drawing:
    def reset(self, seed):
        return f"{seed} {random.random()} {''.join(set('abcdefgh'))}"

    def get_reward(self):
        return random.random()

class Silent:
    def step(self, reply):
        return 0
"""


@pytest.fixture
def recipe(chat_model, tmp_path):
    sizes = {"train.steps": 2, "train.batch_size": 3, "sampling.n": 2, "sampling.max_new_tokens": 4}
    return {"model": chat_model, "output": tmp_path / "out", "algorithm": "grpo", "optim.schedule": "constant"} | sizes


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("First <answer>3</answer>, no: <answer>\n12 </answer>. Done", 1),
        ("<think><answer>3</answer></think> So \\boxed{12}.", 1),
        ("<answer>12 legs</answer>", 2 / 7),  # the task's own part credit
        ("<answer>3</answer> 12", 0),
        ("<answer></answer>", 0),
        ("The total is **12**.", 1),
        ("It is 11, 12 or 13", 0),
        ("112", 0),
    ],
)
def test_only_a_marked_answer_earns_part_credit(reply, reward):
    assert TaskGenerator("leg_counting").score(reply, {"answer": "12"}) == reward


def test_text_that_a_scorer_cannot_parse_is_wrong_but_a_broken_scorer_fails():
    factors = TaskGenerator("prime_factorization")
    assert factors.score("<answer>two</answer>", factors.entry(0)) == 0
    with pytest.raises(ValueError):
        factors.score("<answer>2</answer>", factors.entry(0) | {"answer": "broken"})


def test_no_held_out_question_is_trained_on_even_where_seeds_give_the_same_ones():
    sums = TaskGenerator(SUMS)
    trained, held_out = (
        {sums.entry(first + row)["question"] for row in range(300)} for first in (0, FIRST_HELD_OUT_SEED)
    )
    assert len(trained) > 100 and len(held_out) > 10 and not trained & held_out
    only = TaskGenerator("count_bits:min_n=1:max_n=1")
    with pytest.raises(UserError, match="too few different questions"):
        only.entry(0), only.entry(FIRST_HELD_OUT_SEED)


def test_options_take_the_types_that_the_task_declares():
    task = TaskGenerator("basic_arithmetic:operators=['*']:max_terms=2:instruction=Be brief: a number.")
    assert task.instruction == "Be brief: a number."
    assert {sign for seed in range(9) for sign in re.findall(r"\d\W*?([-+*/])", task.entry(seed)["question"])} == {"*"}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("chain_sums", "Did you mean chain_sum"),
        ("chain_sum,max_terms=2", "NAME:OPTION=VALUE"),
        ("chain_sum:max_term=2", "Did you mean max_terms"),
        ("chain_sum:max_terms=many", "max_terms should be a valid integer"),
        ("chain_sum:max_terms=1", "refuses its options .max_terms must be"),
        ("chain_sum:size=9", "Set data.max_rows"),
        ("composite", "in data.train"),
    ],
)
def test_a_wrong_task_or_option_is_refused(task, message):
    with pytest.raises(UserError, match=message):
        TaskGenerator(task)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("train", {"train.steps": None}, "Set train.steps"),
        ("train", {"data.holdout": 0.1}, "Give a count"),
        ("train", {"data.train": "rows.jsonl"}, "Remove data.train"),
        ("train", {"data.eval": "rows.jsonl"}, "scores only its own tasks"),
        ("train", {"rl.environment": "reasoning-gym"}, "names no task"),
        ("train", {"rl.max_turns": 2}, "one turn"),
        ("train", {"rl.reward": "number"}, "reads a column"),
        ("eval", {}, "a number of tasks as data.holdout"),
        ("generate", {"data.holdout": 2}, "Use eval"),
        ("data", {"rl.environment": None, "rl.agent": "agent.py:play"}, "only as it plays"),
        ("data", {"rl.environment": None, "data.train": "reasoning-gym:gcd"}, "Set rl.environment=reasoning-gym"),
    ],
)
def test_settings_that_need_rows_are_refused(command, recipe, name, changes, message):
    assert message in command(name, recipe, {"rl.environment": "reasoning-gym:gcd"}, changes, expect=2).err


def test_tasks_are_mixed_by_weight_and_each_is_validated(command, recipe, tmp_path):
    (tmp_path / "log.py").write_text(REWARD)
    sources = f"[{{path: 'reasoning-gym:{SUMS}', weight: 2}}, reasoning-gym:count_bits]"
    given = {"rl.environment": "reasoning-gym", "data.train": sources, "rl.reward": f"{tmp_path}/log.py:reward"}
    command("train", recipe, given, {"data.holdout": 2, "rl.concurrency": 1})
    groups = [line.split("|") for line in (tmp_path / "log.py.log").read_text().splitlines()]
    trained = [group for group in groups if int(group[1]) < FIRST_HELD_OUT_SEED]
    assert sorted(task for task, *_ in trained) == [SUMS] * 4 + ["count_bits"] * 2 and len(groups) == 6 + 2 * 2
    for task, _, question, answer in groups:
        assert int(answer) == (
            eval(question[-7:-1]) if task == SUMS else int(re.findall(r"\d+", question)[-1]).bit_count()
        )
    decode = AutoTokenizer.from_pretrained(recipe["model"]).decode
    prompts = [decode(ids) for ids in column(recipe["output"], "prompt_ids", "rollouts.jsonl")]
    instruction = "Give your final answer between <answer> and </answer>."
    expected = [
        f"<|im_start|>user\n{group[2]}\n\n{instruction}<|im_end|>\n<|im_start|>assistant\n" for group in trained
    ]
    assert sorted(prompts) == sorted(expected * 2)
    assert {"eval_reward/chain_sum", "eval_reward/count_bits"} < read_rows(recipe["output"] / "metrics.jsonl")[
        -1
    ].keys()


def test_an_environment_that_gives_the_prompt_needs_no_data_and_resumes_exactly(command, recipe, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "own.py").write_text(DRAWING)
    recipe["rl.environment"], parts = f"{tmp_path}/own.py:Drawing", {"output": tmp_path / "parts"}
    command("train", recipe)
    command("train", recipe, parts, {"train.steps": 1})
    command("train", recipe, parts, RESUME)
    assert_same_run(recipe["output"], parts["output"])
    prompts = column(recipe["output"], "prompt_ids", "rollouts.jsonl")
    assert prompts[::2] == prompts[1::2] and len(set(map(tuple, prompts))) == 6
    silent = {"rl.environment": f"{tmp_path}/own.py:Silent", "output": tmp_path / "silent"}
    assert "data.train is not set" in command("train", recipe, silent, expect=2).err
