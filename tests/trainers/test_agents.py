import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness.chat import TEMPLATES, encoder, family
from harness.engines import make_engine
from harness.models import with_tokenizer
from harness.oracles import assert_same_scores, completion_logprobs, load_oracle, save_peft_adapter
from harness.rows import read_rows, write_rows
from harness.runs import column
from transformers import AutoTokenizer

from graftwork.data.messages import parse_messages
from graftwork.engine import Replay, Sample
from graftwork.trainers.rollouts.call_tree import CallTree, ChatContext, Spelling, Turn

# The tokens that were drawn in each line of an episode. `tools` draws a call of any length before them.
DRAWN = {
    "streamed": [15],
    "responses": [18],
    "branches": [5, 5, 5, 10],
    "retry": [5, 5],
    "text": [10],
    "abandoned": [5],
    "child_process": [5],
    "refused": [5],
    "out_of_turns": [20],
    "out_of_context": [5],
    "raises": [5],
    "silent": [0],
}
PLAIN_AGENT = """
import asyncio, json, os, time, urllib.request as web

def post(base_url, api_key, prompt):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": len(prompt)}
    body = json.dumps(body).encode()
    time.sleep(os.urandom(1)[0] / 10000)
    return web.urlopen(web.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})).read()

def is_first(prompt):
    try:
        os.mkdir(__file__ + prompt)
    except FileExistsError:
        return False
    return True

async def play(base_url, api_key, prompt):
    await asyncio.gather(*(asyncio.to_thread(post, base_url, api_key, text) for text in (prompt, prompt, "Other")))
    if prompt in ("Hang", "Exit") and is_first(prompt):
        while True:
            try:
                post(base_url, api_key, prompt)
            except OSError:
                os._exit(1) if prompt == "Exit" else time.sleep(0.02)

def reward(completions):
    return [len(messages[-1]["content"].encode()) for messages in completions]
"""


@pytest.fixture
def recipe(chat_model, tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN_AGENT)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "One"}, {"prompt": "Two"}])
    return {
        **{"model": chat_model, "data.train": rows, "output": tmp_path / "out", "algorithm": "grpo"},
        **{"rl.agent": f"{tmp_path}/plain.py:play", "rl.reward": f"{tmp_path}/plain.py:reward"},
        **{"dtype": "float32", "train.steps": 1, "train.batch_size": 2, "sampling.n": 2, "sampling.max_new_tokens": 6},
    }


