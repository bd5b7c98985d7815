"""Downloads from a small hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import loopback_hub
from harness.engines import make_engine, randomized
from harness.files import edit_tensors
from harness.loopback_hub import FIRST_COMMIT, LATER_COMMIT, files_of, serving
from harness.rows import random_examples, write_rows
from huggingface_hub import constants
from safetensors.torch import load, save

from graftwork import UserError, hub, load_settings
from graftwork.distributed.launch import run_on_ranks

RESOLVE = "from graftwork.hub import *; print((resolve_folder('owner/model') / 'config.json').read_text())"


def test_only_a_download_shows_a_progress_bar(tmp_path):
    with serving({"owner/model": {"config.json": b"{}"}}, delay=1.1) as server:  # longer than a progress bar waits
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path)}
        environment |= {"TQDM_POSITION": "-1"}  # shows the bars that are meant for a terminal too
        command = [sys.executable, "-c", RESOLVE]
        download, cached = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2))
    assert download.stdout == cached.stdout == "{}\n", download.stderr
    assert "100%" in download.stderr and cached.stderr == ""


def test_each_node_downloads_its_own_shards_once_and_at_one_revision(model, tmp_path):
    folder, batch = model("qwen3_moe"), random_examples()
    expected = randomized(make_engine(folder))
    expected.export(tmp_path / "adapter")
    # Two nodes of two ranks. Each has all layers, and half of the experts.
    settings = load_settings(
        model="owner/model", adapter="owner/adapter", dtype="float32", parallel={"dp": 2, "tp": 2, "ep": 2}
    )
    repos = {"owner/model": _with_a_shard_per_expert(folder), "owner/adapter": files_of(tmp_path / "adapter")}
    with serving(repos) as server:
        on_ranks = partial(loopback_hub.score_online_and_offline, url=server.url, home=tmp_path, batch=batch)
        results, revisions = run_on_ranks(on_ranks, settings)

    assert revisions == {"owner/model": FIRST_COMMIT, "owner/adapter": FIRST_COMMIT}
    for fingerprint, scores in results:
        assert fingerprint == expected.fingerprint
        torch.testing.assert_close(scores, expected.score(batch), atol=1e-4, rtol=0)
    for node, own in enumerate((["0", "1", "rest"], ["2", "3", "rest"])):
        stored = (tmp_path / f"{node}/hub/models--owner--model").glob("snapshots/*/*.safetensors")
        assert sorted(path.stem for path in stored) == own
    sent = Counter(name.removesuffix(".safetensors") for _, name in server.downloads if name.endswith(".safetensors"))
    assert sent == {"0": 1, "1": 1, "2": 1, "3": 1, "rest": 2, "adapter_model": 2}


def _with_a_shard_per_expert(folder):
    files = files_of(folder)
    tensors = load(files.pop("model.safetensors"))
    shard_of = {name: (re.findall(r"experts\.(\d)", name) or ["rest"])[0] + ".safetensors" for name in tensors}
    for shard in set(shard_of.values()):
        files[shard] = save({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard})
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": shard_of}).encode()}


def test_nodes_that_share_a_disk_fetch_a_file_once_past_the_timeout_and_check_the_space(tmp_path):
    files = {"config.json": b"{}", "one": b"1", "two": b"2", "three": b"3", "huge": 10**15}
    with serving({"owner/model": files}, delay=0.5) as server:
        on_ranks = partial(loopback_hub.download_to_a_shared_disk, url=server.url, home=tmp_path)
        refusals = run_on_ranks(on_ranks, load_settings(model="owner/model", parallel={"dp": 2}))
    assert sorted(name for _, name in server.downloads) == ["config.json", "one", "three", "two"]
    assert refusals[0] == refusals[1] and "needs 1,000,000.0 GB more" in refusals[0] and "HF_HUB_CACHE" in refusals[0]


def test_a_full_disk_is_named():
    with pytest.raises(UserError, match=r"disk of .* is full"), hub.explain_hub_errors("owner/model"):
        Path("/dev/full").write_bytes(b"weights")


def test_a_resume_keeps_to_its_revision(command, model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "models--owner--model"
    first, later = (shutil.copytree(model("llama"), cache / "snapshots" / c) for c in (FIRST_COMMIT, LATER_COMMIT))
    edit_tensors(later / "model.safetensors", lambda tensors: {name: 2 * value for name, value in tensors.items()})
    (cache / "refs").mkdir()
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    recipe = {"model": "owner/model", "data.train": rows, "output": tmp_path / "run", "resume": True}
    for steps, latest in enumerate((FIRST_COMMIT, LATER_COMMIT), 1):
        (cache / "refs/main").write_text(latest)
        command("train", recipe, {"train.steps": steps})
    shutil.rmtree(first)
    assert "another model" in command("train", recipe, {"train.steps": 3}, expect=2).err
