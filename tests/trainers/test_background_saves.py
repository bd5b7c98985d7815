"""A checkpoint is written while later steps run, and is then what a save in the foreground would have written."""

import errno
import threading
import time
from functools import partial

import pytest
import torch
from harness import slow_disk
from harness.rows import random_examples, write_rows
from harness.runs import RESUME, assert_same_run, column
from safetensors.torch import load_file

from graftwork import Engine, launch, load_settings
from graftwork.checkpoint import state
from graftwork.engine import background_save
from graftwork.report.page import ReportPage
from graftwork.trainers.validations import Validations

FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def recipe(model, tmp_path):
    return {
        "model": model("llama"),
        "data.train": write_rows(tmp_path / "rows.jsonl", random_examples((6, 17, 2, 21, 9))),
        "dtype": "float32",
        "output": tmp_path / "out",
        "train.batch_size": 2,
        "train.steps": 6,
        "train.save_every": 3,
        "optim.lr": 0.01,
        "optim.schedule": "constant",
        "report.answers": 0,
    }


def hold_writes(patch, until_step, look=lambda: None, error=None):
    """The writes of other threads wait for that step's update, call `look`, and then go on or raise `error`."""
    reached, write, update = threading.Event(), state.write_tensors, Engine.optim_step

    def optim_step(engine, lr):
        norm = update(engine, lr)
        if engine.steps == until_step:
            reached.set()
        return norm

    def write_tensors(path, tensors):
        if threading.current_thread() is not threading.main_thread():
            assert reached.wait(60)
            look()
            if error:
                raise error
        write(path, tensors)

    patch.setattr(Engine, "optim_step", optim_step)
    patch.setattr(state, "write_tensors", write_tensors)


def listed(recipe):
    return sorted(path.name for path in (recipe["output"] / "checkpoints").iterdir())


def test_a_checkpoint_holds_its_own_step_and_the_old_one_stays_until_it_is_there(command, recipe, monkeypatch):
    out, seen, reported = recipe["output"], [], []
    command("train", recipe, {"train.steps": 3, "output": out.with_name("three")})
    command("train", recipe, {"train.steps": 2})

    def on_save(_, run):
        step = run.history[-1]["step"]
        reported.append((step, load_file(out / f"checkpoints/step-{step:07}/tensors.safetensors")))

    hold_writes(monkeypatch, 6, lambda: seen.append(listed(recipe)))
    monkeypatch.setattr(ReportPage, "on_save", on_save)
    command("train", recipe, RESUME, {"train.keep_checkpoints": 1})
    assert seen == [[".step-0000003.partial", "step-0000002"]] and listed(recipe) == ["step-0000006"]
    assert [step for step, _ in reported] == [3, 6]
    expected = load_file(out.with_name("three") / "checkpoints/step-0000003/tensors.safetensors")
    torch.testing.assert_close(reported[0][1], expected, atol=0, rtol=0)


def test_a_failed_write_ends_the_run_and_its_last_step_is_still_saved(command, recipe, monkeypatch):
    with monkeypatch.context() as patch:
        hold_writes(patch, 5, error=FULL)
        stderr = command("train", recipe, {"train.steps": 7}, expect=1).err
    done = column(recipe["output"], "step")[-1]
    assert "No space left on device" in stderr and f"Saved step {done}" in stderr
    assert done in (5, 6) and listed(recipe) == [f"step-{done:07}"]
    command("train", recipe, RESUME, {"train.steps": 7})
    command("train", recipe, {"train.steps": 7, "output": recipe["output"].with_name("whole")})
    assert_same_run(recipe["output"].with_name("whole"), recipe["output"])


@pytest.mark.parametrize("error", [None, FULL], ids=["written", "failed"])
def test_the_best_step_counts_while_it_is_written_and_is_never_skipped(command, recipe, monkeypatch, error):
    monkeypatch.setattr(Validations, "ranked", lambda self: sorted(self.values))  # the first step stays the best
    hold_writes(monkeypatch, 3, error=error)
    best = {"data.holdout": 1, "train.eval_every": 1, "train.keep_best": True, "train.save_every": 0, "train.steps": 4}
    stderr = command("train", recipe, best, expect=int(bool(error))).err
    assert listed(recipe) == ([] if error else ["step-0000001", "step-0000004"])
    assert ("Step 1 had the best validation" in stderr and "starts it again" in stderr) == bool(error)


@pytest.mark.parametrize("short_of", ["free memory", "memory_gib"])
def test_without_room_for_a_copy_the_live_tensors_are_written(model, tmp_path, monkeypatch, caplog, short_of):
    engine = Engine(load_settings(model=model("llama"), dtype="float32", tuning="full", memory_gib=64))
    engine.save(tmp_path / "foreground")
    copies, copy = [], state.RankState.copied_to_host
    monkeypatch.setattr(state.RankState, "copied_to_host", lambda self: copies.append(self) or copy(self))
    engine.start_save(tmp_path / "copied").wait()
    if short_of == "memory_gib":  # the host has room for a state of this size, and the rank has not
        monkeypatch.setattr(state.RankState, "nbytes", 63 * 2**30)
    monkeypatch.setattr(background_save, "free_host_bytes", lambda: 2**40 if short_of == "memory_gib" else 2**10)
    with caplog.at_level("INFO", "graftwork"):
        engine.start_save(tmp_path / "live").wait()
    assert len(copies) == 1 and "no room for a copy" in caplog.text
    assert len({(folder / "graftwork_manifest.json").read_text() for folder in tmp_path.iterdir()}) == 1


def test_a_load_waits_for_the_folder_that_is_being_replaced(model, tmp_path, monkeypatch):
    engine, write = Engine(load_settings(model=model("llama"), dtype="float32")), state.write_tensors
    engine.save(tmp_path / "saved", {"is_new": False})
    monkeypatch.setattr(state, "write_tensors", lambda *arguments: time.sleep(0.2) or write(*arguments))
    engine.start_save(tmp_path / "saved", {"is_new": True}, overwrite=True)
    assert engine.load(tmp_path / "saved") == {"is_new": True}


def test_ranks_train_while_one_writes_and_all_learn_of_its_full_disk(model, tmp_path):
    settings = load_settings(model=model("llama"), dtype="float32", parallel={"tp": 2})
    outcomes = launch(partial(slow_disk.save_while_training, batch=random_examples((6, 9)), folder=tmp_path), settings)
    error = f"Cannot write {tmp_path}/.full.partial/tensors-00001.safetensors: File too large."
    assert outcomes == [(False, False, error)] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["background", "foreground"]
    assert len({(folder / "graftwork_manifest.json").read_text() for folder in tmp_path.iterdir()}) == 1
