"""Has one rank of each node read and tokenize a source for all of them.

The node's other ranks open that rank's temporary files, so the node stores the rows once, on disk and in its cache.
"""

import pickle
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from graftwork.data.dataset import ExampleDataset, PromptDataset
from graftwork.data.processor import TextProcessor
from graftwork.data.record_file import OpenFile, explain_temporary_errors
from graftwork.distributed import parallel_state
from graftwork.distributed.downloads import node_leaders
from graftwork.errors import UserError

Dataset = TypeVar("Dataset", bound=ExampleDataset | PromptDataset)


class _Offer(NamedTuple):
    """What a node's leader tells its other ranks."""

    pickled: OpenFile  # the data set without its rows
    # What a run trains and saves depends on whether its rows needed the chat template.
    is_for_chats: bool
    uses_template: bool


def build_on_each_node(build: Callable[[], Dataset], processor: TextProcessor) -> Dataset:
    """Every rank calls it. `build` reads the source with `processor`, and an error in it is raised on every rank."""
    world = parallel_state.get_untimed_group()  # a large source may take longer than parallel.timeout
    if world.size == 1:
        return build()
    leader = node_leaders(world)[world.rank]
    dataset: Dataset | None = None

    def lead() -> _Offer | None:
        nonlocal dataset
        if world.rank != leader:
            return None
        dataset = build()
        with explain_temporary_errors():
            file = files.enter_context(tempfile.TemporaryFile(prefix="graftwork-"))  # noqa: SIM115
            pickle.dump(dataset, file)
            file.flush()
        return _Offer(OpenFile.of(file), processor.is_for_chats, processor.uses_template)

    def follow(offer: _Offer | None) -> str:
        nonlocal dataset
        if dataset is None:
            assert offer
            dataset = _accept(offer, build, processor)
        return dataset.fingerprint

    with ExitStack() as files:  # the leader's stays open until every rank has read it
        offers = world.run_on_all(lead)
        fingerprints = world.run_on_all(lambda: follow(offers[leader]))
    assert dataset is not None
    if differing := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != fingerprints[0]]:
        dataset.close()
        raise UserError(
            f"{dataset.source} gives other rows on the node of rank {differing[0]} than on that of rank 0. Give every "
            "node the same copy of the data and of the tokenizer."
        )
    return dataset


def _accept(offer: _Offer, build: Callable[[], Dataset], processor: TextProcessor) -> Dataset:
    """Opens the leader's data set, and leaves `processor` as reading the source would have."""
    try:
        with offer.pickled.open() as file:
            dataset: Dataset = pickle.load(file)
    except OSError:  # there is no /proc, or the ranks are in containers of their own
        return build()
    processor.is_for_chats |= offer.is_for_chats
    if offer.uses_template:
        processor.load()
    return dataset
