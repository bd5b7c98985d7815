import runpy
from collections import Counter
from itertools import accumulate, groupby
from pathlib import Path

import psutil
import pytest
import torch
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.oracles import completion_logprobs, load_oracle
from harness.rows import read_rows, write_rows
from harness.runs import RESUME, column
from harness.sizes import MANY_STOPS
from transformers import AutoTokenizer

ENVIRONMENT = """
import asyncio, os, random, signal, subprocess, threading, time
from pathlib import Path

class Echo:
    def __init__(self, turns):
        self.left = turns

    def step(self, reply):
        self.left -= 1
        return f"{self.left} left" if self.left else float(len(reply))

class Hanging(Echo):
    # Imported with a thread, so that all episodes share a process.
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start() if os.environ.get("THREAD") else None

    def step(self, reply):
        if self.left == 2 and not (mark := Path(__file__ + ".hung")).exists():
            mark.touch()
            time.sleep(600)
        return super().step(reply)

def note(line):
    with open(__file__ + ".log", "a") as log:
        log.write(f"{line}\\n")

class Doomed(Echo):
    begun = 0

    def __init__(self, turns, fate):
        Doomed.begun += 1
        self.left, self.fate = turns, fate
        note(f"pid {os.getpid()}")

    def step(self, reply):
        if self.left == 1 and self.fate:
            note(f"pid {subprocess.Popen(['sleep', '600']).pid}")
            {"hangs": lambda: time.sleep(600), "raises": lambda: 1 / 0, "dies": lambda: os._exit(3)}[self.fate]()
        return super().step(reply) if self.left == 1 else super().step(reply) + "\\ud800"

    def close(self):
        note(f"closed {self.fate}")

class Jittery(Echo):
    # Its answers depend on the global generator, and come in an order that does not.

    async def step(self, reply):
        signal.alarm(0), signal.signal(signal.SIGALRM, signal.SIG_IGN)
        note("in")
        await asyncio.sleep(random.SystemRandom().random() / 20)
        note("out")
        self.left -= 1
        return str(random.random()) if self.left else random.random()

class Late:
    # The first row's episodes end only once the first step has been logged.

    def __init__(self, turns):
        self.is_late, self.replies = turns == 1, []

    def step(self, reply):
        self.replies.append(reply)
        while self.is_late and not any(path.read_text() for path in Path(__file__).parent.glob("*/metrics.jsonl")):
            time.sleep(0.02)
        return "Again" if len(self.replies) == 1 else float(len(reply))
"""


@pytest.fixture
def recipe(rl_recipe, tmp_path):
    folder = with_tokenizer(rl_recipe["model"], tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=MANY_STOPS)
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    rows = [{"prompt": "Go", "turns": turns} for turns in (1, 2, 3, 4)]
    return rl_recipe | {
        "model": folder,
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.shuffle": False,
        "rl.reward": None,
        "rl.environment": f"{tmp_path}/echo.py:Echo",
        "rl.max_turns": 3,
        "train.batch_size": 4,
        "train.steps": 1,
        "sampling.max_new_tokens": 200,
    }


@torch.no_grad()
def test_sampled_tokens_are_kept_exactly_and_tool_tokens_have_no_weight(command, recipe):
    command("train", recipe)
    tokenizer, reference, out = (
        AutoTokenizer.from_pretrained(recipe["model"]),
        load_oracle(recipe["model"]),
        recipe["output"],
    )
    lines = read_rows(out / "rollouts.jsonl")
    for line in lines:
        turns, ids, sampled = line["group"] + 1, line["completion_ids"], torch.tensor(line["sampled"])
        runs = groupby(zip(ids, line["sampled"], strict=True), lambda pair: pair[1])
        shown = [tokenizer.decode([token for token, _ in run]) for was_sampled, run in runs if not was_sampled]
        lefts = range(turns - 1, 0, -1)[:2]
        assert shown == [f"\n<|im_start|>tool\n{left} left<|im_end|>\n<|im_start|>assistant\n" for left in lefts]
        # Random bytes are rarely UTF-8, so these scores hold only if no sampled token was encoded again.
        expected = completion_logprobs(reference, line["prompt_ids"], ids)[sampled]
        torch.testing.assert_close(torch.tensor(line["logprobs"])[sampled], expected, atol=1e-4, rtol=0)
        assert turns < 4 or (line["reward"], line["finish"]) == (0, "length")
    assert column(out, "trained_tokens") == [sum(sum(line["sampled"]) for line in lines)]
    assert column(out, "logprob_gap")[0] < 1e-4 < column(out, "grad_norm")[0]


def test_episodes_under_top_p_are_scored_as_sampled(command, recipe):
    command("train", recipe, {"sampling.top_p": 0.9, "sampling.temperature": 0.7, "train.steps": 2})
    assert max(column(recipe["output"], "logprob_gap")) < 1e-4


def environment(recipe, name):
    return {"rl.environment": recipe["rl.environment"].replace("Echo", name)}


