import itertools
import os
from dataclasses import dataclass

# Before anything imports them: no test may reach a hosted service.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "WANDB_MODE": "offline"}

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny tensors, and a worker a core


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family, **config) -> the folder of a tiny random model. Shared among tests: copy it before editing it."""
    import tiny

    made = {}

    def make(family, **config):
        key = repr((family, sorted(config.items())))
        if key not in made:
            made[key] = tiny.save_model(tmp_path_factory.mktemp(family), family, **config)
        return made[key]

    return make


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and requires the exit code `expect`."""
    import logging

    from graftwork.cli.main import app

    def run(name, *sections, expect=0):
        import tiny

        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            app([*name.split(), *tiny.arguments(*sections)], prog_name="graftwork")
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.code == expect, outcome.err
        return outcome

    yield run
    logger = logging.getLogger("graftwork")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def fresh(tmp_path):
    """Gives a new path each time it is called."""
    numbers = itertools.count()
    return lambda: tmp_path / f"new-{next(numbers)}"
