"""Samples an agent's calls from the policy. An episode is the backend of the server's own OpenAI routes."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from graftwork.config.sections.serve import ServeSettings
from graftwork.data.messages import Conversation, Message
from graftwork.data.processor import Renderer
from graftwork.engine import Request, Sample, SampledToken, TokenOutput
from graftwork.rng import derive_key
from graftwork.server.http import ApiError
from graftwork.server.openai.bodies import ChatBody, ChoicesBody, CompletionBody, SamplingOptions
from graftwork.server.openai.choices import lost_space
from graftwork.server.openai.replies import ReplyReader, tool_call_id
from graftwork.server.served_model import ServedModel
from graftwork.server.streams import Emit, buffered_outputs
from graftwork.trainers.rollouts.call_tree import CallTree, ChatContext, Spelling, Turn
from graftwork.trainers.rollouts.sampling_loop import Policy
from graftwork.trainers.user_code.agent import MODEL_NAME
from graftwork.trainers.user_code.tasks import gather_or_cancel

_CONSTRAINED_TOP_K = 64
_RUN_OPTIONS = SamplingOptions.model_fields.keys() - {"stop", "ignore_eos"}  # the run decides these, and not a request
_OVERFLOW, _OUT_OF_TURNS = "context_length_exceeded", "max_turns_exceeded"


class PolicyModel(ServedModel):
    """The policy, with the run's limits in place of a server's."""

    def __init__(self, policy: Policy) -> None:
        limits = {"max_length": policy.config.context_length, "max_new_tokens": policy.blank.sampling.max_new_tokens}
        super().__init__(policy.config, lambda: None, ServeSettings().model_copy(update=limits))
        self.processor = policy.processor


class AgentEpisode:
    """`warn` is given a topic and a message, and shows the first message on each topic."""

    def __init__(self, policy: Policy, seed: int, warn: Callable[[str, str], None]) -> None:
        self.policy, self.tree, self._seed, self._warn = policy, CallTree(), seed, warn
        self.limit_reached: str | None = None  # why the latest call was refused, if for lack of turns or context
        self.num_calls = 0
        self._model_name: str | None = None
        self._repeats = Counter[str]()  # by the hash of a request
        self._num_open = self._num_responding = 0  # calls that are being handled, and those that are past their prompt
        self._answered_at = -math.inf
        self._sampling: set[asyncio.Task[None] | None] = set()
        self._has_ended = False

    def progress(self) -> float:
        """When the agent last waited for the policy. Neither a refusal nor a response that it leaves unread counts."""
        return time.monotonic() if self._sampling or self._num_open > self._num_responding else self._answered_at

    def end(self) -> None:
        """Aborts the calls that the agent has left behind."""
        self._has_ended = True
        for sampling in filter(None, self._sampling):
            sampling.cancel()

    def count_call(self) -> None:
        if self.num_calls == (limit := self.policy.config.settings.rl.max_turns):
            raise ApiError(400, f"The episode has made all of its {limit} calls (rl.max_turns).", _OUT_OF_TURNS)
        self.num_calls, self.limit_reached = self.num_calls + 1, None

    def next_seed(self, request: Request) -> tuple[int, int]:
        """The request's seed, and how often the same request has been made before."""
        sampling = request.sampling
        asked = request.prompt, sampling.n, sampling.max_new_tokens, sampling.stop, request.grammar
        key = hashlib.sha256(repr(asked).encode()).hexdigest()
        self._repeats[key] += 1
        return derive_key(self._seed, key, self._repeats[key]), self._repeats[key] - 1

    # The methods of `OpenAIBackend`

    def model_names(self) -> list[str]:
        return [MODEL_NAME]

    def find(self, name: str) -> ServedModel:
        return PolicyModel(self.policy)

    @contextmanager
    def queued_call(self) -> Iterator[None]:
        self._num_open += 1
        try:
            yield
        except ApiError as error:
            if error.code in (_OVERFLOW, _OUT_OF_TURNS):
                self.limit_reached = str(error)
            raise
        finally:
            self._num_open -= 1

    def model_for_call(self, body: ChoicesBody) -> "PolicyCall":
        """A program may have any name built in. A second one means another model, whose replies must not be trained."""
        if self._model_name is None:
            self._model_name = body.model
        if body.model != self._model_name:
            raise ApiError(
                404,
                f"This episode has called the policy {self._model_name!r:.200}, and now asks for {body.model!r:.200}. "
                "Every call to this address is trained. Give a judge or a simulated user an address of its own.",
                "model_not_found",
            )
        sampling = self.policy.blank.sampling
        asked = {name: getattr(body, name) for name in sorted(_RUN_OPTIONS & body.model_fields_set)}
        if other := [
            f"{name}={value!s:.40}" for name, value in asked.items() if value != getattr(sampling, name, None)
        ]:
            reason = "The run's seed and sampling.* decide how tokens are drawn, so that they can be trained on."
            self._warn("sampling", f"The agent asks for {' and '.join(other)}, which is not applied. {reason}")
        return PolicyCall(self, body)

    @asynccontextmanager
    async def sample(
        self, call: "PolicyCall", requests: Sequence[Request]
    ) -> AsyncIterator[AsyncIterator[TokenOutput]]:
        """A call joins the tree just before its last token is sent. One whose client has left by then never does."""

        async def recorded(outputs: AsyncIterator[TokenOutput]) -> AsyncIterator[TokenOutput]:
            turns: list[Turn] = []
            async for output in outputs:
                if output.sample and call.shows_samples:
                    turns.append(call.turn(requests[output.request_id], output.sample_index, output.sample))
                    if len(turns) == sum(request.n for request in requests):
                        self.tree.turns += turns
                yield output

        self._num_responding += 1
        try:
            async with buffered_outputs(partial(self._sample_all, requests)) as outputs:
                yield recorded(outputs)
        finally:
            self._num_responding -= 1

    async def _sample_all(self, requests: Sequence[Request], emit: Emit) -> None:
        async def sample(index: int) -> None:
            def emit_tokens(output: TokenOutput) -> None:
                for token in _token_by_token(output) if requests[index].final_only else [output]:
                    emit(token._replace(request_id=index))

            await self.policy.loop.sample(requests[index], emit_tokens)

        self._sampling.add(task := asyncio.current_task())
        try:
            if not self._has_ended:
                await gather_or_cancel(*map(sample, range(len(requests))))
        finally:
            self._sampling.remove(task)
            self._answered_at = time.monotonic()
            if self._has_ended:
                raise ApiError(401, "This episode has ended.", "invalid_api_key")


