"""Turns what a caller gives to `Engine.sample` into the sampler's requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graftwork.config.parse import with_overrides
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.data.chat.grammars import json_reply_grammar
from graftwork.data.encoder import RowEncoder
from graftwork.data.json_schema import read_schema
from graftwork.data.processor import TextProcessor
from graftwork.data.readers import Row
from graftwork.engine.model_config import ModelConfig
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.sampling.grammar import check_grammar
from graftwork.sampling.request import Request

PromptLike = Sequence[int] | str | Mapping[str, Any]  # token ids, a text, messages, or a row that holds a prompt
Seeds = int | Iterable[int]  # one from which each prompt's is derived, or one for each prompt


def make_requests(
    config: ModelConfig,
    adapter: str,
    encoder: RowEncoder,
    prompts: Sequence[PromptLike],
    seed: Seeds,
    overrides: Mapping[str, Any],
    **options: Any,
) -> list[Request]:
    """`encoder` is the adapter's. The rest is as in `blank_request`."""
    blank = blank_request(config, adapter, encoder.processor, overrides, **options)
    sampling = blank.sampling
    requests = []
    for index, (prompt, prompt_seed) in enumerate(zip(prompts, _prompt_seeds(seed, len(prompts)), strict=True)):
        row = _prompt_row(prompt, f"Prompt {index}")
        ids = encoder.encode_prompt(row, use_prompt_setting=isinstance(prompt, Mapping)).ids
        limit = config.completion_limit(len(ids), sampling.max_new_tokens, row.origin)
        limited = sampling.model_copy(update={"max_new_tokens": limit})
        requests.append(replace(blank, prompt=ids, sampling=limited, seed=prompt_seed))
    return requests


def blank_request(
    config: ModelConfig, adapter: str, processor: TextProcessor, overrides: Mapping[str, Any], **options: Any
) -> Request:
    """A request that lacks its prompt and seed. `overrides` replace `sampling.*`, and `options` are further fields."""
    sampling = with_overrides(config.settings, {"sampling": overrides}).sampling
    if fixed := overrides.keys() & {"max_batch", "cache_gib"}:
        raise UserError(f"sampling.{min(fixed)} is fixed for an engine. Give it to load_settings.")
    options["record_kept_tokens"] = config.trainable and not sampling.replay_obstacle
    options["record_routes"] = config.trainable and config.settings.rl.routing_replay
    _check_biased_tokens(config, sampling)
    if sampling.json_schema is not None:  # so that a file is read once, and not for each prompt
        sampling = sampling.model_copy(update={"json_schema": read_schema(sampling.json_schema)})
    return Request([], sampling, processor.stop_ids, 0, adapter, **options)


def check_sampling(config: ModelConfig) -> None:
    """Refuses, before any weights load, the `sampling.*` settings that would fail every request."""
    _check_biased_tokens(config, sampling := config.settings.sampling)
    if sampling.json_schema is not None:
        _checked_grammar(config, config.processor, [], read_schema(sampling.json_schema))


def reply_grammar_of(config: ModelConfig, processor: TextProcessor, request: Request) -> str | None:
    """The request's own grammar, or else that of its `sampling.json_schema`."""
    if request.grammar or (schema := request.sampling.json_schema) is None:
        return request.grammar
    return _checked_grammar(config, processor, request.prompt, read_schema(schema))


def listed(values: Any) -> list[Any]:
    """The items of an iterable, which is read once. Those of an array or a tensor become Python's own numbers."""
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _check_biased_tokens(config: ModelConfig, sampling: SamplingSettings) -> None:
    if (token := max(sampling.logit_bias, default=0)) >= config.vocab_size:
        raise UserError(f"sampling.logit_bias has token {token}; the vocabulary has {config.vocab_size} ids.")


def _checked_grammar(config: ModelConfig, processor: TextProcessor, prompt: list[int], schema: dict[str, Any]) -> str:
    if processor.optional_tokenizer is None:
        raise UserError("sampling.json_schema needs a tokenizer, and the model has none.")
    grammar = json_reply_grammar(processor, prompt, schema)
    check_grammar(grammar, processor.tokenizer, processor.stop_ids, config.vocab_size, schema)
    return grammar


def _prompt_seeds(seed: Seeds, num_prompts: int) -> Sequence[int]:
    if not (isinstance(seed, Iterator) or np.ndim(seed)):  # type: ignore[arg-type]
        return [derive_key(str(seed), index) for index in range(num_prompts)]
    seeds = np.asarray(listed(seed)).tolist()
    if len(seeds) != num_prompts:
        raise UserError(f"There are {len(seeds)} seeds for {num_prompts} prompts. Give one seed, or one for each.")
    return seeds


def _prompt_row(prompt: PromptLike, origin: str) -> Row:
    if isinstance(prompt, Mapping):
        return Row(dict(prompt), origin)
    if isinstance(prompt, str):
        return Row({"prompt": prompt}, origin)
    entries = listed(prompt)
    is_messages = any(isinstance(entry, Mapping) for entry in entries)
    return Row({"prompt" if is_messages else "input_ids": entries}, origin)
