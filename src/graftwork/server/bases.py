"""The further bases of `serve.bases`, which only sample and score, and the names by which clients ask for a base."""

from collections.abc import Iterable
from typing import Any

from graftwork.config.parse import load_settings, with_overrides
from graftwork.config.settings import Settings
from graftwork.engine import ModelConfig, open_base
from graftwork.errors import UserError
from graftwork.hub import canonical_model_name

# These describe the machine and the server, so every base has them. Those that describe a model do not reach another.
_INHERITED: dict[str, Any] = {
    **dict.fromkeys(("device", "dtype", "kernels", "batch_invariant", "memory_gib", "offload", "seed"), True),
    "parallel": True,
    "serve": True,
    "moe": {"experts"},
    "sampling": {"max_batch", "cache_gib"},
    "train": {"micro_batch_tokens"},
}
_LAYOUT_KEYS = ("parallel.dp", "parallel.tp", "parallel.pp", "parallel.ep")
_UNSPLIT_ROWS = {"parallel.cp": 1, "parallel.sequence": False}  # these apply only to training


def listed_bases(settings: Settings) -> list[str]:
    """Every base's name as it was given, the trainable one first."""
    return [settings.model, *(entry["model"] for entry in _entries(settings))]


def base_names(bases: Iterable[str]) -> dict[str, str]:
    """Maps each name of a base, without a final slash, to the one it was given. A folder also has its real path."""
    names: dict[str, str] = {}
    for base in bases:
        own = {base.rstrip("/"), canonical_model_name(base).rstrip("/")}
        if repeated := own & names.keys():
            raise UserError(f"serve.bases: {base} is served already, as {names[min(repeated)]}. Remove it.")
        names |= dict.fromkeys(own, base)
    return names


def frozen_bases(settings: Settings) -> list[ModelConfig]:
    """Checks each entry's settings, layout, tokenizer and template. Every rank must call this."""
    configs = []
    for entry in _entries(settings):
        try:
            configs.append(_frozen_base(settings, entry))
        except UserError as error:
            example = f"serve.bases='[{{model: {entry['model']}, KEY: VALUE}}]'"
            message = f"serve.bases, {entry['model']}: {error} A setting for this base goes in its entry: {example}."
            raise UserError(message) from None
    return configs


def _entries(settings: Settings) -> list[dict[str, Any]]:
    return [{"model": entry} if isinstance(entry, str) else entry for entry in settings.serve.bases]


def _frozen_base(served: Settings, entry: dict[str, Any]) -> ModelConfig:
    inherited = load_settings(model=served.model, **served.model_dump(include=_INHERITED, exclude_unset=True))
    has_own_layout = any(key in entry for key in _LAYOUT_KEYS)
    layout = dict.fromkeys(_LAYOUT_KEYS, 1) | _UNSPLIT_ROWS if has_own_layout else {}
    # Its experts are not those of the base that trains, so its choices of them must never be replayed.
    settings = with_overrides(inherited, layout | entry | {"rl.routing_replay": False})
    ranks, started = (p.dp * p.cp * p.tp * p.pp for p in (settings.parallel, served.parallel))
    if ranks != started:
        raise UserError(
            f"Its parallel.dp x parallel.tp x parallel.pp is {ranks}, and should be {started}, as for model=."
        )
    source = open_base(settings)
    if not has_own_layout and source.family.decoder_spec().moe is None:
        settings = with_overrides(settings, {"parallel.ep": 1})
    if settings.parallel.ep > 1:  # HybridEP has one buffer for a process, which fits the shapes of one model
        settings = with_overrides(settings, {"moe.dispatcher": "all_to_all"})
    config = ModelConfig(settings, trainable=False, source=source)
    config.processor.check_settings()
    config.processor.load()
    return config