class PolicyCall(PolicyModel):
    """The policy as one call sees it: its prompts go on from the episode's tokens, and it samples as the run does."""

    def __init__(self, episode: AgentEpisode, body: ChoicesBody) -> None:
        super().__init__(episode.policy)
        self._episode, self._body = episode, body
        self.shows_samples = not (isinstance(body, CompletionBody) and body.is_prompt_only)
        self._chat: ChatContext | None = None
        self._texts: dict[tuple[int, ...], str] = {}  # of text prompts, by their tokens
        self._repeats: dict[int, int] = {}  # by a request's seed

    def chat_prompt(self, renderer: Renderer, conversation: Conversation, variables: str) -> list[int]:
        self._chat = ChatContext(conversation.messages, conversation.tools, variables)
        return self._episode.tree.continue_chat(renderer, self._chat) or renderer.render_prompt(conversation)

    def text_prompt(self, text: str) -> list[int]:
        prompt = self._episode.tree.continue_text(self.processor.tokenizer, text) or super().text_prompt(text)
        self._texts[tuple(prompt)] = text
        return prompt

    def make_request(
        self, prompt: list[int], max_tokens: int | None, top_logprobs: int, prompt_logprobs: int = 0, **options: Any
    ) -> Request:
        """The request is checked as the server would check it, and keeps what does not change the distribution."""
        blank, allowed = self._episode.policy.blank, self.limits.max_new_tokens
        if len(prompt) > (longest := self.config.longest_prompt()):
            raise ApiError(
                400, f"The prompt has {len(prompt):,} tokens, and the maximum context is {longest:,}.", _OVERFLOW
            )
        limit = min(allowed if max_tokens is None else max_tokens, allowed, self.max_length - len(prompt))
        asked = super().make_request(prompt, limit, top_logprobs, prompt_logprobs, **options)
        if not self._repeats:
            self._episode.count_call()
        changes: dict[str, Any] = {"n": asked.n, "max_new_tokens": asked.sampling.max_new_tokens}
        changes["stop"] = tuple(dict.fromkeys((*blank.sampling.stop, *asked.sampling.stop)))
        if asked.grammar and not self._has_filter:
            # Training replays the tokens that a filter has kept. Inside a string, a grammar alone keeps nearly all.
            changes["top_k"] = min(_CONSTRAINED_TOP_K, self.config.vocab_size - 1)
        kept = ("prompt", "stop_ids", "grammar", "top_logprobs", "prompt_logprobs", "keep_prompt_state")
        fields = {name: getattr(asked, name) for name in kept}
        # Every rank gets every output, so tokens travel one by one only if the sample would not do.
        fields["final_only"] = not (self._body.stream or asked.top_logprobs or asked.prompt_logprobs)
        request = replace(blank, sampling=blank.sampling.model_copy(update=changes), **fields)
        seed, repeat = self._episode.next_seed(request)
        self._repeats[seed] = repeat
        return replace(request, seed=seed)

    def turn(self, request: Request, index: int, sample: Sample) -> Turn:
        """A choice as the agent gets it."""
        repeat, body = self._repeats[request.seed], self._body
        if not (self._chat and isinstance(body, ChatBody)):
            spellings = list(self._spellings(request, sample))
            return Turn(sample, Message("assistant", sample.text), repeat, index, spellings=spellings)
        reader = ReplyReader(self, request, self._chat.tools, body.allows_parallel_calls)
        reply = reader.read(sample.completion_ids, is_finished=True)
        calls = (
            replace(call, extras={"id": tool_call_id(request, index, position)})
            for position, call in enumerate(reply.tool_calls)
        )
        reply = replace(reply, tool_calls=tuple(calls))
        text = self.processor.tokenizer.decode(sample.completion_ids)
        stop = min((stop for stop in request.sampling.stop if stop in text), key=text.index, default="")
        return Turn(sample, reply, repeat, index, self._chat, stop_string=stop)

    @property
    def _has_filter(self) -> bool:
        sampling = self._episode.policy.blank.sampling
        return bool(0 < sampling.top_k < self.config.vocab_size or sampling.top_p < 1 or sampling.min_p)

    def _spellings(self, request: Request, sample: Sample) -> Iterator[Spelling]:
        """A text prompt means just what it says, so it goes on from a stop string or token only if it has that too."""
        if (prompt := self._texts.get(tuple(request.prompt))) is None:
            return
        tokenizer, drawn = self.processor.tokenizer, sample.completion_ids
        shown = drawn[:-1] if drawn[-1] in request.stop_ids else drawn
        text = prompt + lost_space(tokenizer, drawn[0]) + tokenizer.decode(shown, keep_special_tokens=False)
        if text != prompt:  # or a retry would be taken to go on from it
            yield Spelling(text, request.prompt + shown)
        if shown != drawn:
            yield Spelling(text + tokenizer.decode(drawn[-1:]), request.prompt + drawn)


def _token_by_token(final: TokenOutput) -> Iterator[TokenOutput]:
    """The outputs that the routes expect, from the only one that a `final_only` request gives for a sample."""
    sample = final.sample
    assert sample
    for token, logprob in zip(sample.completion_ids[:-1], sample.logprobs, strict=False):
        yield final._replace(token=SampledToken(token, logprob, sample.entropy, None), sample=None)
    yield final
