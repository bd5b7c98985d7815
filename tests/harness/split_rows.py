"""What tests/distributed/test_split_rows.py runs on every rank."""

import torch

from graftwork.engine import MixedExample
from graftwork.engine.losses import CROSS_ENTROPY
from harness.engines import rank_engine


def measure(_, cases, batch):
    return [_measure(rank_engine(settings), batch) for settings in cases]


def _measure(engine, batch):
    found = {f"scores {index}": row for index, row in enumerate(engine.score(batch))}
    # This loss is not a sum over tokens, so it is right only if it gets whole pairs.
    pairs = list(zip(batch[::2], batch[1::2], strict=False))
    result = engine.forward_backward(pairs, lambda logprobs, weights, _: (logprobs * weights).cumsum(0).sin().sum())
    found |= engine.gradients() | {"loss": torch.tensor(result.loss)}

    # The first layers then have gradients to compute for one adapter's rows only, and some ranks have none of those.
    engine.add_adapter("late", targets="model.layers.1.mlp.*")
    short = min(batch, key=lambda example: len(example.tokens))
    mixed = [MixedExample(example, CROSS_ENTROPY, "late") for example in batch]
    results = engine.run_mixed_batch([*mixed, MixedExample(short, CROSS_ENTROPY, "default")], backward=True)
    found |= {f"mixed scores {index}": result.logprobs for index, result in enumerate(results)}
    for adapter in ("default", "late"):
        found |= {f"mixed {adapter} {name}": gradient for name, gradient in engine.gradients(adapter).items()}
    return found