def test_an_episode_that_hangs_raises_or_dies_costs_only_itself_and_is_closed(command, recipe, tmp_path):
    fates = ["", "hangs", "", "raises", "dies", "", ""]
    rows = write_rows(tmp_path / "fates.jsonl", [{"prompt": "Go", "turns": 2, "fate": fate} for fate in fates])
    sizes = {"data.train": rows, "train.batch_size": 7, "sampling.n": 2, "rl.timeout": 1, "rl.concurrency": 6}
    assert command("train", recipe, sizes, environment(recipe, "Doomed")).err.count("Doomed.begun") == 1
    lines, notes = read_rows(recipe["output"] / "rollouts.jsonl"), (tmp_path / "echo.py.log").read_text().splitlines()
    causes = {"hangs": "rl.timeout=1 ", "raises": "ZeroDivisionError", "dies": "exit code 3"}
    for line in lines:
        cause = causes.get(fates[line["group"]])
        assert line["reward"] is None and cause in line["error"] if cause else line["reward"] is not None
    assert column(recipe["output"], "reward_failures") == column(recipe["output"], "left_out") == [6]
    assert Counter(note for note in notes if "closed" in note) == {"closed ": 8, "closed hangs": 2, "closed raises": 2}
    for pid in {int(note[4:]) for note in notes if "pid" in note}:
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_neither_the_order_of_answers_nor_the_concurrency_changes_a_result(command, recipe, tmp_path):
    recipe |= environment(recipe, "Jittery") | {"train.steps": 2, "sampling.max_new_tokens": 30}
    command("train", recipe, {"rl.concurrency": 3, "output": tmp_path / "few"})
    notes = (tmp_path / "echo.py.log").read_text().split()
    assert 1 < max(accumulate(1 if note == "in" else -1 for note in notes)) <= 3
    command("train", recipe)
    for name in ("rollouts.jsonl", "adapter/adapter_model.safetensors"):
        assert (recipe["output"] / name).read_bytes() == (tmp_path / "few" / name).read_bytes()


@torch.no_grad()
def test_a_slow_group_carries_on_with_the_weights_that_it_began_with(command, recipe):
    recipe |= environment(recipe, "Late") | {"rl.max_staleness": 1, "train.batch_size": 2, "optim.lr": 0.05}
    command("train", recipe, {"train.steps": 3, "rl.timeout": 30})
    out, start = recipe["output"], load_oracle(recipe["model"])
    lines = read_rows(out / "rollouts.jsonl")
    late = [line for line in lines if line["episode"] < 4]
    assert {(line["step"], line["staleness"]) for line in late} == {(2, 1)}
    assert sorted(line["episode"] for line in lines) == list(range(24))
    assert any(len(line["messages"]) == 4 for line in late)
    for line in lines:
        sampled = torch.tensor(line["sampled"])
        expected = completion_logprobs(start, line["prompt_ids"], line["completion_ids"])[sampled]
        is_from_start = torch.allclose(torch.tensor(line["logprobs"])[sampled], expected, atol=1e-4, rtol=0)
        assert is_from_start == (line["step"] < 3)
    assert column(out, "staleness") == [0, 1, 1] and max(column(out, "logprob_gap")) < 1e-4


def test_a_resume_starts_the_groups_again_that_were_in_flight(command, rl_recipe, tmp_path):
    (tmp_path / "stop.py").write_text(
        "import os, time\n"
        "def f(completion_ids, trainer_state, **_):\n"
        "    is_fatal = trainer_state.global_step == 2 and not os.path.exists(__file__ + '.mended')\n"
        "    return ['fatal' if is_fatal else sum(ids) for ids in completion_ids]\n"
    )
    recipe = rl_recipe | {"rl.reward": f"{tmp_path}/stop.py:f", "rl.max_staleness": 2, "train.steps": 6}
    command("train", recipe, expect=2)
    before = read_rows(recipe["output"] / "rollouts.jsonl")
    (tmp_path / "stop.py.mended").touch()
    command("train", recipe, RESUME)
    command("train", recipe, {"rl.max_staleness": 0, "output": tmp_path / "plain"})
    lines, plain = (read_rows(out / "rollouts.jsonl") for out in (recipe["output"], tmp_path / "plain"))
    assert len(before) >= 16 and lines[: len(before)] == before and max(line["staleness"] for line in lines) == 2
    assert sorted(line["prompt_ids"] for line in lines) == sorted(line["prompt_ids"] for line in plain)


def test_episodes_that_share_a_process_are_replayed_after_one_hangs(command, recipe, tmp_path, monkeypatch):
    rows = {"data.train": write_rows(tmp_path / "long.jsonl", [{"prompt": "Go", "turns": 3}]), "rl.timeout": 1}
    command("train", recipe, rows, {"output": tmp_path / "whole"})
    monkeypatch.setenv("THREAD", "1")
    assert "take turns in one process" in command("train", recipe, rows, environment(recipe, "Hanging")).err
    whole, rewards = (column(out, "reward", "rollouts.jsonl") for out in (tmp_path / "whole", recipe["output"]))
    assert [given for given, wanted in zip(rewards, whole, strict=True) if given != wanted] == [None]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [("calc((2 + 4) * 7)", "42"), ("calc(1/0)", "error"), ("calc(exit())", "error"), ("It is 1,042.", 1), ("No", 0)],
)
def test_the_calculator_example_computes_and_rewards(reply, outcome):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/calculator/environment.py")
    assert example["Calculator"](answer=1042).step(reply) == outcome
