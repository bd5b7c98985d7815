"""The counterpart of a native `Family` for a model that transformers builds."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from graftwork.config.parse import describe_error
from graftwork.errors import UserError
from graftwork.models.quantization import QuantizationConfig
from graftwork.models.wrapped.check import ModelCheck
from graftwork.models.wrapped.conversions import CheckpointConversions
from graftwork.models.wrapped.schema import WrappedSchema
from graftwork.models.wrapped.skeleton import Skeletons
from graftwork.models.wrapped.spec import WrappedSpec

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNLIMITED_CONTEXT = 2**20  # for a model without positions, such as Mamba


class WrappedFamily:
    """Making one runs the start-up check, which takes a second or two."""

    attention_dropout = 0.0  # whatever the config says, the model runs without dropout

    def __init__(self, config: Mapping[str, Any], path: Path, trust_remote_code: bool) -> None:
        self._config, self._path = config, path
        skeletons = Skeletons(config, path, trust_remote_code)
        self.model_type: str = config["model_type"]
        self._text_config = skeletons.config.get_text_config()
        whole = skeletons.on_meta
        is_multimodal = any(f"{kind}_config" in skeletons.config.sub_configs for kind in ("text", "vision", "audio"))
        try:
            layers_path, layers = _find_layers(whole.get_decoder() if is_multimodal else whole, whole)
            check = ModelCheck(
                WrappedSpec(skeletons=skeletons, layers_path=layers_path, num_layers=len(layers)), is_multimodal
            )
        except UserError as error:
            raise UserError(f"{path}: graftwork cannot use this {self.model_type} model, because {error}.") from error
        self._spec, self.effective_vocab_size = check.spec, check.spec.vocab_size
        self.schema = WrappedSchema(config, path, check, CheckpointConversions(whole, path))
        # RoBERTa and its kin count positions from after the padding token's id.
        tables = (module for name, module in whole.named_modules() if name.endswith("position_embeddings"))
        self._first_position = max((getattr(table, "padding_idx", None) or -1 for table in tables), default=-1) + 1

    def decoder_spec(self) -> WrappedSpec:
        return self._spec

    @cached_property
    def quantization_config(self) -> QuantizationConfig | None:
        try:
            return TypeAdapter(QuantizationConfig | None).validate_python(self.schema.quantization_config)
        except ValidationError as error:
            raise UserError(f"{self._path}, in quantization_config: {describe_error(error)}") from None

    @cached_property
    def context_length(self) -> int:
        limits = (getattr(self._text_config, field, None) for field in _CONTEXT_FIELDS)
        context = next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_CONTEXT)
        given = getattr(self._text_config, "rope_parameters", None) or {}
        for rope in (given, *(value for value in given.values() if isinstance(value, dict))):
            original = rope.get("original_max_position_embeddings") or context
            if rope.get("rope_type") == "longrope":  # one longer row would change the frequencies of its whole batch
                return original
            if rope is given and rope.get("rope_type") == "yarn":
                context = max(context, int(original * (rope.get("factor") or 0)))
        return context - self._first_position


def _find_layers(text_model: nn.Module, whole: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of modules in the text model that has the most weights."""
    lists = {module for module in text_model.modules() if isinstance(module, nn.ModuleList)}
    named = [(path, module) for path, module in whole.named_modules() if module in lists and "." in path]
    if not named:
        raise UserError("it has no backbone with a list of layers")
    return max(named, key=lambda entry: sum(weight.numel() for weight in entry[1].parameters()))
