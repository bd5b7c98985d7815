"""Tests `adapter convert` against PEFT and against a model merged by hand."""

import json

import pytest
import torch
from harness import kimi_k3
from harness.adapter_files import ALPHA, RANK, as_per_expert, as_shared_outer, logits, random_update, stacks_of, write
from harness.engines import make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.marks import slow_except
from harness.oracles import assert_same_scores, load_oracle
from harness.sizes import EXPERTS, MULTIMODAL, NAMED_FAMILIES, NAMED_MOE_FAMILIES, VARIED_FAMILIES
from safetensors.torch import load_file, save_file

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
INKLINGS = ["inkling_text", "inkling_mm_model"]


@pytest.fixture
def convert(command, tmp_path):
    def run(folder, adapter, layout="auto", expect=0, **more):
        output = tmp_path / f"converted-{len(list(tmp_path.iterdir()))}"
        keys = {"model": folder, "adapter": adapter, "lora.export": layout, "output": output}
        outcome = command("adapter convert", keys, {f"lora.{key}": value for key, value in more.items()}, expect=expect)
        assert output.exists() != bool(expect)
        return outcome.err if expect else output

    return run


def assert_peft_gives(folder, adapter, expected, atol=1e-4):
    assert (expected - logits(load_oracle(folder))).abs().max() > 0.1
    torch.testing.assert_close(logits(load_oracle(folder, adapter)), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("family", slow_except(NAMED_FAMILIES, *VARIED_FAMILIES[:-1]))
def test_per_expert_tensors_convert_to_what_peft_loads(convert, model, tmp_path, family):
    loras, expected = random_update(folder := model(family, "names"), shared=False)
    source = write(tmp_path / "source", *as_per_expert(loras))
    assert_peft_gives(folder, convert(folder, source), expected)
    fused = convert(folder, source, "fused")
    assert_peft_gives(folder, fused, expected)
    assert_peft_gives(folder, convert(folder, fused, uniform_rank=True), expected)
    assert_peft_gives(folder, convert(folder, convert(folder, fused, "per_expert")), expected)


@pytest.mark.parametrize("family", NAMED_MOE_FAMILIES)
def test_shared_outer_tensors_convert_to_what_peft_loads_and_back(convert, model, tmp_path, family):
    loras, expected = random_update(folder := model(family, "names"), shared=True)
    source = write(tmp_path / "source", *as_shared_outer(loras))
    assert_peft_gives(folder, automatic := convert(folder, source), expected)
    back = convert(folder, automatic, "shared_outer")
    assert_peft_gives(folder, convert(folder, back), expected)
    if not family.startswith(
        ("kimi", "mixtral", "minimax")
    ):  # their exports for servers use the checkpoint's module names
        torch.testing.assert_close(load_file(back / WEIGHTS), load_file(source / WEIGHTS))


@pytest.mark.parametrize("family", NAMED_MOE_FAMILIES)
def test_pefts_own_fused_adapter_converts(convert, model, tmp_path, family):
    from peft import LoraConfig, get_peft_model

    base = load_oracle(folder := model(family, "names"))
    stacks = [name for name, weight in base.named_parameters() if weight.ndim == 3 and "experts" in name]
    torch.manual_seed(0)
    config = LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules=r"(?!.*vision).*\.o_proj",
        target_parameters=stacks,
        init_lora_weights=False,
    )
    (adapted := get_peft_model(base, config)).save_pretrained(tmp_path / "source")
    assert_peft_gives(
        folder, convert(folder, convert(folder, tmp_path / "source", "per_expert")), logits(adapted.eval())
    )


def test_experts_with_their_own_outer_matrices_cannot_become_shared_outer(convert, model, tmp_path):
    loras, _ = random_update(folder := model("qwen3_moe", "names"), shared=False)
    source = write(tmp_path / "source", *as_per_expert(loras))
    assert "each expert has its own" in convert(folder, source, "shared_outer", expect=2)
    assert "Inkling's own" in convert(folder, source, "inkling", expect=2)


