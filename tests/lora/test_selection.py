"""Which parameters an engine trains for given `lora.*` settings."""

import pytest
import torch
from harness.engines import make_engine
from harness.oracles import load_oracle
from harness.rows import random_examples

from graftwork import UserError

MIXED = {"mlp_only_layers": [0]}
ATTENTION = {f"{layer}.self_attn.{leaf}_proj" for layer in (0, 1) for leaf in "qkvo"}
DENSE = {f"0.mlp.{leaf}_proj" for leaf in ("gate", "up", "down")}
ROUTED = {"1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"}


def ranks(folder, **lora):
    parameters = make_engine(folder, lora=lora).trainable_parameters()
    return {
        name.removeprefix("model.layers.").removesuffix(".lora_A"): parameter.shape[-2]
        for name, parameter in parameters.items()
        if name.endswith("lora_A")
    }


@pytest.mark.parametrize(
    ("lora", "expected"),
    [
        ({}, ATTENTION | DENSE | ROUTED),
        ({"targets": "*"}, ATTENTION | DENSE | ROUTED | {"lm_head"}),
        ({"targets": "mlp"}, DENSE | ROUTED),
        ({"targets": " attn, lm_head,attn"}, ATTENTION | {"lm_head"}),
        ({"targets": ["unembed", "down_proj"]}, {"lm_head", "0.mlp.down_proj", "1.mlp.experts.down_proj"}),
        ({"targets": "gate_proj,up_proj"}, {"0.mlp.gate_proj", "0.mlp.up_proj", "1.mlp.experts.gate_up_proj"}),
        ({"targets": "gate_proj"}, {"0.mlp.gate_proj", "1.mlp.experts.gate_proj"}),
        (
            {"targets": "*.experts.*", "experts": "separate"},
            {f"1.mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
        ),
        ({"targets": "attn", "exclude": "model.layers.0.self_attn.o_proj"}, ATTENTION - {"0.self_attn.o_proj"}),
        ({"exclude": "*.experts.*"}, ATTENTION | DENSE),
    ],
)
def test_the_engine_trains_the_selected_projections(model, lora, expected):
    assert ranks(model("qwen3_moe", **MIXED), **lora).keys() == expected


def test_excluding_both_halves_of_a_packed_weight_is_pointed_out(model, caplog):
    assert "1.mlp.experts.gate_up_proj" in ranks(model("qwen3_moe", **MIXED), exclude="gate_proj,up_proj")
    assert "gate_up_proj and others like it stay trained" in caplog.text


def test_ranks_follow_patterns_and_are_scaled_by_top_k(model, caplog):
    pattern = {"*.experts.down_proj": 7, "down_proj": 1}
    found = ranks(model("qwen3_moe", **MIXED), targets="mlp", rank=5, moe_rank_scaling=True, rank_pattern=pattern)
    assert list(found.values()) == [5, 5, 1, 2, 7]
    assert "does not divide" in caplog.text


def test_a_pattern_on_gate_and_up_reaches_fused_experts(model):
    found = ranks(model("qwen3_moe", **MIXED), targets="mlp", rank_pattern={"gate_proj": 3, "up_proj": 3})
    assert list(found.values()) == [3, 3, 16, 3, 16]


def test_mlp_trains_dense_and_routed_weights_but_no_router(model, tmp_path):
    folder = model("qwen3_moe", **MIXED)
    engine = make_engine(folder, lora={"targets": "mlp"})
    engine.forward_backward(random_examples())
    engine.optim_step()
    engine.export(tmp_path / "out")
    base, merged = (
        load_oracle(folder).state_dict(),
        load_oracle(folder, tmp_path / "out").merge_and_unload().state_dict(),
    )
    changed = {name for name in base if not torch.equal(base[name], merged[name])}
    assert {name.removeprefix("model.layers.").removesuffix(".weight") for name in changed} == DENSE | ROUTED


@pytest.mark.parametrize(
    ("family", "lora", "named"),
    [
        ("qwen3_moe", {"targets": "attn,qproj"}, "qproj matches no.*Did you mean q_proj"),
        ("qwen3_moe", {"targets": "experts.down_proj"}, r"write \*.experts.down_proj"),
        ("qwen3_moe", {"targets": "input_layernorm"}, "input_layernorm matches no"),
        ("qwen3_moe", {"export": "shared_outer"}, "lora.experts=shared_outer"),
        ("qwen3_moe", {"export": "inkling"}, "Inkling's own"),
        ("qwen3_moe", {"targets": "all-linear,lm_head"}, "must be the only entry"),
        ("qwen3_moe", {"targets": "attn,,mlp"}, "empty entry"),
        ("qwen3_moe", {"targets": "attn", "exclude": "attn"}, "nothing to train"),
        ("qwen3_moe", {"targets": "attn", "exclude": "lm_head"}, "lora.exclude: lm_head matches no target"),
        ("qwen3_moe", {"targets": "q_proj,k_proj", "exclude": "q_proj"}, "both named"),
        ("qwen3_moe", {"rank_pattern": {"w1": 2}}, "lora.rank_pattern: w1"),
        ("qwen3_moe", {"rank": 1, "moe_rank_scaling": True}, "rank 0"),
        ("qwen3_moe", {"rank_pattern": {"up_proj": 2}}, "lora.experts=separate"),
        ("llama", {"moe_rank_scaling": True}, "lora.moe_rank_scaling is for routed experts"),
    ],
    ids=str,
)
def test_mistakes_are_named(model, family, lora, named):
    with pytest.raises(UserError, match=named):
        ranks(model(family), **lora)
