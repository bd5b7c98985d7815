"""Environments in the form of TRL's `environment_factory`."""

import asyncio
import pickle
import random
import threading
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.rows import read_rows, write_rows
from harness.runs import column
from harness.sizes import MANY_STOPS
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from graftwork.data.chat.template import NAMED_TEMPLATES
from graftwork.errors import UserError
from graftwork.trainers.environments.protocol import Ending, Reply, Task
from graftwork.trainers.environments.snapshot import MAX_VALUES, snapshot_attributes
from graftwork.trainers.environments.tool_form import ToolEnvironment, has_tool_form


class Tally:
    def __init__(self):
        self.salt, self.resets, self._gate = random.random(), 0, asyncio.Event()

    async def reset(self, start, **others):
        self.count, self.others, self.resets = start, others, self.resets + 1
        return f" Draw {random.random()}."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    async def wait(self) -> list:
        """Returns once `wake` has run."""
        await asyncio.wait_for(self._gate.wait(), 60)
        return [{"type": "text", "text": "Awake"}, {"type": "text", "text": "\ud800"}]

    async def wake(self):
        """Fails, but only afterwards."""
        self._gate.set()
        raise OSError("No bell.")

    async def get_reward(self):
        return self.count


class Closing:
    closed = 0

    def reset(self):
        pass

    async def close(self):
        Closing.closed += 1


def load(loaded, columns=("start",)):
    return ToolEnvironment("rl.environment=x", loaded, columns, keeps_state=True)


def begin(environment, /, **row):
    episode = environment.begin(Task({"start": 1} | row, "rows, line 1", 7))
    return episode, episode.open()


def reply(*calls, is_last=False):
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return Reply("", {"role": "assistant", "content": ""} | ({"tool_calls": tool_calls} if calls else {}), is_last)


@pytest.mark.parametrize("loaded", [Tally, partial(Tally), lambda: Tally()])
def test_the_tools_are_the_public_methods_as_transformers_describes_them(loaded):
    environment, instance = load(loaded), Tally()
    expected = [get_json_schema(method) for method in (instance.add, instance.wait, instance.wake)]
    assert has_tool_form(loaded) and environment.traits.tools == begin(environment)[1].tools == expected


def test_each_call_gets_its_result_or_its_error_in_order_and_async_ones_run_together():
    episode, _ = begin(load(Tally))
    calls = [("wait", {}), ("add", {"amount": 2}), ("wake", {}), ("reset", {}), ("add", {"sum": 1})]
    messages, errors = episode.step(reply(*calls))
    assert [(message["role"], message["name"]) for message in messages] == [("tool", name) for name, _ in calls]
    *results, last = (message["content"] for message in messages)
    assert results == ["Awake?", "3", "{'error': 'No bell.'}", "{'error': 'Tool reset not found.'}"]
    assert "unexpected keyword argument 'sum'" in last and errors == 3
    assert episode.step(reply()).reward == 3


def test_the_last_turns_calls_are_not_run_and_the_episode_is_scored_as_it_stands():
    episode, _ = begin(load(Tally))
    episode.step(reply(("add", {"amount": 2})))
    assert not episode.step(reply(("add", {"amount": 5}), is_last=True)).messages
    assert episode.cut_short().reward == 3


def test_an_instance_is_reused_once_it_is_free_and_draws_as_a_new_one_would():
    environment = load(Tally)
    (first, opening), (second, _) = begin(environment), begin(environment)
    first.close()
    third, again = begin(environment)
    assert [episode.cut_short().state["resets"] for episode in (second, third)] == [1, 2] and again == opening


def test_a_row_chooses_from_a_dict_and_an_instance_with_close_is_closed(monkeypatch):
    monkeypatch.setattr(Closing, "closed", 0)
    environment = load({"tally": Tally, "closing": Closing}, ["start", "environment", "prompt"])
    episode, opening = begin(environment, environment="closing")
    assert opening == ("", []) and episode.step(reply()) == Ending(None, {"closed": 0})
    episode.close()
    assert Closing.closed == 1
    assert begin(environment, environment="tally", prompt="Go")[0].cut_short().state["others"] == {"prompt": "Go"}
    with pytest.raises(UserError, match=r"rows, line 1: the environment column has 'taly'.*Did you mean tally"):
        begin(environment, environment="taly")


def defining(*members):
    scope = {}
    exec("class Defined:\n" + "".join(f"    {member}\n" for member in members), scope)
    return scope["Defined"]


RESET = "def reset(self, **row): pass"
DOCUMENTED = r'"Moves.\n\nArgs:\n    move: Where."'
STEP = f"def step(self, move: str) -> str: {DOCUMENTED}"


@pytest.mark.parametrize(
    ("members", "is_tool_form"),
    [
        ([RESET, STEP], True),
        (["def reset(self, start): pass", STEP], True),
        (["def reset(self): pass", "def step(self): 'Moves.'"], True),
        ([STEP], False),
        (["def reset(self, seed=None): pass", STEP], False),
        ([RESET, "def step(self, move): pass"], False),
        ([RESET, STEP, "def __init__(self, answer): pass"], False),
        ([RESET, STEP.replace("move", "reply")], False),
        ([RESET, STEP.replace("-> str", "-> str | float")], False),
    ],
)
def test_a_class_with_reset_and_step_has_tools_only_if_it_was_written_for_trl(members, is_tool_form):
    assert has_tool_form(defining(*members)) == is_tool_form