@pytest.mark.parametrize("layout", ["per_expert", "fused"])
def test_a_uniform_export_has_one_rank_and_no_patterns(convert, model, tmp_path, layout):
    lora = {"rank": 4, "moe_rank_scaling": True, "rslora": True, "experts": "separate", "rank_pattern": {"q_proj": 3}}
    engine = randomized(make_engine(model("qwen3_moe"), lora=lora))
    engine.export(tmp_path / "source")
    output = convert(model("qwen3_moe"), tmp_path / "source", layout, uniform_rank=True)
    config = json.loads((output / CONFIG).read_text())
    assert (config["r"], config["rank_pattern"], config["alpha_pattern"]) == (4, {}, {})
    heights = {len(tensor) for name, tensor in load_file(output / WEIGHTS).items() if "lora_A" in name}
    assert heights <= {4, 4 * EXPERTS}
    assert_same_scores(engine, load_oracle(model("qwen3_moe"), output), atol=2e-4)


def as_inkling(loras):
    """Builds an adapter in Inkling's native format. Gate and up of a dense layer must have the same A."""
    own = {"q_proj": "wq_du", "k_proj": "wk_dv", "v_proj": "wv_dv", "r_proj": "wr_du", "o_proj": "wo_ud"}
    pairs = {}
    for module, (a, b) in as_shared_outer(loras)[0].items():
        name = "language_model." + module.removeprefix("model.").removeprefix("language_model.")
        block, _, leaf = name.rpartition(".")
        if leaf in own:
            name = f"{block.replace('self_attn', 'attn')}.{own[leaf]}"
        elif "shared_experts" in block:
            a, b = torch.cat(tuple(a), dim=1), torch.cat(tuple(b))
        elif leaf in ("gate_proj", "up_proj"):
            name = f"{block}.gate_up_proj"
            b = torch.cat([pairs[name][1], b]) if name in pairs else b
        pairs[name] = a.bfloat16(), (b[:96] if leaf == "lm_head" else b).bfloat16()
    return pairs, {"target_modules": "all-linear"}


@pytest.mark.parametrize("family", INKLINGS)
def test_inklings_native_format_round_trips(convert, model, tmp_path, family):
    loras, _ = random_update(folder := model(family, "names"), shared=True)
    loras = {module: (a.bfloat16().float(), b.bfloat16().float()) for module, (a, b) in loras.items()}
    up = next(module for module in loras if module.endswith("0.mlp.up_proj"))
    loras[up] = loras[up.replace("up_proj", "gate_proj")][0], loras[up][1]
    native = write(tmp_path / "native", *as_inkling(loras), prefix="")
    expected = logits(load_oracle(folder, convert(folder, write(tmp_path / "plain", *as_per_expert(loras)))))
    assert_peft_gives(folder, fused := convert(folder, native, "auto"), expected)
    for again in (convert(folder, native, None), convert(folder, fused, "inkling")):
        torch.testing.assert_close(load_file(again / WEIGHTS), load_file(native / WEIGHTS), atol=0, rtol=0)
        config = json.loads((again / CONFIG).read_text())
        assert (config["r"], config["lora_alpha"], config["target_modules"]) == (
            RANK,
            ALPHA,
            sorted(as_inkling(loras)[0]),
        )


@pytest.mark.parametrize("left_out", ["nothing", "up_proj"])
def test_inklings_format_takes_any_shared_outer_adapter(convert, model, tmp_path, left_out):
    loras, _ = random_update(folder := model("inkling_text", "names"), shared=True)
    source = write(tmp_path / "source", *as_shared_outer({k: v for k, v in loras.items() if not k.endswith(left_out)}))
    expected = logits(load_oracle(folder, convert(folder, source)))
    assert_peft_gives(folder, convert(folder, convert(folder, source, "inkling")), expected, atol=0.05)


