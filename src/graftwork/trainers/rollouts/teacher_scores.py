"""Has the teacher score the tokens that the student has sampled."""

from collections.abc import Iterable

import numpy as np

from graftwork.engine import Engine, Example
from graftwork.trainers.rollouts.records import Rollout, RolloutGroup


def score_with_teacher(engine: Engine, groups: Iterable[RolloutGroup]) -> list[Rollout]:
    """Fills in `teacher_logprobs`, and returns the rollouts that have them. A failed episode gets none.

    The teacher scores at the sampler's temperature and over the tokens that its filters kept. So a student that equals
    its teacher has no advantage anywhere, however it is sampled.
    """
    assert engine.config.teacher
    vocab_size = engine.config.teacher.model.vocab_size
    rollouts = [rollout for group in groups for rollout in group.rollouts if rollout.samples and not rollout.error]
    samples = [(rollout, sample, sample.example()) for rollout in rollouts for sample in rollout.samples]
    # A student with more padding in its vocabulary may draw an id that the teacher lacks, and cannot read past.
    readable = [Example(one.tokens * (one.tokens < vocab_size), one.weights, one.replay) for *_, one in samples]
    scores = engine.score(readable, policy="teacher", weighted_only=True) if samples else []
    for (rollout, sample, example), logprobs in zip(samples, scores, strict=True):
        is_read = np.logical_and.accumulate(example.tokens < vocab_size)[1:][example.weights != 0]
        rollout.teacher_logprobs.append(np.where(is_read, logprobs.numpy(), sample.sampled_logprobs).tolist())
    return rollouts
