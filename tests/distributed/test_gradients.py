"""Compares every layout with a single process, which other tests compare with PEFT."""

import os
from functools import partial

import pytest
import torch
from harness import on_ranks
from harness.checks import assert_close
from harness.engines import make_engine, randomized
from harness.marks import slow_except
from harness.models import with_tokenizer
from harness.oracles import save_peft_adapter
from harness.rows import random_examples
from harness.sizes import CORE_MOE_FAMILIES, VOCABULARY
from safetensors.torch import load_file

from graftwork import Example, launch, load_settings

LAYOUTS = {
    "fsdp3": {"dp": 3, "fsdp": True},
    "fsdp2-kept": {"dp": 2, "fsdp": True, "reshard_after_forward": False},
    "tp4-over-2-kv-heads": {"tp": 4},
    "ep2-fsdp4": {"dp": 4, "ep": 2, "fsdp": True},
    "tp2-dp2-ep2": {"tp": 2, "dp": 2, "ep": 2},
    "pp2-tp2-fsdp2-ep4": {"pp": 2, "tp": 2, "dp": 2, "ep": 4, "fsdp": True},
    "cp3-fsdp-kept": {"cp": 3, "fsdp": True, "reshard_after_forward": False},
    "dp2-cp2-ep4": {"dp": 2, "cp": 2, "ep": 4},
    "tp4-sequence-ep2": {"tp": 4, "sequence": True, "ep": 2},
    "pp2-cp2-tp2-sequence-fsdp-ep4": {"pp": 2, "cp": 2, "tp": 2, "sequence": True, "ep": 4, "fsdp": True},
}
ALL = os.environ.get("LAYOUTS") == "all"
# DoRA and trained copies leave the experts alone. These layouts have every other kind of sharding between them.
WITH_VARIANTS = ("fsdp3", "tp4-over-2-kv-heads", "pp2-tp2-fsdp2-ep4", "pp2-cp2-tp2-sequence-fsdp-ep4")
if ALL:  # each of these is a part of one above; `make test-layouts` runs them too
    LAYOUTS |= {"tp2": {"tp": 2}, "ep2-across-dp": {"dp": 2, "ep": 2}, "ep2-across-tp": {"tp": 2, "ep": 2}}
    LAYOUTS |= {"tp4-ep2": {"tp": 4, "ep": 2}}
    LAYOUTS |= {"dp3": {"dp": 3}, "pp3": {"pp": 3}}  # test_kimi has a pipeline with middle stages
# Odd sizes, so that shards are uneven; a dense layer among the MoE ones; biases; a tied head.
MODEL = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "vocab_size": VOCABULARY + 3,
    "intermediate_size": 27,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "pad_token_id": 200,
}
COPIES = ["lm_head", "model.norm", "input_layernorm", "v_proj", "o_proj", "gate"]
BATCH = [*random_examples(), *random_examples((4, 9, 30), prefix=25, seed=1)]
THREE_TARGETS = Example([5, 6], targets=[[1, 150, VOCABULARY], [VOCABULARY, 80, 2]])  # in several shards


