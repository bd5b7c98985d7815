"""Writes a LoRA adapter in GGUF, for llama.cpp's `--lora`.

Each pair must follow its weight as llama.cpp's converter stores that in the base's GGUF: under its name there, and with
its rows in that order. `make test-llama-cpp` checks every family of this file against a real llama.cpp.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork.checkpoint.lora_transforms import expand_shared, group_by_weight, split_parts
from graftwork.errors import UserError
from graftwork.hub import public_name
from graftwork.lora.projections import ProjectionInfo, split_layer_index
from graftwork.lora.weights import WHOLE, AdapterWeights, LoraTarget, LoraWeights
from graftwork.models.schema import ModelSchema

GGUF_FILE = "adapter.gguf"

# The text model's `model_type` -> llama.cpp's architecture. Qwen3.5 is left out, because versions of the converter
# differ in which projections of its linear attention they join.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "ministral3": "mistral3",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    **dict.fromkeys(("olmo2", "olmo3"), "olmo2"),
    "olmoe": "olmoe",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
}
# In these, RoPE turns neighbouring channels together. In transformers it pairs the two halves of a head.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
_MERGE = "Merge the adapter with `graftwork adapter merge`, and convert that model to GGUF"


def llama_cpp_failures(schema: ModelSchema, targets: Iterable[LoraTarget]) -> Iterator[str]:
    """Yields what llama.cpp fails on, whoever writes the file."""
    for weight in (schema.projections[target.projection] for target in targets):
        if weight.name == schema.head_name and schema.is_tied:
            yield "llama.cpp fails to load an adapter on a tied head, since the base's GGUF has no output.weight"
        if schema.model_type == "glm4_moe" and weight.leaf in ("o_proj", "down_proj") and not weight.is_stacked:
            yield "on glm4_moe, llama.cpp b9222 aborts if o_proj, or down_proj outside the routed experts, is adapted"


def gguf_problems(schema: ModelSchema, targets: Collection[LoraTarget]) -> Iterator[str]:
    """Yields what llama.cpp would load wrongly, or not at all. Merging is the way around each."""
    yield from llama_cpp_failures(schema, targets)
    if not (architecture := _architecture(schema)):
        yield f"graftwork does not know how llama.cpp stores the weights of {schema.model_type}"
        return
    names = _TensorNames(schema, architecture)
    for target in targets:
        if target.projection == schema.embedding_name:
            yield "graftwork does not write LoRA on the embedding in GGUF"
        elif not all(names.of(part) for part in _stored_parts(schema.projections[target.projection])):
            yield f"llama.cpp has no tensor for {target.name}"


def check_gguf(schema: ModelSchema, targets: Collection[LoraTarget]) -> None:
    if problem := next(gguf_problems(schema, targets), None):
        raise UserError(f"lora.export=gguf cannot hold this adapter: {problem}. {_MERGE}.")


@torch.no_grad()
def write_gguf(folder: Path, schema: ModelSchema, adapter: AdapterWeights, base_model: str) -> None:
    import gguf

    check_gguf(schema, adapter)
    architecture, base = _architecture(schema), public_name(base_model)
    assert architecture
    writer, names = gguf.GGUFWriter(folder / GGUF_FILE, architecture), _TensorNames(schema, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # The file has one alpha for all ranks. At 0, llama.cpp scales nothing, so each pair's scale goes into its B.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, base.name)
    for target, lora in _stored_pairs(schema, adapter):
        a, b, leaf = lora.a, lora.b * lora.scale, schema.projections[target.projection].leaf
        if architecture in _INTERLEAVED_ROPE and leaf in ("q_proj", "k_proj"):
            b = _interleave_rope(_text_config(schema), leaf, b)
        writer.add_tensor(f"{names.of(target)}.weight.lora_a", a.float().contiguous().numpy())
        writer.add_tensor(f"{names.of(target)}.weight.lora_b", b.float().contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


class _TensorNames:
    """The `gguf` library's own map, from the names in transformers to those in llama.cpp."""

    def __init__(self, schema: ModelSchema, architecture: str) -> None:
        import gguf

        (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._map = gguf.get_tensor_name_map(member, _text_config(schema)["num_hidden_layers"])
        self._schema = schema

    def of(self, target: LoraTarget) -> str | None:
        if target.projection == self._schema.head_name:
            return self._map.get_name("lm_head")
        if not target.name.startswith(self._schema.layer_prefix):
            return None
        layer, rest = split_layer_index(target.name)
        # The map knows Granite's stacks only by the checkpoint's names, which pack gate and up.
        return self._map.get_name(f"model.layers.{layer}.{rest.replace('block_sparse_moe.', 'mlp.')}")


def _text_config(schema: ModelSchema) -> Mapping[str, Any]:
    return schema.config["text_config"] if schema.is_multimodal else schema.config


def _architecture(schema: ModelSchema) -> str | None:
    """Another kind of multimodal model may have a known text model, and yet its own conversion."""
    if schema.model_type == "mistral3":
        return "mistral3" if _text_config(schema).get("model_type") == "ministral3" else None
    return ARCHITECTURES.get(f"{schema.model_type}_text" if schema.is_multimodal else schema.model_type)


def _stored_parts(weight: ProjectionInfo) -> list[LoraTarget]:
    """llama.cpp keeps the experts' gate and up apart, and a dense packed weight, such as Phi's, whole."""
    return weight.part_targets if weight.is_stacked else [LoraTarget(weight.name)]


def _stored_pairs(schema: ModelSchema, adapter: AdapterWeights) -> Iterator[tuple[LoraTarget, LoraWeights]]:
    for name, parts in group_by_weight(adapter).items():
        weight = schema.projections[name]
        for part, lora in (split_parts(weight, parts) if weight.is_stacked else {WHOLE: parts[WHOLE]}).items():
            yield LoraTarget(name, part), expand_shared(weight, lora)


def _interleave_rope(config: Mapping[str, Any], leaf: str, b: Tensor) -> Tensor:
    """Reorders the rows of B [out, r] within each head, as the converter does those of q_proj and k_proj."""
    heads = (leaf == "k_proj" and config.get("num_key_value_heads")) or config["num_attention_heads"]
    return b.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
