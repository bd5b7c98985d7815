"""The files of a PEFT adapter: its config, interpreted as PEFT does, what other trainers add to it, and its tensors."""

import math
import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar

from pydantic import (
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)
from torch import Tensor

from graftwork.checkpoint.tensor_files import open_tensors
from graftwork.config.parse import describe_error
from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.lora.projections import split_layer_index, strip_prefixes
from graftwork.models.tensor_names import HF_EXPERT_NAMES, NUMBERED_EXPERT_NAMES

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
AUTOMODEL_FILE = "automodel_peft_config.json"
# Keys in the safetensors metadata, which other tools ignore.
QUANTIZE_METADATA = "graftwork_quantize"
DROPOUT_METADATA = "graftwork_dropout"  # for when the config cannot hold it, since PEFT refuses dropout on experts
NUMBERED_NAME = dict(zip(HF_EXPERT_NAMES, NUMBERED_EXPERT_NAMES, strict=True))  # "gate_proj" -> "w1"

# Options that make an adapter something other than LoRA or DoRA with trained copies.
_VARIANTS = (
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
_INITS_THAT_EDIT_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# What a state dict has in its keys and PEFT's own save leaves out: the adapter's name, and the wrappers of
# torch.compile, activation checkpointing, FSDP and DDP.
WRAPPER_NAMES = re.compile(
    r"(?<=\.lora_[AB])\.[^.]+(?=\.weight$)|(?<=\.lora_embedding_[AB])\.[^.]+$|(?<=\.lora_magnitude_vector)\..+$|"
    r"(?<=\.trainable_tokens_delta)\.[^.]+$|\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.|^module\."
)
MERGE_ELSEWHERE = "Merge the adapter in the tool that trained it, and give the result as model="
_UNSUPPORTED_KEYS = {
    ".lora_embedding_": "adapts another table than the token embedding",
    ".lora_magnitude_vector": "is a magnitude of DoRA without use_dora, or on a weight that cannot have one",
    ".bias": "is a trained bias",
    ".experts.lora_gate_and_up_": "is in NeMo Automodel's own layout for this family",
}
ColumnOrder = Literal["rank_major", "grouped_by_expert"]
Config = TypeVar("Config", bound=BaseModel)


def _read_config(kind: type[Config], path: Path) -> Config:
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        raise UserError(f"{path}: {describe_error(error)}") from None


class AutomodelConfig(BaseModel):
    """The settings that NeMo Automodel keeps in a file of its own."""

    moe_rank_scaling: bool = False  # routed experts have rank r // top-k, and the same alpha
    paramwrapper_layout: Literal["peft-0.18", "peft-0.19.1"] | None = None  # the orientation of fused experts
    dropout: float = 0.0
    dropout_position: Literal["pre", "post"] = "post"  # on A's input, as in PEFT, or on B's output

    @classmethod
    def read(cls, folder: Path) -> Self:
        return _read_config(cls, folder / AUTOMODEL_FILE) if (folder / AUTOMODEL_FILE).exists() else cls()


class UnslothExperts(BaseModel):
    """Unsloth's record of the order of a fused B's columns. An entry for a parameter overrides the general one."""

    columns: ColumnOrder | None = Field(None, alias="lora_B_layout")
    rows: Literal["grouped_by_expert"] = Field("grouped_by_expert", alias="lora_A_layout")
    parameters: dict[str, "UnslothExperts"] = {}


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    r: PositiveInt = 8
    lora_alpha: float = 8
    lora_dropout: float | None = 0.0
    use_rslora: bool | None = False
    use_dora: bool | None = False
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool | None = None
    init_lora_weights: bool | str | None = True
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    saved_by_unsloth: bool = Field(False, validation_alias=AliasPath("auto_mapping", "unsloth_fixed"))
    unsloth_columns: ColumnOrder | None = Field(None, validation_alias="lora_B_layout")
    unsloth_fused_expert_lora: UnslothExperts | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return _read_config(cls, folder / CONFIG_FILE)

    @model_validator(mode="before")
    @classmethod
    def _refuse_variants(cls, config: dict[str, Any]) -> dict[str, Any]:
        for option in _VARIANTS:
            if config.get(option):
                raise ValueError(f"{option} is set, and only LoRA and DoRA adapters load. {MERGE_ELSEWHERE}")
        if str(init := config.get("init_lora_weights")).lower().startswith(_INITS_THAT_EDIT_THE_BASE):
            raise ValueError(f"init_lora_weights={init} changes the base; convert the adapter to plain LoRA in PEFT")
        if config.get("lora_alpha") == 0:
            raise ValueError(
                "lora_alpha is 0, so the adapter would change nothing. verl's model merger writes that when it does "
                "not know the value. Put in the alpha that the adapter was trained with"
            )
        return config

    @model_validator(mode="after")
    def _check_patterns(self) -> Self:
        regexes = [names for names in (self.target_modules, self.exclude_modules) if isinstance(names, str)]
        for pattern in (*(self.rank_pattern or ()), *(self.alpha_pattern or ()), *regexes):
            compile_pattern = re.compile if pattern in regexes else _suffix_regex
            try:
                compile_pattern(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return self

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.peft_version or "")[:3]))

    @property
    def targets_gate_and_up(self) -> bool:
        """Given the bare targets `gate_proj` and `up_proj`, PEFT adapts the fused experts with twice the rank."""
        return isinstance(self.target_modules, list) and {"gate_proj", "up_proj"} <= set(self.target_modules)

    def column_order(self, parameter: str) -> ColumnOrder | None:
        """The order of the columns of a fused parameter's B, if the config records it."""
        record = self.unsloth_fused_expert_lora or UnslothExperts.model_validate({})
        return record.parameters.get(parameter, record).columns or record.columns or self.unsloth_columns

    def rank_and_alpha(
        self, names: Sequence[str], fused: Sequence[str] = (), num_parts: int = 1, default_rank: int | None = None
    ) -> tuple[int, float]:
        """Looks up a module that goes by any of `names`, and folds rsLoRA into its alpha.

        A pattern may instead match the `fused` weight that the module is part of. It then gives the sum over the parts.
        """
        divisors = dict.fromkeys(names, 1) | dict.fromkeys(fused, num_parts)

        def look_up(patterns: dict[str, Any], default: float) -> float:
            matches = [(key, name) for name in divisors for key in patterns if _suffix_regex(key).fullmatch(name)]
            self.matched_patterns.update(key for key, _ in matches)
            return next((patterns[key] / divisors[name] for key, name in matches), default)

        rank = int(look_up(self.rank_pattern or {}, default_rank or self.r))
        alpha = look_up(self.alpha_pattern or {}, self.lora_alpha)
        return rank, alpha * (math.sqrt(rank) if self.use_rslora else 1)

    def targets_parameter(self, name: str) -> bool:
        return self._matches("target_parameters", name)

    def targets_module(self, name: str, in_all_linear: bool = False) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        in_layers = not layers or split_layer_index(name)[0] in layers
        is_listed = self._matches("target_modules", name) or (in_all_linear and self.target_modules == "all-linear")
        return in_layers and is_listed and not self._matches("exclude_modules", name) and not self.saves(name)

    def saves(self, name: str) -> bool:
        """Whether `modules_to_save` has this module or parameter, or a block around it."""
        return any(f".{strip_prefixes(entry)}." in f".{name}." for entry in self.modules_to_save or ())

    def _matches(self, field: str, name: str) -> bool:
        """As in PEFT, a string is a regular expression, and a list holds suffixes of names."""
        if isinstance(entries := getattr(self, field), str):
            return re.fullmatch(entries, name) is not None
        parts = name.split(".")
        return any(".".join(parts[start:]) in self._suffixes[field] for start in range(len(parts)))

    @cached_property
    def matched_patterns(self) -> set[str]:
        """The keys of `rank_pattern` and `alpha_pattern` that `rank_and_alpha` has matched so far."""
        return set()

    @cached_property
    def _suffixes(self) -> dict[str, set[str]]:
        fields = ("target_modules", "exclude_modules", "target_parameters")
        return {field: set(map(strip_prefixes, getattr(self, field) or ())) for field in fields}


