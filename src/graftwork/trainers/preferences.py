"""Training on preferences."""

import numpy as np
import torch
from torch import Tensor

from graftwork.engine import DEFAULT_ADAPTER, START_ADAPTER, BatchResult, Engine, Example, Loss, preference_loss
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import ExampleRows, example_windows, summed_logprobs
from graftwork.trainers.trainer import SftTrainer


class DpoTrainer(SftTrainer):
    """Direct preference optimization. The reference is the policy that the run started from."""

    def forward_backward(self, engine: Engine, rows: list[list[Example]]) -> tuple[BatchResult, Metrics]:
        answers = [example for row in rows for example in row]
        scores = iter(engine.score(answers, adapter=START_ADAPTER, weighted_only=True))
        # A pair stays in one micro-batch, where its prompt is computed once.
        pairs = [(_signed(chosen, 1, next(scores)), _signed(rejected, -1, next(scores))) for chosen, rejected in rows]
        result = engine.forward_backward(pairs, Loss("dpo", beta=self.settings.dpo.beta), normalizer=len(pairs))
        return result, preference_metrics(torch.stack(list(result.notes.values())))

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return preference_margin(engine, rows)


def _signed(answer: Example, sign: int, reference_logprobs: Tensor) -> Example:
    """The "dpo" loss tells the rejected answer from the chosen one by its negative weights."""
    reference = np.zeros_like(answer.weights)
    reference[answer.weights != 0] = reference_logprobs.numpy()
    return Example(answer.tokens, sign * answer.weights, loss_inputs={"reference_logprobs": reference})


def preference_metrics(margins: Tensor) -> Metrics:
    """`margins` are beta * (the chosen answer's log-ratio to the reference - the rejected one's)."""
    measures = {"loss": preference_loss(margins), "margin": margins, "accuracy": (margins > 0).double()}
    return {name: float(values.mean()) for name, values in measures.items()}


def preference_margin(
    engine: Engine, rows: ExampleRows, adapter: str = DEFAULT_ADAPTER, reference: str = START_ADAPTER
) -> Metrics:
    margins = []
    for window in example_windows(engine, rows):
        pairs = list(window.values())
        live, start = (torch.stack(summed_logprobs(engine, pairs, name)) for name in (adapter, reference))
        margins.append((live - start) @ torch.tensor([1.0, -1.0]).double())
    return preference_metrics(engine.settings.dpo.beta * torch.cat(margins))
