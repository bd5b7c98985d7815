"""The state of a request while it is being sampled: one `SequenceGroup` for its prompt, one `Sequence` per sample."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.example import Replay
from graftwork.batch.forward_batch import RecurrentState
from graftwork.sampling.detokenizer import Detokenizer
from graftwork.sampling.kv_cache import Slots, no_slots, pages_for
from graftwork.sampling.logits_processor import LogitsProcessor
from graftwork.sampling.request import FinishReason, Request, Sample
from graftwork.sampling.token_sampler import SampledToken, uniform_numbers

if TYPE_CHECKING:
    from llguidance import LLMatcher

_UNIFORMS_AT_ONCE = 256


@dataclass(eq=False)
class SequenceGroup:
    """The samples of one request. They share the prompt, which is prefilled and cached once."""

    request_id: int
    request: Request
    detokenizer: Detokenizer
    lora_id: str | None  # under which the layers hold the request's adapter
    weights_version: Hashable
    matcher: "LLMatcher | None" = None  # of the request's grammar, before any token

    is_aborted: bool = False
    num_unfinished: int = 0
    copied_pages: int = 0  # what each sample needs beside its completion, if it cannot share the prompt
    slots: Slots = field(default_factory=no_slots)  # of the prompt; empty until the scheduler admits it
    num_computed_tokens: int = 0  # of the prompt, whose K and V are in the cache, or on their way there
    recurrent_state: RecurrentState = field(default_factory=dict)  # after those that this stage has run
    num_cached_tokens: int = 0  # of the prompt, which came from the prefix cache
    state_stops: list[int] = field(default_factory=list)  # prompt lengths at which to cache the state, ascending
    last_hidden: Tensor | None = None  # of the prompt's last token, from which every sample's first token is drawn
    prompt_logprobs: list[SampledToken] = field(default_factory=list)
    prefix_keys: list[bytes] = field(default_factory=list)  # of the entries that this prompt added to the prefix cache

    @property
    def prompt(self) -> list[int]:
        return self.request.prompt

    @property
    def num_prompt_tokens_left(self) -> int:
        return len(self.prompt) - self.num_computed_tokens

    @property
    def first_output(self) -> int:
        """The first position whose hidden state is needed. Earlier tokens may come from the prefix cache."""
        return len(self.prompt) - 1 - self.request.prompt_logprobs

    @property
    def completion_pages(self) -> int:
        """The most pages that one completion can need. Its last token is never an input, and takes no slot."""
        return pages_for(self.request.sampling.max_new_tokens - 1) + self.copied_pages

    @cached_property
    def batching_key(self) -> object:
        """Groups with equal keys filter their logits alike, so one call of the token sampler serves them."""
        sampling = self.request.sampling
        filters = sampling.top_k, sampling.top_p, sampling.min_p, sampling.json_schema is None
        return sampling.temperature == 0, filters, self.request.top_logprobs, self.request.extra_draws

    @cached_property
    def processes_logits(self) -> bool:
        return self.matcher is not None or bool(self.request.sampling.changed_logits)


@dataclass(eq=False)
class Sequence:
    group: SequenceGroup
    index: int  # among the request's samples
    rng_key: int
    tokens: list[int] = field(default_factory=list)
    sampled: list[SampledToken] = field(default_factory=list)
    num_drawn: int = 0  # one more than `tokens` holds, while the host has not read the latest
    draw_row: int = 0  # of the latest token, among those that its step drew
    slots: Slots = field(default_factory=no_slots)  # whole pages, of which the first num_drawn - 1 slots are written
    recurrent_state: RecurrentState = field(default_factory=dict)  # after the tokens in those slots
    state_row: int = 0  # where a pool holds that state instead; 0 if none does
    sample: Sample | None = None  # once it has finished
    uniforms: list[float] = field(default_factory=list)  # for the draws of a block of tokens
    processor: LogitsProcessor | None = None  # from the first draw on, if the group needs one

    @property
    def position(self) -> int:
        """That of the latest token, which the next pass takes as its input."""
        return len(self.group.prompt) + self.num_drawn - 1

    @property
    def slot(self) -> int:
        return self.slots[self.num_drawn - 1]

    @property
    def written_slots(self) -> Slots:
        return np.concatenate([self.group.slots, self.slots[: self.num_drawn - 1]])

    @property
    def may_continue(self) -> bool:
        """False while its prompt is being prefilled, or if a token that is not read yet is known to be the last."""
        group = self.group
        is_ending = group.is_aborted and self.num_drawn > len(self.tokens)
        return (
            not (group.num_prompt_tokens_left or is_ending) and self.num_drawn < group.request.sampling.max_new_tokens
        )

    def next_uniform(self) -> float:
        """The random number of the next draw. They are made in blocks, since one costs as much as hundreds."""
        index = self.num_drawn % _UNIFORMS_AT_ONCE
        if not index:
            self.uniforms = uniform_numbers(self.rng_key, self.num_drawn, _UNIFORMS_AT_ONCE)
        return self.uniforms[index]

    def count_draw(self, row: int) -> None:
        if not self.num_drawn:
            self.recurrent_state = dict(self.group.recurrent_state)
        self.num_drawn, self.draw_row = self.num_drawn + 1, row

    def append(self, token: SampledToken) -> FinishReason | None:
        group, request = self.group, self.group.request
        self.sampled.append(token if request.record_kept_tokens else token._replace(kept=None))
        self.tokens.append(token.token)
        if group.detokenizer.should_stop(self.tokens):
            return "length" if self.processor and self.processor.has_failed else "stop"
        return "length" if len(self.tokens) == request.sampling.max_new_tokens or group.is_aborted else None

    def finish(self, reason: FinishReason, routes: NDArray[np.int16] | None) -> None:
        request, kept = self.group.request, [token.kept for token in self.sampled if token.kept is not None]
        counts = np.array([0] * (len(request.prompt) - 1) + [len(ids) for ids in kept]) if kept else None
        self.sample = Sample(
            prompt_ids=request.prompt,
            completion_ids=self.tokens,
            logprobs=[token.logprob for token in self.sampled],
            text=self.group.detokenizer.text(self.tokens),
            finish=reason,
            entropy=sum(token.entropy for token in self.sampled) / len(self.sampled),
            sampled=[True] * len(self.tokens),
            replay=Replay(request.sampling.temperature or 1.0, routes, counts, np.concatenate(kept) if kept else None),
            replay_obstacle=request.replay_obstacle,
        )
        self.sampled, self.recurrent_state, self.processor = [], {}, None
