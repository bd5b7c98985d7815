"""Which rows of which sources train and which validate, and the order in which they are taken."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate, chain, compress
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.config.sections.training import TrainSettings
from graftwork.config.seed_sources import SeedSource, endless_sources, eval_sources, train_sources
from graftwork.config.settings import Settings
from graftwork.config.sources import DataSource
from graftwork.data.lengths import format_share
from graftwork.distributed.parallel_state import get_untimed_group
from graftwork.engine import IndexedRows
from graftwork.errors import UserError
from graftwork.rng import derive_key, random_bits
from graftwork.trainers.mixing import Interleaving, holdout_counts, shares_of

log = logging.getLogger(__name__)

Item = TypeVar("Item", covariant=True)
Row = TypeVar("Row")
Made = TypeVar("Made")

_CACHED_POSITIONS = 2**14


class IndexedDataset(Protocol[Item]):
    """An `ExampleDataset` or a `PromptDataset`."""

    @property
    def entry(self) -> DataSource: ...
    @property
    def source(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def trainable(self) -> NDArray[np.int64]: ...
    @property
    def fingerprint(self) -> str: ...
    def __len__(self) -> int: ...
    def __getitem__(self, row: int) -> Item: ...
    def source_row(self, row: int) -> int: ...
    def digests(self) -> Iterator[int]: ...
    def summary(self) -> str: ...
    def require_trainable(self) -> None: ...


@dataclass(frozen=True)
class Subset(Generic[Item]):
    """Some of the rows of a data set."""

    dataset: IndexedDataset[Item]
    indices: NDArray[np.int64]

    @classmethod
    def trainable(cls, dataset: IndexedDataset[Item]) -> Self:
        dataset.require_trainable()
        return cls(dataset, dataset.trainable)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Item:
        return self.dataset[int(self.indices[index])]

    def digests(self) -> Iterator[int]:
        chosen = np.zeros(len(self.dataset), bool)
        chosen[self.indices] = True
        return compress(self.dataset.digests(), chosen)

    def windows(self, limit: int, sizes: NDArray[np.int64] | int) -> Iterator[Self]:
        """Yields the rows in order, in windows whose `sizes` add up to about `limit`."""
        totals, start = np.append(0, np.broadcast_to(sizes, len(self)).cumsum()), 0
        while start < len(self):
            end = int(totals.searchsorted(totals[start] + limit))
            yield type(self)(self.dataset, self.indices[start:end])
            start = end

    def by_number(self) -> dict[int, Item]:
        return {row: self.dataset[row] for row in self.indices.tolist()}


@dataclass(frozen=True)
class LazyRows(Generic[Item]):
    """A batch of which a rank reads only the rows that it asks for."""

    read: Callable[[int], Item]
    positions: range

    @staticmethod
    def mapping(function: Callable[[Row], Made], rows: IndexedRows[Row]) -> "LazyRows[Made]":
        return LazyRows(lambda index: function(rows[index]), range(len(rows)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Item:
        return self.read(self.positions[index])


OpenDataset = Callable[[DataSource], IndexedDataset[Item]]


@dataclass(frozen=True)
class Mixture(Generic[Item]):
    """Rows of one or more sources. With `shares` they are mixed in those proportions, and without they are joined.

    Either way, an epoch is as many rows as the sources have together.
    """

    parts: Sequence[Subset[Item]]
    shares: Sequence[Fraction] | None = None

    @classmethod
    def open(cls, sources: Sequence[DataSource], open_dataset: OpenDataset[Item]) -> Self:
        parts = [Subset.trainable(open_dataset(source)) for source in sources]
        return cls(parts, shares_of([source.weight for source in sources]))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def reader(self, seed: int | None) -> Callable[[int], Item]:
        """Reads the row at any position of the endless epochs. Each pass is shuffled, unless `seed` is None."""
        if self.shares is None:
            starts, order = [0, *accumulate(map(len, self.parts))], _order(len(self), seed)

            def read_joined(position: int) -> Item:
                source = bisect_right(starts, index := order(position)) - 1
                return self.parts[source][index - starts[source]]

            return read_joined
        # A source carries on across epochs, so none of its rows repeats before all have been taken.
        seeds = (None if seed is None else derive_key(seed, "source", source) for source in range(len(self.parts)))
        interleaving, orders = Interleaving(self.shares), list(map(_order, map(len, self.parts), seeds))

        def read_mixed(position: int) -> Item:
            source, taken = interleaving[position]
            return self.parts[source][orders[source](taken)]

        return read_mixed

    @property
    def repeats(self) -> list[float]:
        """How often an epoch takes each row of each source."""
        if self.shares is None:
            return [1.0] * len(self.parts)
        return [float(share * len(self) / len(part)) for share, part in zip(self.shares, self.parts, strict=True)]

    @property
    def fingerprint(self) -> str:
        own = [part.dataset.fingerprint for part in self.parts]
        if len(own) == 1:
            return own[0]
        return hashlib.sha256(" ".join([*own, *map(str, self.shares or ())]).encode()).hexdigest()

    def digests(self) -> Iterator[int]:
        return chain.from_iterable(part.dataset.digests() for part in self.parts)

    def summary(self) -> str:
        """A line for each source, and one for the mix."""
        lines = [f"{part.dataset.label}: {part.dataset.summary()}" for part in self.parts]
        return "\n".join([*lines, self.describe_shares()] if self.shares else lines)

    def describe_shares(self) -> str:
        entries = (
            f"{part.dataset.entry.name} {format_share(len(part) * repeats / len(self))} ({repeats:.3g} times over)"
            for part, repeats in zip(self.parts, self.repeats, strict=True)
        )
        return f"Mixed by weight, every {len(self):,} rows hold: {', '.join(entries)}"


@dataclass(frozen=True)
class DataSplit(Generic[Item]):
    train: Mixture[Item]
    held_out: Mixture[Item] | None
    is_holdout: bool = False  # whether both are rows of data.train

    @classmethod
    def open(cls, settings: Settings, open_dataset: OpenDataset[Item]) -> Self:
        data = settings.data
        if not (sources := train_sources(settings)):
            raise UserError("data.train is not set. Give a file, a glob or a hub data set.")
        if data.eval and data.holdout:
            raise UserError("data.eval and data.holdout both give validation rows. Keep one.")
        rows = Mixture.open(sources, open_dataset)
        if data.eval:
            held_out = Mixture.open(eval_sources(settings), open_dataset)
            _on_rank0(partial(_warn_of_validated_rows, rows, held_out))
            return cls(rows, held_out)
        if not data.holdout:
            if settings.train.eval_every not in (0, TrainSettings().eval_every):
                log.warning("train.eval_every has no effect without data.eval or data.holdout.")
            return cls(rows, None)

        if data.holdout < 1 and (endless := endless_sources(settings)):
            raise UserError(f"data.holdout={data.holdout:g} is a share of the endless {endless[0].path}. Give a count.")
        train, held = [], []
        for part, taken in zip(rows.parts, holdout_counts(data.holdout, list(map(len, rows.parts))), strict=True):
            kept, held_part = _hold_out(part, taken, settings, open_dataset) if taken else (part, None)
            train.append(kept)
            if held_part:
                held.append(held_part)
            else:
                log.warning(
                    "data.holdout=%g takes no row of %s, so it is not validated.", data.holdout, part.dataset.label
                )
        _on_rank0(partial(_warn_of_rows_on_both_sides, train, held))
        # Validation is weighed as training is, or a small source with a large weight would not count in keep_best.
        held_shares = shares_of([part.dataset.entry.weight for part in held])
        return cls(Mixture(train, rows.shares), Mixture(held, held_shares), is_holdout=True)

    @property
    def fingerprints(self) -> dict[str, str]:
        own = {"data.eval": self.held_out.fingerprint} if self.held_out and not self.is_holdout else {}
        return {"data.train": self.train.fingerprint, **own}

    @property
    def facts(self) -> dict[str, str]:
        facts = {"Data": self.train.summary()}
        if self.held_out and self.is_holdout:
            counts = ", ".join(f"{len(part):,} of {part.dataset.entry.name}" for part in self.held_out.parts)
            by_source = f": {counts}" if len(self.train.parts) > 1 else ""
            which = "other tasks" if isinstance(self.train.parts[0].dataset.entry, SeedSource) else "of those rows"
            facts["Validation"] = f"{len(self.held_out):,} {which}, held out{by_source}"
        elif self.held_out:
            facts["Validation"] = self.held_out.summary()
        return facts


def evaluation_rows(settings: Settings, open_dataset: OpenDataset[Item]) -> Mixture[Item]:
    """`data.eval`, or else the rows that training holds out."""
    if settings.data.eval:
        return Mixture.open(eval_sources(settings), open_dataset)
    if settings.data.holdout and (rows := DataSplit.open(settings, open_dataset).held_out):
        return rows
    if settings.rl.has_episodes and (not settings.data.train or endless_sources(settings)):
        raise UserError("data.eval is not set. Give rows to evaluate, or a number of tasks as data.holdout.")
    raise UserError("data.eval is not set. Give a file, a glob or a hub data set.")


def _hold_out(
    rows: Subset[Item], count: int, settings: Settings, open_dataset: OpenDataset[Item]
) -> tuple[Subset[Item], Subset[Item]]:
    """The rows to train on, and `count` others. Seeds are held out from a range of their own."""
    if isinstance(source := rows.dataset.entry, SeedSource):
        return rows, Subset.trainable(open_dataset(source.model_copy(update={"is_held_out": True, "max_rows": count})))
    order = _shuffled(rows.indices, derive_key(settings.seed, "holdout"))
    return Subset(rows.dataset, np.sort(order[count:])), Subset(rows.dataset, np.sort(order[:count]))


def _on_rank0(warn: Callable[[], None]) -> None:
    """For a warning that takes a pass over all rows. The other ranks would not show it."""
    get_untimed_group().run_on_rank0(warn)


def _warn_of_validated_rows(rows: Mixture[Item], held_out: Mixture[Item]) -> None:
    digests = set(held_out.digests())
    if common := len(digests.intersection(rows.digests())):
        log.warning("data.train also holds %d of data.eval's %d distinct rows.", common, len(digests))


def _warn_of_rows_on_both_sides(train: Sequence[Subset[Item]], held: Sequence[Subset[Item]]) -> None:
    """Sources may overlap, as a folder and one of its files do, and each has its own rows held out."""
    if len(train) < 2:
        return
    held_in = {digest: part.dataset for part in held for digest in part.digests()}
    leaked = {key for part in train for key in part.digests() if held_in.get(key, part.dataset) is not part.dataset}
    if leaked:
        log.warning(
            "Another source of data.train also holds %d of the %d distinct rows that are held out, so those are "
            "trained on. Give sources that do not overlap, or validate on data.eval.",
            len(leaked),
            len(held_in),
        )


def _order(size: int, seed: int | None) -> Callable[[int], int]:
    """Gives the number at any position of pass after pass over the numbers below `size`."""
    if seed is None:
        return lambda position: position % size
    # A batch may span two passes, or many over a small source.
    passes = lru_cache(max(2, _CACHED_POSITIONS // size))(
        lambda number: _shuffled(np.arange(size), derive_key(seed, "order", number))
    )
    return lambda position: int(passes(position // size)[position % size])


def _shuffled(indices: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    """Sorts by a hash, so that the order does not depend on any library's random generator."""
    return indices[np.argsort(random_bits(torch.tensor(key), torch.arange(len(indices))).numpy())]