@cache
def _suffix_regex(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")


class AdapterTensors:
    """The tensors of an adapter file, each of which must be taken exactly once. A `side` is "A" or "B".

    Lookups ignore prefixes such as `base_model.model.`, and treat Tinker's `unembed_tokens` as `lm_head`. The
    embedding's `lora_embedding_A` goes by `lora_A.weight`, as any other module's does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unread: dict[str, tuple[str, Tensor]] = {}  # normalized name -> the key in the file, and the tensor
        with open_tensors(path) as file:
            self.keys: list[str] = file.offset_keys()
            self.metadata: dict[str, str] = file.metadata() or {}
            for key in self.keys:
                name = re.sub(r"^unembed_tokens\.", "lm_head.", strip_prefixes(WRAPPER_NAMES.sub("", key)))
                name = re.sub(r"\.lora_embedding_([AB])$", r".lora_\1.weight", name)
                if name in self.unread:
                    self.fail(f"{key} and {self.unread[name][0]} are the same tensor")
                self.unread[name] = key, file.get_tensor(key)

    def fail(self, problem: str) -> NoReturn:
        raise UserError(f"{self.path}: {problem}.")

    def peek(self, module: str, side: str) -> Tensor | None:
        found = self.unread.get(f"{strip_prefixes(module)}.lora_{side}.weight")
        return found[1] if found else None

    def has_module(self, module: str) -> bool:
        return any(self.peek(module, side) is not None for side in "AB")

    def aliases(self, module: str) -> list[str]:
        """The names that the config's patterns may use for an unread module: the file's own, and `module`."""
        found = self.unread.get(f"{strip_prefixes(module)}.lora_A.weight")
        if not found:
            return [module]
        return [WRAPPER_NAMES.sub("", found[0]).removeprefix(KEY_PREFIX).rpartition(".lora_")[0], module]

    def take(self, module: str, side: str, *shapes: tuple[int, ...]) -> Tensor:
        return self.take_named(f"{module}.lora_{side}.weight", *shapes)

    def take_named(self, full_name: str, *shapes: tuple[int, ...], option: str = "") -> Tensor:
        """Removes a tensor, which must have one of `shapes`, and returns it in fp32. `option` is what calls for it."""
        if (name := strip_prefixes(full_name)) not in self.unread:
            if option:
                self.fail(f"{KEY_PREFIX}{full_name} is missing, and {option} in {CONFIG_FILE} calls for it")
            self.fail(f"{KEY_PREFIX}{full_name} is missing{self._misspelling_hint(name)}")
        key, tensor = self.unread.pop(name)
        if tensor.shape not in shapes:
            self.fail(
                f"{key} has shape {tuple(tensor.shape)}, but the model and the rank in {CONFIG_FILE} give {shapes[0]}. "
                "Check that model= is the adapter's base"
            )
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            self.fail(f"{key} holds values that are not finite floats")
        return tensor.float()

    def drop_untrained(self, modules: re.Pattern[str], description: str) -> None:
        """Removes the pairs on `modules`, which graftwork does not adapt. Each must have a zero B, and so no effect."""
        for module in [name.removesuffix(".lora_B.weight") for name in self.unread if name.endswith(".lora_B.weight")]:
            if modules.search(module):
                key, b = self.unread.pop(f"{module}.lora_B.weight")
                if b.any():
                    self.fail(f"{key} changes {description}, which is not supported. {MERGE_ELSEWHERE}")
                self.unread.pop(f"{module}.lora_A.weight", None)

    def require_all_taken(self, config: PeftConfig) -> None:
        keys = [key for key, _ in self.unread.values()]
        for key in keys:
            if config.saves(key):
                self.fail(f"{key} is in modules_to_save, and cannot be trained in full here. {MERGE_ELSEWHERE}")
            if reason := next((reason for marker, reason in _UNSUPPORTED_KEYS.items() if marker in key), None):
                self.fail(f"{key} {reason}, which is not supported. {MERGE_ELSEWHERE}")
        if keys:
            more = f" ({len(keys) - 1} more like it)" if len(keys) > 1 else ""
            self.fail(f"{keys[0]} fits no projection of the text model{more}. Check that model= is the adapter's base")

    def _misspelling_hint(self, name: str) -> str:
        """Looks in the layer of a missing tensor for an A without a B, or the reverse: it may be misspelled."""
        layer, side = ".".join(name.split(".")[:2]), name.split(".")[-2]
        for other, (key, _) in self.unread.items():
            partner = other.replace(side, "lora_B" if side == "lora_A" else "lora_A")
            if other.startswith(f"{layer}.") and f".{side}." in other and partner not in self.unread:
                return f", and {key} has no partner"
        return ""
