import html
import json
import signal
from statistics import fmean

import pytest
from harness.chat import assistant, user
from harness.oracles import save_peft_adapter
from harness.rows import random_prompts, read_rows, write_rows
from harness.runs import RESUME, assert_same_run, column, start, wait_for_steps


def reward_file(tmp_path, body):
    (tmp_path / "own.py").write_text(f"def reward(completion_ids, **given):\n    return {body}\n")
    return {"rl.reward": f"{tmp_path}/own.py:reward"}


@pytest.mark.parametrize("tuning", [{"lora.targets": "*"}, {"tuning": "full", "moe.aux_loss_coef": 0.01}], ids=str)
def test_held_out_reward_rises_and_eval_agrees(command, rl_recipe, tmp_path, tuning):
    rows = [{"input_ids": prompt, "wanted": 1} for prompt in random_prompts([9] * 40, seed=1)]
    held_out, out = {"data.eval": write_rows(tmp_path / "eval.jsonl", rows)}, rl_recipe["output"]
    result = command("train", rl_recipe, held_out, tuning, {"train.steps": 25, "sampling.n": 12}).out.strip()
    before, after = column(out, "initial_eval_reward")[0], column(out, "eval_reward")[-1]
    assert after > before + 0.15 and max(column(out, "logprob_gap")) < 1e-4
    trained = {"model": result} if "tuning" in tuning else {"adapter": result}
    measured = json.loads(command("eval --json", rl_recipe, held_out, trained, {"sampling.n": 1}).out)
    assert [*measured.values()][-1]["reward"] == pytest.approx(after)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_a_stopped_run_resumes_to_the_same_samples_and_adapter(command, rl_recipe, tmp_path, number):
    # The reward draws from the global generator, and DAPO takes a number of prompts that varies.
    noisy = reward_file(tmp_path, "[__import__('random').random() < 0.25 for _ in completion_ids]")
    recipe = rl_recipe | noisy | {"algorithm": "dapo", "rl.kl_coef": 0.1, "rl.epochs": 2, "sampling.top_p": 0.9}
    recipe |= {"adapter": save_peft_adapter(tmp_path / "start", recipe["model"]), "optim.warmup_steps": 0}
    out, whole = recipe["output"], tmp_path / "whole"
    with start(recipe, {"train.steps": 10**6, "train.save_every": 3}) as process:
        wait_for_steps(process, out, 5)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    length = {"train.steps": (out / "metrics.jsonl").read_text().count("\n") + 2}
    assert "resuming after" in command("train", recipe, length, RESUME).err
    command("train", recipe, length, {"output": whole})
    assert_same_run(whole, out)
    for name in ("rollouts.jsonl", "adapter/adapter_model.safetensors"):
        assert (out / name).read_bytes() == (whole / name).read_bytes()


def test_metrics_describe_the_logged_samples(command, rl_recipe):
    command("train", rl_recipe, {"train.steps": 1})
    (metrics,), lines = (read_rows(rl_recipe["output"] / name) for name in ("metrics.jsonl", "rollouts.jsonl"))
    assert [line["group"] for line in lines] == [0] * 4 + [1] * 4
    assert metrics["reward"] == pytest.approx(fmean(line["reward"] for line in lines))
    assert metrics["length"] == pytest.approx(fmean(len(line["completion_ids"]) for line in lines))
    assert metrics["truncated_share"] == pytest.approx(fmean(line["finish"] == "length" for line in lines))


