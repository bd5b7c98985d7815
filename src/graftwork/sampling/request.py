"""What goes into the sampler, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftwork.batch.example import Example, Replay
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.errors import UserError
from graftwork.sampling.token_sampler import SampledToken

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Asks for `sampling.n` completions of a prompt. It is plain data, so that it can be sent to other ranks."""

    prompt: list[int]
    sampling: SamplingSettings
    stop_ids: frozenset[int]
    seed: int  # with its index, this fixes the randomness of each sample
    adapter: str
    top_logprobs: int = 0  # how many of the most likely tokens to report at each position
    prompt_logprobs: int = 0  # how many of the prompt's last tokens to score
    final_only: bool = False  # report a sample once, when it finishes, and not token by token
    keep_cache: bool = False  # leave the prompt and its completions in the prefix cache, for a next turn
    record_routes: bool = False  # keep each token's experts, for routing replay
    record_kept_tokens: bool = False  # keep the tokens that the filters left, for the trainer to renormalize over
    grammar: str | None = None  # in llguidance's Lark. Unset: that of `sampling.json_schema`, if there is one
    prompt_targets: Sequence[Sequence[int]] | None = None  # further tokens to score, at each scored prompt position
    keep_prompt_state: bool = False  # with `keep_cache`, a recurrent model can also resume from within the prompt
    prefill_tokens: int | None = None  # the most prompt tokens that share a step with this request's decoding
    extra_draws: int = 0  # how many further tokens to draw at each position, for score centering

    @property
    def n(self) -> int:
        return self.sampling.n or 1

    @property
    def replay_obstacle(self) -> str | None:
        """As in `SamplingSettings`. A greedy draw also applies no filter, so it records none of a schema's masks."""
        if self.sampling.json_schema is not None and not self.sampling.temperature:
            return "At temperature 0, training does not replay the tokens that sampling.json_schema allowed"
        return self.sampling.replay_obstacle


@dataclass(frozen=True)
class Sample:
    prompt_ids: list[int]
    completion_ids: list[int]  # with the stop token, if one was sampled
    logprobs: list[float]  # of each completion token, under the distribution that it was drawn from
    text: str  # without special tokens, and cut before a stop string
    finish: FinishReason
    entropy: float  # the mean over the sampled tokens
    sampled: list[bool] = field(repr=False)  # false for a token that `continued` put between two turns
    replay: Replay = field(repr=False, compare=False)
    replay_obstacle: str | None = field(default=None, repr=False, compare=False)  # as in `Request`

    @property
    def sampled_logprobs(self) -> list[float]:
        return [logprob for logprob, sampled in zip(self.logprobs, self.sampled, strict=True) if sampled]

    @property
    def _kept_counts(self) -> NDArray[np.int64]:
        """All 0 for a sample that no filter applied to."""
        counts = self.replay.kept_counts
        return np.zeros(len(self.prompt_ids) + len(self.completion_ids) - 1, np.int64) if counts is None else counts

    def example(self, **loss_inputs: ArrayLike) -> Example:
        """The sequence to train on. Sampled tokens have weight 1, and are scored under the sampler's distribution.

        A keyword becomes a loss input. Its value is one number, or one number for each sampled token.
        """
        if self.replay_obstacle:
            advice = "To train on its tokens all the same, build an Example from them."
            raise UserError(f"This sample cannot be scored as it was drawn. {self.replay_obstacle}. {advice}")
        weights = np.array([0] * (len(self.prompt_ids) - 1) + self.sampled, np.float32)
        inputs: Mapping[str, np.ndarray] = {name: np.zeros_like(weights) for name in loss_inputs}
        for name, values in loss_inputs.items():
            if np.shape(values) not in ((), (sum(self.sampled),)):
                raise UserError(f"{name} should be one number, or one for each of {sum(self.sampled)} sampled tokens.")
            inputs[name][weights != 0] = values
        return Example(self.prompt_ids + self.completion_ids, weights, self.replay, loss_inputs=inputs)

    def continued(self, between: Sequence[int], between_text: str, turn: Self) -> Self:
        """Joins this sample, the tokens `between` that the model was then shown, and the `turn` sampled after them."""
        earlier, later = self.replay, turn.replay
        known = len(self.prompt_ids) + len(self.completion_ids) - 1
        routes, counts, ids = later.routes, None, None
        if routes is not None and earlier.routes is not None:
            routes = np.concatenate([earlier.routes, routes[known:]])
        if kept := [replay.kept_ids for replay in (earlier, later) if replay.kept_ids is not None]:
            counts, ids = np.concatenate([self._kept_counts, turn._kept_counts[known:]]), np.concatenate(kept)
        lengths = sum(self.sampled), sum(turn.sampled)
        return type(self)(
            self.prompt_ids,
            [*self.completion_ids, *between, *turn.completion_ids],
            self.logprobs + [0.0] * len(between) + turn.logprobs,
            self.text + between_text + turn.text,
            turn.finish,
            float(np.average([self.entropy, turn.entropy], weights=lengths)),
            self.sampled + [False] * len(between) + turn.sampled,
            Replay(later.temperature, routes, counts, ids),
            self.replay_obstacle or turn.replay_obstacle,
        )


class TokenOutput(NamedTuple):
    """One new token of one sample."""

    request_id: int
    sample_index: int  # among the request's n samples
    token: SampledToken
    prompt_logprobs: Sequence[SampledToken] = ()  # with each sample's first output
    sample: Sample | None = None  # with its last output
    num_cached_tokens: int = 0  # of the prompt, which came from the prefix cache

    @property
    def finish(self) -> FinishReason | None:
        return self.sample.finish if self.sample else None
