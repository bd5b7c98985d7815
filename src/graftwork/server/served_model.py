"""A model that clients can sample from, and the limits on a request to it."""

import asyncio
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import ValidationError

from graftwork.config.parse import describe_error
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.config.sections.serve import ServeSettings
from graftwork.data.messages import Conversation
from graftwork.data.processor import Renderer, TextProcessor
from graftwork.engine import BASE_ADAPTER, Detokenizer, ModelConfig, Request, check_grammar
from graftwork.errors import UserError
from graftwork.server.adapters import AdapterResolver
from graftwork.server.http import ApiError

_MAX_TOP_LOGPROBS, _MAX_STOPS, _MAX_STOP_LENGTH = 20, 64, 256
_MIN_TEMPERATURE = 1e-4  # below it, sampling is greedy
_MAX_BIASES = 1024
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 64, 2048

# New grammars wait for one another on these threads. There are many, so that one is free for a grammar that is ready.
_grammar_threads = ThreadPoolExecutor(64, "grammar")


class ServedModel:
    """A base, alone or with an adapter. `processor` has the adapter's tokenizer, chat template and stop tokens."""

    def __init__(self, config: ModelConfig, resolve: AdapterResolver, limits: ServeSettings | None = None) -> None:
        self.config, self.resolve, self.limits = config, resolve, limits or config.settings.serve
        self.max_length = min(self.limits.max_length, config.context_length)
        self.processor: TextProcessor = adapter.processor if (adapter := resolve()) else config.processor

    def chat_prompt(self, renderer: Renderer, conversation: Conversation, variables: str) -> list[int]:
        """The prompt for a chat's next turn. `variables` is the JSON of those that the request gave the template."""
        return renderer.render_prompt(conversation)

    def text_prompt(self, text: str) -> list[int]:
        return self.processor.encode_document(text)

    def make_request(
        self,
        prompt: list[int],
        max_tokens: int | None,
        top_logprobs: int,
        prompt_logprobs: int = 0,
        *,
        n: int,
        temperature: float,
        top_p: float,
        top_k: int,
        stop: str | Sequence[str | int] | None,
        ignore_eos: bool,
        seed: int | None,
        grammar: str | None = None,
        **adjustments: Any,
    ) -> Request:
        """Checks either API's options against the server's limits. Whatever samples fills in the adapter.

        `adjustments` are `min_p`, the penalties and `logit_bias`, under their names in `SamplingSettings`.
        """
        if not prompt:
            raise UserError("The prompt is empty.")
        max_new_tokens = self._max_new_tokens(len(prompt), max_tokens)
        self.check_token_ids(min(prompt), max(prompt), "The prompt")
        self.check_num_samples(n)
        if temperature < 0 or not 0 <= top_p <= 1 or top_k < -1:
            raise UserError("temperature should be at least 0, top_p from 0 to 1, and top_k at least -1.")
        if not 0 <= top_logprobs <= _MAX_TOP_LOGPROBS:
            raise UserError(f"A position reports at most {_MAX_TOP_LOGPROBS} top logprobs, not {top_logprobs}.")
        stops = [stop] if isinstance(stop, str) else stop or ()
        texts = tuple(entry for entry in stops if isinstance(entry, str))
        ids = {entry for entry in stops if isinstance(entry, int)}
        if len(stops) > _MAX_STOPS or not all(0 < len(text) <= _MAX_STOP_LENGTH for text in texts):
            raise UserError(f"stop takes at most {_MAX_STOPS} entries, each of 1 to {_MAX_STOP_LENGTH} characters.")
        self.check_token_ids(min(ids, default=0), max(ids, default=0), "stop")
        if len(adjustments.get("logit_bias", ())) > _MAX_BIASES:
            raise UserError(f"logit_bias takes at most {_MAX_BIASES:,} tokens.")
        try:
            sampling = SamplingSettings(
                n=n,
                max_new_tokens=max_new_tokens,
                stop=texts,
                temperature=temperature if temperature >= _MIN_TEMPERATURE else 0,
                top_p=top_p or 1,
                top_k=min(max(top_k, 0), self.config.vocab_size) if top_p else 1,
                **adjustments,
            )
        except ValidationError as error:
            raise UserError(describe_error(error)) from None
        self.check_token_ids(0, max(sampling.logit_bias, default=0), "logit_bias")
        stop_ids = frozenset(ids if ignore_eos else ids | self.processor.stop_ids)
        seed = secrets.randbits(63) if seed is None else seed
        # A prompt that is only scored has no next turn, and a burst of them would evict those that have.
        keeps_prefix = self.limits.prefix_cache and not (max_new_tokens == 1 and prompt_logprobs == len(prompt) - 1)
        on_cpu = self.config.runtime.device.type == "cpu"
        request = Request(
            prompt,
            sampling,
            stop_ids,
            seed,
            BASE_ADAPTER,
            top_logprobs,
            prompt_logprobs,
            grammar=grammar,
            keep_cache=keeps_prefix,
            keep_prompt_state=keeps_prefix,
            prefill_tokens=self.limits.prefill_tokens or (_CPU_PREFILL_TOKENS if on_cpu else _GPU_PREFILL_TOKENS),
        )
        self.detokenizer(request)  # refuses stop strings if the model has no tokenizer
        return request

    async def compile_grammar(self, request: Request, schema: dict[str, Any] | None = None) -> None:
        """Refuses a bad grammar, and compiles a good one, without holding up the event loop or the engine."""
        if request.grammar:
            arguments = request.grammar, self.processor.tokenizer, request.stop_ids, self.config.vocab_size, schema
            await asyncio.wrap_future(_grammar_threads.submit(check_grammar, *arguments))

    def detokenizer(self, request: Request) -> Detokenizer:
        return Detokenizer(self.processor.optional_tokenizer, request.stop_ids, request.sampling.stop)

    def check_length(self, length: int, what: str) -> None:
        if length > self.max_length:
            allowed = f"this server allows {self.max_length:,} (the model's context, or serve.max_length)"
            raise ApiError(400, f"{what} has {length:,} tokens, and {allowed}.", "context_length_exceeded")

    def check_token_ids(self, lowest: int, highest: int, what: str) -> None:
        size = self.config.vocab_size
        if lowest < 0 or highest >= size:
            raise UserError(f"{what} has token {lowest if lowest < 0 else highest}; the vocabulary has {size} ids.")

    def check_num_samples(self, count: int) -> None:
        if not 0 < count <= self.limits.max_n:
            raise UserError(f"A request may ask for 1 to {self.limits.max_n} samples (serve.max_n), not {count}.")

    def _max_new_tokens(self, prompt_length: int, asked: int | None) -> int:
        allowed = self.limits.max_new_tokens
        if asked is not None and not 0 < asked <= allowed:
            raise UserError(f"max_tokens is {asked}, and this server allows 1 to {allowed} (serve.max_new_tokens).")
        self.check_length(prompt_length + (asked or 1), f"The prompt of {prompt_length:,} with its answer")
        room = min(allowed, self.max_length - prompt_length, self.config.cache_room(prompt_length))
        return self.config.completion_limit(prompt_length, asked or max(1, room), "The request")
