import atexit
import gc
import os
from dataclasses import dataclass

# Before anything imports them: no test may reach a hosted service.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "WANDB_MODE": "offline"}
os.environ["TINKER_TELEMETRY"] = "0"
os.environ["OMP_WAIT_POLICY"] = "passive"  # tests on several threads share their cores with other workers

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("harness")  # this must come first, so the fixtures import the harness themselves
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
torch.set_num_threads(1)  # tiny tensors, and a worker a core


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides modules and test items from the garbage collector, since they last for the whole run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings report their types as leaked
        gc.set_threshold(20_000)  # most of what a test makes is then gone before a collection visits it
        gc.enable()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family, **config) -> the folder of a tiny random model. Tests share it, so copy it before editing it.

    The arguments are those of `harness.models.save_model`.
    """
    from harness.models import save_model

    folders = {}

    def make(family, variant="training", **config):
        key = repr((family, variant, sorted(config.items())))
        if key not in folders:
            folders[key] = save_model(tmp_path_factory.mktemp(family), family, variant, **config)
        return folders[key]

    return make


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and requires the exit code `expect`. Its name may be a list of arguments."""
    import logging

    from harness.runs import as_arguments

    from graftwork.cli.main import app

    def run(name, *sections, expect=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            app([*(name.split() if isinstance(name, str) else name), *as_arguments(*sections)], prog_name="graftwork")
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.code == expect, outcome.err
        return outcome

    yield run
    logger = logging.getLogger("graftwork")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def chat_model(model, tmp_path_factory):
    """A tiny MoE with a tokenizer of one token per byte, and ChatML."""
    from harness.models import with_tokenizer

    return with_tokenizer(model("qwen3_moe"), tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def rl_recipe(model, tmp_path):
    """A GRPO recipe whose reward is the fraction of a completion's tokens whose id modulo 3 is the row's `wanted`."""
    from harness.rows import random_prompts, write_rows
    from harness.sizes import MANY_STOPS

    (tmp_path / "thirds.py").write_text(
        "def reward(completion_ids, wanted, **_):\n"
        "    return [sum(t % 3 == w for t in ids) / len(ids) for ids, w in zip(completion_ids, wanted)]\n"
    )
    rows = [{"input_ids": prompt, "wanted": 1} for prompt in random_prompts()]
    return {
        "model": model("qwen3_moe", eos_token_id=MANY_STOPS),
        "data.train": write_rows(tmp_path / "prompts.jsonl", rows),
        "output": tmp_path / "out",
        "dtype": "float32",
        "algorithm": "grpo",
        "rl.reward": f"{tmp_path}/thirds.py:reward",
        "train.steps": 2,
        "train.batch_size": 2,
        "optim.lr": 0.01,
        "optim.schedule": "constant",
        "sampling.n": 4,
        "sampling.max_new_tokens": 10,
    }
