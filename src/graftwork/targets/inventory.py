"""Every weight of a model that an adapter can act on, from its config.json alone."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from graftwork.config.parse import describe_error
from graftwork.errors import UserError
from graftwork.hub import locate, read_json
from graftwork.models.quantization import Scheme
from graftwork.models.source import read_family
from graftwork.nn.adapter import Site
from graftwork.targets.families import HF_LEAVES, MTP, NAMINGS, Stored
from graftwork.targets.layers import text_weights
from graftwork.targets.towers import VisionConfig
from graftwork.targets.weight import Weight

_WRAPPERS = re.compile(r"^((base_model|model|language_model|llm)\.)*")
_SHAPELESS = re.compile(
    r"quantization_config|rope_\w+|partial_rotary_factor|hidden_act|is_causal|scoring_func|topk_method"
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.*)")


def unwrapped(name: str) -> str:
    """Without the prefixes that differ between classes and tools, as in `layers.0.self_attn.q_proj`."""
    return _WRAPPERS.sub("", name)


def within_layer(name: str) -> tuple[int | None, str]:
    """The layer's index, and the rest of the name."""
    found = _LAYER.search(name)
    return (int(found[1]), found[2]) if found else (None, unwrapped(name))


class Inventory:
    def __init__(self, config: Mapping[str, Any], path: Path) -> None:
        self.config, self.path, self.family = config, path, read_family(_shapes_alone(config), path)
        self.model_type, spec = self.family.model_type, self.family.decoder()
        self.naming, self.is_multimodal = NAMINGS[self.model_type], self.family.text_section is not None
        try:
            vision = VisionConfig.model_validate(config.get("vision_config") or {})
        except ValidationError as error:
            raise UserError(f"{path}, in vision_config: {describe_error(error)}") from None
        towers = (Weight(name, (), kind="tower") for name in self.naming.towers(vision.layers))
        self.weights = {each.name: each for each in (*text_weights(spec, self.naming.ungrouped), *towers)}
        self.embedding, self.head, self.is_tied = f"{spec.trunk_name}.embed_tokens", spec.head_name, spec.tied
        self.top_k = spec.moe.top_k if spec.moe else 0

    @classmethod
    def open(cls, model: str) -> Self:
        path = locate(model) / "config.json"
        return cls(read_json(path), path)

    @property
    def quantization_config(self) -> Any:
        text = self.config["text_config"] if self.is_multimodal else {}
        return self.config.get("quantization_config") or text.get("quantization_config")

    @cached_property
    def scheme(self) -> Scheme | None:
        """That config, if it is of a kind that is read."""
        try:
            return TypeAdapter(Scheme).validate_python(self.quantization_config)
        except ValidationError:
            return None

    def skipped_part(self, tensor: str, layers: int) -> str | None:
        """What a tensor belongs to, if not to a text model of so many layers."""
        if part := next((part for start, part in self.naming.skipped.items() if tensor.startswith(start)), None):
            return part
        return MTP if within_layer(tensor)[0] in range(layers, layers + self.family.trailing_layers) else None

    def expert_leaf(self, site: Site) -> str:
        """What a part of a stack is called where each expert has its own tensors."""
        return self.naming.expert_leaves[HF_LEAVES.index(site.name.rpartition(".")[2])]

    def spellings(self, name: str, is_bare: bool) -> list[Stored]:
        """The ways in which checkpoints hold a weight, the usual one first. The last is under its own name.

        A bare one, such as a stack of experts, has no `.weight` after that name.
        """
        own, found = Stored((name if is_bare else f"{name}.weight",)), []
        for end, stored in self.naming.stored.items():
            if name.endswith(f".{end}"):
                found.append(stored._replace(tensors=tuple(name.removesuffix(end) + each for each in stored.tensors)))
        usual = [each._replace(tensors=tuple(map(self.naming.renamed, each.tensors))) for each in found or [own]]
        if resaved := self.naming.resaved:
            usual.append(usual[0]._replace(tensors=tuple(each.replace(*resaved) for each in usual[0].tensors)))
        return usual if usual[0].tensors == own.tensors else [*usual, own]


def _shapes_alone(config: Mapping[str, Any]) -> dict[str, Any]:
    """So that the adapter tools also take a model whose maths or quantisation the decoder refuses."""
    return {
        key: _shapes_alone(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if not _SHAPELESS.fullmatch(key)
    }
