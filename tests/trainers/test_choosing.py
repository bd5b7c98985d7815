import shutil

import pytest
import torch
from harness.oracles import load_oracle, mean_loss
from harness.rows import read_rows, write_rows
from harness.runs import RESUME, assert_same_run, column, contents, zero_the_end
from safetensors.torch import load_file

from graftwork import Example

HELD_OUT = [Example([3, 4])]


@pytest.fixture
def recipe(model, tmp_path):
    """Training on this row helps the held-out one for a few steps, and then harms it."""
    return {
        "model": model("qwen3"),
        "data.train": write_rows(tmp_path / "rows.jsonl", [Example([3, 5])]),
        "data.eval": write_rows(tmp_path / "eval.jsonl", HELD_OUT),
        "output": tmp_path / "out",
        "dtype": "float32",
        "optim.lr": 0.01,
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
        "train.steps": 20,
        "train.eval_every": 2,
        "train.keep_best": True,
        "train.keep_checkpoints": 1,
    }


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def loss_of_result(recipe):
    if recipe.get("tuning") == "full":
        return mean_loss(load_oracle(recipe["output"] / "model"), HELD_OUT).item()
    return mean_loss(load_oracle(recipe["model"], recipe["output"] / "adapter"), HELD_OUT).item()


@pytest.mark.parametrize("tuning", [{}, {"tuning": "full", "parallel.tp": 2}], ids=["lora", "full on two ranks"])
def test_patience_stops_the_run_and_the_best_step_is_its_result(command, recipe, tuning):
    recipe |= tuning | {"train.patience": 2}
    command("train", recipe)
    folder = recipe["output"]
    losses = column(folder, "eval_loss")[1::2]
    last = 2 * len(losses)
    assert losses.index(min(losses)) == len(losses) - 3 and saved_steps(folder) == [last - 4, last]
    assert loss_of_result(recipe) == pytest.approx(min(losses), abs=1e-4)

    recipe |= {"parallel.tp": None}
    outcome = command("train", recipe, RESUME, {"train.steps": 30})
    assert "Stopped early" in outcome.err and f"The result is that of step {last - 4}," in outcome.err
    assert len(column(folder, "step")) == last
    shutil.rmtree(folder / "checkpoints")
    before = contents(folder)
    assert "nothing to train" in command("train", recipe, RESUME).err
    assert contents(folder) == before


def test_the_best_outlasts_a_resume_and_the_loss_of_its_log_and_its_checkpoint(command, recipe, tmp_path):
    folder, whole = recipe["output"], tmp_path / "whole"
    command("train", recipe, {"train.patience": 3, "output": whole})
    command("train", recipe, {"train.patience": 1})
    command("train", recipe, RESUME, {"train.patience": 3})
    assert_same_run(folder, whole)
    best = column(folder, "eval_loss")[3]

    (folder / "metrics.jsonl").unlink()
    command("train", recipe, RESUME, {"train.steps": 12})
    assert saved_steps(folder) == [4, 12]
    zero_the_end(folder / "checkpoints/step-0000004/tensors.safetensors")
    command("train", recipe, RESUME, {"train.steps": 13})
    assert loss_of_result(recipe) == pytest.approx(best, abs=1e-4)

    command("train", recipe, RESUME, {"train.steps": 13, "train.keep_best": False})
    assert loss_of_result(recipe) == pytest.approx(column(folder, "eval_loss")[-1], abs=1e-4)
    assert "Step 4 had the best validation, but" in command("train", recipe, RESUME, {"train.steps": 13}).err


def test_rl_keeps_the_highest_reward_even_if_the_run_fails(command, rl_recipe, tmp_path):
    """The reward is highest at the second validation, and becomes infinite in step 4."""
    (tmp_path / "peak.py").write_text(
        "def reward(completion_ids, trainer_state):\n"
        "    return [[0, 9, 5, float('inf')][trainer_state.global_step] + ids[0] % 2 for ids in completion_ids]\n"
    )
    choosing = {"train.steps": 5, "train.eval_every": 1, "train.keep_best": True, "data.holdout": 2}
    command("train", rl_recipe, choosing, {"rl.reward": f"{tmp_path}/peak.py:reward"}, expect=2)
    folder = rl_recipe["output"]
    assert read_rows(folder / ".result.json")[0]["kept_step"] == 2 and saved_steps(folder)[-2:] == [2, 3]
    command(
        "adapter convert",
        {"model": rl_recipe["model"], "adapter": folder / "checkpoints/step-0000002", "output": tmp_path / "second"},
    )
    adapters = (load_file(path / "adapter_model.safetensors") for path in (folder / "adapter", tmp_path / "second"))
    torch.testing.assert_close(*adapters, atol=0, rtol=0)


def test_a_run_says_if_its_best_step_is_worse_than_its_start(command, recipe, tmp_path):
    said = "The model was better before training"
    assert said not in command("train", recipe, {"train.steps": 4}).err
    harmful = {"train.eval_every": 20, "tuning": "full", "output": tmp_path / "full"}
    assert said in command("train", recipe, harmful).err


@pytest.mark.parametrize("key", ["train.keep_best", "train.patience"])
def test_choosing_needs_validation_rows(command, recipe, key):
    without = {"data.eval": None, "train.eval_every": None, "train.keep_best": None}
    outcome = command("train", recipe, without, {key: 1 if key == "train.patience" else True}, expect=2)
    assert f"{key} goes by validation rows" in outcome.err and not recipe["output"].exists()
