"""The user's code runs beside every data rank, and the run is that of one rank."""

import ast
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import pytest
from harness import spread_runs
from harness.checks import assert_close
from harness.rows import read_rows, write_rows
from harness.runs import as_arguments, assert_all_end, column, descendants, start, wait_for_steps
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from graftwork import launch, load_settings
from graftwork.distributed.mesh import ParallelDims
from graftwork.trainers.user_code.ranks import replica_ranks

# Each call leaves a folder behind, whose name says where it ran and how many calls were in flight.
CODE = """
import json, os, random, time, urllib.error, urllib.request as web, uuid
from contextlib import contextmanager
from pathlib import Path

HERE, RANK = Path(__file__).parent, os.environ.get("BESIDE")
calls = 0

@contextmanager
def noted(name):
    (running := HERE / "running" / uuid.uuid4().hex).mkdir()
    (HERE / "calls" / f"{name} {RANK} {len(os.listdir(running.parent))} {running.name}").mkdir()
    try:
        yield
    finally:
        running.rmdir()

def reward(completion_ids):
    with noted("reward"):
        return [sum(ids) % 7 + random.random() for ids in completion_ids]

def counting(completion_ids):
    global calls
    calls += 1
    with noted("counting"):
        return [sum(ids) % 7 + 100 * calls for ids in completion_ids]

def infinite(completion_ids, trainer_state):
    is_wild = RANK == "1" and trainer_state.global_step
    return [float("inf") if is_wild else sum(ids) % 7 for ids in completion_ids]

def reading(completion_ids):
    modulus = int(Path("modulus").read_text())
    return [sum(ids) % modulus + random.random() for ids in completion_ids]

class Logging:
    def reset(self):
        return "Begin"

    def get_reward(self):
        with open("episodes", "a") as log:
            log.write("ended ")
        return random.random()

class Turns:
    def step(self, reply):
        with noted("Turns"):
            time.sleep(0.01)
            return random.random() if random.random() < 0.5 else "Again"

class Failing:
    def step(self, reply):
        if (fate := random.randrange(8)) < 3:
            [lambda: time.sleep(600), lambda: os._exit(3), lambda: 1 / 0][fate]()
        return random.random()

class Stuck:
    def __init__(self, prompt):
        self.prompt = prompt

    def step(self, reply):
        if self.prompt == "Go 0":
            with noted("Stuck"):
                time.sleep(600)
        return len(reply)

def post(base_url, api_key, messages, **more):
    body = json.dumps({"model": "m", "messages": messages, **more}).encode()
    return web.urlopen(web.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})).read()

def agent(base_url, api_key, prompt):
    messages = [{"role": "user", "content": prompt}]
    with noted("agent"):
        try:
            post(base_url, "wrong", messages)
        except urllib.error.HTTPError as error:
            assert error.code == 401 and base_url.startswith("http://127.0.0.1:")
            messages.append(json.loads(post(base_url, api_key, messages))["choices"][0]["message"])
        events = post(base_url, api_key, [*messages, {"role": "user", "content": "More"}], stream=True)
        assert events.endswith(b"[DONE]\\n\\n")
        return sum(messages[1]["content"].encode()) % 7 + random.random()
"""


@pytest.fixture
def recipe(chat_model, tmp_path):
    for name in ("running", "calls", "0", "1", "2", "3"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine.py").write_text(CODE)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Go {index}"} for index in range(5)])
    return {
        **{"model": chat_model, "data.train": rows, "algorithm": "grpo", "dtype": "float32", "data.shuffle": False},
        **{"train.steps": 2, "train.batch_size": 2, "sampling.n": 3, "sampling.max_new_tokens": 4},
        **{"optim.name": "sgd", "optim.lr": 0.02},
    }