def test_dapo_replaces_groups_whose_rewards_are_all_equal(command, rl_recipe, tmp_path):
    rows = [{"input_ids": [index, 7], "varies": index % 3 == 0} for index in range(30, 42)]
    reward = reward_file(tmp_path, "[sum(ids) * varies for ids, varies in zip(completion_ids, given['varies'])]")
    data = {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.shuffle": False}
    command("train", rl_recipe, reward, data, {"algorithm": "dapo"})
    assert [ids[0] for ids in column(rl_recipe["output"], "prompt_ids", "rollouts.jsonl")[::4]] == [30, 33, 36, 39]


def test_truncated_and_unrewarded_samples_are_left_out(command, rl_recipe, tmp_path):
    reward = reward_file(tmp_path, "[None if i % 4 == 0 else sum(ids) for i, ids in enumerate(completion_ids)]")
    command("train", rl_recipe, reward, {"rl.mask_truncated": True, "train.steps": 1, "train.batch_size": 5})
    (metrics,), lines = (read_rows(rl_recipe["output"] / name) for name in ("metrics.jsonl", "rollouts.jsonl"))
    trained = [line for line in lines if line["reward"] is not None and line["finish"] == "stop"]
    assert trained == [line for line in lines if line["advantage"] is not None] and 0 < len(trained) < 15
    assert (metrics["left_out"], metrics["trained_tokens"]) == (5, sum(len(line["logprobs"]) for line in trained))


def test_equal_rewards_change_nothing(command, rl_recipe, tmp_path):
    command("train", rl_recipe, reward_file(tmp_path, "[1.0] * len(completion_ids)"))
    assert column(rl_recipe["output"], "grad_norm") == [0, 0]
    assert column(rl_recipe["output"], "flat_group_share") == [1, 1]


def test_a_prefill_reaches_the_reward_in_the_prompt_with_every_field(command, rl_recipe, chat_model, tmp_path):
    row = {"prompt": [user("2+2?") | {"name": "Jo"}, assistant("It is")], "meta": {"ids": [1, None]}}
    seen = "[__import__('json').dumps(x) for x in zip(given['prompts'], given['completions'], given['meta'])]"
    reward = reward_file(tmp_path, f"given['log_extra']('seen', {seen}) or [0] * len(completion_ids)")
    data = {"model": chat_model, "data.train": write_rows(tmp_path / "rows.jsonl", [row])}
    command("train", rl_recipe, reward, data, {"train.steps": 1})
    for line in read_rows(rl_recipe["output"] / "rollouts.jsonl"):
        assert json.loads(line["extras"]["seen"]) == [row["prompt"], [assistant(line["text"])], row["meta"]]


def test_the_report_shows_rl_curves_and_samples_as_text(command, rl_recipe, chat_model, tmp_path):
    prompt = "<script>alert(1)</script>"
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "wanted": 0}])
    command("train", rl_recipe, {"model": chat_model, "data.train": data})
    page = (rl_recipe["output"] / "report.html").read_text()
    assert html.escape(prompt) in page and "<script" not in page
    assert all(word in page.lower() for word in ("reward", "length", "entropy", "clip", "gap", "best and worst"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rl.reward": None}, "needs rl.reward"),
        ({"rl.reward": "nubmer"}, "Did you mean number?"),
        ({"rl.reward": "absent.py:reward"}, "no file absent.py"),
        ({"rl.reward": "thirds.py:rewrd"}, "Did you mean reward?"),
        ({"rl.reward": "number"}, "needs the column answer"),
        ({"rl.reward": "regex", "rl.regex": "("}, "not a regular expression"),
        ({"rl.environment": "thirds.py:reward"}, "class with a step method"),
        ({"sampling.n": 1}, "sampling.n=1"),
        ({"sampling.temperature": 0}, "sampling.temperature=0"),
        ({"algorithm": "ppo"}, "critic"),
        ({"algorithm": "sft"}, "has no effect"),
        ({"rl.minibatches": 3}, "rl.minibatches=3"),
        ({"lora.dropout": 0.1}, "lora.dropout"),
        ({"sampling.cache_gib": 2e-5}, "prompts.jsonl, line 2: the prompt's 37 tokens"),
        ({"data.train": "long.jsonl"}, "long.jsonl, line 1: the prompt has 40,000 tokens"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_training(command, rl_recipe, tmp_path, monkeypatch, settings, named):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "long.jsonl", [{"input_ids": [1] * 40_000}])
    assert named in command("train", rl_recipe, settings, expect=2).err
    assert not rl_recipe["output"].exists()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("[1.0]", "1 rewards for 4 completions"),
        ("1.0", "must return a list"),
        ("set(range(4))", "must return a list"),
        ("[None] * 4", "None for every sample"),
    ],
)
def test_a_reward_of_the_wrong_shape_is_named(command, rl_recipe, tmp_path, body, named):
    assert named in command("train", rl_recipe, reward_file(tmp_path, body), expect=2).err
