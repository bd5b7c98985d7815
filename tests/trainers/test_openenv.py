"""`openenv:URL` against a small server that speaks the protocol. check_openenv.py runs the real one."""

import json
import socket
import threading
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.rows import read_rows, write_rows
from harness.runs import column
from harness.sizes import MANY_STOPS
from transformers import AutoTokenizer
from websockets.sync.server import serve

from graftwork.errors import RunError, UserError
from graftwork.trainers.environments.openenv import OpenEnvEnvironment
from graftwork.trainers.environments.openenv_client import OpenEnvServer
from graftwork.trainers.environments.protocol import Reply, Task

SAYING = {"properties": {"metadata": {"type": "object"}, "text": {"type": "string"}}, "required": ["text"]}
MOVING = {"properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["x", "y"]}
CALLING = {"properties": {"type": {"const": "call_tool"}, "tool_name": {"type": "string"}}, "required": ["tool_name"]}
ECHO = {"name": "echo", "description": "Echoes.", "input_schema": {"type": "object", "properties": {}}}


class Game:
    """Each action earns 1 and its length in hundredths, and the second ends the episode."""

    def __init__(self, action, capacity):
        self.action, self.places, self.resets, self.ends = action, threading.Semaphore(capacity), [], Counter()

    def describe(self, connection, request):
        return connection.respond(200, json.dumps({"action": self.action})) if request.path == "/schema" else None

    def play(self, connection):
        if not self.places.acquire(blocking=False):
            self.ends["refused"] += 1
            return connection.send(
                json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "1/1"}})
            )
        actions = []
        try:
            while (message := json.loads(connection.recv()))["type"] != "close":
                kind, data = self.answer(message["type"], message["data"], actions)
                connection.send(json.dumps({"type": kind, "data": data}))
            self.ends["closed"] += 1
        finally:
            self.places.release()

    def answer(self, kind, data, actions):
        if kind == "reset":
            self.resets.append(data)
            return "observation", {"observation": {"hint": f"Game {data['seed']}", "board": [], "metadata": {"id": 1}}}
        if data == {"type": "list_tools"}:
            return "observation", {"observation": {"tools": [ECHO]}}
        if missing := [
            {"loc": [name], "msg": "Field required"} for name in self.action["required"] if name not in data
        ]:
            return "error", {"code": "VALIDATION_ERROR", "errors": missing}
        if data.get("x") == 0:
            return "error", {"code": "EXECUTION_ERROR", "message": "division by zero"}
        actions.append(data)
        observation = {"hint": "Again", "left": 2 - len(actions)}
        if self.action is CALLING:
            result = {"content": [{"type": "text", "text": str(data["arguments"])}], "data": None}
            observation = {"result": result} if data["tool_name"] == "echo" else {"error": {"message": "Unknown tool"}}
        reward = 1 + len(data.get("text", "")) / 100
        return "observation", {"observation": observation, "reward": reward, "done": len(actions) == 2}


