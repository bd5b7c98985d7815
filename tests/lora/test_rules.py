"""The rules of selection and of Megatron's and Tinker's names, from configs of released sizes."""

import json
import math
import re

import pytest
from harness import kimi_k3
from transformers import AutoConfig

from graftwork import load_settings
from graftwork.lora.spec import resolve_lora_specs
from graftwork.models.family_schema import FamilySchema

QKVO = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
DENSE = "mlp.gate_proj mlp.up_proj mlp.down_proj"
PACKED = "mlp.experts.gate_up_proj mlp.experts.down_proj"
K3_DEFAULT = f"self_attn.q_a_proj self_attn.kv_a_proj_with_mqa self_attn.o_proj {DENSE} " + " ".join(
    f"block_sparse_moe.experts.N.w{index} block_sparse_moe.shared_experts.{leaf}_proj"
    for index, leaf in enumerate(("gate", "up", "down"), 1)
)


@pytest.fixture
def targets(command, tmp_path):
    """Runs the command on a family's config. Names come back without their layer and with N for an expert's index."""

    def run(family, selection, exclude=None, names="hf", expect=0):
        if family == "kimi_k3":
            (tmp_path / "config.json").write_text(json.dumps(kimi_k3.config(**kimi_k3.RELEASED | {"num_experts": 16})))
        else:
            AutoConfig.for_model(family).save_pretrained(tmp_path)
        keys = {"model": tmp_path, "lora.targets": selection, "lora.exclude": exclude}
        outcome = command(f"targets --names {names}", keys, expect=expect)
        outcome.kinds = {
            re.sub(r"\.\d+\.", ".N.", re.sub(r".*layers\.\d+\.", "", name)) for name in outcome.out.split()
        }
        return outcome

    return run


