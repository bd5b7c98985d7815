"""Each warning, on a tiny model that is really made to fail in that way."""

import html
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import RESUME, column
from harness.sizes import MANY_STOPS
from safetensors.torch import load_file, save_file

from graftwork import load_settings
from graftwork.trainers.health import CHECKS, HealthMonitor


@pytest.fixture
def recipe(rl_recipe, model):
    """A dense model is quicker, and a batch of 6 makes a window of 3 steps."""
    return rl_recipe | {"model": model("qwen3", eos_token_id=MANY_STOPS), "train.batch_size": 6}


def rewarding(tmp_path, expression):
    (tmp_path / "own.py").write_text(
        f"def reward(completion_ids):\n    return [{expression} for ids in completion_ids]"
    )
    return {"rl.reward": f"{tmp_path}/own.py:reward"}


def warnings_of(outcome, folder):
    """By title. Each must be printed once, and be in the report above its figures."""
    printed = [(title, line) for line in outcome.err.splitlines() for title in CHECKS if f"warning: {title}." in line]
    top = (folder / "report.html").read_text().partition('class="cards headlines"')[0]
    in_report = [html.unescape(title) for title in re.findall("<h3>(.*?) <small>", top)]
    assert sorted(title for title, _ in printed) == sorted(in_report)
    return dict(printed)


def test_a_reward_for_saying_nothing_warns_while_it_rises_and_again_on_a_resume(command, recipe, tmp_path):
    recipe |= rewarding(tmp_path, "-len(ids)") | {"optim.lr": 0.03, "train.steps": 8, "rl.kl_coef": 1e-3}
    found = warnings_of(command("train", recipe), folder := recipe["output"])
    assert column(folder, "reward")[-1] > column(folder, "reward")[0]
    assert "does not favour saying little" in found["Length collapse"]
    assert "raise rl.kl_coef from 0.001" in found["Runaway KL"]
    last = [line for line in read_rows(folder / "rollouts.jsonl") if line["step"] == 8]
    assert column(folder, "empty_share")[-1] == sum(len(line["completion_ids"]) == 1 for line in last) / len(last)
    resumed = command("train", recipe, RESUME, {"train.steps": 9})
    assert resumed.err.count("warning: Length collapse") == 1
    assert "Length collapse <small>first at step" in (folder / "report.html").read_text()


def test_a_rate_that_is_too_high_collapses_the_entropy(command, recipe):
    outcome = command("train", recipe, {"tuning": "full", "optim.lr": 0.3, "train.steps": 7})
    assert "lower optim.lr from 0.3" in warnings_of(outcome, recipe["output"])["Entropy collapse"]
    assert "not measured, since rl.kl_coef is 0" in (recipe["output"] / "report.html").read_text()


@pytest.mark.parametrize(("reward", "is_masked"), [("0", False), ("ids[0]", True)])
def test_a_step_whose_samples_are_all_cut_has_no_gradient(command, recipe, model, tmp_path, reward, is_masked):
    never_stops = {"model": model("qwen3", eos_token_id=None), "sampling.max_new_tokens": 2, "train.steps": 3}
    outcome = command("train", recipe, never_stops, rewarding(tmp_path, reward), {"rl.mask_truncated": is_masked})
    found = warnings_of(outcome, recipe["output"])
    assert column(recipe["output"], "grad_norm") == [0, 0, 0]
    assert found.keys() == {"No gradient", "Cut samples" if is_masked else "Flat groups"}
    assert "Step 1 learnt nothing: 100%" in found["No gradient"]
    assert "Raise sampling.max_new_tokens from 2." in found["No gradient"]


def test_a_reward_for_length_runs_into_the_limit(command, recipe, tmp_path):
    outcome = command("train", recipe, rewarding(tmp_path, "len(ids)"), {"tuning": "full", "train.steps": 5})
    assert column(recipe["output"], "truncated_share")[0] < 0.5
    assert "Cut samples" in warnings_of(outcome, recipe["output"])


def test_a_run_that_learns_gives_no_warning(command, recipe):
    outcome = command(
        "train", recipe, {"train.steps": 4, "optim.lr": 2e-3, "rl.kl_coef": 0.04, "sampling.max_new_tokens": 32}
    )
    assert not warnings_of(outcome, recipe["output"])
    assert f"Report: {recipe['output']}/report.html" in outcome.err


def test_a_source_whose_held_out_loss_turns_up_is_named(command, model, tmp_path):
    rows, others = (write_rows(tmp_path / f"{end}.jsonl", [{"input_ids": [3, end]}]) for end in (0, 1))
    recipe = {
        "model": model("qwen3"),
        "data.train": rows,
        "data.eval": f"[{rows}, {others}]",
        "output": tmp_path / "out",
    }
    outcome = command("train", recipe, {"train.steps": 8, "train.eval_every": 2, "optim.lr": 0.02})
    assert "eval_loss/1 rose from" in warnings_of(outcome, tmp_path / "out")["Held-out loss rising"]
    assert "Loss on held-out rows, by source" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("is_collapsed", [False, True])
def test_a_router_that_always_chooses_the_same_experts_leaves_the_others_dead(command, model, tmp_path, is_collapsed):
    folder = shutil.copytree(model("qwen3_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    routers = {name: torch.zeros_like(weight) for name, weight in tensors.items() if name.endswith("mlp.gate.weight")}
    save_file(tensors | (routers if is_collapsed else {}), folder / "model.safetensors", {"format": "pt"})
    rows = write_rows(tmp_path / "rows.jsonl", random_examples((60,) * 4))
    outcome = command("train", {"model": folder, "data.train": rows, "train.steps": 4, "output": tmp_path / "out"})
    shares = [share for share in column(tmp_path / "out", "dead_expert_share") if share is not None]
    assert shares and all(share >= 0.5 if is_collapsed else share == 0 for share in shares)
    assert warnings_of(outcome, tmp_path / "out").keys() == ({"Dead experts"} if is_collapsed else set())


@pytest.mark.parametrize("name", ["demo", "ages", "ages-seed-1", "calculator"])
def test_the_recorded_runs_of_the_shipped_recipes_give_no_warning(name):
    """They cut every sample, lose their entropy or have only flat groups, but because they have solved their task."""
    root = Path(__file__).parents[2]
    history = read_rows(root / f"tests/golden/shipped_runs/{name}.jsonl")
    assert not HealthMonitor(load_settings(root / f"recipes/{name.partition('-')[0]}.yaml"), history).warnings
