"""The schema of a wrapped model, which follows from the modules that transformers builds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from graftwork.errors import UserError
from graftwork.layers.linear import Projection
from graftwork.lora.projections import ProjectionInfo, TargetGroup
from graftwork.lora.weights import LoraTarget
from graftwork.models.schema import ModelSchema, copyable_parameters
from graftwork.models.tensor_names import CheckpointTensors, TensorNames
from graftwork.models.wrapped.check import ModelCheck
from graftwork.models.wrapped.conversions import CheckpointConversions
from graftwork.models.wrapped.model import LAYER_INDEX, is_layer_projection

_MIXER_CLASSES = re.compile(r"Attention|Attn|Mixer|Mamba|Conv|Delta|Recurrent|LSTM")
_MLP_CLASSES = re.compile(r"MLP|Mlp|FeedForward|FFN|Experts")
# PEFT refuses an adapter on `out_proj` in these, since Mamba's CUDA kernels use that weight without its module.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class WrappedSchema(ModelSchema):
    rounds_embeddings = False

    def __init__(
        self, config: Mapping[str, Any], path: Path, check: ModelCheck, conversions: CheckpointConversions
    ) -> None:
        spec, model = check.spec, check.model
        self.config, self.path, self.model_type = config, path, config["model_type"]
        self.is_multimodal = isinstance(config.get("text_config"), dict)
        self.layer_prefix, self.vocab_size, self.top_k = f"{spec.layers_path}.", spec.vocab_size, spec.top_k
        paths = {module: name for name, module in model.model.named_modules()}
        self.embedding_name, self.head_name = paths[model.embedding], paths.get(model.lm_head, "lm_head")
        self._tied = {name for names in model.tied_names().values() for name in names}
        self.is_tied = f"{self.head_name}.weight" in self._tied
        towers = {f"{path}.": f"the module {path}, which text does not reach" for path in spec.towers}
        self.names = TensorNames(skipped=towers, has_megatron_names=False)
        self.projections = {
            name: self._describe(name, projection, check) for name, projection in model.projections().items()
        }
        groups = {info.group for info in self.projections.values()}  # Mamba has no MLP
        self.names = replace(self.names, default_groups=tuple(filter(groups.__contains__, self.names.default_groups)))
        owners = {name: info.block if info.is_stacked else name for name, info in self.projections.items()}
        self._transposed = {
            name for name, owner in owners.items() if getattr(model.model.get_submodule(owner), "is_transposed", False)
        }
        self.has_conv1d = any(not self.projections[name].is_stacked for name in self._transposed)
        self.copyable = {}
        for name, module in model.adaptable_modules().items():
            if name not in self._transposed and (
                name == self.head_name or model.model.get_submodule(owners.get(name, name)) in check.called
            ):
                self.copyable |= copyable_parameters(name, module)
        if table := self.copyable.get(f"{self.embedding_name}.weight"):
            embedding = ProjectionInfo(self.embedding_name, table[::-1], kind="embedding")
            self.projections = {embedding.name: embedding, **self.projections}
        self.bare_matrices = tuple(
            name
            for module, name in paths.items()
            if LAYER_INDEX.search(name)
            and not isinstance(module, Projection)
            and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        )
        self._conversions = conversions
        # These are known once there is a checkpoint.
        self._stored: dict[str, CheckpointTensors] = {}
        self._targets: dict[str, str] = {}
        self._first_unused = ""

    def for_checkpoint(self, shapes: Mapping[str, Sequence[int]]) -> Self:
        bound, targets = copy(self), self._conversions.targets(list(shapes))
        bound._targets = {tensor: weight for tensor, (weight, _) in targets.items()}
        bound._first_unused = next((tensor for tensor in shapes if tensor not in targets), "")
        loaded = {tensor: target for tensor, target in targets.items() if not bound.skipped_part(tensor, 0)}
        bound._stored = self._conversions.describe(loaded, shapes)
        return bound

    def skipped_part(self, tensor: str, num_layers: int) -> str | None:
        if not (weight := self._targets.get(tensor)):
            return f"what transformers does not load either, such as {self._first_unused}"
        return next((part for prefix, part in self.names.skipped.items() if weight.startswith(prefix)), None)

    def checkpoint_tensors(self, name: str, is_bare: bool) -> list[CheckpointTensors]:
        weight = name if is_bare else f"{name}.weight"
        stored = self._stored.get(weight, CheckpointTensors((weight,)))
        return [stored._replace(is_transposed=stored.is_transposed != (name in self._transposed))]

    def checkpoint_names(self, targets: Sequence[LoraTarget]) -> Iterator[str]:
        raise UserError(
            f"{self.model_type} runs through transformers, and only its hf names are known before it loads."
        )

    def _describe(self, name: str, projection: Projection, check: ModelCheck) -> ProjectionInfo:
        info = ProjectionInfo(name, projection.shard.region.shape, parts=projection.parts)
        if name.startswith(tuple(self.names.skipped)):
            return ProjectionInfo(name, (), kind="tower")
        if name == self.head_name:
            return info._replace(group="unembed")
        if not is_layer_projection(name):
            return info._replace(kind="auxiliary")
        if f"{name}.weight" in self._tied:  # like an auxiliary, it is never quantized
            info = info._replace(kind="auxiliary")
        if projection not in check.called or (self.model_type in _MAMBA_TYPES and info.leaf == "out_proj"):
            return info
        return info._replace(group=_group(name, check.model.model))


def _group(name: str, model: nn.Module) -> TargetGroup:
    """By the class of the nearest block around the projection that says what it is."""
    in_layer = LAYER_INDEX.split(name, maxsplit=1)[1]
    layer = model.get_submodule(name.removesuffix(f".{in_layer}"))
    path = in_layer.split(".")[:-1]
    for block in [layer.get_submodule(".".join(path[:depth])) for depth in range(len(path), 0, -1)] or [layer]:
        if _MLP_CLASSES.search(type(block).__name__):
            return "mlp"
        if _MIXER_CLASSES.search(type(block).__name__):
            return "attn"
    return "mlp"