@pytest.mark.parametrize(
    ("family", "selection", "exclude", "expected"),
    [
        ("qwen3_moe", None, None, f"{QKVO} {PACKED}"),
        ("qwen3_moe", "all-linear", None, f"{QKVO} {PACKED}"),
        ("inkling_text", None, "mlp", f"{QKVO} self_attn.r_proj lm_head"),
        ("llama", " attn , lm_head,attn", None, f"{QKVO} lm_head"),
        ("glm4_moe", "down_proj", None, "mlp.down_proj mlp.experts.down_proj mlp.shared_experts.down_proj"),
        ("glm4_moe", "*.experts.down_proj", None, "mlp.experts.down_proj"),
        ("qwen3_moe", "gate_proj,up_proj", None, "mlp.experts.gate_up_proj"),
        ("qwen3_moe", "up_proj", None, "mlp.experts.up_proj"),
        (
            "qwen3_moe",
            "linear_qkv,linear_proj,linear_fc1,output_layer",
            None,
            f"{QKVO} mlp.experts.gate_up_proj lm_head",
        ),
        ("qwen3_moe", "mlp", "linear_fc1", "mlp.experts.down_proj"),
        ("glm4_moe", "mlp", "gate_proj,up_proj,down_proj", "mlp.experts.gate_up_proj"),
        ("glm_moe_dsa", "wq_b,gate", None, "self_attn.indexer.wq_b mlp.gate"),
        ("glm_moe_dsa", "*.self_attn.*", "*_a_*,*_b_*", "self_attn.o_proj"),
        ("kimi_k25", "q_proj", None, "attn.q_proj"),
        ("kimi_k3", None, None, K3_DEFAULT),
        ("kimi_k3", "attn,mlp", None, K3_DEFAULT),
        ("kimi_k3", "*.experts.*", "w2,w3", "block_sparse_moe.experts.N.w1"),
        ("kimi_k3", "*.experts.*.w2,*.experts.w3", None, "block_sparse_moe.experts.N.w2 block_sparse_moe.experts.N.w3"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_targets_and_exclusions_select_these_projections(targets, family, selection, exclude, expected):
    assert targets(family, selection, exclude).kinds == set(expected.split())


@pytest.mark.parametrize(
    ("family", "selection", "exclude", "names", "warning"),
    [
        ("qwen3_moe", "gate_proj,up_proj", None, "hf", "select the packed"),
        ("glm4_moe", "mlp", "gate_proj,up_proj", "hf", "gate_up_proj and others like it stay trained"),
        ("kimi_k25", "q_proj", None, "hf", "in a tower"),
        ("llama", "attn", "model.layers.0.self_attn.o_proj", "megatron", "differs between layers"),
        ("kimi_k3", None, None, "megatron", "shared_outer"),
    ],
)
def test_a_surprising_selection_gets_a_warning(targets, family, selection, exclude, names, warning):
    assert warning in targets(family, selection, exclude, names).err


def test_an_exclusion_reaches_one_layer_and_the_order_is_the_models(targets):
    one, everything = "model.layers.0.self_attn.o_proj", targets("qwen3_moe", "lm_head,attn").out.split()
    assert targets("qwen3_moe", "attn,lm_head", one).out.split() == [name for name in everything if name != one]


@pytest.mark.parametrize(
    ("family", "selection", "standard", "canonical"),
    [
        ("llama", "attn", "sa.linear_qkv sa.linear_proj", "sa.linear_q sa.linear_k sa.linear_v sa.linear_proj"),
        ("llama", "q_proj,v_proj", "!k_proj", "sa.linear_q sa.linear_v"),
        ("llama", "mlp", "mlp.linear_fc1 mlp.linear_fc2", "mlp.linear_fc1_gate mlp.linear_fc1_up mlp.linear_fc2"),
        ("llama", "up_proj", "!gate_proj", "mlp.linear_fc1_up"),
        ("llama", "o_proj,lm_head", "sa.linear_proj output_layer", None),
        (
            "deepseek_v3",
            "q_?_proj,kv_*",
            "sa.linear_q_down_proj sa.linear_q_up_proj sa.linear_kv_down_proj sa.linear_kv_up_proj",
            None,
        ),
        ("deepseek_v3", "*.shared_experts.gate_proj", "!up_proj", "mlp.shared_experts.linear_fc1_gate"),
        (
            "qwen3_next",
            "*.shared_expert.*",
            "mlp.shared_experts.linear_fc1 mlp.shared_experts.linear_fc2",
            "mlp.shared_experts.linear_fc1_gate mlp.shared_experts.linear_fc1_up mlp.shared_experts.linear_fc2",
        ),
        (
            "qwen3_moe",
            "gate_up_proj",
            "mlp.experts.linear_fc1",
            "mlp.experts.linear_fc1_gate mlp.experts.linear_fc1_up",
        ),
        ("qwen3_moe", "gate_proj", "!experts.up_proj", None),
        ("qwen3_next", "in_proj_*,out_proj", "sa.in_proj sa.out_proj", None),
        ("qwen3_next", "in_proj_qkvz", "!in_proj_ba", None),
        ("qwen3_5", "in_proj_qkv,in_proj_z", "!in_proj_a", None),
        ("qwen3_5", "in_proj_*,lm_head", "sa.in_proj language_model.output_layer", None),
        ("inkling_text", "[qkvr]_proj", "sa.linear_qkv", "!no canonical"),
        ("inkling_text", "[qkv]_proj", "!r_proj", "!no canonical"),
        ("granitemoe", "attn", "!No Megatron names", None),
        ("kimi_linear", "attn", "!No Megatron names", None),
        ("qwen3_moe", "gate", "!no ", None),
        ("kimi_k3", "attn", "!exactly the default", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_targets_are_translated_to_megatron_names(targets, family, selection, standard, canonical):
    """An expected value that starts with ! is part of an error message."""
    for names, expected in (("megatron", standard), ("megatron-canonical", canonical or standard)):
        if expected.startswith("!"):
            assert expected[1:] in targets(family, selection, names=names, expect=2).err
        else:
            assert targets(family, selection, names=names).kinds == set(
                expected.replace("sa.", "self_attention.").split()
            )


def test_kimi_k3_and_a_plain_mla_query_have_megatron_names(targets, command, tmp_path):
    names = targets("kimi_k3", None, "w2", "megatron").out.split()
    assert "language_model.decoder.layers.3.self_attention.q_a_proj" in names
    assert "language_model.decoder.layers.3.mlp.experts.linear_fc2" not in names
    AutoConfig.for_model("deepseek_v3", q_lora_rank=None).save_pretrained(tmp_path)
    printed = command("targets --names megatron", {"model": tmp_path, "lora.targets": "q_proj"}).out
    assert printed.startswith("decoder.layers.0.self_attention.linear_q_proj\n")


@pytest.mark.parametrize(("selection", "flags"), [(None, "true true true"), ("unembed,attn", "true false true")])
def test_targets_are_translated_to_tinkers_flags(targets, selection, flags):
    expected = [f"train_{group}={flag}" for group, flag in zip(("attn", "mlp", "unembed"), flags.split(), strict=True)]
    assert targets("qwen3", selection, names="tinker").out.split() == expected


@pytest.mark.parametrize(
    ("selection", "exclude", "names", "named"),
    [
        ("all-linear,attn", None, "hf", "must be the only entry"),
        ("attn,", None, "hf", "empty entry"),
        ("Q_proj", None, "hf", "Did you mean q_proj"),
        ("experts.down_proj", None, "hf", "write *.experts.down_proj"),
        ("*.experts.3.down_proj", None, "hf", "all together"),
        ("attn", "attn", "hf", "nothing to train"),
        ("attn,o_proj", "model.layers.0.self_attn.o_proj", "hf", "both named"),
        ("all-linear", None, "tinker", "not all-linear"),
        ("mlp,q_proj", None, "tinker", "not q_proj"),
        ("attn,mlp", "mlp", "tinker", "lora.exclude"),
    ],
)
def test_a_bad_selection_is_refused(targets, selection, exclude, names, named):
    assert named in targets("qwen3_moe", selection, exclude, names, expect=2).err


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt9"}, "'gpt9' is not supported"),
        ({"model_type": "gpt_oss", "vocab_size": 8, "num_hidden_layers": 2}, "hidden_size is missing"),
        (
            {"model_type": "gpt_oss", "num_hidden_layers": 10**9}
            | dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 8),
            "num_hidden_layers.*1024",
        ),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(command, tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert re.search(named, command("targets", {"model": tmp_path}, expect=2).err)


def test_kimi_k3_has_the_published_number_of_trainable_parameters(tmp_path):
    """NeMo Automodel's recipe, without the adapters that get no gradient there."""
    schema = FamilySchema(kimi_k3.config(**kimi_k3.RELEASED), tmp_path)
    specs = resolve_lora_specs(
        schema, load_settings(model="m", lora={"targets": "*", "rank": 32, "moe_rank_scaling": True}).lora
    )
    shapes = (
        schema.projections[target.projection].lora_shapes(target.part, spec.rank) for target, spec in specs.items()
    )
    assert sum(math.prod(a) + math.prod(b) for a, b in shapes) == 3_242_892_288
