"""Reads a run's folder for a comparison, whatever state it is in. It changes nothing, and imports no torch."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.config.parse import load_settings
from graftwork.config.settings import Settings
from graftwork.errors import RunError, UserError
from graftwork.files import read_json, user_path
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.json_log import MetricsLog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordedRun:
    name: str
    settings: Settings | None  # None if its recipe.yaml is lost or damaged
    history: list[Metrics]
    origin: dict[str, Any]  # its .result.json, which version 0.1.0 did not write

    @property
    def last_step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def kept_step(self) -> int | None:
        """The step that `train.keep_best` has made the result, unless the run has gone on since."""
        step = self.origin.get("kept_step")
        return step if isinstance(step, int) and self.origin.get("step") == self.last_step else None

    @property
    def status(self) -> str:
        if self.origin.get("stopped_early") and self.origin.get("step") == self.last_step:
            return "stopped early"
        if not self.history:
            return "no steps logged"
        if not self.settings:
            return "unknown"
        steps, epochs = self.settings.train.steps, self.settings.train.epochs or 1
        is_finished = self.last_step >= steps if steps else self.history[-1]["epoch"] >= epochs - 1e-9
        return "finished" if is_finished else "unfinished"


def read_runs(arguments: Sequence[str]) -> list[RecordedRun]:
    """A shell's `runs/*` may match other things too, which are left out with a warning."""
    folders: dict[Path, Path] = {}
    others = []
    for argument in arguments:
        if not os.path.lexists(path := user_path(argument)):
            raise UserError(f"{argument} does not exist. Give the folders of runs, as in graftwork compare runs/*.")
        # `train` prints the path of the result, which is inside the run's folder.
        candidates = (path, path.absolute().parent) if path.name in ("adapter", "model") else (path,)
        if folder := next(filter(_is_run, candidates), None):
            folders.setdefault(folder.resolve(), Path(os.path.abspath(folder)))  # noqa: PTH100 (a link keeps its name)
        else:
            others.append(argument)
    if not folders:
        raise UserError(f"{others[0]} has no metrics.jsonl or recipe.yaml. Give the output folder of a training run.")
    for other in others:
        log.warning("%s is not the folder of a training run, and is left out.", other)
    paths = list(folders.values())
    return list(map(_read_run, paths, _short_names(paths)))


def _is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("metrics.jsonl", "recipe.yaml"))  # noqa: PTH113 (never raises)


def _short_names(folders: Sequence[Path]) -> list[str]:
    """As little of each path's end as tells it from the others."""
    depths = [1] * len(folders)
    while True:
        names = [str(Path(*folder.parts[-depth:])) for folder, depth in zip(folders, depths, strict=True)]
        if len(counts := Counter(names)) == len(names):
            return names
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]


def _read_run(folder: Path, name: str) -> RecordedRun:
    settings, history, origin = None, [], {}
    try:
        settings = load_settings(folder / "recipe.yaml")
    except UserError as error:
        log.warning("The settings of %s are left out. %s", name, error)
    try:
        history = MetricsLog(folder / "metrics.jsonl").history()
    except RunError as error:
        log.warning("The metrics of %s cannot be read: %s", name, error.__cause__)
    with suppress(UserError):
        origin = read_json(folder / ".result.json")
    return RecordedRun(name, settings, history, origin)
