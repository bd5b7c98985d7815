"""`graftwork train` on the second device: each step keeps to its budget of waits, and logs what the CPU logs."""

from unittest.mock import patch

import pytest
from harness import card
from harness.card import log
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import untimed

from graftwork import load_settings


def train_on_both(recipe, budget):
    from graftwork.cli import commands

    trainer = commands.RlTrainer if "rl.reward" in recipe else commands.SftTrainer
    training_step, lines = trainer.training_step, []

    def counted_step(*args):
        with log.at_most(budget, "a step"):
            return training_step(*args)

    with patch.object(trainer, "training_step", counted_step):
        for device in ("cuda", "cpu"):
            output = recipe["output"] / device
            commands.train(load_settings(**recipe | {"device": device, "kernels": "torch", "output": output}))
            lines.append(list(map(untimed, read_rows(output / "metrics.jsonl"))))
    assert len(lines[0]) == 2
    assert lines[0] == [pytest.approx(line, rel=1e-2, abs=1e-4) for line in lines[1]]


def test_an_sft_step_waits_twice(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    recipe = {"model": model("qwen3_moe"), "data.train": rows, "data.eval": rows, "train.micro_batch_tokens": 50}
    card.run(train_on_both, recipe | {"output": tmp_path, "dtype": "float32", "train.steps": 2}, 2)


def test_a_dpo_step_waits_once_more_for_the_reference(chat_model, tmp_path):
    pairs = [{"prompt": "Hi", "chosen": "Hello!", "rejected": rejected} for rejected in ("No.", "Go away.")]
    recipe = {"model": chat_model, "algorithm": "dpo", "data.train": write_rows(tmp_path / "pairs.jsonl", pairs)}
    card.run(train_on_both, recipe | {"output": tmp_path, "dtype": "float32", "train.steps": 2}, 3)


def test_an_rl_step_waits_once_more_for_each_token(rl_recipe):
    card.run(train_on_both, rl_recipe | {"sampling.max_new_tokens": 4, "sampling.top_p": 0.9}, 4 + 2)


def test_a_distillation_step_waits_once_more_for_the_teachers_hidden_states(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    recipe = {"model": model("llama"), "algorithm": "distill", "data.train": rows, "output": tmp_path, "train.steps": 2}
    card.run(
        train_on_both, recipe | {"distill": {"teacher": model("granite"), "on_policy": False}, "dtype": "float32"}, 3
    )
