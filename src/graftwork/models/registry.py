"""The registry of native families: those in `families/`, and those that other installed packages add."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from graftwork.config.parse import describe_error
from graftwork.errors import UserError, error_summary
from graftwork.models.family import Family
from graftwork.models.quantization import WAY_ON

ENTRY_POINT_GROUP = "graftwork.families"  # an entry's name is a `model_type`, and its value a subclass of `Family`

# config.json's `model_type` -> the file in `families/`, and the class in it
_FAMILY_CLASSES = {
    "deepseek_v3": "deepseek_v3:DeepseekV3",
    "deepseek_v32": "deepseek_v32:DeepseekV32",
    "gemma2": "gemma2:Gemma2",
    "gemma3": "gemma3:Gemma3",
    "gemma3_text": "gemma3:Gemma3Text",
    "gemma4": "gemma4:Gemma4",
    "gemma4_text": "gemma4:Gemma4Text",
    "glm4_moe": "glm:Glm4Moe",
    "glm4_moe_lite": "glm:Glm4MoeLite",
    "glm_moe_dsa": "glm:GlmMoeDsa",
    "gpt_oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitemoe": "granite:GraniteMoe",
    "inkling_mm_model": "inkling:Inkling",
    "inkling_text": "inkling:InklingText",
    "kimi_k25": "deepseek_v3:KimiK25",
    "kimi_k3": "kimi:KimiK3",
    "kimi_linear": "kimi:KimiLinear",
    "llama": "llama:Llama",
    "minimax_m2": "minimax_m2:MiniMaxM2",
    "ministral3": "ministral3:Ministral3",
    "mistral": "llama:Mistral",
    "mistral3": "ministral3:Mistral3",
    "mixtral": "mixtral:Mixtral",
    "olmo2": "olmo:Olmo2",
    "olmo3": "olmo:Olmo3",
    "olmoe": "olmo:Olmoe",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen2_moe": "qwen:Qwen2Moe",
    "qwen3": "qwen:Qwen3",
    "qwen3_5": "qwen3_5:Qwen35",
    "qwen3_5_moe": "qwen3_5:Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5:Qwen35MoeText",
    "qwen3_5_text": "qwen3_5:Qwen35Text",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_next": "qwen3_5:Qwen3Next",
    "qwen4": "qwen4:Qwen4",
    "qwen4_moe": "qwen4:Qwen4Moe",
    "qwen4_moe_text": "qwen4:Qwen4MoeText",
    "qwen4_text": "qwen4:Qwen4Text",
    "smollm3": "smollm3:SmolLM3",
}
FAMILIES: dict[str, type[Family]] = {
    model_type: resolve_name(f"graftwork.models.families.{name}") for model_type, name in _FAMILY_CLASSES.items()
}


def find_family(model_type: object) -> type[Family] | None:
    """Another package's family takes the place of ours, so that it can follow a new release of the model first."""
    if not isinstance(model_type, str):
        return None
    entries = list(_installed_families(tuple(map(_stamped, sys.path))).select(name=model_type))
    if not entries:
        return FAMILIES.get(model_type)
    origins = " and ".join(f"{entry.value} (of the package {entry.dist and entry.dist.name})" for entry in entries)
    if len(entries) > 1:
        raise UserError(f"{origins} are both registered as the family {model_type}. Uninstall one.")
    try:
        family = entries[0].load()
    except Exception as error:  # importing another package can raise anything
        raise UserError(
            f"The family {model_type} could not be loaded from {origins}: {error_summary(error)}"
        ) from error
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"{origins} is registered as the family {model_type}, and is not a subclass of Family.")
    if missing := sorted(family.__abstractmethods__):
        raise UserError(f"{origins} is registered as the family {model_type}, and lacks {' and '.join(missing)}.")
    return family


@lru_cache(maxsize=1)
def _installed_families(_path: tuple[object, ...]) -> EntryPoints:
    """This reads a file of every installed package, so it runs again only once the path or a folder on it changes."""
    return entry_points(group=ENTRY_POINT_GROUP)


def _stamped(folder: str) -> tuple[str, int | None]:
    with suppress(OSError):
        return folder, Path(folder).stat().st_mtime_ns
    return folder, None


def has_native_family(config: Mapping[str, Any]) -> bool:
    """False also if its family leaves this kind of model to transformers. The config may still be refused."""
    family = find_family(config.get("model_type"))
    try:
        return bool(family and family.for_config(config))
    except ValueError:
        return False


def read_family(config: Mapping[str, Any], path: Path) -> Family:
    model_type = config.get("model_type")
    if not (family := find_family(model_type)):
        raise UserError(
            f"{path}: model_type {model_type!r} has no native family. Set backend=auto to run it through "
            f"transformers. The native families are: {', '.join(FAMILIES)}."
        )
    try:
        return family.for_config(config).model_validate(config)
    except ValueError as error:
        problem = (describe_error(error) if isinstance(error, ValidationError) else str(error)).rstrip(".")
        may_wrap = family.tensor_names.in_transformers and WAY_ON not in problem  # both backends read the same formats
        way_on = " If the config is right, backend=transformers may run it." if may_wrap else ""
        raise UserError(f"{path}: {problem}.{way_on}") from None
