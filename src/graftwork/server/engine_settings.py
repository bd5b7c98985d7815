"""The settings with which the server builds its engine."""

import logging

from graftwork.config.parse import with_overrides
from graftwork.config.sections.lora import TINKER
from graftwork.config.settings import Settings
from graftwork.engine import AdapterConfig, ModelSource, tinker_flags
from graftwork.errors import UserError
from graftwork.files import user_path

log = logging.getLogger(__name__)

_USUAL_GROUPS = "attn,mlp,unembed"


def serving_settings(settings: Settings) -> Settings:
    """The engine's settings: `lora.*` is the largest adapter that a client can have, and `adapter` is added by name."""
    conflicts = {
        "tuning=full": settings.tuning == "full",
        "lora.dropout": settings.lora.dropout,
        "lora.export=gguf": settings.lora.export == "gguf",  # clients' adapters may cover what GGUF cannot hold
        "parallel.fsdp": settings.parallel.fsdp,
    }
    if refused := [key for key, is_set in conflicts.items() if is_set]:
        raise UserError(f"serve does not run with {refused[0]}. Remove it.")
    if "rank" in settings.lora.model_fields_set:
        log.warning("serve does not read lora.rank: each client gives its own, up to serve.max_rank.")
    if missing := [root for root in settings.serve.adapter_roots if not user_path(root).is_dir()]:
        raise UserError(f"serve.adapter_roots: {missing[0]} is not a folder.")
    tinker_flags(settings.lora)  # it refuses anything but whole groups
    targets = settings.lora.targets if "targets" in settings.lora.model_fields_set else TINKER
    changes: dict[str, object] = {"lora.targets": targets, "lora.rank": settings.serve.max_rank}
    changes |= {"adapter": None, "lora.fused_columns": "by_rank"}
    changes |= {"algorithm": "sft", "optim.name": "adamw", "rl.offload_optimizer": False}
    changes |= {"data.new_tokens": [], "lora.train_tokens": "none"}  # an adapter brings its own tokens and rows
    return with_overrides(settings, changes)


def fit_lora_defaults(settings: Settings, given: Settings, source: ModelSource) -> Settings:
    """Adjusts the defaults of `serving_settings` where the `given` patterns or export layout need it on this model."""
    lora, schema = given.lora, source.schema
    if "targets" not in lora.model_fields_set and (lora.rank_pattern or lora.alpha_pattern):
        try:
            AdapterConfig.for_client(settings, schema)
        except UserError:
            settings = with_overrides(settings, {"lora.targets": _USUAL_GROUPS})
            AdapterConfig.for_client(settings, schema)  # it raises if the fault lies elsewhere
            log.warning("A pattern names what Tinker leaves frozen, so clients get lora.targets=%s.", _USUAL_GROUPS)
    if lora.export in ("shared_outer", "inkling") and "experts" not in lora.model_fields_set:
        specs = AdapterConfig.for_client(settings, schema).specs
        if any(spec.is_shared for spec in specs.values()):  # these layouts are checked against the setting
            settings = with_overrides(settings, {"lora.experts": "shared_outer"})
    return settings
