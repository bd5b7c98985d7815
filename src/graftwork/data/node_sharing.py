"""Has one rank of each node read and tokenize a source for all of them.

The node's other ranks open that rank's temporary files, so the node stores the rows once, on disk and in its cache.
"""

import pickle
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from graftwork.data.dataset import ExampleDataset, PromptDataset
from graftwork.data.processor import TextProcessor
from graftwork.data.record_file import OpenFile, explain_temporary_errors
from graftwork.distributed import parallel_state
from graftwork.distributed.downloads import node_leaders
from graftwork.errors import UserError

Dataset = TypeVar("Dataset", bound=ExampleDataset | PromptDataset)


def build_on_each_node(build: Callable[[], Dataset], processor: TextProcessor) -> Dataset:
    """Every rank calls it. `build` reads the source with `processor`, and an error in it is raised on every rank."""
    world = parallel_state.get_untimed_group()  # a large source may take longer than parallel.timeout
    if world.size == 1:
        return build()
    leader = node_leaders(world)[world.rank]
    dataset: Dataset | None = None
    with ExitStack() as files:

        def lead() -> tuple[OpenFile, bool, bool] | None:
            nonlocal dataset
            if world.rank != leader:
                return None
            dataset = build()
            with explain_temporary_errors():
                index = files.enter_context(tempfile.TemporaryFile(prefix="graftwork-"))
                pickle.dump(dataset, index)
                index.flush()
            return OpenFile.of(index), processor.is_for_chats, processor.uses_template

        def follow() -> tuple[str, str]:
            nonlocal dataset
            if dataset is None:
                assert offer
                try:
                    with offer[0].open() as file:
                        dataset = pickle.load(file)
                except OSError:  # there is no /proc, or the ranks are in containers of their own
                    dataset = build()
                # What a run saves depends on whether its rows needed the chat template.
                processor.is_for_chats |= offer[1]
                if offer[2]:
                    processor.load()
            return dataset.source, dataset.fingerprint

        offer = world.run_on_all(lead)[leader]
        found = world.run_on_all(follow)
    assert dataset is not None
    if differing := [rank for rank, own in enumerate(found) if own != found[0]]:
        dataset.close()
        raise UserError(
            f"{found[0][0]} gives other rows on the node of rank {differing[0]} than on that of rank 0. Give every "
            "node the same copy of the data and of the tokenizer."
        )
    return dataset
