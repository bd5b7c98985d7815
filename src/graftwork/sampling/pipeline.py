"""Sampling under pipeline parallelism: as many batches are in flight as there are stages.

Every stage has a scheduler, and all of them make the same decisions at the same step, so no plan is ever sent. Stage s
runs a batch s steps after it was scheduled. So in one step the first stage works on the newest batch, and the last
stage draws the tokens of the oldest.

A step ends in one all-to-all among the stages. It takes each stage's activations and routes to the next, and the drawn
tokens from the last to all others. Every size in it follows from the batches. As there is no other message, and none
is pending between steps, the stages cannot wait for one another in a circle, and may train between any two steps.
"""

import math
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from graftwork.errors import NotFiniteError
from graftwork.models.protocol import CausalLM
from graftwork.sampling.model_runner import ModelRunner, PassOutput
from graftwork.sampling.scheduled_batch import ScheduledBatch
from graftwork.sampling.sequence import Sequence, SequenceGroup
from graftwork.sampling.token_sampler import SampledToken
from graftwork.sampling.transfers import join_bytes, split_bytes, upload

_MIN_PREFILL_TOKENS = 256  # a pass of fewer tokens is bound by reading the weights, and would be no faster


class SamplingPipeline:
    def __init__(self, model: CausalLM, runner: ModelRunner) -> None:
        self._model, self._runner, self._mesh, self._stages = model, runner, model.mesh, model.mesh.pp
        # In a step, the batch of each stage. Between steps there is one less, as the last has left.
        self._batches = deque([ScheduledBatch()] * (self._stages.size - 1))
        self._received: PassOutput | None = None  # this stage's input for the next step

    @property
    def in_flight(self) -> set[Sequence]:
        return {sequence for batch in self._batches for sequence in batch.ready}

    def next_group(self, running: list[Sequence]) -> list[Sequence]:
        """Those of the `running` sequences that enter the first stage now, in their order.

        The ones that decode are dealt evenly over the batches in flight, so none waits for longer than one round.
        """
        in_flight = self.in_flight
        free = [sequence for sequence in running if sequence not in in_flight]
        decoding = [sequence for sequence in free if sequence.num_drawn]
        held_back = set(decoding[math.ceil((len(in_flight) + len(decoding)) / self._stages.size) :])
        return [sequence for sequence in free if sequence not in held_back]

    def prefill_budget(self, groups: Iterable[SequenceGroup], budget: int) -> int:
        """Prompts that would fit in one pass are cut too, so that every stage has a chunk of them."""
        tokens = sum(len(group.prompt) - group.num_cached_tokens for group in groups if group.num_prompt_tokens_left)
        return min(budget, max(math.ceil(tokens / self._stages.size), _MIN_PREFILL_TOKENS))

    def step(self, scheduled: ScheduledBatch) -> tuple[ScheduledBatch, list[SampledToken]]:
        """Moves every batch on by a stage. Returns the one that has left the last, with its sequences' tokens.

        Only on the last stage do the tokens have more than their ids.
        """
        self._batches.appendleft(scheduled)
        own, device = self._batches[self._stages.rank], self._model.runtime.device
        output = self._runner.forward(own, self._received)
        tokens: list[SampledToken] | None = []
        sent: list[list[Tensor]] = [[] for _ in range(self._stages.size)]
        if not self._mesh.is_last_stage:
            own.count_draws()
            sent[self._stages.rank + 1] = _message_of(output)
        elif own:
            tokens = self._draw(own, output)
            verdict = [0] * (1 + len(own.ready)) if tokens is None else [1, *(token.token for token in tokens)]
            sent[:-1] = [[upload(verdict, device)]] * (self._stages.size - 1)
        if any(self._batches) and (verdict := self._exchange(sent)):
            tokens = [SampledToken(token, math.nan, math.nan, None) for token in verdict[1:]] if verdict[0] else None
        if tokens is None:
            raise NotFiniteError("The model's logits are not finite.")
        return self._batches.pop(), tokens

    def _draw(self, batch: ScheduledBatch, output: PassOutput | None) -> list[SampledToken] | None:
        """None if the logits are not finite, which the other stages must learn before any of them stops."""
        try:
            return self._runner.read(self._runner.sample(batch, output))
        except NotFiniteError:
            return None

    def _exchange(self, sent: list[list[Tensor]]) -> list[int]:
        """Sends each stage its tensors, and keeps the previous stage's output.

        Returns the last stage's verdict, if it sent one: whether its logits were finite, and then the drawn tokens.
        """
        model, stages, finished = self._model, self._stages, self._batches[-1]
        expected: list[list[Tensor]] = [[] for _ in range(stages.size)]  # on the meta device
        rows = 0 if self._mesh.is_first_stage else self._batches[stages.rank - 1].num_tokens
        layers = sum(layer < model.stage.start for layer in model.spec.moe_layers)
        with torch.device("meta"):
            if rows:
                hidden = torch.empty(rows, model.spec.stage_input_width(model.stage.start), dtype=model.runtime.dtype)
                topk_ids = torch.empty(layers * rows, model.spec.top_k, dtype=torch.int32)
                expected[stages.rank - 1] = [hidden, topk_ids] if layers else [hidden]
            if finished and not self._mesh.is_last_stage:
                expected[-1] = [torch.empty(1 + len(finished.ready), dtype=torch.int64)]
        counts = ([sum(tensor.nbytes for tensor in tensors) for tensors in by_stage] for by_stage in (sent, expected))
        nothing = torch.empty(0, dtype=torch.uint8, device=model.runtime.device)
        joined = stages.all_to_all(join_bytes([nothing, *(tensor for tensors in sent for tensor in tensors)]), *counts)
        received = split_bytes(joined, [tensor for tensors in expected for tensor in tensors])
        self._received = PassOutput(received[0], received[1] if layers else None, [rows] * layers) if rows else None
        return received[-1].tolist() if expected[-1] else []


def _message_of(output: PassOutput | None) -> list[Tensor]:
    """The activations, and the routes of all stages so far without their padding."""
    if output is None or output.topk_ids is None:
        return [output.hidden] if output else []
    rows, by_layer = len(output.hidden), output.topk_ids.split(output.lengths)
    return [output.hidden, torch.cat([topk_ids[:rows] for topk_ids in by_layer]).int()]