def on_ranks(recipe, cases, folder, **layout):
    """Each case trains into `folder`/NAME. Returns what each rank has said."""
    dims = {f"parallel.{name}": size for name, size in layout.items()}
    runs = {name: as_arguments(recipe, dims, case, {"output": folder / name}) for name, case in cases.items()}
    settings = load_settings(model=recipe["model"], parallel=layout)
    return launch(partial(spread_runs.train_each, recipes=runs, folder=folder), settings)


def calls(folder, name):
    """The number of calls beside each rank, and the most that were in flight."""
    found = [path.name.split()[1:3] for path in (folder / "calls").glob(f"{name} [0-9]*")]
    return Counter(int(rank) for rank, _ in found), max(int(running) for _, running in found)


def assert_equals_one_rank(command, recipe, case, many):
    command("train", recipe, case, {"output": (one := many.with_name(f"{many.name}-alone"))})
    for key in ("episode", "completion_ids", "reward", "advantage", "error"):
        assert column(many, key, "rollouts.jsonl") == column(one, key, "rollouts.jsonl")
    for key in ("eval_reward", "reward_failures"):
        assert column(many, key) == column(one, key)
    assert all(column(one, "grad_norm"))
    assert_close(*(load_file(run / "adapter/adapter_model.safetensors") for run in (one, many)), tolerance=1e-3)