def test_an_agents_calls_are_trained_as_they_were_drawn(command, recipe, model, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    template = (TEMPLATES / "qwen2_5.jinja").read_text()
    folder = with_tokenizer(model("qwen3_moe", max_position_embeddings=1024), tmp_path / "model", template)
    agent, scenarios = shutil.copy(Path(__file__).with_name("agent_scenarios.py"), tmp_path), [*DRAWN, "tools"]
    write_rows(recipe["data.train"], [{"prompt": name, "scenario": name} for name in scenarios])
    settings = {"model": folder, "rl.agent": f"{agent}:play", "rl.reward": None, "train.batch_size": len(scenarios)}
    settings |= {"rl.max_turns": 4, "rl.concurrency": 4, "sampling.max_new_tokens": 120, "sampling.temperature": 0.8}
    outcome = command("train", recipe, settings, {"data.shuffle": False})
    assert outcome.err.count("which is not applied") == 1

    oracle, decode, episodes = load_oracle(folder), AutoTokenizer.from_pretrained(folder).decode, defaultdict(list)
    for line in read_rows(recipe["output"] / "rollouts.jsonl"):
        episodes[scenarios[line["group"]], line["episode"]].append(line)
    assert len(episodes) == 2 * len(scenarios)
    errors = {"raises": "KeyError: 2", "silent": "It returned without a reply"}
    for (scenario, _), lines in episodes.items():
        last = lines[-1]
        assert last["error"].startswith(errors[scenario]) if scenario in errors else "error" not in last, last["error"]
        assert (last["reward"] == 0) == scenario.startswith("out_of")
        if scenario == "tools":
            assert [message["role"] for message in last["messages"]] == ["user", "assistant", "tool", "assistant"]
            call_id = last["messages"][1]["tool_calls"][0]["id"]
            assert len(lines) == 1 and f"<tool_response>\n{call_id}\n" in decode(last["completion_ids"])
            assert last["advantage"]  # so that logprob_gap covers the constrained turn and the free one
            continue
        assert sorted(sum(line["sampled"]) for line in lines) == DRAWN[scenario], scenario
        for line in lines if scenario != "silent" else []:
            drawn = torch.tensor(line["sampled"])
            expected = completion_logprobs(oracle, line["prompt_ids"], line["completion_ids"], 0.8).detach()
            torch.testing.assert_close(torch.tensor(line["logprobs"])[drawn], expected[drawn], atol=1e-3, rtol=0)
    (metrics,) = read_rows(recipe["output"] / "metrics.jsonl")
    assert metrics["logprob_gap"] < 1e-3 and metrics["grad_norm"] > 0 and metrics["reward_failures"] == 4


def test_branches_are_one_mean_whatever_their_order_of_arrival(command, recipe, tmp_path):
    runs, start = [tmp_path / "out", tmp_path / "again"], save_peft_adapter(tmp_path / "start", recipe["model"])
    sgd = {"adapter": start, "optim.name": "sgd", "optim.lr": 0.1, "optim.clip": 0}
    for output, concurrency in zip(runs, (4, 1), strict=True):
        command("train", recipe, sgd, {"output": output, "rl.concurrency": concurrency})
    for key in ("episode", "prompt_ids", "completion_ids", "reward"):
        assert column(runs[0], key, "rollouts.jsonl") == column(runs[1], key, "rollouts.jsonl")
    assert len({tuple(ids) for ids in column(runs[0], "completion_ids", "rollouts.jsonl")}) == 12
    page = (runs[0] / "report.html").read_text()
    assert "The longest of 3 branches" in page and "<pre>Other</pre>" in page  # the agent's own prompt

    oracle, gains = load_oracle(recipe["model"], start), defaultdict(list)
    for line in read_rows(runs[0] / "rollouts.jsonl"):
        logprobs = completion_logprobs(oracle, line["prompt_ids"], line["completion_ids"])
        gains[line["episode"]].append(line["advantage"] * logprobs)
    (-torch.stack([torch.cat(branches).mean() for branches in gains.values()]).mean()).backward()
    torch.optim.SGD(oracle.parameters(), lr=0.1).step()
    assert column(runs[0], "grad_norm")[0] > 0.1
    assert_same_scores(make_engine(recipe["model"], adapter=runs[0] / "adapter"), oracle, atol=5e-4)

    evaluation = {key: value for key, value in recipe.items() if not key.startswith(("train.", "output", "data."))}
    outcome = command("eval", evaluation, {"data.eval": recipe["data.train"], "adapter": runs[0]})
    assert "reward" in outcome.out


def test_an_agent_that_spins_or_dies_after_its_last_turn_fails_alone(command, recipe):
    """The others of its group return None, and keep the reward of rl.reward."""
    write_rows(recipe["data.train"], [{"prompt": "Hang"}, {"prompt": "Exit"}])
    command("train", recipe, {"rl.timeout": 1, "rl.max_turns": 3})
    lines = read_rows(recipe["output"] / "rollouts.jsonl")
    outcomes = {line["episode"]: (line.get("error", "")[:16], line["reward"] is None) for line in lines}
    assert sorted(outcomes.values()) == [("", False)] * 2 + [("It did not retur", True), ("Its process died", True)]
    assert column(recipe["output"], "rewards/agent") == [None]


def test_a_missing_extra_is_named(command, recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Install graftwork with its `serve` extra" in command("train", recipe, expect=2).err


def turn(prompt, drawn, reply=None, **fields):
    sample = Sample(prompt, drawn, [0.0] * len(drawn), "", "stop", 0.0, [True] * len(drawn), Replay())
    return Turn(sample, reply, 0, 0, **fields)


def calling(arguments, call_id="given"):
    return {"tool_calls": [{"id": call_id, "function": {"name": "f", "arguments": arguments}}]}


QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
REPLY = {"role": "assistant", "content": "Ok", "reasoning_content": "Hm"} | calling({"x": 1, "y": 2})


@pytest.mark.parametrize(
    ("returned", "context", "is_recognised"),
    [
        ({"reasoning_content": None, "content": " Ok\n"}, {}, True),
        ({"reasoning_content": None, "content": "<think>\nHm\n</think>\n\nOk"}, {}, True),
        ({"content": "Ok</code>"}, {}, True),
        (calling('{"y":2,"x":1}', "replaced"), {}, True),
        ({"content": "Okay"}, {}, False),
        ({"reasoning_content": "Aha"}, {}, False),
        (calling({"x": 1}), {}, False),
        ({"tool_calls": None}, {}, False),
        ({}, {"tools": [{"type": "function", "function": {"name": "g"}}]}, False),
        ({}, {"variables": '{"enable_thinking": false}'}, False),
        ({}, {"messages": parse_messages([QUESTION[0] | {"content": "Be long."}, QUESTION[1]], "")}, False),
    ],
)
def test_a_reply_is_recognised_unless_it_or_its_context_has_changed(returned, context, is_recognised):
    processor = encoder(family("qwen3")).processor
    tree, chat = CallTree(), ChatContext(parse_messages(QUESTION, ""), (), "{}")
    drawn = [7, processor.tokenizer.eos_id]
    tree.turns = [turn([5, 6], drawn, *parse_messages([REPLY], ""), chat=chat, stop_string="</code>")]
    later = chat._replace(**context)
    added = parse_messages([REPLY | returned, {"role": "tool", "content": "3"}], "")
    prompt = tree.continue_chat(processor.renderer(with_tools=True), later._replace(messages=later.messages + added))
    between = "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert prompt == ([5, 6, *drawn, *processor.tokenizer.encode(between)] if is_recognised else None)


def test_a_text_goes_on_from_the_longest_completion_that_it_starts_with():
    tokenizer, tree = encoder(family("qwen3")).tokenizer, CallTree()
    first = turn([1], [2], spellings=[Spelling("ab", [1, 2])])
    tree.turns = [replace(first, spellings=[Spelling("abcd", [1, 2, 3, 4])]), first]
    assert tree.continue_text(tokenizer, "abcde") == [1, 2, 3, 4, *tokenizer.encode("e")]
    assert tree.continue_text(tokenizer, "abce") == [1, 2, *tokenizer.encode("ce")]
    assert tree.continue_text(tokenizer, "ac") is None
