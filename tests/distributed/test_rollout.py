"""Sampling and RL on several ranks give what a single process gives."""

import json
from functools import partial

import pytest
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import make_engine, randomized
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.rows import random_prompts, write_rows
from harness.runs import column
from harness.sizes import MANY_STOPS, VOCABULARY
from safetensors.torch import load_file

from graftwork import launch, load_settings

TP2_DP2 = {"tp": 2, "dp": 2}


@pytest.mark.parametrize(
    ("family", "layout", "tuning"),
    [
        pytest.param("qwen3", TP2_DP2, "lora", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", TP2_DP2, "lora", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"tp": 4}, "lora", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"dp": 4, "ep": 2, "fsdp": True}, "lora", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"pp": 2, "cp": 2, "fsdp": True}, "full", marks=pytest.mark.slow),
        ("granitemoe", TP2_DP2 | {"ep": 4, "fsdp": True}, "full"),
        pytest.param("kimi_k3", TP2_DP2 | {"ep": 2, "fsdp": True}, "lora", marks=pytest.mark.slow),
        ("kimi_k3", {"pp": 2, "dp": 2, "ep": 2, "fsdp": True, "reshard_when_sampling": True}, "lora"),
    ],
    ids=str,
)
def test_the_next_rollout_uses_the_new_weights(model, tmp_path, family, layout, tuning):
    folder = model(family, eos_token_id=MANY_STOPS, vocab_size=VOCABULARY + 1)
    settings = {"model": folder, "dtype": "float32", "tuning": tuning, "optim": {"name": "sgd", "lr": 0.05}}
    if tuning == "lora":
        randomized(make_engine(folder, lora={"targets": "*"})).export(tmp_path)
        settings["adapter"] = tmp_path
    # With one prompt, one of the four replicas has nothing to sample.
    roll_out = partial(on_ranks.rollouts, prompts=random_prompts([20] if layout.get("dp") == 4 else (1, 37, 16)))
    found, expected = (launch(roll_out, load_settings(**settings, parallel=dims)) for dims in (layout, {}))
    for (samples, gap), (expected_samples, _) in zip(found, expected, strict=True):
        assert gap < 1e-4
        for sample, reference in zip(samples, expected_samples, strict=True):
            assert sample.completion_ids == reference.completion_ids
            assert sample.logprobs == pytest.approx(reference.logprobs, abs=2e-4)
    before, after = ([sample.logprobs[0] for sample in samples] for samples, _ in found)
    assert after != pytest.approx(before, abs=0.01)


def test_an_rl_run_with_episodes_is_that_of_one_process(command, rl_recipe, tmp_path):
    folder = with_tokenizer(rl_recipe["model"], tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=MANY_STOPS)
    (tmp_path / "turns.py").write_text(
        "import os\nassert 'RANK' not in os.environ\n"
        "class E:\n    def step(self, reply):\n        return len(reply) % 3 or 'Again'\n"
    )
    rows = [{"prompt": f"Go {index}", "wanted": 1} for index in range(5)]
    recipe = rl_recipe | {"model": folder, "data.train": write_rows(tmp_path / "rows.jsonl", rows)}
    recipe |= {"rl.environment": f"{tmp_path}/turns.py:E", "rl.kl_coef": 0.1, "rl.epochs": 2, "data.holdout": 1}
    recipe |= {"optim.name": "sgd", "optim.lr": 0.02, "sampling.max_new_tokens": 20}
    runs = tmp_path / "alone", recipe["output"]
    command("train", recipe, {"output": runs[0]})
    command("train", recipe, {"parallel.tp": 2, "parallel.dp": 2, "parallel.ep": 2, "parallel.fsdp": True})
    for key in ("completion_ids", "reward"):
        assert column(runs[0], key, "rollouts.jsonl") == column(runs[1], key, "rollouts.jsonl")
    for key in ("loss", "grad_norm", "kl", "clip_share", "eval_reward"):
        assert column(runs[1], key)[-1] == pytest.approx(column(runs[0], key)[-1], abs=1e-4)
    assert_close(*(load_file(run / "adapter/adapter_model.safetensors") for run in runs), tolerance=1e-3)
    assert max(json.loads(line)["logprob_gap"] for line in (runs[1] / "metrics.jsonl").open()) < 1e-4


@pytest.mark.slow
def test_stale_groups_are_trained_on_several_ranks(command, rl_recipe):
    layout = {"parallel.dp": 2, "parallel.ep": 2, "parallel.fsdp": True}
    command("train", rl_recipe, layout, {"rl.max_staleness": 1, "train.steps": 4})
    out = rl_recipe["output"]
    assert column(out, "staleness") == [0, 1, 1, 1] and max(column(out, "logprob_gap")) < 1e-4
    assert all(column(out, "grad_norm"))
