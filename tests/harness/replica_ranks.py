"""Runs commands within one launch, and counts each rank's work on rows. Every rank imports this file."""

import io
import json
import os
import warnings
from collections import Counter
from contextlib import redirect_stdout
from unittest.mock import patch

from torch.distributed import distributed_c10d as c10d

from graftwork import Engine, Example, UserError
from graftwork.cli import commands
from graftwork.data.dataset import ExampleDataset
from graftwork.data.encoder import RowEncoder
from graftwork.distributed.parallel_state import get_world_group
from graftwork.engine import ModelConfig


def train_each(_, cases):
    """For each case, every rank's rows tokenized, its rows read, and its error."""
    found, counts = [], Counter()
    warnings.filterwarnings("error", category=FutureWarning, module="graftwork")  # a user would see one from each rank

    def counting(owner, name):
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *arguments: counts.update([name]) or original(*arguments))

    for settings in cases:
        counts.clear()
        error = None
        with counting(RowEncoder, "_reading"), counting(ExampleDataset, "__getitem__"):
            try:
                commands.train(settings)
            except UserError as raised:
                error = str(raised)
        found.append(get_world_group().all_gather_object((counts["_reading"], counts["__getitem__"], error)))
    _gather_objects_of_uneven_sizes()
    return found, _refusals_of_the_last_example(cases[0]), _read_on_two_nodes(cases[0])


def evaluate_each(_, cases):
    """Rank 0's metrics for each case."""
    with redirect_stdout(io.StringIO()) as printed:
        for settings in cases:
            commands.evaluate(settings, as_json=True)
    return [json.loads(line)["base"] for line in printed.getvalue().splitlines()]


def _gather_objects_of_uneven_sizes():
    """No rank's buffers are padded to the longest object."""
    world = get_world_group()
    values = [None, *(bytes([rank]) * 2**20 * rank for rank in range(1, world.size))]
    with patch.object(c10d, "all_gather", wraps=c10d.all_gather) as all_gather:
        assert world.all_gather_object(values[world.rank]) == values
    assert max(call.args[1].nbytes for call in all_gather.call_args_list) < 2**10


def _read_on_two_nodes(settings):
    """Rank 0 is a node of its own. The other node has the same rows under another name, and then fewer of them."""
    world, (source,) = get_world_group(), settings.data.train_sources
    own = source.model_copy(update={"path": source.path + "*" * bool(world.rank)})
    with (
        patch.dict(os.environ, GROUP_RANK=str(bool(world.rank))),
        commands.CommandInputs(ModelConfig(settings)) as inputs,
    ):
        rows = len(inputs.examples(own))
        try:
            inputs.examples(source.model_copy(update={"max_rows": 3 if world.rank else 4}))
        except UserError as error:
            return world.all_gather_object((rows, str(error)))


def _refusals_of_the_last_example(settings):
    try:
        Engine(settings).forward_backward([*[Example([1, 2, 3])] * 7, Example([1, 10**6])])
    except UserError as error:
        return get_world_group().all_gather_object(str(error))
