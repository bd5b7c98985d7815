"""What only a cluster of GPUs does: HybridEP, waits in dispatch, long compilations, and the choice of a rank's GPU."""

import queue
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch.distributed as dist
from harness import cluster_ranks, hybridep_stand_in, on_ranks
from harness.card.log import FP32_GROUPED_MM
from harness.checks import assert_close
from harness.files import edit_json
from harness.rows import random_examples

from graftwork import UserError, load_settings
from graftwork.distributed import hybridep, watchdog
from graftwork.distributed.launch import run_on_ranks
from graftwork.distributed.parallel_state import distinct_device
from graftwork.distributed.watchdog import Watchdog

EP2 = {"dp": 2, "ep": 2}
HYBRIDEP = {"dtype": "bfloat16", "moe.dispatcher": "hybridep"}


@pytest.mark.parametrize("layout", [EP2, {"dp": 2, "tp": 2, "ep": 4}], ids=str)
def test_hybridep_equals_all_to_all_and_its_buffer_never_grows(model, layout):
    # One layer, so that the dispatchers' different rounding cannot change a later layer's routing.
    folder = model("granitemoe", num_hidden_layers=1, num_local_experts=8, max_position_embeddings=256)
    sizes = {"train.micro_batch_tokens": 50, "data.max_length": 50}
    settings = load_settings(model=folder, tuning="full", parallel=layout, **HYBRIDEP, **sizes)
    batch = random_examples((6, 47, 2, 21, 33, 40, 45, 44, 140))  # the last is too long for the buffer
    found, expected, calls = run_on_ranks(partial(cluster_ranks.both_dispatchers, batch=batch), settings)
    assert_close(found, expected, tolerance=0.03)
    assert calls["buffers"] == 1 and calls["dispatch"] == calls["dispatch again"] > 2


def test_hybridep_is_refused_before_the_weights_are_read(model, tmp_path):
    for experts in (8, 6):  # these folders have no weights
        (tmp_path / str(experts)).mkdir()
        config = model("granitemoe", num_hidden_layers=1, num_local_experts=8, max_position_embeddings=256)
        shutil.copy(config / "config.json", tmp_path / str(experts))
        edit_json(tmp_path / f"{experts}/config.json", num_local_experts=experts)
    settings = load_settings(model=tmp_path / "8", parallel=EP2, **HYBRIDEP)
    refusals = run_on_ranks(partial(cluster_ranks.hybridep_refusals, other_model=tmp_path / "6"), settings)
    for refusal, need in zip(refusals, ("multiple of 4 experts", "PER_NVLINK_DOMAIN", "agree with"), strict=True):
        assert need in refusal and "moe.dispatcher=all_to_all" in refusal


def test_deepep_is_imported_only_to_dispatch_and_auto_survives_its_faults(tmp_path, monkeypatch, caplog):
    def is_chosen(dispatcher, parallel=EP2):
        settings = load_settings(model=tmp_path, moe={"dispatcher": dispatcher}, parallel=parallel)
        return hybridep.is_chosen(settings, on_cuda=True, bfloat16=True, assume_gpu=False)

    def assert_lacks(need):
        assert not is_chosen("auto")
        with pytest.raises(UserError, match=f"needs .*{need}.*all_to_all"):
            is_chosen("hybridep")

    assert_lacks("not installed")
    (tmp_path / "deep_ep.py").write_text("open(__file__ + '.imported', 'w').close()\nassert False, 'another NCCL'")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_chosen("auto", {"dp": 2}) and not (tmp_path / "deep_ep.py.imported").exists() and not caplog.text
    assert_lacks("another NCCL")
    assert "another NCCL" in caplog.text
    monkeypatch.setitem(sys.modules, "deep_ep", hybridep_stand_in)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert_lacks("nvcc")


def test_all_to_all_waits_once_in_a_layer_and_mixes_no_devices(model):
    folder, batch = model("qwen3_moe", num_hidden_layers=2), random_examples((9, 12))
    settings = {"model": folder, "dtype": "float32", "moe.experts": "torch_mm", "tuning": "full"}
    on_the_card = partial(cluster_ranks.step_on_the_card, batch=batch)
    found, waits = run_on_ranks(on_the_card, load_settings(**settings, parallel=EP2))
    assert_close(found, on_ranks.gradients(load_settings(**settings), batch), tolerance=1e-3)
    waits = [wait for wait in waits if not wait.startswith(FP32_GROUPED_MM)]
    assert len(waits) == 2 and all("token_dispatch.py" in wait for wait in waits), waits


def test_only_a_pipelines_first_pass_may_outlast_the_timeout(tmp_path):
    assert run_on_ranks(cluster_ranks.wait_for_a_slow_stage, load_settings(model=tmp_path, parallel={"pp": 2})) == 1


def test_a_rank_that_says_it_is_busy_is_not_taken_for_frozen():
    """In two jobs, rank 1 sends no heartbeats. In the first it has said so."""
    stores, aborted = [dist.HashStore(), dist.HashStore()], threading.Event()
    jobs = [[Watchdog(store, rank, 2, 0.5, lambda _: aborted.set()) for rank in (0, 1)] for store in stores]
    with jobs[0][1].busy():
        for watcher, _ in jobs:
            watcher.start()
        assert aborted.wait(60)
        for watcher, _ in jobs:
            watcher.stop()
    assert [store.check(["failure"]) for store in stores] == [False, True]


@pytest.mark.slow
def test_a_rank_ends_when_its_store_falls_silent(monkeypatch):
    """The store's process is frozen, so its socket stays open and answers nothing, as behind a link that is cut."""
    monkeypatch.setattr(watchdog, "_MAX_STORE_ERRORS", 1)
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0)
    serve = "import torch.distributed as d; s = d.TCPStore('127.0.0.1', 0, is_master=True); print(s.port); input()"
    with subprocess.Popen([sys.executable, "-uc", serve], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        errors = queue.SimpleQueue()
        try:
            watcher = Watchdog(dist.TCPStore("127.0.0.1", int(server.stdout.readline())), 0, 1, 1, errors.put)
            server.send_signal(signal.SIGSTOP)
            watcher.start()
            assert "first node no longer answers" in str(errors.get(timeout=60))
        finally:
            server.kill()
    watcher.stop()


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([("a", 0), ("b", 0), ("a", 0), ("b", 0)], [0, 0, 1, 1]),  # two nodes, on which no GPU was chosen
        ([("a", 3), ("a", 0)], [3, 0]),  # the caller has chosen
        ([("a0", 0), ("a1", 0)], [0, 0]),  # each rank sees one GPU
    ],
)
def test_ranks_in_a_callers_process_group_get_a_gpu_each(devices, expected):
    assert [distinct_device(devices, rank) for rank in range(len(devices))] == expected