@pytest.fixture
def start(monkeypatch):
    """Nothing listens at the proxy's address, so a client that used it for loopback would fail."""
    with ExitStack() as stack:
        unused = stack.enter_context(socket.socket())
        unused.bind(("127.0.0.1", 0))
        for name, value in {"http_proxy": f"http://127.0.0.1:{unused.getsockname()[1]}", "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)

        def start_game(action, capacity=8):
            game = Game(action, capacity)
            server = stack.enter_context(serve(game.play, "127.0.0.1", 0, process_request=game.describe))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            game.url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
            return game

        yield start_game


def begin(game, **row):
    return closing(OpenEnvEnvironment("it", game.url, 60).begin(Task(row, "rows, line 1", 2**31 + 7)))


def reply(*calls, text=""):
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return Reply(text, {"role": "assistant", "content": text, "tool_calls": tool_calls}, is_last=False)


def test_an_action_is_a_tool_whose_rewards_add_up_until_done(start):
    with begin(game := start(MOVING), level=3, gap=None) as episode:
        text, (tool,) = episode.open()
        assert text == "\n\nGame 7" and game.resets == [{"seed": 7, "level": 3}]
        assert tool["function"]["name"] == "act" and tool["function"]["parameters"] == MOVING | {"type": "object"}
        messages, errors = episode.step(reply(("act", {"x": 1}), ("move", {}), ("act", {"x": 1, "y": 2})))
        invalid, unknown, result = (message["content"] for message in messages)
        assert "y: Field required" in invalid and "no tool move" in unknown and errors == 2
        assert json.loads(result) == {"hint": "Again", "left": 1} and episode.cut_short().reward == 1
        assert episode.step(reply(*[("act", {"x": 1, "y": 2})] * 3)).reward == 2
    assert game.ends == {"closed": 1}


def test_a_servers_own_tools_are_listed_and_called(start):
    with begin(start(CALLING), seed=5) as episode:
        text, (tool,) = episode.open()
        assert text == "\n\nGame 5" and tool["function"]["description"] == "Echoes."
        assert episode.step(reply(("echo", {"a": 1}))) == ([{"role": "tool", "name": "echo", "content": "{'a': 1}"}], 0)
        assert episode.step(reply(text="No more.")).reward == 1
    with begin(start(CALLING)) as episode:
        episode.open()
        messages, errors = episode.step(reply(("shout", {})))
        assert (messages[0]["content"], errors) == ('{"error": "Unknown tool"}', 1)


def test_an_error_of_the_environment_fails_the_episode(start):
    with begin(game := start(MOVING)) as episode, pytest.raises(RunError, match="EXECUTION_ERROR: division by zero"):
        episode.open()
        episode.step(reply(("act", {"x": 0, "y": 0})))
    assert game.ends == {"closed": 1}


@pytest.mark.parametrize(
    ("url", "schema", "session", "uses_proxies"),
    [
        ("localhost:8000/", "http://localhost:8000/schema", "ws://localhost:8000/ws", False),
        ("ws://[::1]:80/ws", "http://[::1]:80/schema", "ws://[::1]:80/ws", False),
        ("https://games.example/chess", "https://games.example/chess/schema", "wss://games.example/chess/ws", True),
    ],
)
def test_the_forms_of_an_address(url, schema, session, uses_proxies):
    server = OpenEnvServer("it", url)
    assert (server.schema_url, server.socket_url, server.uses_proxies) == (schema, session, uses_proxies)


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "http://me:secret@localhost"])
def test_other_addresses_are_refused(url):
    with pytest.raises(UserError, match="address"):
        OpenEnvServer("it", url)


@pytest.fixture
def recipe(model, tmp_path):
    folder = with_tokenizer(model("qwen3_moe"), tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=MANY_STOPS)
    sizes = {"train.steps": 1, "train.batch_size": 2, "sampling.n": 3, "sampling.max_new_tokens": 64}
    return {"model": folder, "output": tmp_path / "out", "algorithm": "grpo"} | sizes


def test_plain_replies_play_in_turn_on_a_server_of_one_session(command, recipe, start):
    game = start(SAYING, capacity=1)
    outcome = command("train", recipe, {"rl.environment": f"openenv:{game.url}"})
    assert game.ends["closed"] == 1 + 6 and game.ends["refused"] and outcome.err.count("is full") == 1
    assert sorted(Counter(reset["seed"] for reset in game.resets[1:]).values()) == [3, 3]
    decode = AutoTokenizer.from_pretrained(recipe["model"]).decode
    lines = read_rows(recipe["output"] / "rollouts.jsonl")
    assert {decode(line["prompt_ids"]).split("<|im_end|>")[0] for line in lines} == {
        f"<|im_start|>user\nGame {reset['seed']}" for reset in game.resets[1:]
    }
    went_on = ['<|im_start|>user\n{"hint": "Again", "left": 1}' in decode(line["completion_ids"]) for line in lines]
    assert any(went_on) and went_on == [line["reward"] >= 2 for line in lines]  # the others were cut off
    assert column(recipe["output"], "grad_norm")[0] > 0


def test_a_server_that_cannot_be_used_is_refused_before_the_weights_load(command, recipe, start, tmp_path):
    recipe |= {"data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Play."}]), "rl.timeout": 0.5}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urls = f"127.0.0.1:{unused.getsockname()[1]}", start(CALLING).url, start(SAYING, capacity=0).url
        for url, message in zip(urls, ("Start the server", "no place for them", "kept it full"), strict=True):
            err = command("train", recipe, {"rl.environment": f"openenv:{url}"}, expect=2).err
            assert message in err and "Trainable" not in err
