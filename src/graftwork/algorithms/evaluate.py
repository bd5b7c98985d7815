"""Loss and log-probabilities over a data set, a bounded window of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graftwork.algorithms.rows import Rows
from graftwork.data.dataset import Dataset
from graftwork.engine.engine import Engine

_MICRO_BATCHES_A_WINDOW = 8


def mean_loss(engine: Engine, rows: Rows, adapter: bool = True) -> tuple[float, int]:
    """Cross-entropy a trained token, and the number of those."""
    total, tokens = 0.0, 0
    for window in rows.windows(_window_tokens(engine)):
        examples = [example for _, example in window]
        total += engine.summed_loss(examples, adapter=adapter)
        tokens += sum(example.trained_tokens for example in examples)
    return total / tokens, tokens


def score_lines(engine: Engine, dataset: Dataset) -> Iterator[dict[str, Any]]:
    """A line for each branch of each row, in order."""
    for window in Rows(dataset, np.arange(len(dataset))).windows(_window_tokens(engine)):
        scores = engine.score([example for _, example in window])
        for (row, example), logprobs in zip(window, scores, strict=True):
            tokens, weights = example.tokens.tolist(), example.weights.tolist()
            yield {"row": row, "tokens": tokens, "logprobs": logprobs.tolist(), "weights": weights}


def _window_tokens(engine: Engine) -> int:
    return _MICRO_BATCHES_A_WINDOW * engine.settings.train.micro_batch_tokens
