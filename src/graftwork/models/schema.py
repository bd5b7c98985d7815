"""The names and shapes of a model's projections and of their checkpoint tensors, from config.json alone."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.layers.adaptable import AdaptableModule
from graftwork.lora.projections import ProjectionInfo, Shape, split_layer_index, strip_prefixes
from graftwork.lora.weights import WHOLE, LoraTarget
from graftwork.models.quantization import QuantizationConfig
from graftwork.models.tensor_names import HF_EXPERT_NAMES, MTP, CheckpointTensors, TensorNames


def copyable_parameters(name: str, module: AdaptableModule) -> dict[str, Shape]:
    """The parameters of a module, with their shapes, if an adapter can train it in full.

    Experts cannot be, nor a router with further tensors. Sampling absorbs `kv_b_proj`, and indexers get no gradient.
    """
    shapes = {f"{name}.{key}": module.base_shard(key).region.shape for key in module.base_parameter_names}
    is_plain = {*module.base_parameter_names} <= {"weight", "bias"} and max(map(len, shapes.values())) <= 2
    return shapes if is_plain and not name.endswith(".kv_b_proj") and ".indexer." not in name else {}


class ModelSchema:
    """Implements `AdaptableModel`. Each backend has a subclass, which finds the attributes."""

    config: Mapping[str, Any]
    path: Path  # of config.json
    model_type: str
    names: TensorNames
    projections: dict[str, ProjectionInfo]
    copyable: dict[str, Shape]
    is_multimodal: bool
    layer_prefix: str  # of the names of the text model's layers, up to their index
    embedding_name: str
    head_name: str
    is_tied: bool
    vocab_size: int  # without any padding of the head
    top_k: int
    num_mtp_layers = 0
    added_rows = 0  # of the embedding and the head, beyond those that the checkpoint has
    has_conv1d = False  # whether its projections are GPT-2's, whose weights are [in, out]
    bare_matrices: tuple[str, ...] = ()  # modules with weights that PEFT can adapt and that are not projections
    rounds_embeddings = True  # whether `quantize` puts the embedding and the head in bf16

    def for_checkpoint(self, shapes: Mapping[str, Sequence[int]]) -> "ModelSchema":
        """The schema of the checkpoint that has tensors of these names and shapes, for a backend that goes by them."""
        return self

    @property
    def table_names(self) -> tuple[str, str]:
        """The two modules that have a row for each token."""
        return self.embedding_name, self.head_name

    def as_stored(self, weight: ProjectionInfo) -> ProjectionInfo:
        """The embedding or the head without the rows of added tokens, and any other projection as it is."""
        if not self.added_rows or weight.name not in self.table_names:
            return weight
        size, (outputs, inputs) = self.vocab_size - self.added_rows, weight.shape
        return weight._replace(shape=(outputs, size) if weight.kind == "embedding" else (size, inputs))

    @property
    def quantization_config(self) -> Any:
        text = self.config["text_config"] if self.is_multimodal else {}
        return self.config.get("quantization_config") or text.get("quantization_config")

    @cached_property
    def quantization(self) -> QuantizationConfig | None:
        """The parsed `quantization_config`, or None if there is none or its kind is not supported."""
        try:
            return TypeAdapter(QuantizationConfig).validate_python(self.quantization_config)
        except ValidationError:
            return None

    def skipped_part(self, tensor: str, num_layers: int) -> str | None:
        """Say what a checkpoint's tensor belongs to, if it is not part of the text model and so is not loaded."""
        for prefix, part in self.names.skipped.items():
            if tensor.startswith(prefix):
                return part
        mtp_layers = range(num_layers, num_layers + self.num_mtp_layers)
        return MTP if split_layer_index(tensor)[0] in mtp_layers else None

    def expert_name(self, target: LoraTarget) -> str:
        leaf = target.name.rpartition(".")[2]
        return dict(zip(HF_EXPERT_NAMES, self.names.expert_names, strict=True)).get(leaf, leaf)

    def checkpoint_tensors(self, name: str, is_bare: bool) -> list[CheckpointTensors]:
        """List the ways in which a checkpoint may store a weight, from the usual one to the decoder's own name.

        With `is_bare`, as for a stack of experts, the decoder's name has no `.weight` after it.
        """
        own = CheckpointTensors((name if is_bare else f"{name}.weight",))
        special = [
            stored._replace(tensors=tuple(name.removesuffix(suffix) + tensor for tensor in stored.tensors))
            for suffix, stored in self.names.stored.items()
            if name.endswith(f".{suffix}")
        ]
        options = [stored.renamed(self.names.to_checkpoint_name) for stored in special or [own]]
        if resaved := self.names.resaved:
            options.append(options[0].renamed(lambda tensor: tensor.replace(*resaved)))
        return options if options[0].tensors == own.tensors else [*options, own]

    def checkpoint_names(self, targets: Sequence[LoraTarget]) -> Iterator[str]:
        """Where a family's checkpoints differ, as Qwen3.5's do, the model's index file decides if there is one."""
        index = self.path.with_name("model.safetensors.index.json")
        listed = {strip_prefixes(name) for name in read_json(index).get("weight_map", ())} if index.exists() else set()
        for target in targets:
            projection = self.projections[target.projection]
            if projection.kind == "tower":
                raise UserError(f"{target.name} is in a tower, whose checkpoint names are not known. Leave it out.")
            options = [stored.tensors for stored in self.checkpoint_tensors(projection.name, projection.is_stacked)]
            in_index = (names for names in options if strip_prefixes(names[0].format(expert=0)) in listed)
            tensors = next(in_index, options[0])
            if target.part != WHOLE and len(tensors) > 1:
                tensors = (tensors[projection.parts.index(target.part)],)
            for expert in range(projection.shape[0] if "{expert}" in tensors[0] else 1):
                yield from (name.format(expert=expert).removesuffix(".weight") for name in tensors)
