"""Every task of the installed reasoning-gym, and whole commands on one. Run it with `make test-environments`."""

import json
from dataclasses import asdict

import pytest
from harness.runs import RESUME, assert_same_run, column
from reasoning_gym.factory import DATASETS

from graftwork.config.seed_sources import FIRST_HELD_OUT_SEED
from graftwork.trainers.environments.gym import TaskGenerator

# Any valid solution is right in these, so their entries hold no answer.
WITHOUT_ANSWER = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
AGENT = """
import openai, reasoning_gym

def play(base_url, api_key, model, seed):
    tasks = reasoning_gym.create_dataset("gcd", size=1, seed=seed)
    chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
    reply = chat.create(model=model, messages=[{"role": "user", "content": tasks[0]["question"]}])
    return tasks.score_answer(reply.choices[0].message.content, tasks[0])
"""


@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"composite"}))
def test_a_task_generates_questions_and_accepts_its_own_answers(name):
    task = TaskGenerator(name)
    entries = [task.entry(seed) for seed in (1, FIRST_HELD_OUT_SEED)]
    assert entries[0]["question"] == TaskGenerator(name).entry(1)["question"] != entries[1]["question"]
    for entry in entries:
        assert (entry["answer"] is None) == (name in WITHOUT_ANSWER)
        assert name in WITHOUT_ANSWER or task.score(f"So: <answer>{entry['answer']}</answer>", entry) == 1
        assert task.score("", entry) == 0
        if name != "game_of_life_halting":  # which takes any text for True
            assert task.score("no idea", entry) == 0 and task.score("<answer>no idea</answer>", entry) < 1


@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"composite"}))
def test_each_option_of_a_task_can_be_given(name):
    defaults = {key: value for key, value in asdict(DATASETS[name][1]()).items() if key not in ("seed", "size")}
    spelled = "".join(f":{key}={json.dumps(value, default=str)}" for key, value in defaults.items())
    assert TaskGenerator(name + spelled).entry(1)["question"] == TaskGenerator(name).entry(1)["question"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_task_that_iterates_over_sets_resumes_and_evaluates_alike(command, chat_model, tmp_path, monkeypatch, ranks):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "length.py").write_text("def reward(completions):\n    return [len(text) for text in completions]\n")
    recipe = {"model": chat_model, "algorithm": "grpo", "rl.environment": "reasoning-gym:ransom_note"}
    recipe |= {"rl.reward": f"{tmp_path}/length.py:reward", "data.holdout": 4, "sampling.max_new_tokens": 8}
    training = {"train.steps": 2, "train.batch_size": 2, "train.eval_every": 1, "optim.schedule": "constant"}
    training |= {"parallel.dp": ranks}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    command("train", recipe, training, {"output": whole})
    command("train", recipe, training, {"output": parts, "train.steps": 1})
    command("train", recipe, training, {"output": parts}, RESUME)
    assert_same_run(whole, parts)
    results = json.loads(command("eval --json", recipe, {"adapter": whole}).out)
    assert results["adapter"]["reward"] == column(whole, "eval_reward")[-1]
    assert results["base"]["reward"] == column(whole, "initial_eval_reward")[0]
    assert command("data", recipe).out.count("Ransom note:") >= 3


def test_an_agent_draws_its_task_from_the_seed(command, chat_model, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    recipe = {
        "model": chat_model,
        "algorithm": "grpo",
        "rl.agent": f"{tmp_path}/agent.py:play",
        "output": tmp_path / "out",
    }
    command("train", recipe, {"train.steps": 1, "train.batch_size": 2, "sampling.n": 2, "sampling.max_new_tokens": 4})
    first, again, second, _ = column(recipe["output"], "prompt_ids", "rollouts.jsonl")
    assert first == again != second and "that `agent.py:play`" in (recipe["output"] / "adapter/README.md").read_text()
