"""Sampling, and the server that offers it."""

from typing import Annotated

from pydantic import Field, field_validator

from graftwork.config.fields import (
    REWARD_COMMANDS,
    SAMPLING_COMMANDS,
    Amount,
    Count,
    PositiveAmount,
    PositiveCount,
    Rank,
    Section,
    Text,
    Texts,
    setting,
)


class SamplingSettings(Section, read_by=SAMPLING_COMMANDS, on_resume="logged"):
    n: Annotated[PositiveCount, Field(le=65_536)] | None = setting(
        None,
        "Samples per prompt: the group size in RL. Unset: 8 in RL, 1 elsewhere",
        read_by=f"{REWARD_COMMANDS} generate data",
    )
    max_new_tokens: PositiveCount = setting(
        256, "Tokens in a completion, or in one turn of an episode. In chat, unset: 2048"
    )
    temperature: Amount = setting(1.0, "0 is greedy")
    top_p: Annotated[PositiveAmount, Field(le=1)] = setting(
        1.0, "Sample among the most probable tokens, up to this total probability"
    )
    top_k: Count = setting(0, "Sample among this many of the most probable tokens; 0 is off")
    stop: Texts = setting((), "A text, or a list of texts, that ends a completion")
    max_batch: PositiveCount = setting(256, "Samples decoded together", read_by=f"{SAMPLING_COMMANDS} serve")
    cache_gib: PositiveAmount = setting(
        4.0,
        "Memory limit of the KV cache, which grows as needed. Unset: what memory_gib leaves; at most 4 on a CPU",
        read_by=f"{SAMPLING_COMMANDS} serve",
        on_resume="free",
    )

    @property
    def cache_limit(self) -> float | None:
        """`cache_gib` if it was given. Otherwise the engine sizes the cache."""
        return self.cache_gib if "cache_gib" in self.model_fields_set else None

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, value: float) -> float:
        if 0 < value < 1e-4:
            raise ValueError("should be 0, for greedy, or at least 1e-4")
        return value


class ServeSettings(Section, read_by="serve", on_resume="free"):
    host: Text = setting("127.0.0.1", "The address to listen on. Any but a loopback one needs an API key")
    port: Annotated[Count, Field(le=65_535)] = setting(8000, "The port; 0 takes a free one")
    api_key: Text | None = setting(None, "The key that clients must send. Unset: GRAFTWORK_API_KEY, if that is set")
    adapter_roots: Texts = setting((), "A folder, or a list of folders, from within which clients may load adapters")
    max_body_mib: PositiveCount = setting(16, "Size of a request's body")
    max_length: Annotated[PositiveCount, Field(ge=2)] = setting(
        32_768, "Tokens in a datum, or in a prompt and its answer; never more than the model's context"
    )
    max_new_tokens: PositiveCount = setting(4096, "Tokens in an answer, and the default where a request gives none")
    max_n: PositiveCount = setting(128, "Samples in one request")
    max_rank: Rank = setting(128, "Rank of a client's adapter")
    max_adapters: Annotated[PositiveCount, Field(ge=2)] = setting(
        32, "Adapters in memory. Samplers beyond these wait on disk"
    )
    max_snapshots: PositiveCount = setting(64, "Newest unnamed samplers that a training client keeps")
    max_queue: PositiveCount = setting(1024, "Calls that are waiting or running")
    route_cache_mib: PositiveCount = setting(
        1024, "Memory for the expert choices of recent Tinker samples, which training on them replays"
    )
    session_timeout: PositiveAmount = setting(300.0, "Seconds of silence after which a Tinker session is ended")