def swapped(tensors):
    """Rewrites fused experts as PEFT stored them before 0.19.1, with A on the outputs."""
    changed = dict(tensors)
    for name in (name for name in tensors if "experts" in name and "lora_A" in name):
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        changed[name] = b.unflatten(1, (-1, EXPERTS)).permute(2, 1, 0).flatten(0, 1).contiguous()
        changed[other] = a.unflatten(0, (EXPERTS, -1)).permute(2, 1, 0).flatten(1).contiguous()
    return changed


@pytest.mark.parametrize(
    ("family", "width", "targets", "version", "swaps"),
    [
        ("granitemoe", 28, "experts", None, True),
        ("granitemoe", 16, "experts", None, True),  # gate_up_proj is square, but down_proj shows the orientation
        ("granitemoe", 32, "experts.down", "0.18.1", True),
        ("granitemoe", 32, "experts.down", "0.19.1", False),
        ("gpt_oss", 32, "experts.down", "0.18.1", False),
        ("gpt_oss", 32, "experts.down", "0.19.0", True),
        ("gpt_oss", 28, "experts", "0.19.0", True),
        ("granitemoe", 32, "experts.down", None, None),
    ],
)
def test_fused_experts_from_older_peft_versions_are_reoriented(
    convert, model, tmp_path, family, width, targets, version, swaps
):
    loras, _ = random_update(folder := model(family, "names", intermediate_size=width), shared=False)
    fused = convert(
        folder, write(tmp_path / "source", *as_per_expert({k: v for k, v in loras.items() if targets in k}))
    )
    if targets == "experts.down":
        edit_tensors(fused / WEIGHTS, lambda tensors: {k: v for k, v in tensors.items() if "base_layer" not in k})
        edit_json(fused / CONFIG, target_parameters=["experts.down_proj"])
    expected = logits(load_oracle(folder, fused))
    edit_tensors(fused / WEIGHTS, swapped if swaps else dict)
    edit_json(fused / CONFIG, peft_version=version)
    if swaps is None:
        assert "peft_version" in convert(folder, fused, expect=2)
    else:
        assert_peft_gives(folder, convert(folder, fused), expected)


def test_a_fused_b_that_is_ordered_by_expert_converts(convert, model, tmp_path):
    loras, expected = random_update(folder := model("granitemoe", "names"), shared=False)
    fused = convert(folder, write(tmp_path / "source", *as_per_expert(loras)))

    def by_expert(name, b):
        return b.unflatten(1, (-1, EXPERTS)).mT.flatten(1).contiguous() if "experts" in name and "lora_B" in name else b

    edit_tensors(fused / WEIGHTS, lambda tensors: {name: by_expert(name, tensor) for name, tensor in tensors.items()})
    assert_peft_gives(folder, convert(folder, fused, fused_columns="by_expert"), expected)


def test_tinkers_names_and_megatron_bridges_mixed_form_convert(convert, model, tmp_path):
    loras, expected = random_update(folder := model("qwen3_moe", "names"), shared=True)
    pairs = {
        module.replace("lm_head", "model.unembed_tokens"): pair for module, pair in as_shared_outer(loras)[0].items()
    }
    assert_peft_gives(
        folder, convert(folder, write(tmp_path / "tinker", pairs, {"target_modules": "all-linear"})), expected
    )

    def mixed(tensors):
        for module, pair in stacks_of(loras).items():
            block, _, leaf = module.rpartition(".")
            side, shared = ("B", pair[1]) if leaf == "down_proj" else ("A", pair[0])
            for expert in range(EXPERTS):
                del tensors[f"base_model.model.{block}.{expert}.{leaf}.lora_{side}.weight"]
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = shared
        return tensors

    edit_tensors(write(tmp_path / "bridge", *as_per_expert(loras)) / WEIGHTS, mixed)
    assert_peft_gives(folder, convert(folder, tmp_path / "bridge"), expected)


