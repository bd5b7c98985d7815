import json
import os
import sys

import pytest
from harness.run_events import line, start, watch
from rich.console import Console
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from graftwork import Settings, UserError
from graftwork.report.callbacks import TensorBoardTracker, WandbTracker, callbacks_for

INTERRUPTED = [line(1, loss=3, initial_eval_loss=4), line(2, loss=9), line(3, loss=9, eval_loss=9)]
RESUMED = [INTERRUPTED[0], line(2, loss=2), line(3, loss=1), line(4, loss=0.5, eval_loss=1.5)]


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def wandb_records(path):
    """Parses a small offline W&B file. The file and each record start with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7:end])
        rest = rest[end:]


def by_key(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("steps_done", [0, 1])
def test_tensorboard_forgets_the_steps_that_a_resume_repeats(tmp_path, steps_done):
    watch(TensorBoardTracker(), start(tmp_path, 4), INTERRUPTED)
    # Readers order files by name, and names made within one second need not sort by age.
    next(tmp_path.glob("tensorboard/*")).rename(tmp_path / "tensorboard" / "events.out.tfevents.0")
    watch(TensorBoardTracker(), start(tmp_path, 4, steps_done), RESUMED)
    events = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 3), (2, 2), (3, 1), (4, 0.5)]
    assert [(event.step, event.value) for event in events.Scalars("eval_loss")] == [(0, 4), (4, 1.5)]
    # The TensorBoard server uses another reader, which purges only at a second start event.
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in served.Tensors("loss")] == [1, 2, 3, 4]


def test_events_that_cannot_be_written_cost_one_warning(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    watch(TensorBoardTracker(), start(tmp_path, 4), RESUMED)
    assert caplog.text.count("TensorBoard events cannot be written") == 1


def test_wandb_continues_one_run_in_the_runs_folder(tmp_path, capfd):
    watch(WandbTracker("grafts"), start(tmp_path, 4), INTERRUPTED)
    watch(WandbTracker("grafts"), start(tmp_path, 4, steps_done=1), RESUMED)
    assert capfd.readouterr().out == ""

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "grafts", tmp_path.name)
    assert by_key(first.config.update).items() >= Settings(model="tiny").model_dump(mode="json").items()
    assert any(record.metric.step_metric == "step" for record in records)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    rows = [by_key(record.history.item) for record in records if record.HasField("history")]
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 2, 3, 4]
    assert rows[0]["eval_loss"] == 4
    assert rows[-1].items() >= RESUMED[-1].items()


def test_wandb_that_cannot_start_names_the_fix_before_the_run():
    with pytest.raises(UserError, match=r"report\.wandb=team/grafts: .*project.*WANDB_MODE=offline"):
        callbacks_for(Settings(model="tiny", report={"wandb": "team/grafts"}), Console())


@pytest.mark.parametrize(("package", "value"), [("tensorboard", True), ("wandb", "grafts")])
def test_a_tracker_that_is_not_installed_names_its_extra(monkeypatch, package, value):
    with monkeypatch.context() as uninstalled:
        uninstalled.setitem(sys.modules, package, None)
        with pytest.raises(UserError, match=f"`{package}` extra"):
            callbacks_for(Settings(model="tiny", report={package: value}), Console())


@pytest.mark.parametrize(
    ("report", "trackers"),
    [({}, []), ({"tensorboard": True, "wandb": "grafts"}, ["TensorBoardTracker", "WandbTracker"])],
)
def test_trackers_watch_only_when_asked(report, trackers):
    callbacks = callbacks_for(Settings(model="tiny", report=report), Console())
    assert [type(callback).__name__ for callback in callbacks] == ["ReportPage", "ProgressDisplay", *trackers]
