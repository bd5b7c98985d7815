"""Trains against servers of the real OpenEnv package, on loopback. Run it with `make test-environments`."""
# ruff: noqa: F811 (a fixture that is imported)

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from harness.rows import read_rows, write_rows
from harness.runs import column
from trainers.test_openenv import recipe  # noqa: F401
from transformers import AutoTokenizer

from graftwork.errors import RunError
from graftwork.trainers.environments.openenv import OpenEnvEnvironment
from graftwork.trainers.environments.protocol import Reply, Task

OFFLINE = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False"}


@pytest.fixture(scope="module")
def servers():
    """The address of each kind of server. That of words has room for one session."""
    with ExitStack() as stack:
        urls = {}
        for kind, sessions in {"words": 1, "moves": 8, "tools": 3}.items():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                arguments = [Path(__file__).with_name("openenv_server.py"), kind, sessions, listener.fileno()]
                command = [sys.executable, *map(str, arguments)]
                process = subprocess.Popen(command, env=os.environ | OFFLINE, pass_fds=[listener.fileno()])
                stack.enter_context(process)
                stack.callback(process.kill)
                urls[kind] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for url in urls.values():
            build_opener(ProxyHandler({})).open(f"{url}/health", timeout=300).close()
        yield urls


def begin(url):
    return closing(OpenEnvEnvironment("it", url, 60).begin(Task({}, "seed 8", 8, has_prompt=False)))


def calls(name, *arguments):
    tool_calls = [{"function": {"name": name, "arguments": one}} for one in arguments]
    return Reply("", {"role": "assistant", "content": "", "tool_calls": tool_calls}, is_last=False)


def test_a_whole_step_on_plain_replies_with_the_rows_columns(command, recipe, servers, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Play.", "level": 3, "seed": 5}] * 2)
    command("train", recipe, {"rl.environment": f"openenv:{servers['words']}", "data.train": rows})
    decode, lines = (
        AutoTokenizer.from_pretrained(recipe["model"]).decode,
        read_rows(recipe["output"] / "rollouts.jsonl"),
    )
    assert len(lines) == 6 and any("Once more." in decode(line["completion_ids"]) for line in lines)
    for line in lines:
        assert "Play.\n\nGame 5 at level 3.<|im_end|>" in decode(line["prompt_ids"])
        turns = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
        assert line["reward"] == sum(len(turn.strip()) for turn in turns)
    assert column(recipe["output"], "reward_failures") == [0] and column(recipe["output"], "grad_norm")[0] > 0


def test_a_whole_step_with_tools_and_no_data(command, recipe, servers):
    given = {"rl.environment": f"openenv:{servers['tools']}", "data.template": "chatml", "data.holdout": 2}
    command("train", recipe, given)
    decode = AutoTokenizer.from_pretrained(recipe["model"]).decode
    prompts = list(map(decode, column(recipe["output"], "prompt_ids", "rollouts.jsonl")))
    assert len(set(prompts)) == 2 and all(
        "Divides x by y." in prompt and "user\nHalve " in prompt for prompt in prompts
    )
    assert column(recipe["output"], "reward_failures") == [0] and column(recipe["output"], "eval_reward") == [0]


def test_a_servers_tools_give_their_results_and_errors(servers):
    with begin(servers["tools"]) as episode:
        assert episode.open().text == "Halve 8."
        messages, errors = episode.step(calls("divide", {"x": 8, "y": 2}, {"x": 8, "y": 0}, {"x": 8}))
        result, raised, invalid = (message["content"] for message in messages)
        assert (result, errors) == ("4.0", 2) and "division by zero" in raised and "Missing required" in invalid
        assert "Unknown tool" in episode.step(calls("add", {})).messages[0]["content"]
        assert episode.step(calls("divide")).reward == 1


def test_an_action_is_checked_by_the_server(servers):
    with begin(servers["moves"]) as episode:
        (tool,) = (tool["function"] for tool in episode.open().tools)
        assert (tool["description"], list(tool["parameters"]["properties"])) == ("Moves the piece.", ["x", "y"])
        invalid, valid = episode.step(calls("act", {"x": 1}, {"x": 1, "y": 2})).messages
        assert (json.loads(invalid["content"]), valid["content"]) == ({"error": "y: Field required"}, "Once more.")
        with pytest.raises(RunError, match="EXECUTION_ERROR: division by zero"):
            episode.step(calls("act", {"x": 1, "y": 0}))
