"""Which rows train and which validate, and the batch that each step takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.batch.example import Example
from graftwork.batch.noise import draw, key_of
from graftwork.config.settings import Settings, TrainSettings
from graftwork.data.dataset import Dataset
from graftwork.errors import UserError

OpenDataset = Callable[[str], Dataset]


@dataclass(frozen=True)
class Rows:
    dataset: Dataset
    indices: NDArray[np.int64]

    @classmethod
    def trainable(cls, dataset: Dataset) -> Self:
        dataset.require_trainable()
        return cls(dataset, dataset.trainable)

    def __len__(self) -> int:
        return len(self.indices)

    def steps_an_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self) / batch_size)

    def total_steps(self, train: TrainSettings) -> int:
        return train.steps or math.ceil(round((train.epochs or 1) * self.steps_an_epoch(train.batch_size), 9))

    def batches(self, size: int, seed: int | None, skip: int = 0) -> Iterator[list[Example]]:
        """Endless batches after the first `skip`, shuffled unless `seed` is None. An epoch's last may be short."""
        first_epoch, skipped = divmod(skip, self.steps_an_epoch(size))
        for epoch in count(first_epoch):
            order = self.indices if seed is None else _shuffled(self.indices, key_of(seed, "order", epoch))
            for start in range(skipped * size if epoch == first_epoch else 0, len(order), size):
                yield [example for row in order[start : start + size] for example in self.dataset[int(row)]]

    def windows(self, tokens: int) -> Iterator[list[tuple[int, Example]]]:
        """Every example with its row's number, in order, about `tokens` at a time."""
        window, used = [], 0
        for row in map(int, self.indices):
            for example in self.dataset[row]:
                window.append((row, example))
                used += len(example.tokens)
            if used >= tokens:
                yield window
                window, used = [], 0
        if window:
            yield window


def split(settings: Settings, open_dataset: OpenDataset) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to validate on."""
    data = settings.data
    if data.train is None:
        raise UserError("data.train is not set. Give a file, a glob or a hub data set.")
    if data.eval and data.holdout:
        raise UserError("data.eval and data.holdout both give validation rows. Keep one.")
    rows = Rows.trainable(open_dataset(data.train))
    if not data.holdout:
        return rows, Rows.trainable(open_dataset(data.eval)) if data.eval else None

    held = int(data.holdout) if data.holdout >= 1 else max(1, round(data.holdout * len(rows)))
    if held >= len(rows):
        raise UserError(f"data.holdout={data.holdout:g} leaves nothing to train among {len(rows)} rows. Lower it.")
    order = _shuffled(rows.indices, key_of(settings.seed, "holdout"))
    return Rows(rows.dataset, np.sort(order[held:])), Rows(rows.dataset, np.sort(order[:held]))


def _shuffled(indices: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    """Sorted by a hash, so that the order outlives a change in any library's generator."""
    return indices[np.argsort(draw(torch.tensor(key), torch.arange(len(indices))).numpy())]
