"""The model's answers to a few held-out prompts, before and after SFT, for the report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from graftwork.engine import DEFAULT_ADAPTER, Engine, Example, Request
from graftwork.errors import NotFiniteError, UserError
from graftwork.trainers.callbacks import HeldOutAnswer
from graftwork.trainers.evaluation import ExampleRows

_CANDIDATES = 64  # rows to choose among, for each answer
_USUAL_PROMPT_TOKENS = 512  # a longer prompt is taken only if there are too few others
_DOCUMENT_PROMPT_TOKENS = 48
_LEAST_NEW_TOKENS, _MOST_NEW_TOKENS = 32, 128


class Question(NamedTuple):
    prompt: list[int]
    reference: list[int]  # the trained tokens that follow it in its row

    @property
    def limit(self) -> int:
        return min(max(_LEAST_NEW_TOKENS, 2 * len(self.reference)), _MOST_NEW_TOKENS)


def choose_questions(sources: Sequence[ExampleRows], count: int) -> list[Question]:
    """The sources take turns. A source's rows are spread over it, since it may be sorted."""
    questions = []
    for number, rows in enumerate(sources[:count]):
        wanted = min(len(range(number, count, len(sources))), len(rows))
        for stretch in np.array_split(np.arange(len(rows)), wanted):
            candidates = [_question(rows[index]) for index in stretch[:_CANDIDATES]]
            questions.append(min(candidates, key=lambda question: max(len(question.prompt), _USUAL_PROMPT_TOKENS)))
    return questions


def _question(row: Sequence[Example]) -> Question:
    """A chat is asked for its first trained turn. A row that is trained from its start is continued."""
    example = next(example for example in row if example.trained_tokens)
    tokens, is_trained = example.tokens.tolist(), [False, *(example.weights != 0), False]
    start = is_trained.index(True)
    end = is_trained.index(False, start)
    if start == 1:
        start = max(1, min(_DOCUMENT_PROMPT_TOKENS, end // 2))
    return Question(tokens[:start], tokens[start:end])


def sample_answers(
    engine: Engine, questions: Sequence[Question], has_room: Callable[[Sequence[int]], bool]
) -> list[HeldOutAnswer] | str:
    """Greedy answers, or why there are none. `has_room` tells whether sequences of these lengths fit in memory.

    Every rank calls it. It changes nothing that training or a checkpoint depends on.
    """
    if engine.config.offload:
        return "Each sampled token would read the offloaded weights again."
    if not has_room([len(question.prompt) + question.limit for question in questions]):
        return "Sampling would need more memory than the run has."
    try:
        return _sample(engine, questions)
    except (UserError, NotFiniteError) as error:  # the report is not worth a run
        return str(error)
    except torch.OutOfMemoryError:
        if engine.config.parallel_dims.world_size > 1:  # the others are waiting in a collective
            raise
        return "The device ran out of memory."


def _sample(engine: Engine, questions: Sequence[Question]) -> list[HeldOutAnswer] | str:
    processor = engine.processor()
    if (tokenizer := processor.optional_tokenizer) is None:
        return "The model has no tokenizer, so its answers cannot be shown as text."
    # `Engine.sample` would load the chat template even for plain text, and its stop tokens would then be exported.
    stop_ids = processor.stop_ids if processor.uses_template else frozenset(tokenizer.eos_ids)

    def decode(tokens: Sequence[int]) -> str:
        return tokenizer.decode([token for token in tokens if tokenizer.has_token(token)])

    sampler = engine.sampler
    try:
        for index, question in enumerate(questions):
            limit = engine.config.completion_limit(len(question.prompt), question.limit, "A held-out row")
            greedy = engine.settings.sampling.model_copy(update={"temperature": 0, "max_new_tokens": limit})
            sampler.add_request(index, Request(question.prompt, greedy, stop_ids, 0, DEFAULT_ADAPTER))
        samples = {output.request_id: output.sample for output in sampler.drain() if output.sample}
    finally:
        del engine.sampler  # training needs the memory of its KV cache
    return [
        HeldOutAnswer(decode(prompt), decode(reference), decode(sample.completion_ids), sample.finish == "length")
        for (prompt, reference), (_, sample) in zip(questions, sorted(samples.items()), strict=True)
    ]
