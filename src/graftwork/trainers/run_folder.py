"""A run's folder: who may write to it, its checkpoints, its logs and its result."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from graftwork.config.parse import flatten, load_settings
from graftwork.config.seed_sources import train_sources
from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.engine import ModelConfig, NewerFormatError, SavedState
from graftwork.errors import UserError
from graftwork.files import explain_write_errors, folders, user_path, write_atomically
from graftwork.files.manifest import CARD_FILE, verify_folder
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.json_log import JsonLog, MetricsLog
from graftwork.trainers.resume import ResultOrigin

log = logging.getLogger(__name__)

_RESULTS = ("adapter", "model")
_RUN_ENTRIES = ("metrics.jsonl", "rollouts.jsonl", "recipe.yaml", "checkpoints", *_RESULTS, "report.html")
_CHECKPOINT_NAME = r"step-(\d{7}|[1-9]\d{7,})"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.recipe, self.checkpoints = path, path / "recipe.yaml", path / "checkpoints"
        self.metrics = MetricsLog(path / "metrics.jsonl")
        self.rollouts = JsonLog(path / "rollouts.jsonl", ("group", "reward", "advantage"))
        self.damaged_steps: set[int] = set()  # of the checkpoints that `last_checkpoint` has skipped
        self._origin = path / ".result.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:07}"

    def last_checkpoint(self) -> SavedState | None:
        """The newest checkpoint that is sound. Every rank must call this, and checks its share of the files."""
        return self.first_sound_checkpoint(reversed(parallel_state.get_world_group().run_on_rank0(self._steps)))

    def first_sound_checkpoint(self, steps: Iterable[int]) -> SavedState | None:
        """Every rank must call this."""
        world = parallel_state.get_world_group()
        for step in steps:
            try:
                state = SavedState.open(self.checkpoint(step), world)
                if state.notes.get("step") != step or not {"clock", "settings", "data"} <= state.notes.keys():
                    raise UserError(f"{state.folder} does not hold step {step} of a run.")
                return state
            except NewerFormatError:
                raise
            except UserError as error:
                if step not in self.damaged_steps:
                    log.warning("Skipping a checkpoint that is not whole: %s", error)
                self.damaged_steps.add(step)
        return None

    def saved_steps(self) -> set[int]:
        """Of the checkpoints that are not known to be damaged."""
        return set(self._steps()) - self.damaged_steps

    def prune(self, newest: int, keep: int, best: int | None = None) -> None:
        """Removes old checkpoints other than `best`. A damaged one does not count among those to keep."""
        steps = [step for step in self._steps() if step <= newest]
        kept = [step for step in steps if step not in self.damaged_steps][-keep:]
        for step in set(steps) - {*kept, best}:
            folders.remove_folder(self.checkpoint(step))

    def set_aside(self, step: int) -> Path:
        """Renames a diverged checkpoint, so that no resume finds it."""
        aside = folders.free_name(self.checkpoints / f"diverged-{self.checkpoint(step).name}")
        with explain_write_errors(aside):
            return self.checkpoint(step).rename(aside)

    def results(self) -> list[Path]:
        return [self.path / name for name in _RESULTS if any((self.path / name).glob("*.safetensors"))]

    def record_result(self, origin: ResultOrigin) -> None:
        write_atomically(self._origin, [origin.model_dump_json().encode()])

    def result_origin(self, result: Path, saved: SavedState | None) -> ResultOrigin | None:
        """None if there is no such result. A step of 0 means that its step is not known."""
        if result not in self.results():
            return None
        with suppress(OSError, ValueError):
            return ResultOrigin.model_validate_json(self._origin.read_bytes())
        # Version 0.1.0 kept no record. Its result is of the last logged step, unless the log has grown since.
        steps = [line["step"] for line in self.metrics.read()]
        is_last = bool(steps) and result.stat().st_mtime >= self.metrics.path.stat().st_mtime
        step = max([0, *self.damaged_steps, *(steps if is_last else ())])
        with suppress(UserError):
            settings = saved.notes["settings"] if saved else flatten(load_settings(self.recipe))
            return ResultOrigin(step=step, settings=settings)
        return ResultOrigin(step=0, settings={})

    def is_sound(self, result: Path) -> bool:
        """Every rank must call this. A result of version 0.1.0 has no checksums, and passes."""
        try:
            verify_folder(result, parallel_state.get_world_group(), required=self._origin.exists(), skip=CARD_FILE)
        except UserError:
            return False
        return True

    def check_inputs_are_spared(self, result: Path, given: Settings, config: ModelConfig) -> None:
        replaced = {path.resolve() for path in (result, *self.checkpoints.glob("step-*"))}
        if config.source.folder.resolve() in replaced:
            raise UserError(f"This run would write over model={given.model}. Choose another output.")
        teacher, adapter = config.teacher.model if config.teacher else None, config.adapter.folder
        if teacher and replaced & {path.resolve() for path in (teacher.source.folder, teacher.adapter.folder) if path}:
            raise UserError(f"This run would write over its teacher, in {self.path}. Choose another output.")
        if given.adapter and adapter and adapter.resolve() in replaced:
            raise UserError(
                f"This run would write over adapter={given.adapter}. Choose another output; resume=true needs no "
                "adapter=."
            )

    def check_can_start_again(self) -> None:
        """For a folder that has no sound checkpoint."""
        if results := self.results():
            raise UserError(
                f"{results[0]} has no sound checkpoint to resume, and starting again would write over it. To train it "
                f"further, give {results[0].name}={results[0]} and another output."
            )
        if self.damaged_steps:
            raise UserError(
                f"No checkpoint in {self.checkpoints} is sound. Restore one from a copy, or move that folder away to "
                "start the run again."
            )
        if self.recipe.exists():
            log.warning("%s has no checkpoint, so its run starts again.", self.path)

    def recover(self) -> None:
        """Clears up after a process that was killed while it wrote a checkpoint or the result."""
        folders.recover_all(self.checkpoints, _CHECKPOINT_NAME)
        for name in _RESULTS:
            folders.recover((self.path / name).resolve())

    def begin(self, recipe: str, steps_done: int) -> list[Metrics]:
        """Writes the recipe, drops what was logged after `steps_done`, and returns the metrics that remain."""
        with explain_write_errors(self.recipe):
            if self.recipe.exists() and not _is_generated(self.recipe):
                folders.keep_aside(self.recipe, self.recipe)
        write_atomically(self.recipe, [recipe.encode()])
        self.rollouts.rewind(steps_done)
        self.metrics.rewind(steps_done)
        return self.metrics.history()

    def _steps(self) -> list[int]:
        """Leaves out the folders in which pruning has left nothing but the user's files."""
        files = (*self.checkpoints.glob("step-*/state.json"), *self.checkpoints.glob("step-*/tensors*.safetensors"))
        names = (re.fullmatch(_CHECKPOINT_NAME, file.parent.name) for file in files)
        return sorted({int(name[1]) for name in names if name})


