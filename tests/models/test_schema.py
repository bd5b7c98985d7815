"""Each family's names and shapes, against transformers' own models and the files that it saves."""

import json
import re

import pytest
import torch
from harness.models import auto_class
from harness.sizes import MULTIMODAL, SIZES
from safetensors.torch import load_file
from transformers import AutoConfig

from graftwork.config.settings import Settings
from graftwork.models.family_schema import FamilySchema
from graftwork.models.source import ModelSource

# Of the 2-D and 3-D parameters, those that are not the weight of a matmul.
NOT_MATMULS = re.compile(r"embed(?!_vision|ding_projection|der\.input)|pos_emb|conv1d|_bias$|rel_logits_proj")
# Of Gemma 3's tower, a bare parameter, and a pooling head that released checkpoints do not have.
NOT_LISTED = re.compile(r"mm_input_projection_weight|vision_tower\.head")
NEVER_IN_A_GROUP = re.compile(
    r"\.(gate|router|router.proj|shared_expert_gate)$|indexer|visual|vision|_projector|hyper_connection"
)


def strip_prefixes(name):
    return re.sub(r"^((model|language_model|llm)\.)*", "", name)


@pytest.mark.parametrize("size", ["released", "tiny"])
@pytest.mark.parametrize("family", [*SIZES, *MULTIMODAL])
def test_names_and_shapes_are_those_of_transformers(model, tmp_path, family, size):
    if size == "tiny":
        folder = model(family, "names")
    else:
        AutoConfig.for_model(family).save_pretrained(folder := tmp_path)
    with torch.device("meta"):
        reference = auto_class(family).from_config(AutoConfig.from_pretrained(folder))
    shapes = {
        name.removesuffix(".weight"): tuple(parameter.shape)
        for name, parameter in reference.named_parameters(remove_duplicate=False)
    }
    shapes = {name: shape for name, shape in shapes.items() if len(shape) in (2, 3) and not NOT_MATMULS.search(name)}
    shapes = {name: shape for name, shape in shapes.items() if not NOT_LISTED.search(name)}
    schema = ModelSource.open(Settings(model=str(folder))).schema
    projections, parameters = dict(schema.projections), dict(reference.named_parameters(remove_duplicate=False))
    embedding = reference.get_input_embeddings()
    if not any(embedding.children()):  # Inkling's has a norm, and takes no adapter
        assert projections.pop(schema.embedding_name).shape == embedding.weight.shape[::-1]
    assert schema.copyable == {name: parameters[name].shape for name in schema.copyable}
    assert projections.keys() == shapes.keys()
    for name, info in projections.items():
        stored = (*info.shape[:-2], *info.shape[:-3:-1]) if family == "gpt_oss" and info.is_stacked else info.shape
        assert stored == shapes[name] or info.kind == "tower", name
        assert (info.group is None) == bool(NEVER_IN_A_GROUP.search(name)), name


@pytest.mark.parametrize("family", [*SIZES, *MULTIMODAL])
def test_checkpoint_names_are_those_that_transformers_saves(command, model, family):
    folder = model(family, "names", save={"max_shard_size": "20KB"})
    saved = {name.removesuffix(".weight") for path in folder.glob("*.safetensors") for name in load_file(path)}
    names = set(command("targets --names checkpoint", {"model": folder, "lora.targets": "*"}).out.split())
    assert names <= saved or (
        family.endswith("_text") and set(map(strip_prefixes, names)) <= set(map(strip_prefixes, saved))
    )
    assert len(names) > 8


def test_a_model_that_cannot_be_trained_still_has_names(model, tmp_path):
    config = json.loads((model("qwen3") / "config.json").read_text())
    refused = {
        "quantization_config": {"quant_method": "awq"},
        "rope_scaling": {"type": "longrope"},
        "hidden_act": "mish",
    }
    assert FamilySchema(config | refused, tmp_path).projections == FamilySchema(config, tmp_path).projections