def test_calls_land_on_both_ranks_unless_they_keep_state(recipe, tmp_path):
    mine = tmp_path / "mine.py"
    case = {"rl.agent": f"{mine}:agent", "rl.reward": f"{mine}:counting"}
    said = on_ranks(recipe, {"agent": case}, tmp_path, dp=2)
    assert calls(tmp_path, "agent")[0].keys() == {0, 1} and not any(column(tmp_path / "agent", "reward_failures"))
    assert calls(tmp_path, "counting")[0] == {0: 4} and "changes calls, so it runs on rank 0" in said["agent"][0]
    counts = [reward // 100 for reward in column(tmp_path / "agent", "reward", "rollouts.jsonl")]
    assert sorted(counts) == sorted([1, 2, 3, 4] * 3)


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(command, recipe, tmp_path):
    mine = tmp_path / "mine.py"
    (tmp_path / "0/modulus").write_text("7")
    cases = {
        "episodes": {"rl.environment": f"{mine}:Turns", "rl.max_turns": 2, "rl.concurrency": 3, "data.holdout": 1},
        "agent": {"rl.agent": f"{mine}:agent", "rl.reward": f"{mine}:reward"},
        "infinite": {"rl.reward": f"{mine}:infinite"},
        "reading": {"rl.reward": f"{mine}:reading"},
        "logging": {"rl.environment": f"{mine}:Logging"},
    }
    said = on_ranks(recipe, cases, tmp_path, dp=2)
    for name in ("episodes", "agent"):
        assert_equals_one_rank(command, recipe, cases[name], tmp_path / name)
    by_rank, in_flight = calls(tmp_path, "Turns")
    assert by_rank.keys() == calls(tmp_path, "agent")[0].keys() == calls(tmp_path, "reward")[0].keys() == {0, 1}
    assert in_flight <= 3
    (error,) = {text.rpartition("UserError: ")[2] for text in said["infinite"]}
    assert "mine.py:infinite returned inf" in error and "Saved step 1" in error

    # Only the first node has the file that the one reads, and the other writes to its log as an episode ends.
    assert "fails on rank 1" in said["reading"][0] and column(tmp_path / "reading", "left_out") == [0, 0]
    assert (tmp_path / "0/episodes").read_text() == "ended " * 12


@pytest.mark.slow
def test_failures_reward_models_and_nodes_that_differ(command, recipe, tmp_path):
    config = AutoConfig.for_model("llama", vocab_size=260, hidden_size=16, num_attention_heads=2, num_labels=1)
    config.num_hidden_layers, config.intermediate_size = 1, 16
    AutoModelForSequenceClassification.from_config(config).save_pretrained(judge := tmp_path / "0/judge")
    AutoTokenizer.from_pretrained(recipe["model"]).save_pretrained(judge)
    for node, owner in (("0", "some"), ("1", "some"), ("0", "first")):  # each node has a cache of its own
        shutil.copytree(judge, (cached := tmp_path / node / f"hub/models--{owner}--judge") / "snapshots" / ("0" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
    plain = "def f(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    logs = plain.replace("return", "print(open('log', 'a').write('call '))\n    return")
    files = {"0/first.py": plain, "0/old.py": plain, "1/old.py": plain.replace("7", "5"), "logs.py": logs}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    mine = tmp_path / "mine.py"
    cases = {
        "failing": {"rl.environment": f"{mine}:Failing", "rl.timeout": 3, "sampling.n": 8, "rl.spread": True},
        "judged": {"rl.reward": judge},
        "resampled": {"rl.reward": f"{mine}:reward", "algorithm": "dapo", "rl.isolate": True},
        "stale": {"rl.environment": f"{mine}:Turns", "rl.max_staleness": 1, "train.steps": 4},
        "shared": {"rl.reward": f"{mine}:counting", "rl.isolate": False},
        "first": {"rl.reward": "first.py:f"},
        "old": {"rl.reward": "old.py:f", "rl.spread": True},
        "no-judge": {"rl.reward": "./judge", "rl.spread": True},
        "first-judge": {"rl.reward": "./judge"},
        "first-hub-judge": {"rl.reward": "first/judge"},
        "own-judge": {"rl.reward": "./judge", "rl.spread": False},
        "hub-judge": {"rl.reward": "some/judge"},
        "logs": {"rl.reward": f"{tmp_path}/logs.py:f"},
    }
    said = on_ranks(recipe, cases, tmp_path, dp=2)
    for name in ("failing", "judged", "resampled"):
        assert_equals_one_rank(command, recipe, cases[name], tmp_path / name)
    assert len({line.get("error") for line in read_rows(tmp_path / "failing/rollouts.jsonl")}) == 4
    assert calls(tmp_path, "Turns")[0].keys() == calls(tmp_path, "reward")[0].keys() == {0, 1}
    assert max(column(tmp_path / "stale", "staleness")) > 0 and calls(tmp_path, "counting")[0] == {0: 4}
    assert "no file first.py. So they run on 1 of 2" in said["first"][0] and "Error" not in said["first"][0]
    assert all("Its copy of rl.reward=old.py:f differs" in text for text in said["old"])
    assert all("Rank 1 cannot" in text and "rl.spread=false" in text for text in said["no-judge"])
    for name in ("own-judge", "hub-judge", "first-judge", "first-hub-judge"):
        assert column(tmp_path / name, "reward") == column(tmp_path / "judged", "reward")
    assert "they run on 1 of 2" in said["first-judge"][0] and "cannot take" not in said["hub-judge"][0]
    assert "runs on the first node alone" in said["logs"][0] and (tmp_path / "0/log").read_text() == "call " * 4


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "ranks"), [("cp", [0, 1, 2, 3]), ("pp", [0, 3])])
def test_one_rank_of_each_replica_takes_calls(command, recipe, tmp_path, axis, ranks):
    case = {"rl.agent": f"{tmp_path}/mine.py:agent", "rl.spread": True}
    on_ranks(recipe, {"agent": case}, tmp_path, dp=2, **{axis: 2})
    assert_equals_one_rank(command, recipe, case, tmp_path / "agent")
    assert calls(tmp_path, "agent")[0] == dict.fromkeys(ranks, 12 // len(ranks))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupted", "killed"])
def test_no_worker_outlives_a_run_with_episodes_in_flight(recipe, tmp_path, how):
    stuck = {"rl.environment": f"{tmp_path}/mine.py:Stuck", "rl.max_staleness": 64, "rl.timeout": 600}
    stuck |= {"train.steps": 500, "train.batch_size": 1, "rl.concurrency": 6, "output": (out := tmp_path / "out")}
    write_rows(recipe["data.train"], [{"prompt": f"Go {index}"} for index in range(500)])
    with start(recipe, stuck, {"parallel.dp": 2}) as process:
        wait_for_steps(process, out, 1)
        while len(list((tmp_path / "calls").iterdir())) < 3:  # the group that is stuck, on both ranks
            time.sleep(0.01)
        started = descendants(process.pid)
        process.send_signal(signal.SIGINT if how == "interrupted" else signal.SIGKILL)
        printed = process.communicate(timeout=60)[1]
    assert_all_end(started)
    assert not list((tmp_path / "running").iterdir())  # their `finally` blocks have run
    assert how == "killed" or (process.returncode == 130 and "Saved step" in printed and "Traceback" not in printed)


def test_the_ranks_that_take_calls_lie_on_every_node():
    ranks = replica_ranks(ParallelDims(dp=16, cp=2, pp=4), 64)
    assert ranks[0] == 0 and Counter(rank // 8 for rank in ranks) == dict.fromkeys(range(16), 2)
    assert [rank // 8 for rank in replica_ranks(ParallelDims(dp=64, tp=2), 16)] == list(range(16))


TIES = {
    "": None,
    "log.debug('A library changes.'); cached(random.choice([1, 2])); choice([1])": None,
    "with tempfile.TemporaryDirectory() as folder: Path(folder, 'code.py').write_text('')": None,
    "with tempfile.NamedTemporaryFile() as file: open(file.name, 'w').close()": None,
    "subprocess.run(['true'], stdout=subprocess.DEVNULL)": None,
    "history['all'].append(1)": ("changes history", False),
    "judge.seen += 1": ("changes judge", False),
    "Judge.best = 2": ("changes Judge", False),
    "closure()": ("changes closure", False),
    "next(numbers)": ("changes numbers", False),
    "generator.random()": ("changes generator", False),
    "global model; model = object()": ("changes model", False),
    "neighbour.total += 1": ("changes total", False),
    "Path('scratch').write_text('')": ("scratch", False),
    "open('log', 'a').close()": ("log", True),
    "sqlite3.connect(':memory:').close()": None,
    "sqlite3.connect('cache.db').execute('create table seen (text)')": ("cache.db", True),
    "socket.create_connection(server.getsockname()).close()": ("connects to 127.0.0.1", True),
}
STATEFUL = """
import functools, itertools, logging, random, socket, sqlite3, subprocess, tempfile, neighbour
from pathlib import Path
from random import choice

class Judge:
    best = 1

    def __init__(self):
        self.seen = 0

def counter(count=0):
    def add():
        nonlocal count
        count += 1
    return add

history, judge, closure, model, log = {"all": []}, Judge(), counter(), None, logging.getLogger("mine")
numbers, generator, cached = itertools.count(), random.Random(0), functools.cache(abs)
server = socket.create_server(("127.0.0.1", 0))
"""
# An audit hook cannot be removed, so this has a process of its own.
WATCH = """
import sys
from graftwork.trainers.user_code.calls import load_callable
from graftwork.trainers.user_code.ties import TieWatch

watch, found = TieWatch(), []
functions = [load_callable("rl.reward", f"mine.py:f{index}") for index in range(int(sys.argv[1]))]
for function in functions:
    watch.loaded(None), function()
    found.append(tuple(watch.find(keeps_state=True) or (None, None)))
print(found)
"""


def test_what_ties_code_to_a_rank_or_a_node(tmp_path):
    (tmp_path / "neighbour.py").write_text("total = 0")
    functions = "".join(f"def f{index}():\n    {line or 'pass'}\n" for index, line in enumerate(TIES))
    (tmp_path / "mine.py").write_text(STATEFUL + functions)
    printed = subprocess.check_output([sys.executable, "-c", WATCH, str(len(TIES))], cwd=tmp_path, text=True)
    for (line, expected), (reason, is_to_node) in zip(TIES.items(), ast.literal_eval(printed), strict=True):
        assert (reason and expected[0] in reason and expected[1] == is_to_node) if expected else not reason, line
