"""Sends a run's metrics to TensorBoard or to Weights & Biases."""

import importlib
import logging
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from graftwork.algorithms.events import Metrics, RunStart, RunState
from graftwork.errors import UserError
from graftwork.report.figures import readings

logger = logging.getLogger(__name__)


def _require(package: str) -> None:
    """The package, its setting and graftwork's extra have one name."""
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"report.{package} needs the {package} package ({error}). "
            f"Install graftwork with its `{package}` extra, or remove report.{package}."
        ) from error


class TensorBoardTracker:
    def __init__(self) -> None:
        _require("tensorboard")
        self._writer: Any = None

    def started(self, run: RunStart) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        with self._until_failure():
            self._writer = EventFileWriter(str(run.folder / "tensorboard"), flush_secs=10)
            # Readers drop earlier events from this step on: those that a resume takes again.
            first_step = run.steps_done + 1 if run.steps_done else 0
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=start))

    def stepped(self, metrics: Metrics) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._writer:
            with self._until_failure():
                for step, values in readings(metrics):
                    scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
                    self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def saved(self, state: RunState) -> None:
        if self._writer:
            with self._until_failure():
                self._writer.flush()

    def closed(self, state: RunState) -> None:
        if self._writer:
            with self._until_failure():
                self._writer.close()

    @contextmanager
    def _until_failure(self) -> Iterator[None]:
        """Events that cannot be written neither end the run nor hide its own error."""
        try:
            yield
        except OSError as error:
            logger.warning("TensorBoard events cannot be written, and the run goes on without them: %s", error)
            self._writer = None


class WandbTracker:
    def __init__(self, project: str) -> None:
        _require("wandb")
        import wandb

        self._project = project
        self._remote: Any = None
        # Both checks happen here so that they fail before any weights load.
        with self._starting():
            self._settings = wandb.Settings(project=project, console="off", quiet=True)
            wandb.login()

    def started(self, run: RunStart) -> None:
        import wandb

        self._total_steps = run.total_steps
        id_file = run.folder / "wandb" / "run-id"
        with self._starting():
            run_id = (id_file.read_text().strip() if id_file.exists() else "") or uuid.uuid4().hex[:12]
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(run_id)
            self._remote = wandb.init(
                id=run_id,
                resume="allow",
                name=run.folder.resolve().name,
                dir=run.folder.resolve(),
                config=run.settings.model_dump(mode="json"),
                settings=self._settings,
            )
        # W&B's own step only rises, so it would discard the steps that a resume takes again.
        self._remote.define_metric("*", step_metric="step")

    def stepped(self, metrics: Metrics) -> None:
        for step, values in readings(metrics):
            self._remote.log({"step": step, **values})

    def saved(self, state: RunState) -> None:
        pass

    def closed(self, state: RunState) -> None:
        if self._remote is None:
            return
        complete = bool(state.history) and state.history[-1]["step"] >= self._total_steps
        try:
            self._remote.finish(exit_code=0 if complete else 1)
        except Exception as error:  # must not hide the run's own error
            logger.warning("The Weights & Biases run was not closed: %s", error)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # a login prompt is no result
                yield
        except Exception as error:  # the client raises its own, its service's and OS errors
            raise UserError(
                f"report.wandb={self._project}: Weights & Biases did not start ({error}). Check the project's name "
                "and `wandb login`, set WANDB_MODE=offline to log to the run's folder alone, or remove report.wandb."
            ) from error
