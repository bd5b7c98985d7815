"""Adapters as NeMo Automodel, Unsloth, verl and the trainers that are built on PEFT save them."""

import json

import pytest
import torch
from harness import kimi_k3
from harness.adapter_files import write
from harness.engines import make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.oracles import assert_same_scores, load_oracle, save_peft_adapter
from harness.rows import random_examples
from harness.sizes import EXPERTS

from graftwork import Example, UserError

WEIGHTS, CONFIG, AUTOMODEL = "adapter_model.safetensors", "adapter_config.json", "automodel_peft_config.json"
RANK, ALPHA = 7, 5  # top-k does not divide the rank


def write_automodel_adapter(folder, base, layout, **settings):
    """Returns the base with the adapter merged by hand. Automodel's experts compute `x @ a @ b * alpha / rank`."""
    reference, generator, pairs = load_oracle(base), torch.Generator().manual_seed(0), {}
    config, own_tensors = reference.config.get_text_config(), {}
    rank = RANK // config.num_experts_per_tok
    for name, weight in reference.state_dict().items():
        block, _, leaf = name.rpartition(".")
        if name.endswith(("v_proj.weight", "shared_experts.down_proj.weight")):
            a, b = (torch.randn(size, RANK, generator=generator) / 5 for size in weight.shape[::-1])
            pairs[block] = a.T, b
            weight += ALPHA / RANK * b @ a.T
        elif leaf in ("gate_up_proj", "down_proj"):
            weight = weight.mT if config.model_type == "gpt_oss" else weight
            a = torch.randn(len(weight), weight.shape[2], rank, generator=generator) / 5
            b = torch.randn(len(weight), rank, weight.shape[1], generator=generator) / 5
            weight += ALPHA / rank * (a @ b).mT
            wrapper = f"{block}.base_layer" if leaf == "gate_up_proj" else block
            if layout == "own":
                own = f"base_model.model.{block}.lora_{'down' if leaf == 'down_proj' else 'gate_and_up'}"
                own_tensors |= {f"{own}_A": a, f"{own}_B": b}
            elif layout == "peft-0.18":
                pairs[wrapper] = b.flatten(0, 1), a.permute(1, 2, 0).flatten(1)
            elif layout == "peft-0.19.1":
                pairs[wrapper] = a.mT.flatten(0, 1), b.permute(2, 1, 0).flatten(1)
            else:
                parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
                for part, columns in zip(parts, b.chunk(len(parts), dim=2), strict=True):
                    pairs |= {f"{block}.{e}.{part}": (a[e].T, columns[e].T) for e in range(len(weight))}
    config = {"r": RANK, "lora_alpha": ALPHA, "use_dora": False, "bias": "none", "target_modules": sorted(pairs)}
    if layout.startswith("peft"):
        config["target_modules"] = sorted(name for name in pairs if ".experts" not in name)
        config["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        settings["paramwrapper_layout"] = layout
    edit_tensors(write(folder, pairs, config) / WEIGHTS, lambda tensors: tensors | own_tensors)
    (folder / AUTOMODEL).write_text(json.dumps({"moe_rank_scaling": True, "lora_dtype": None} | settings))
    return reference


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", "per_expert"),
        ("gpt_oss", "own"),
        ("qwen3_5_moe", "own"),
        ("qwen3_moe", "peft-0.18"),
        ("qwen3_moe", "peft-0.19.1"),
    ],
)
def test_automodels_experts_have_its_rank_scale_and_orientation(command, model, tmp_path, family, layout):
    folder, adapter = model(family), tmp_path / "adapter"
    reference = write_automodel_adapter(adapter, folder, layout)
    assert_same_scores(make_engine(folder, adapter=adapter), reference, atol=2e-4)
    keys = {"model": folder, "adapter": adapter}
    readers = json.loads(command("adapter inspect --json", keys).out)["readers"]
    assert not any(verdict["loads"] for verdict in readers.values())
    command("adapter convert", keys, {"output": tmp_path / "converted"})
    assert_same_scores(make_engine(folder, adapter=adapter), load_oracle(folder, tmp_path / "converted"), atol=2e-4)
    if layout.startswith("peft"):
        edit_json(adapter / AUTOMODEL, paramwrapper_layout=({"peft-0.18", "peft-0.19.1"} - {layout}).pop())
        with pytest.raises(UserError, match="contradict paramwrapper_layout"):
            make_engine(folder, adapter=adapter)


@pytest.mark.parametrize("layout", ["peft-0.18", "peft-0.19.1"])
def test_the_orientation_of_automodels_square_experts_is_never_guessed(model, tmp_path, layout):
    folder = model("qwen3_moe", moe_intermediate_size=32)
    reference = write_automodel_adapter(tmp_path, folder, layout)
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {k: v for k, v in tensors.items() if "base_layer" not in k})
    edit_json(tmp_path / CONFIG, target_parameters=["mlp.experts.down_proj"])
    untouched = {name: weight for name, weight in load_oracle(folder).state_dict().items() if "gate_up" in name}
    reference.load_state_dict(untouched, strict=False)
    assert_same_scores(make_engine(folder, adapter=tmp_path), reference, atol=2e-4)
    for recorded, named in ((None, "square"), ("peft-2", "paramwrapper_layout")):
        edit_json(tmp_path / AUTOMODEL, paramwrapper_layout=recorded)
        with pytest.raises(UserError, match=named):
            make_engine(folder, adapter=tmp_path)