@pytest.fixture(scope="module")
def cases(model, tmp_path_factory):
    folder, adapters = model("qwen3_moe", **MODEL), tmp_path_factory.mktemp("adapters")

    def lora(name, dropout=0, **shape):
        randomized(make_engine(folder, lora={"rank": 3, "export": "fused"} | shape)).export(adapters / name)
        return {"adapter": adapters / name, "lora.dropout": dropout}

    def peft(name, **options):
        return {"adapter": save_peft_adapter(adapters / name, folder, target_parameters=None, **options)}

    tokens = [200, *BATCH[1].tokens[-6:].tolist()]  # on several ranks, with the padding token
    variants = [
        lora("all", targets="*", dropout=0.2) | {"train.recompute": "selective"},
        lora("separate", experts="separate") | {"moe.experts": "torch_mm"},
        lora("shared", experts="shared_outer", targets="mlp,gate", dropout=0.1),
        lora("last layer", targets="model.layers.2.*") | {"moe.experts": "loop"},
        {"tuning": "full", "moe.aux_loss_coef": 0.5},
        {"tuning": "full", "train.recompute": "full", "moe.experts": "torch_mm"},
    ]
    beyond_lora = [
        peft(
            "DoRA and rows",
            use_dora=True,
            lora_dropout=0.1,
            trainable_token_indices=tokens,
            target_modules=["k_proj", "o_proj"],
        ),
        peft("copies", modules_to_save=COPIES, target_modules=["embed_tokens"]),
        {"lora": {"dora": True, "targets": "q_proj,o_proj", "modules_to_save": "embed_tokens"}, "quantize": "nf4"},
    ]
    teacher = partial(model, num_hidden_layers=3, hidden_size=48, vocab_size=MODEL["vocab_size"])
    taught = [{"adapter": adapters / "separate", "distill.teacher": teacher("llama")}]
    if ALL:  # a vocabulary of another size needs tokenizers, which are slow to load on every rank
        padded = with_tokenizer(teacher("granitemoe", vocab_size=VOCABULARY + 40), adapters / "teacher")
        student = with_tokenizer(folder, adapters / "student")
        taught.append({"model": student, "distill.teacher": padded, "tuning": "full"})
        taught.append({"adapter": adapters / "all", "distill.teacher_adapter": adapters / "copies"})
    common = {"model": folder, "dtype": "float32", "optim": {"name": "sgd", "lr": 0.02, "clip": 0.5}}

    def make(out, with_variants=True, with_teacher=True, **more):
        chosen = variants + beyond_lora * with_variants + taught * with_teacher
        runs = (load_settings(**common | variant | more) for variant in chosen)
        return [(settings, [*BATCH, THREE_TARGETS], out / str(index)) for index, settings in enumerate(runs)]

    return make


@pytest.fixture(scope="module")
def single_process(cases, tmp_path_factory):
    runs = cases(tmp_path_factory.mktemp("alone"))
    return runs, on_ranks.steps(None, runs)


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "cp3-fsdp-kept", "tp2-dp2-ep2", WITH_VARIANTS[-1]))
def test_a_layout_changes_no_score_gradient_norm_or_export(cases, single_process, tmp_path, layout):
    extras = ALL or layout in WITH_VARIANTS, ALL or layout == WITH_VARIANTS[-1]  # that one has every axis
    runs = cases(tmp_path, *extras, parallel=LAYOUTS[layout], **{"train.micro_batch_tokens": 50})
    results = launch(partial(on_ranks.steps, cases=runs), runs[0][0])
    alone = (side[: len(runs)] for side in single_process)
    for (*_, folder), found, (*_, expected_folder), expected in zip(runs, results, *alone, strict=True):
        assert expected["norm"] > 0.5, "clipping must be active"
        assert_close(found, expected)
        exports = (load_file(next(export.glob("*.safetensors"))) for export in (folder, expected_folder))
        torch.testing.assert_close(*exports, atol=1e-5, rtol=0)


def test_a_fresh_adapter_starts_the_same_on_any_layout(model):
    settings = {"model": model("granitemoe"), "dtype": "float32", "seed": 3}
    measure = partial(on_ranks.gradients, batch=BATCH)
    found, expected = (launch(measure, load_settings(**settings, parallel=dims)) for dims in ({"tp": 2, "ep": 2}, {}))
    assert_close(*({name: grad for name, grad in side.items() if "lora_B" in name} for side in (found, expected)))


def test_bfloat16_under_fsdp_reduces_in_fp32(model):
    settings = {"model": model("llama"), "dtype": "bfloat16", "tuning": "full"}
    measure = partial(on_ranks.gradients, batch=BATCH)
    found, expected = (
        launch(measure, load_settings(**settings, parallel=dims)) for dims in ({"dp": 2, "fsdp": True}, {})
    )
    assert_close(found, expected, tolerance=0.05)
    assert not torch.equal(found["lm_head.weight"], found["lm_head.weight"].bfloat16().float())


@pytest.mark.parametrize("family", CORE_MOE_FAMILIES)
def test_a_rank_reads_and_stores_only_its_own_shard(model, family):
    folder = model(family, hidden_size=256, intermediate_size=256, moe_intermediate_size=256)
    file_bytes = (folder / "model.safetensors").stat().st_size
    layout = {"pp": 2, "tp": 2, "dp": 2, "ep": 2, "fsdp": True}
    for read, stored in launch(on_ranks.bytes_read, load_settings(model=folder, dtype="float32", parallel=layout)):
        assert stored <= read < 1.25 * file_bytes / 8
