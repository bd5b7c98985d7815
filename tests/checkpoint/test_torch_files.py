"""Models whose weights are in pytorch_model.bin. torch.save writes the files, and gives the right values."""

import json
import shutil
import zipfile
from collections import OrderedDict
from functools import partial

import pytest
import torch
from harness import loopback_hub
from harness.checks import assert_identical
from harness.engines import loss_and_gradients, make_engine
from harness.loopback_hub import files_of, serving
from harness.offloading import TIGHT, engine_with, settings_of
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples
from safetensors.torch import load_file

from graftwork import UserError, load_settings
from graftwork.checkpoint import tensor_files
from graftwork.checkpoint.torch_files import read_torch_header
from graftwork.distributed.launch import run_on_ranks

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save(tensors, path, is_zip=True):
    torch.save(tensors, path, _use_new_zipfile_serialization=is_zip)
    return path


def as_bin(source, folder, shards=1, is_zip=True):
    """As transformers saved it, with a tied head under its own name too. Each `o_proj` is a transposed view."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    tensors = {name: tensor.T.contiguous().T if "o_proj" in name else tensor for name, tensor in tensors.items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    if shards == 1:
        return save(tensors, folder / "pytorch_model.bin", is_zip).parent
    weight_map = {name: f"pytorch_model-{index % shards}.bin" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard, is_zip)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


@both_formats
def test_every_view_and_dtype_is_read_in_slices(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(tensor_files, "_STRIDED_BYTES", 16)
    cube = torch.randn(6, 8, 10)
    tensors = OrderedDict(cube=cube, tied=cube, permuted=cube.permute(2, 0, 1), stepped=cube[1:, ::2, 3:9:2])
    tensors |= {
        "column": cube[:, 2:3, 4],
        "expanded": cube[0, 0].expand(4, 10),
        "parameter": torch.nn.Parameter(cube[2]),
    }
    tensors |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "mask": cube > 0}
    dtypes = [torch.float16, torch.bfloat16, torch.int8] + [torch.float8_e4m3fn] * is_zip
    tensors |= {str(dtype): cube.to(dtype).mT for dtype in dtypes}
    tensors._metadata = {"": {"version": 1}}
    header = read_torch_header(save(tensors, tmp_path / "weights.bin", is_zip))
    assert header.keys() == tensors.keys() and header["tied"] == header["cube"]
    for name, tensor in tensors.items():
        index = tuple(slice(size // 3, size - size // 4) for size in tensor.shape)
        pairs = [(header[name].read(), tensor), (header[name].read(index), tensor[index])]
        pairs += [(header[name].at(2).read(), tensor[2])] if tensor.numel() > 1 else []
        assert all(
            found.dtype == wanted.dtype and torch.equal(found.float(), wanted.float()) for found, wanted in pairs
        )


@pytest.mark.parametrize(("family", "shards", "is_zip"), [("llama", 1, False), ("qwen3_moe", 3, True)])
def test_it_trains_offloads_merges_and_exports_as_safetensors_do(model, command, tmp_path, family, shards, is_zip):
    source = model(family, tie_word_embeddings=family == "llama")
    folder = as_bin(source, tmp_path / "model", shards, is_zip)
    expected = engine_with(settings_of(source))
    gradients = loss_and_gradients(expected, random_examples())
    for engine in (engine_with(settings_of(folder), plan) for plan in (None, TIGHT)):
        assert engine.fingerprint == expected.fingerprint
        assert_identical(loss_and_gradients(engine, random_examples()), gradients)

    expected.export(tmp_path / "adapter")
    command("adapter merge", {"model": folder, "adapter": tmp_path / "adapter", "output": tmp_path / "merged"})
    assert len(list(tmp_path.glob("merged/model*.safetensors"))) == shards and not list(tmp_path.glob("merged/*.bin*"))
    assert_same_scores(expected, load_oracle(tmp_path / "merged"), atol=2e-4)
    make_engine(folder, tuning="full").export(tmp_path / "full")
    assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path / "full", source)))


def test_the_hub_gives_bin_files_only_if_it_has_no_safetensors(model, tmp_path):
    source, batch = model("llama"), random_examples()
    single, sharded = (files_of(as_bin(source, tmp_path / str(shards), shards)) for shards in (1, 2))
    repos = {"owner/both": files_of(source) | single | sharded, "owner/sharded": sharded, "owner/single": single}
    repos |= {"owner/gguf": {"model.gguf": b"GGUF"}}
    with serving(repos) as server:
        on_ranks = partial(loopback_hub.score_each, url=server.url, home=tmp_path, models=list(repos), batch=batch)
        *results, refusal = run_on_ranks(
            on_ranks, load_settings(model="owner/both", dtype="float32", parallel={"tp": 2})
        )
    expected = make_engine(source)
    for fingerprint, scores in results:
        assert fingerprint == expected.fingerprint
        torch.testing.assert_close(scores, expected.score(batch), atol=1e-4, rtol=0)
    weights = sorted(name for _, name in server.downloads if not name.endswith(".json"))
    on_each_node = ["model.safetensors", "pytorch_model-0.bin", "pytorch_model-1.bin", "pytorch_model.bin"]
    assert weights == sorted(2 * on_each_node) and "GGUF" in refusal


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@both_formats
def test_code_in_a_pickle_is_refused_and_never_runs(tmp_path, is_zip):
    path = save({"weight": torch.ones(2), "extra": CreatesFile(tmp_path / "created")}, tmp_path / "weights.bin", is_zip)
    with pytest.raises(UserError, match=r"would run _?io\.open"):
        read_torch_header(path)
    assert not (tmp_path / "created").exists()


@both_formats
def test_a_file_that_is_damaged_or_no_state_dict_is_named(tmp_path, is_zip):
    path = save({"weight": torch.ones(200)}, tmp_path / "weights.bin", is_zip)
    content = path.read_bytes()
    for damaged in (content[:-5], content[:60], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"weights\.bin is cut short or damaged"):
            read_torch_header(path)
    for other in ([torch.ones(1)], {"model": {"weight": torch.ones(1)}}):
        with pytest.raises(UserError, match="is not a state dict"):
            read_torch_header(save(other, path, is_zip))


def test_a_compressed_archive_is_refused(tmp_path):
    plain = zipfile.ZipFile(save({"weight": torch.ones(200)}, tmp_path / "plain.bin"))
    with plain, zipfile.ZipFile(tmp_path / "weights.bin", "w", zipfile.ZIP_DEFLATED) as compressed:
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    with pytest.raises(UserError, match="is compressed"):
        read_torch_header(tmp_path / "weights.bin")