def test_automodels_dropout_is_kept_and_its_linear_experts_keep_the_full_rank(model, tmp_path, caplog):
    folder, batch = model("qwen3_moe"), random_examples()
    randomized(make_engine(folder, lora={"rank": 4})).export(tmp_path)
    expected = make_engine(folder, adapter=tmp_path, lora={"dropout": 0.25}).forward_backward(batch).loss
    (tmp_path / AUTOMODEL).write_text(json.dumps({"moe_rank_scaling": True, "dropout": 0.25}))
    assert make_engine(folder, adapter=tmp_path).forward_backward(batch).loss == expected
    assert "dropout on B's output" in caplog.text


@pytest.mark.parametrize(
    ("family", "modules", "named"),
    [
        (
            "kimi_k3",
            ["language_model.model.layers.1.mlp_res_proj", "language_model.model.output_attn_res_proj"],
            "resid",
        ),
        ("qwen3_5_moe", ["model.visual.blocks.0.attn.qkv"], "vision tower"),
    ],
)
def test_pairs_that_graftwork_does_not_adapt_are_dropped_only_if_b_is_zero(model, tmp_path, family, modules, named):
    folder = kimi_k3.GOLDEN if family == "kimi_k3" else model(family)
    engine, batch = randomized(make_engine(folder, lora={"targets": "o_proj"})), [Example([5, 9, 2, 7])]
    engine.export(tmp_path)

    def with_pairs(b):
        matrices = {"A": torch.ones(16, 32), "B": b}
        pairs = {f"base_model.model.{name}.lora_{side}.weight": matrices[side] for name in modules for side in "AB"}
        edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors | pairs)
        return make_engine(folder, adapter=tmp_path)

    torch.testing.assert_close(with_pairs(torch.zeros(1, 16)).score(batch), engine.score(batch))
    with pytest.raises(UserError, match=named):
        with_pairs(torch.ones(1, 16))


@pytest.mark.parametrize(
    ("by_expert", "record"),
    [
        ((".experts.",), {"lora_B_layout": "grouped_by_expert"}),
        ((), {"lora_B_layout": "rank_major"}),
        (
            (".experts.lora_B",),
            {"unsloth_fused_expert_lora": {"parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}}}},
        ),
        ((), {}),
    ],
)
def test_unsloths_record_of_its_column_order_is_followed(model, tmp_path, caplog, by_expert, record):
    folder = model("granitemoe")
    reference = load_oracle(folder, save_peft_adapter(tmp_path, folder))

    def reorder(name, b):
        is_reordered = "lora_B" in name and any(text in name for text in by_expert)
        return b.unflatten(1, (-1, EXPERTS)).mT.flatten(1) if is_reordered else b

    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {name: reorder(name, b) for name, b in tensors.items()})
    edit_json(tmp_path / CONFIG, auto_mapping={"unsloth_fixed": True}, **record)
    assert_same_scores(make_engine(folder, adapter=tmp_path), reference)
    assert ("lora.fused_columns=by_expert" in caplog.text) == (not record)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},  # this model has no biases
        {"fan_in_fan_out": True, "init_lora_weights": "gaussian"},
        {"velora_config": {"num_groups": 2}},
        {"init_lora_weights": "orthogonal", "r": 4},
        {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
        {"save": {"save_embedding_layers": True}},
    ],
    ids=str,
)
def test_peft_options_that_leave_a_plain_lora_load(model, tmp_path, options):
    folder = model("llama")
    reference = load_oracle(folder, save_peft_adapter(tmp_path, folder, **options))
    edit_json(tmp_path / CONFIG, use_rslora=None, lora_dropout=None, modules_to_save=[])
    assert_same_scores(make_engine(folder, adapter=tmp_path), reference)


def test_an_embedding_copy_may_be_rounded_or_shortened_or_extended_but_not_changed(model, tmp_path, caplog):
    folder = model("llama")
    reference = load_oracle(folder, save_peft_adapter(tmp_path, folder))
    embedding = reference.get_input_embeddings().weight.detach()

    def with_copy(copy):
        edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors | {"base_model.model.model.embed_tokens.weight": copy})
        return make_engine(folder, adapter=tmp_path)

    assert_same_scores(with_copy(embedding.bfloat16().float()[:-2]), reference)
    assert "has only the first" in caplog.text
    extended = with_copy(torch.cat([embedding, embedding[:1]]))
    assert torch.equal(extended.trainable_parameters()["model.embed_tokens.token_rows"], embedding[:1])
    with pytest.raises(UserError, match="differs from the base"):
        with_copy(torch.cat([embedding[1:], embedding[:2]]))


def test_an_adapter_is_found_inside_another_trainers_checkpoint(model, tmp_path):
    folder = model("llama")
    for step in (9, 10):
        adapter = save_peft_adapter(tmp_path / f"global_step_{step}/actor/lora_adapter", folder)
    assert_same_scores(make_engine(folder, adapter=tmp_path / "global_step_10"), load_oracle(folder, adapter))
    with pytest.raises(UserError, match=f"such as adapter={tmp_path}/global_step_10"):
        make_engine(folder, adapter=tmp_path)
