"""What an engine with offloaded weights reads, and what it does when the files let it down."""

import gc
import os
import shutil
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from harness.checks import assert_identical
from harness.offloading import TIGHT, cut_short_on_one_rank, engine_with, settings_of
from harness.rows import random_examples, write_rows
from harness.runs import RESUME, column
from safetensors.torch import load_file

from graftwork import Engine, Example, RunError, launch
from graftwork.batch.example import Replay
from graftwork.checkpoint.weight_source import WeightSource
from graftwork.offload.reader import WeightReader

LAYERS, EXPERTS = 6, 8


@pytest.fixture
def deep(model):
    return model("qwen3_moe", num_hidden_layers=LAYERS, num_experts=EXPERTS)


@pytest.fixture
def reads(monkeypatch):
    """The (module, expert) of every read."""
    found, read = [], WeightSource.read
    monkeypatch.setattr(WeightSource, "read", lambda self, *args: (found.append(args[:2]), read(self, *args)))
    return found


def bytes_from_files():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("slots", [2 * EXPERTS, EXPERTS, 3])
def test_a_weight_is_read_at_most_twice_whatever_the_batch(deep, reads, slots):
    # Watching the resident size would read files in /proc, which count as well.
    plan = {"expert_slots": slots, "micro_batches_per_sweep": 9, "resident_limit": None}
    engine = engine_with(settings_of(deep), plan)
    batch = random_examples((40,) * 9)
    for _ in range(2):  # the second step reads ahead by what the first needed
        reads.clear()
        before, counted = bytes_from_files(), engine.weight_reads.bytes
        engine.forward_backward(batch)
        assert max(map(reads.count, reads)) == 2
    size = (deep / "model.safetensors").stat().st_size
    assert size < bytes_from_files() - before < 2 * size
    assert engine.weight_reads.bytes - counted == pytest.approx(bytes_from_files() - before, rel=0.02)


def routed_to(experts, length=12):
    routes = np.broadcast_to(np.array(experts, np.int16), (length - 1, LAYERS, 2))
    return Example(range(length), replay=Replay(routes=routes))


@pytest.mark.parametrize("slots", [12, 6])
def test_experts_that_were_read_ahead_outlast_those_that_a_late_micro_batch_needs(deep, reads, slots):
    engine = engine_with(settings_of(deep), {"expert_slots": slots, "micro_batches_per_sweep": 5})
    random = np.random.default_rng(0)
    for _ in range(3):
        reads.clear()
        engine.forward_backward([routed_to(random.permutation(EXPERTS)[:2], 30) for _ in range(5)])
        assert max(map(reads.count, reads)) == 2


@pytest.mark.parametrize("plan", [{}, TIGHT], ids=["whole layers", "blocks"])
def test_only_experts_with_rows_are_read(deep, reads, plan):
    engine = engine_with(settings_of(deep), plan)
    for experts in ((1, 6), (2, 5)):
        reads.clear()
        engine.forward_backward([routed_to(experts)])
        assert {expert for _, expert in reads} == {None, *experts}


def test_the_most_used_experts_stay(deep, reads):
    """Each layer needs one expert in every pass, and seven others in turn, for which the slots have no room."""
    engine = engine_with(settings_of(deep), {"expert_slots": LAYERS + 2})
    for turn in range(21):
        if turn == 14:
            reads.clear()
        engine.score([routed_to((0, 1 + turn % 7))])
    assert {expert for _, expert in reads} == {None, *range(1, 8)}


