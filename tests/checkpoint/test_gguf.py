"""`lora.export=gguf` and the Modelfile, without llama.cpp. check_llama_cpp.py loads such files in the real one."""

import json
import re

import pytest
import torch
from gguf import GGUFReader
from harness.adapter_files import ALPHA, RANK, as_per_expert, as_shared_outer, random_update, write
from harness.engines import make_engine
from harness.models import CHATML, with_tokenizer
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, write_rows

GGUF = {"lora.export": "gguf"}
LEAVES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
LEAVES |= {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


def read_updates(path):
    """The file's metadata, and the update that llama.cpp adds to each weight."""
    reader = GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    tensors, updates = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}, {}
    for name in {name.rpartition(".")[0] for name in tensors}:
        a, b, alpha = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"], fields["adapter.lora.alpha"]
        assert a.shape[:-2] == b.shape[:-2]  # it has no shared matrices
        updates[name] = (alpha / b.shape[-1] if alpha else 1) * b @ a
    return fields, updates


@pytest.mark.parametrize(
    ("family", "architecture", "layout"),
    [
        ("llama", "llama", "per_expert"),
        ("qwen3_moe", "qwen3moe", "per_expert"),
        ("qwen3_moe", "qwen3moe", "fused"),
        ("granitemoe", "granitemoe", "shared_outer"),
        ("gpt_oss", "gpt-oss", "fused"),
    ],
)
def test_the_file_holds_each_update_as_llama_cpp_stores_its_weight(
    command, model, tmp_path, family, architecture, layout
):
    folder, is_shared = (
        model(family, "names", **{"mlp_only_layers": []} if family == "qwen3_moe" else {}),
        layout == "shared_outer",
    )
    loras = dict(random_update(folder, shared=is_shared)[0])
    loras |= {name: (a[:2], b[:, :2]) for name, (a, b) in loras.items() if name.endswith("k_proj")}
    pairs, config = (as_shared_outer if is_shared else as_per_expert)(loras)
    config |= {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 9}}
    keys = {"model": folder, "adapter": write(tmp_path / "given", pairs, config)}
    if layout == "fused":
        command("adapter convert", keys, {"lora.export": "fused", "output": tmp_path / "fused"})
        keys["adapter"] = tmp_path / "fused"
    command("adapter convert", keys, GGUF, {"output": tmp_path / "out"})

    expected = {}
    for module, (a, b) in loras.items():
        leaf = module.rpartition(".")[2]
        update = (9 if leaf == "o_proj" else ALPHA) / (2 if leaf == "k_proj" else RANK) ** 0.5 * b @ a
        if leaf in ("q_proj", "k_proj") and family in ("llama", "granitemoe"):  # heads are 8 wide
            update = update[[head + row for head in range(0, len(update), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        name = "output" if leaf == "lm_head" else f"blk.{module.split('.')[2]}.{LEAVES[leaf]}"
        expected[f"{name}{'_exps' if update.ndim == 3 else ''}.weight"] = update
    fields, updates = read_updates(tmp_path / "out/adapter.gguf")
    torch.testing.assert_close(updates, expected)
    kinds = [fields[key] for key in ("general.architecture", "general.type", "adapter.type")]
    assert kinds == [architecture, "adapter", "lora"]


def test_a_run_writes_the_file_beside_an_adapter_that_still_loads(command, model, tmp_path):
    folder, out = model("granitemoe"), tmp_path / "out"
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    command("train", GGUF, {"model": folder, "data.train": rows, "output": out, "train.steps": 1, "optim.lr": 0.1})
    assert_same_scores(make_engine(folder, adapter=out), load_oracle(folder, out / "adapter"), atol=2e-4)
    keys = {"model": folder, "adapter": out / "checkpoints/step-0000001", "backend": "transformers"}
    command("adapter convert", keys, {"output": tmp_path / "again"})  # a checkpoint has its run's lora.export
    torch.testing.assert_close(
        *(read_updates(path / "adapter.gguf")[1] for path in (out / "adapter", tmp_path / "again"))
    )

    def verdict():
        return json.loads(command("adapter inspect --json", {"model": folder, "adapter": out}).out)["readers"][
            "llama.cpp"
        ]

    assert verdict()["loads"] and not verdict()["inferred"]
    (out / "adapter/adapter.gguf").write_bytes(b"another")
    assert not verdict()["loads"] and "lora.export=gguf" in verdict()["mend"]


@pytest.mark.parametrize(
    ("name", "family", "sizes", "targets", "named"),
    [
        ("train", "llama", {"tie_word_embeddings": True}, "attn,unembed", "tied head"),
        ("train", "deepseek_v3", {}, "attn", "deepseek_v3"),
        ("train", "glm4_moe", {}, "attn", "o_proj"),
        ("train", "gemma2", {}, "unembed", "no tensor for lm_head"),
        ("serve", "llama", {}, "attn", "serve does not run"),
    ],
)
def test_what_llama_cpp_would_not_load_is_refused_before_any_work(
    command, model, tmp_path, name, family, sizes, targets, named
):
    keys = {"model": model(family, "names", **sizes), "lora.targets": targets, "output": tmp_path / "out"}
    said = command(name, keys, GGUF, expect=2).err
    assert named in said and "lora.export=gguf" in said and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        (
            "{{ '\"\"\"é{{' if messages[0].role != 'system' }}" + CHATML,
            [
                "<|im_start|>system\n",
                '"""é{{<|im_start|>user\n',
                *["<|im_end|>\n<|im_start|>user\n"] * 2,
                *["<|im_end|>\n<|im_start|>assistant\n"] * 2,
            ],
        ),
        (CHATML.replace("turn.role", "turn.role + loop.index|string"), []),  # no fixed texts can number the turns
    ],
    ids=["restated", "left out"],
)
def test_the_modelfile_has_the_template_only_if_that_gives_the_same_tokens(model, tmp_path, template, texts):
    folder = with_tokenizer(model("llama"), tmp_path / "model", template)
    make_engine(folder, lora={"export": "gguf"}).export(tmp_path / "out")
    modelfile = (tmp_path / "out/Modelfile").read_text()
    assert modelfile.startswith("FROM ./base.gguf\nADAPTER ./adapter.gguf\n") and 'stop "<|im_end|>"' in modelfile
    assert list(map(eval, re.findall(r'\{\{ ("[^"]*") \}\}', modelfile))) == texts  # Python has Go's escapes
    assert modelfile.count('"""') == (2 if texts else 0)
