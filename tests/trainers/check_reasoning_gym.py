"""Every task of the installed reasoning-gym, and whole commands on one. Run it with `make test-environments`."""

import json

import pytest
from harness.runs import RESUME, assert_same_run, column
from reasoning_gym.factory import DATASETS

from graftwork.config.seed_sources import FIRST_HELD_OUT_SEED
from graftwork.trainers.environments.gym import TaskGenerator

# Any valid solution is right in these, so their entries hold no answer.
WITHOUT_ANSWER = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}


@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"composite"}))
def test_a_task_generates_questions_and_accepts_its_own_answers(name):
    task = TaskGenerator(name)
    entries = [task.entry(seed) for seed in (1, FIRST_HELD_OUT_SEED)]
    assert entries[0]["question"] == TaskGenerator(name).entry(1)["question"] != entries[1]["question"]
    for entry in entries:
        assert (entry["answer"] is None) == (name in WITHOUT_ANSWER)
        assert name in WITHOUT_ANSWER or task.score(f"So: <answer>{entry['answer']}</answer>", entry) == 1
        assert task.score("", entry) == 0
        # This scorer takes any text for True.
        assert task.score("<answer>no idea</answer>", entry) < 0.1 or name == "game_of_life_halting"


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