def test_an_interrupted_pass_leaves_nothing_behind_and_nor_does_a_dropped_engine(model, monkeypatch):
    engine, batch = engine_with(settings_of(model("qwen3_moe")), TIGHT), random_examples((30, 25))
    waits, wait = [], WeightReader.wait

    def wait_or_interrupt(reader, pending):
        waits.append(None)
        if len(waits) == interrupted:
            raise KeyboardInterrupt
        wait(reader, pending)

    monkeypatch.setattr(WeightReader, "wait", wait_or_interrupt)
    interrupted = None
    engine.forward_backward(batch)
    expected, count = engine.gradients(), len(waits)
    for interrupted in (1, count // 3, 2 * count // 3):  # noqa: B007
        waits.clear()
        with pytest.raises(KeyboardInterrupt):
            engine.forward_backward(batch)
        engine.forward_backward(batch)
        assert_identical(engine.gradients(), expected)

    gc.collect()
    gc.disable()
    try:
        reader = weakref.ref(engine._model.streamer.reader)
        del engine
        assert reader() is None
    finally:
        gc.enable()


def test_weights_are_quantized_once_and_again_if_the_checkpoint_changes(deep, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork.checkpoint.weight_source.cache_folder", lambda: tmp_path / "cache")
    folder, batch = shutil.copytree(deep, tmp_path / "model"), random_examples()

    def cache_after_loading():
        assert_identical(engine_with(settings_of(folder, quantize="nf4"), {}).score(batch), expected)
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.bin")}

    expected = engine_with(settings_of(folder, quantize="nf4")).score(batch)
    first = cache_after_loading()
    assert len(first) == 6 * LAYERS and cache_after_loading() == first
    os.truncate(damaged := next(iter(first)), 10)
    assert [path for path, time in cache_after_loading().items() if time != first[path]] == [damaged]
    (folder / "model.safetensors").touch()
    assert len(cache_after_loading()) == 2 * len(first)


def overwrite_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


DAMAGE = {
    "has changed": overwrite_the_end,
    "has been cut short": lambda path: os.truncate(path, 30_000),
    "can no longer be read": Path.unlink,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_stops_a_run_with_its_last_step_saved(command, deep, tmp_path, monkeypatch, cause):
    weights = shutil.copytree(deep, tmp_path / "model") / "model.safetensors"
    rows = write_rows(tmp_path / "rows.jsonl", random_examples((20,) * 8))
    recipe = {"model": weights.parent, "data.train": rows, "train.steps": 3, "train.batch_size": 2, "offload": "disk"}
    command("train", recipe, {"output": tmp_path / "whole"})
    assert all(0 <= share < 1 for share in column(tmp_path / "whole", "weights_wait"))
    assert all(column(tmp_path / "whole", "weights_read_gib"))

    def step_and_damage(engine, *args, step=Engine.optim_step):
        norm = step(engine, *args)
        if engine.steps == 2:
            DAMAGE[cause](weights)
        return norm

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "optim_step", step_and_damage)
        said = " ".join(command("train", recipe, {"output": tmp_path / "run"}, expect=1).err.split())
    assert f"model.safetensors {cause}" in said and "Saved step 2" in said
    shutil.copyfile(deep / weights.name, weights)
    command("train", recipe, {"output": tmp_path / "run", "offload": "none"}, RESUME)
    assert column(tmp_path / "run", "loss") == column(tmp_path / "whole", "loss")
    assert_identical(*(load_file(tmp_path / run / "adapter/adapter_model.safetensors") for run in ("run", "whole")))


def test_sampling_stops_too(deep, tmp_path):
    folder = shutil.copytree(deep, tmp_path / "model")
    engine = engine_with(settings_of(folder), TIGHT)
    overwrite_the_end(folder / "model.safetensors")
    with pytest.raises(RunError, match="has changed"):
        engine.sample([[1, 2]], max_new_tokens=2)


def test_all_ranks_stop_together_if_one_cannot_read(deep, tmp_path):
    folders = [deep, shutil.copytree(deep, tmp_path / "model")]
    run = partial(cut_short_on_one_rank, batch=random_examples(), folders=folders)
    errors = launch(run, settings_of(deep, parallel={"dp": 2, "ep": 2}))
    assert len(errors) == 2 and all(f"{folders[1]}/model.safetensors has been cut short" in error for error in errors)
