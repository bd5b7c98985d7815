"""Gives each of the student's micro-batches the teacher's distribution, without ever holding it whole.

The teacher runs first, up to its final norm, and those hidden states wait on the host. The student's head then asks for
the teacher's log-probabilities a chunk of rows at a time. Shapes: N rows, H the teacher's hidden size, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graftwork.batch.example import Example
from graftwork.batch.forward_batch import LoraContext
from graftwork.batch.packing import MicroBatch
from graftwork.engine.adapters import NamedAdapter
from graftwork.errors import UserError

_LEAST_LOGPROB = -1e4  # a token that a model rules out with -inf must add 0 to the KL, and not NaN


@dataclass(frozen=True)
class _TeacherHead:
    teacher: NamedAdapter
    hidden: Tensor  # [N, H]
    vocab_size: int  # the student's

    @torch.no_grad()
    def __call__(self, rows: slice) -> Tensor:
        """The teacher's distribution is taken over the ids that both models have, since the others are padding."""
        model = self.teacher.model.decoder
        hidden = self.hidden[rows].to(model.runtime.device, non_blocking=True)
        logits = model.compute_logits(hidden, None, LoraContext(self.teacher.lora_id))
        return logits[:, : self.vocab_size].log_softmax(1).clamp_(min=_LEAST_LOGPROB)


def with_teacher_targets(
    batches: Sequence[MicroBatch], teacher: NamedAdapter, hidden: dict[int, Tensor], vocab_size: int
) -> list[MicroBatch]:
    """`hidden` has the states [scored targets, H] of each unit, on the last pipeline stage. It is emptied."""

    def attach(batch: MicroBatch) -> MicroBatch:
        if not (batch.units and hidden):
            return batch
        assert batch.targets and batch.copies is None, "each scored target needs a row of its own"
        states = torch.cat([hidden.pop(unit) for unit in batch.units])
        if batch.places:  # any state will do for a spare row
            states = states[batch.places.indices.cpu().clamp(max=len(states) - 1)]
        return replace(batch, targets=replace(batch.targets, teacher=_TeacherHead(teacher, states, vocab_size)))

    return list(map(attach, batches))


def without_replay(example: Example) -> Example:
    if example.targets is not None or example.loss_inputs:
        raise UserError("The KL to a teacher covers the whole vocabulary, so it takes no targets and no loss inputs.")
    return Example(example.tokens, example.weights)