def _is_generated(recipe: Path) -> bool:
    """False for a recipe that a person has written or commented on."""
    try:
        text = recipe.read_text(encoding="utf-8")
        values = yaml.safe_load(text)
    except (ValueError, yaml.YAMLError):
        return False
    has_defaults = isinstance(values, dict) and {"resume", "kernels", "seed"} <= values.keys()  # people leave them out
    return (
        has_defaults and not recipe.is_symlink() and yaml.safe_dump(values, sort_keys=False, allow_unicode=True) == text
    )


@contextmanager
def claim_run_folder(settings: Settings) -> Iterator[RunFolder]:
    """Locks the folder for rank 0, which alone may change it."""
    # The default is the same for the same model and data, so that `resume=true` finds it.
    sources = train_sources(settings)[:3]  # few enough for the name of a folder
    names = Path(settings.model).name, *(source.name or Path(source.path).name.split(".")[0] for source in sources)
    default = Path("runs") / re.sub(r"[^\w.]+", "-", "-".join(names)).strip("-.")
    path = user_path(settings.output) if settings.output else default
    with ExitStack() as stack:
        parallel_state.get_world_group().run_on_rank0(lambda: _lock(path, settings.resume, stack))
        folder = RunFolder(path)
        parallel_state.get_world_group().run_on_rank0(folder.recover)
        yield folder


def _lock(path: Path, resume: bool, stack: ExitStack) -> None:
    def remove_if_unused() -> None:
        if set(path.iterdir()) <= {lock}:
            shutil.rmtree(path, ignore_errors=True)

    is_new, lock = not path.exists(), path / ".lock"
    try:
        path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(lock).acquire(blocking=False))
    except Timeout:
        raise UserError(f"output={path} is in use by a run that is still going. Stop it, or choose another.") from None
    except OSError as error:
        raise UserError(f"output={path} cannot be made a folder to write in: {error.strerror}.") from None
    if is_new:  # a run that fails before it starts leaves nothing behind
        stack.callback(remove_if_unused)
    if found := next((name for name in _RUN_ENTRIES if (path / name).exists()), None):
        if not resume:
            raise UserError(
                f"output={path} already holds a run ({found}). Continue it with resume=true, or choose another."
            )
        if not (path / "recipe.yaml").exists():
            raise UserError(f"output={path} holds {found} but no recipe.yaml, so it cannot be resumed. Choose another.")
