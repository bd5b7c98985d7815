"""Trains several recipes in one launch. Every rank imports this file."""

import logging
import os
import threading
from pathlib import Path

import psutil
from huggingface_hub import constants

from graftwork import RunError, UserError
from graftwork.cli import commands
from graftwork.config.parse import parse_arguments
from graftwork.distributed.parallel_state import get_world_group


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def train_each(_, recipes, folder):
    """Returns for each recipe what every rank logged and raised. Each rank works in `folder`/RANK, as its own node."""
    world, outcomes, logger = get_world_group(), {}, logging.getLogger("graftwork")
    os.chdir(Path(folder, str(world.rank)))
    constants.HF_HUB_CACHE = str(Path.cwd() / "hub")
    os.environ |= {"GROUP_RANK": str(world.rank), "BESIDE": str(world.rank)}
    logger.setLevel(logging.INFO)
    for name, recipe in recipes.items():
        logger.addHandler(messages := Messages())
        try:
            commands.train(parse_arguments(recipe))
        except (UserError, RunError, SystemExit) as error:
            messages.text += f"{type(error).__name__}: {error}"
        logger.removeHandler(messages)
        assert not psutil.Process().children() and "links" not in [thread.name for thread in threading.enumerate()]
        outcomes[name] = world.all_gather_object(messages.text)
    return outcomes
