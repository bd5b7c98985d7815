"""Every weight of a model that an adapter can act on, from its config.json alone."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from graftwork.errors import UserError
from graftwork.hub import locate, read_json
from graftwork.models.families import FAMILIES
from graftwork.models.quantization import Scheme
from graftwork.nn.adapter import Site
from graftwork.targets.families import HF_LEAVES, MTP, NAMINGS, Stored
from graftwork.targets.sizes import Sizes
from graftwork.targets.weight import Weight

_WRAPPERS = re.compile(r"^((base_model|model|language_model|llm)\.)*")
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
        self.model_type, self.config, self.path = config.get("model_type"), config, path
        if not isinstance(self.model_type, str) or self.model_type not in NAMINGS:
            raise UserError(f"{path}: model_type {self.model_type!r} is not known. These are: {', '.join(NAMINGS)}.")
        self.naming = naming = NAMINGS[self.model_type]
        whole = Sizes(config, str(path))
        text = whole.section("text_config") if naming.is_multimodal else whole
        self.sizes = sizes = Sizes({**_defaults(self.model_type, text.fields), **text.fields}, text.origin)
        weights = [
            each._replace(name=f"{naming.trunk}.layers.{index}.{each.name}")
            for index in range(sizes("num_hidden_layers"))
            for each in naming.layer(sizes, index)
        ]
        weights.append(Weight(naming.head, (sizes("vocab_size"), sizes.hidden), "unembed"))
        weights += [Weight(name, (), kind="tower") for name in naming.towers(whole.section("vision_config"))]
        self.weights = {each.name: each for each in weights}
        self.embedding = f"{naming.trunk}.embed_tokens"
        self.is_tied = bool(config.get("tie_word_embeddings", sizes.fields.get("tie_word_embeddings")))

    @classmethod
    def open(cls, model: str) -> Self:
        path = locate(model) / "config.json"
        return cls(read_json(path), path)

    @property
    def quantization_config(self) -> Any:
        return self.config.get("quantization_config") or self.sizes.fields.get("quantization_config")

    @cached_property
    def scheme(self) -> Scheme | None:
        """That config, if it is of a kind that is read."""
        try:
            return TypeAdapter(Scheme).validate_python(self.quantization_config)
        except ValidationError:
            return None

    @property
    def top_k(self) -> int:
        return self.sizes("num_experts_per_tok", "num_experts_per_token")

    def skipped_part(self, tensor: str, layers: int) -> str | None:
        """What a tensor belongs to, if not to a text model of so many layers."""
        if part := next((part for start, part in self.naming.skipped.items() if tensor.startswith(start)), None):
            return part
        further = self.sizes("num_nextn_predict_layers", "num_mtp_layers", default=1) * self.naming.has_trailing_mtp
        return MTP if within_layer(tensor)[0] in range(layers, layers + further) else None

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


def _defaults(model_type: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's own, so that both read a config alike, for the fields that are given in no spelling."""
    return {
        name: each.default
        for name, each in FAMILIES[model_type].model_fields.items()
        if not each.is_required() and not given.keys() & getattr(each.validation_alias, "choices", ())
    }
