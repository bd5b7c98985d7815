import json
import shutil

import pytest
import torch
from harness.adapter_files import ALPHA, RANK, as_per_expert, as_shared_outer, logits, random_update, write
from harness.engines import make_engine, randomized
from harness.models import with_tokenizer
from harness.oracles import assert_same_scores, load_oracle
from harness.sizes import NAMED_FAMILIES
from safetensors.torch import load_file, save_file

SHARDED = {"max_shard_size": "20KB"}


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("family", NAMED_FAMILIES)
def test_a_merged_model_is_the_one_merged_by_hand(command, model, tmp_path, family):
    loras, expected = random_update(folder := model(family, "names", save=SHARDED), shared=family.startswith("ink"))
    adapter = write(tmp_path / "adapter", *(as_shared_outer if family.startswith("ink") else as_per_expert)(loras))
    command("adapter merge", {"model": folder, "adapter": adapter, "output": (out := tmp_path / "out")})
    torch.testing.assert_close(logits(load_oracle(out)), expected, atol=1e-4, rtol=0)
    assert tensors_of(out).keys() == tensors_of(folder).keys()


@pytest.mark.parametrize("save", [None, SHARDED], ids=["one file", "sharded"])
def test_a_tied_head_is_untied_and_the_tokenizer_is_copied(command, model, tmp_path, save):
    folder = with_tokenizer(model("granitemoe", tie_word_embeddings=True, save=save), tmp_path / "model")
    engine = randomized(make_engine(folder, lora={"targets": "*"}))
    engine.export(tmp_path / "adapter")
    command("adapter merge", {"model": folder, "adapter": tmp_path / "adapter", "output": (out := tmp_path / "out")})
    assert_same_scores(engine, load_oracle(out), atol=2e-4)
    assert torch.equal(*(tensors_of(path)["model.embed_tokens.weight"] for path in (folder, out)))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()


def test_bfloat16_is_rounded_once_and_other_tensors_are_kept(command, model, tmp_path):
    folder, module = shutil.copytree(model("llama", "names"), tmp_path / "model"), "model.layers.0.self_attn.o_proj"
    base = {name: tensor.bfloat16() for name, tensor in tensors_of(folder).items()} | {"mtp.codes": torch.arange(3)}
    save_file(base, folder / "model.safetensors")
    a, b = torch.randn(RANK, 32) / 80, torch.randn(32, RANK) / 80
    keys = {"model": folder, "adapter": write(tmp_path / "adapter", {module: (a, b)}, {"target_modules": [module]})}
    exact = base[f"{module}.weight"].float() + ALPHA / RANK * (b @ a)
    assert "dtype=float32 keeps it" in command("adapter merge", keys, {"output": tmp_path / "bf16"}).err
    torch.testing.assert_close(
        tensors_of(tmp_path / "bf16"), base | {f"{module}.weight": exact.bfloat16()}, atol=0, rtol=0
    )
    assert "warning" not in command("adapter merge", keys, {"output": tmp_path / "fp32", "dtype": "float32"}).err
    torch.testing.assert_close(tensors_of(tmp_path / "fp32")[f"{module}.weight"], exact, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "is quantized"),
        (lambda tensor: tensor[1:], "has shape"),
        (None, "is not in"),
    ],
)
def test_a_weight_that_cannot_take_the_update_is_named(command, model, tmp_path, edit, named):
    folder, name = shutil.copytree(model("llama", "names"), tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    adapter = write(tmp_path / "adapter", *as_per_expert(random_update(model("llama", "names"), shared=False)[0]))
    tensors = tensors_of(folder)
    weight = tensors.pop(name)
    save_file(tensors | ({name: edit(weight).clone()} if edit else {}), folder / "model.safetensors")
    error = command("adapter merge", {"model": folder, "adapter": adapter, "output": tmp_path / "out"}, expect=2).err
    assert f"{name} {named}" in error and not (tmp_path / "out").exists()
