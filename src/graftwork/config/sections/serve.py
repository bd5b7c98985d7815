"""The server."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from graftwork.config.fields import (
    Count,
    PositiveAmount,
    PositiveCount,
    Rank,
    Section,
    Text,
    Texts,
    as_text,
    setting,
)
from graftwork.errors import suggest

# The settings that an entry of `serve.bases` may give for its own model.
_BASE_KEYS = (
    *("model", "backend", "trust_remote_code", "dtype", "quantize", "offload", "data.template", "data.template_args"),
    *("sampling.cache_gib", "parallel.dp", "parallel.tp", "parallel.pp", "parallel.ep"),
)


def _parse_entries(value: Any) -> Any:
    """One entry stands for a list of it."""
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(map(as_text, entries))


def _parse_bases(value: Any) -> Any:
    return tuple(_parse_base(entry, f"entry {number}") for number, entry in enumerate(_parse_entries(value), 1))


def _parse_base(entry: Any, label: str) -> str | dict[str, Any]:
    if isinstance(entry, str) and entry:
        return entry
    if not isinstance(entry, Mapping) or not isinstance(model := as_text(entry.get("model")), str):
        raise ValueError(f"{label} should be a model, or a map such as {{model: Qwen/Qwen3-32B, quantize: nf4}}")
    if unknown := [str(key) for key in entry if key not in _BASE_KEYS]:
        keys = ", ".join(_BASE_KEYS)
        raise ValueError(f"{label} has the key {unknown[0]}, and takes only {keys}.{suggest(unknown[0], _BASE_KEYS)}")
    return {**entry, "model": model}


class ServeSettings(Section, read_by="serve", on_resume="free"):
    host: Text = setting("127.0.0.1", "The address to listen on. Any but a loopback one needs an API key")
    port: Annotated[Count, Field(le=65_535)] = setting(8000, "The port; 0 takes a free one")
    api_key: Text | None = setting(None, "The key that clients must send. Unset: GRAFTWORK_API_KEY, if that is set")
    bases: Annotated[tuple[Text | dict[str, Any], ...], BeforeValidator(_parse_bases)] = setting(
        (), "Further models to sample from and score with. An entry may be a map of model and its own settings"
    )
    adapters: Annotated[tuple[Text, ...], BeforeValidator(_parse_entries)] = setting(
        (), "Adapters of model= to serve from the start, each as FOLDER or NAME=FOLDER"
    )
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
    max_queue: PositiveCount = setting(4096, "Calls that are waiting or running")
    max_queue_mib: PositiveCount = setting(128, "Total size of the bodies of those calls")
    prefix_cache: bool = setting(True, "Keep the KV cache of finished requests, for later ones that start alike")
    prefill_tokens: PositiveCount | None = setting(
        None, "Prompt tokens in a step while other requests are decoding. Unset: 64 on a CPU, 2048 on a GPU"
    )
    route_cache_mib: PositiveCount = setting(
        1024, "Memory for the expert choices of recent Tinker samples, which training on them replays"
    )
    stability_cache_mib: PositiveCount = setting(
        1024, "Memory for what Tinker samplers record under record_stability_info, which stable_reinforce needs"
    )
    session_timeout: PositiveAmount = setting(300.0, "Seconds of silence after which a Tinker session is ended")