@pytest.mark.parametrize(
    ("source", "target"), [("qwen3_5_moe_text", "qwen3_5_moe"), ("qwen3_5_moe", "qwen3_5_moe_text")]
)
def test_an_adapter_moves_between_the_text_and_the_multimodal_class(convert, model, tmp_path, source, target):
    loras, expected = random_update(folder := model(target, "names"), shared=False)
    old, new = ("model.layers", "model.language_model.layers")[:: 1 if source in MULTIMODAL else -1]
    foreign = write(tmp_path / "source", *as_per_expert({k.replace(old, new): v for k, v in loras.items()}))
    assert_peft_gives(folder, convert(folder, foreign), expected)


def test_an_existing_output_is_not_overwritten(command, model, tmp_path):
    source = write(tmp_path / "source", *as_per_expert(random_update(model("llama", "names"), shared=False)[0]))
    for name in ("convert", "merge"):
        keys = {"model": model("llama", "names"), "adapter": source}
        assert "nothing is written over" in command(f"adapter {name}", keys, {"output": source}, expect=2).err
        assert "output is not set" in command(f"adapter {name}", keys, expect=2).err


@pytest.mark.parametrize("family", ["kimi_k25", "kimi_linear", "qwen3_5_moe"])
def test_patterns_follow_the_files_own_names(convert, model, tmp_path, family):
    loras, _ = random_update(folder := model(family, "names"), shared=True)
    alphas = {module: 2.0 + index for index, module in enumerate(loras)}
    pairs, config = as_per_expert(loras)
    patterns = {module.replace(".experts.", r".experts.\d+."): alpha for module, alpha in alphas.items()}
    source = write(tmp_path / "source", pairs, config | {"alpha_pattern": patterns})
    expected = logits(load_oracle(folder, convert(folder, source)))
    for layout in ("per_expert", "shared_outer"):
        assert_peft_gives(folder, convert(folder, convert(folder, source, layout)), expected)

    def foreign(named):
        return {
            name.replace("language_model.", "").replace("lm_head", "unembed_tokens"): tensor
            for name, tensor in named.items()
        }

    other = write(tmp_path / "other", foreign(pairs), {"alpha_pattern": foreign(patterns)})
    assert_peft_gives(folder, convert(folder, other), expected)


def test_a_kimi_k3_adapter_converts_and_merges(command, convert, tmp_path):
    """Kimi K3 is not in transformers, so the expected weights are added up by hand."""
    sizes = {
        "num_hidden_layers": 2,
        "num_experts": EXPERTS,
        "hidden_size": 12,
        "routed_expert_hidden_size": 8,
        "moe_intermediate_size": 6,
    }
    (folder := tmp_path / "k3").mkdir()
    config = kimi_k3.config(**sizes) | {"auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("")
    block, shapes = "language_model.model.layers.1.block_sparse_moe.experts", {"w1": (6, 8), "w3": (6, 8), "w2": (8, 6)}
    pairs, base, expected = {}, {}, {}
    for leaf, (outputs, inputs) in shapes.items():
        a, b = (
            torch.randn(EXPERTS if leaf == "w2" else 1, RANK, inputs),
            torch.randn(1 if leaf == "w2" else EXPERTS, outputs, RANK),
        )
        pairs[f"{block}.{leaf}"] = a, b
        for expert, update in enumerate(ALPHA / RANK * b @ a):
            base[name := f"{block}.{expert}.{leaf}.weight"] = torch.randn(outputs, inputs)
            expected[name] = base[name] + update
    save_file(base, folder / "model.safetensors")

    keys = {
        "model": folder,
        "adapter": convert(folder, write(tmp_path / "source", pairs, {"target_modules": ["w1", "w2", "w3"]})),
    }
    assert load_file(keys["adapter"] / WEIGHTS)[f"base_model.model.{block}.3.w2.lora_B.weight"].shape == (8, RANK)
    command("adapter merge", keys, {"output": tmp_path / "merged"})
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), expected)
    assert (tmp_path / "merged/own.py").exists() and "adapter merge" in command("adapter inspect", keys).out
    assert "has no kimi_k3" in convert(folder, keys["adapter"], "fused", expect=2)