@pytest.mark.parametrize(
    ("loaded", "message"),
    [
        (defining(RESET, "def helper(self, text): pass"), "helper cannot be a tool.*no docstring.*underscore"),
        (defining(RESET, "def get_reward(self, text): pass"), "should take no arguments"),
        (defining(RESET, "def __init__(self, start): pass"), "columns go to reset"),
        (defining("def reset(self, stop): pass"), "takes stop, which is no column"),
        (defining("def reset(self): return 7"), "reset of rl.environment=x returned 7"),
        (defining("def reset(self): return [{'type': 'image'}]"), "type image. Only text"),
        (lambda: 7, "has no reset method"),
        ({"tally": Tally}, "no environment column"),
    ],
)
def test_mistakes_are_named(loaded, message):
    with pytest.raises(UserError, match=message):
        begin(load(loaded))


def test_a_snapshot_is_plain_data():
    @dataclass
    class Move:
        to: int

    class Game:
        limit = 3

        def __init__(self):
            self.moves, self._seen, self.counts = [Move(2)], defaultdict(lambda: 0, a=1), Counter("aa")
            self.color, self.at = Enum("Color", {"RED": "red"}).RED, namedtuple("Point", "x")(1)
            self.lock, self.itself, self.rows = threading.Lock(), self, [0] * (MAX_VALUES + 1)

        score, broken = property(lambda self: 5), property(lambda self: 1 / 0)

        def play(self):
            pass

    expected = {"moves": [SimpleNamespace(to=2)], "_seen": {"a": 1}, "counts": {"a": 2}, "color": "red"}
    expected |= {"at": SimpleNamespace(x=1), "limit": 3, "score": 5}
    assert pickle.loads(pickle.dumps(snapshot_attributes(Game()))) == expected


ENVIRONMENT = '''
import sys

class Adder:
    def reset(self, start, **_):
        self.count, self.has_torch = start, "torch" in sys.modules
        return f" from {start}"

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return self.count

def turns(completions, environments):
    assert not any(environment.has_torch for environment in environments)
    return [sum(message["role"] == "assistant" for message in messages) / 8 for messages in completions]
'''
CALL = '<tool_call>\n{{"name": "{}", "arguments": {{"amount": {}}}}}\n</tool_call>'


@pytest.fixture
def recipe(rl_recipe, tmp_path):
    """A random model calls tools, since fourteen of its tokens each spell a whole call."""
    folder = with_tokenizer(rl_recipe["model"], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([CALL.format("add" if amount % 3 else "sub", amount) for amount in range(14)])
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=MANY_STOPS)
    (tmp_path / "adder.py").write_text(ENVIRONMENT)
    return rl_recipe | {
        "model": folder,
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Count", "start": 100}]),
        "data.template": "chatml",
        "rl.environment": f"{tmp_path}/adder.py:Adder",
        "rl.reward": f"{tmp_path}/adder.py:turns",
        "rl.max_turns": 3,
        "train.batch_size": 1,
        "train.steps": 1,
        "sampling.n": 8,
        "rl.concurrency": 3,
        "sampling.max_new_tokens": 40,
    }


def test_a_run_parses_calls_shows_their_results_and_adds_both_rewards(command, recipe):
    command("train", recipe)
    tokenizer, lines = AutoTokenizer.from_pretrained(recipe["model"]), read_rows(recipe["output"] / "rollouts.jsonl")
    render = partial(tokenizer.apply_chat_template, chat_template=NAMED_TEMPLATES["chatml"].read_text())
    question, errors = {"role": "user", "content": "Count from 100"}, 0
    opened = render([question], tools=[get_json_schema(Tally.add)], add_generation_prompt=True)["input_ids"]
    for line in lines:
        runs = groupby(zip(line["completion_ids"], line["sampled"], strict=True), lambda pair: pair[1])
        runs, count = [[token for token, _ in run] for _, run in runs], 100
        for turn, between in zip(runs[:-1:2], runs[1::2], strict=True):
            results = []
            for amount in (token - 258 for token in turn if token >= 258):
                count, errors = count + (amount if amount % 3 else 0), errors + (not amount % 3)
                results.append(
                    {"role": "tool", "content": str(count if amount % 3 else {"error": "Tool sub not found."})}
                )
            chat = [question, {"role": "assistant", "content": "@"}, *results]
            expected = render(chat, add_generation_prompt=True, tokenize=False).partition("@<|im_end|>")[2]
            assert tokenizer.decode(between) == expected
        assert line["prompt_ids"] == opened and line["reward"] == count + (len(runs) + 1) / 16
    assert errors and max(line["reward"] for line in lines) > 101 and column(recipe["output"], "logprob_gap")[0] < 1e-4


def test_data_shows_the_opening_and_the_tools(command, recipe):
    shown = command("data", recipe).out
    assert "Count from 100<|im_end|>" in shown and "Adds to the count." in shown


def test_a_template_without_tools_is_refused_before_the_weights_load(command, recipe):
    for weights in Path(recipe["model"]).glob("*.safetensors"):
        weights.write_bytes(b"")
    assert "chat template has no place for them" in command("train", recipe, {"data.template": "auto"}, expect=2).err
