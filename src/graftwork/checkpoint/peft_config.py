"""adapter_config.json, read as PEFT reads it."""

import math
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from graftwork.config.parse import describe_error
from graftwork.errors import UserError
from graftwork.hub import read_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

# Options under which an adapter is more than W + scale * B @ A.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
_INITS_THAT_EDIT_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: int | list[int] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_json(folder / CONFIG_FILE))
        except ValidationError as error:
            raise UserError(f"{folder / CONFIG_FILE}: {describe_error(error)}") from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_variants(cls, config: dict[str, Any]) -> dict[str, Any]:
        for option in _VARIANTS:
            if config.get(option):
                raise ValueError(f"{option} is set, and only plain LoRA adapters load")
        if str(init := config.get("init_lora_weights")).lower().startswith(_INITS_THAT_EDIT_THE_BASE):
            raise ValueError(f"init_lora_weights={init} changes the base; convert the adapter to plain LoRA in PEFT")
        return config

    @model_validator(mode="after")
    def _check_patterns(self) -> Self:
        expressions = [names for names in (self.target_modules, self.exclude_modules) if isinstance(names, str)]
        for pattern in (*(self.rank_pattern or ()), *(self.alpha_pattern or ()), *expressions):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return self

    @property
    def transposes_experts(self) -> bool:
        """PEFT before 0.19.1 swapped a stacked weight's inputs and outputs, which square weights would not show."""
        version = tuple(map(int, re.findall(r"\d+", self.peft_version or "")[:3]))
        return bool(version) and version < (0, 19, 1)

    def size(self, name: str, packed: str | None = None, parts: int = 1) -> tuple[int, float]:
        """Rank and alpha, rsLoRA folded in. A per-expert tensor may be described through its `packed` weight,
        whose figures are those of its `parts` together."""

        def look_up(pattern: dict[str, Any] | None, default: float) -> float:
            for candidate, share in ((name, 1), (packed, parts)):
                for key, value in (pattern or {}).items():
                    if candidate and re.fullmatch(rf"(.*\.)?({key})", candidate):
                        return value / share
            return default

        rank, alpha = int(look_up(self.rank_pattern, self.r)), look_up(self.alpha_pattern, self.lora_alpha)
        return rank, alpha * (math.sqrt(rank) if self.use_rslora else 1)

    def targets_parameter(self, name: str) -> bool:
        return _lists(self.target_parameters, name)

    def targets_module(self, name: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        in_layers = not layers or any(name.startswith(f"model.layers.{layer}.") for layer in layers)
        return in_layers and _lists(self.target_modules, name) and not _lists(self.exclude_modules, name)


def _lists(entries: str | list[str] | None, name: str) -> bool:
    if isinstance(entries, str):
        return re.fullmatch(entries, name) is not None
    return any(name == entry or name.endswith(f".{entry}") for entry in entries or ())
