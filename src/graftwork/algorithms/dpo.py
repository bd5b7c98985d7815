"""Direct preference optimisation, against the policy that the run started from."""

import torch
from torch import Tensor

from graftwork.algorithms.evaluate import Examples, preference_margin, preference_metrics, summed_logprobs
from graftwork.algorithms.events import Metrics
from graftwork.algorithms.sft import Sft
from graftwork.batch.example import Example
from graftwork.engine.engine import BatchResult, Engine
from graftwork.train.objectives import preference_loss


class Dpo(Sft):
    def gradient(self, engine: Engine, rows: list[list[Example]]) -> tuple[BatchResult, Metrics]:
        reference = [float(chosen - rejected) for chosen, rejected in summed_logprobs(engine, rows, "start")]
        margins = []

        def loss(logprobs: Tensor, signs: Tensor, index: int) -> Tensor:
            margin = self.settings.dpo.beta * (logprobs.double() @ signs.double() - reference[index])
            margins.append(margin.detach())
            return preference_loss(margin)

        # A pair stays in one micro-batch, where its prompt is computed once.
        pairs = [(chosen, Example(rejected.tokens, -rejected.weights)) for chosen, rejected in rows]
        return engine.forward_backward(pairs, loss, normalizer=len(pairs)), preference_metrics(torch.stack(margins))

    def validate(self, engine: Engine, rows: Examples) -> Metrics:
        return preference_margin(engine, rows)
