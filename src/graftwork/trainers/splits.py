"""Which rows train and which validate, and the order in which they are taken."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.config.sections.training import TrainSettings
from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.rng import derive_key, random_bits

log = logging.getLogger(__name__)

Item = TypeVar("Item", covariant=True)


class IndexedDataset(Protocol[Item]):
    """An `ExampleDataset` or a `PromptDataset`."""

    @property
    def source(self) -> str: ...
    @property
    def trainable(self) -> NDArray[np.int64]: ...
    @property
    def fingerprint(self) -> str: ...
    def __getitem__(self, row: int) -> Item: ...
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

    def stream(self, seed: int | None, position: int) -> Iterator[Item]:
        """Epoch after epoch, from the row at `position` on. Each epoch is shuffled, unless `seed` is None."""
        first_epoch, skipped = divmod(position, len(self))
        for epoch in count(first_epoch):
            order = self.indices if seed is None else _shuffled(self.indices, derive_key(seed, "order", epoch))
            yield from (self.dataset[int(row)] for row in order[skipped if epoch == first_epoch else 0 :])

    def windows(self, limit: int, size: Callable[[Item], int]) -> Iterator[dict[int, Item]]:
        """Yields the rows by number and in order, in windows whose sizes add up to about `limit`."""
        window, used = {}, 0
        for row in map(int, self.indices):
            window[row] = self.dataset[row]
            used += size(window[row])
            if used >= limit:
                yield window
                window, used = {}, 0
        if window:
            yield window


@dataclass(frozen=True)
class DataSplit(Generic[Item]):
    train: Subset[Item]
    held_out: Subset[Item] | None

    @classmethod
    def open(cls, settings: Settings, open_dataset: Callable[[str], IndexedDataset[Item]]) -> Self:
        data = settings.data
        if data.train is None:
            raise UserError("data.train is not set. Give a file, a glob or a hub data set.")
        if data.eval and data.holdout:
            raise UserError("data.eval and data.holdout both give validation rows. Keep one.")
        rows = Subset.trainable(open_dataset(data.train))
        if data.eval:
            held_out = Subset.trainable(open_dataset(data.eval))
            digests = set(held_out.dataset.digests())
            if common := len(digests.intersection(rows.dataset.digests())):
                log.warning("data.train also holds %d of data.eval's %d distinct rows.", common, len(digests))
            return cls(rows, held_out)
        if not data.holdout:
            if settings.train.eval_every not in (0, TrainSettings().eval_every):
                log.warning("train.eval_every has no effect without data.eval or data.holdout.")
            return cls(rows, None)

        num_held_out = int(data.holdout) if data.holdout >= 1 else max(1, round(data.holdout * len(rows)))
        if num_held_out >= len(rows):
            raise UserError(f"data.holdout={data.holdout:g} leaves nothing to train among {len(rows)} rows. Lower it.")
        order = _shuffled(rows.indices, derive_key(settings.seed, "holdout"))
        return cls(
            Subset(rows.dataset, np.sort(order[num_held_out:])), Subset(rows.dataset, np.sort(order[:num_held_out]))
        )

    @property
    def _datasets(self) -> dict[str, IndexedDataset[Item]]:
        datasets = {"data.train": self.train.dataset}
        if self.held_out and self.held_out.dataset is not self.train.dataset:
            datasets["data.eval"] = self.held_out.dataset
        return datasets

    @property
    def fingerprints(self) -> dict[str, str]:
        return {key: dataset.fingerprint for key, dataset in self._datasets.items()}

    @property
    def facts(self) -> dict[str, str]:
        lines = [f"{dataset.source}: {dataset.summary()}" for dataset in self._datasets.values()]
        if self.held_out and len(lines) == 1:
            lines.append(f"{len(self.held_out):,} of those rows, held out")
        return dict(zip(("Data", "Validation"), lines, strict=False))


def evaluation_rows(settings: Settings, open_dataset: Callable[[str], IndexedDataset[Item]]) -> Subset[Item]:
    """`data.eval`, or else the rows that training holds out."""
    if settings.data.eval:
        return Subset.trainable(open_dataset(settings.data.eval))
    if settings.data.holdout and (rows := DataSplit.open(settings, open_dataset).held_out):
        return rows
    raise UserError("data.eval is not set. Give a file, a glob or a hub data set.")


def _shuffled(indices: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    """Sorts by a hash, so that the order does not depend on any library's random generator."""
    return indices[np.argsort(random_bits(torch.tensor(key), torch.arange(len(indices))).numpy())]
