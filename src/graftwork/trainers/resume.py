"""What a resume may change, and what it must leave as it was."""

import logging
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from graftwork.config.parse import flatten, with_overrides
from graftwork.config.settings import SETTINGS, Settings
from graftwork.engine import ModelConfig, SavedState, Sizes
from graftwork.errors import UserError

log = logging.getLogger(__name__)


class ResultOrigin(BaseModel):
    """How a run's adapter or model was trained, for when the checkpoint that it was exported from is lost."""

    format_version: int = 1
    step: int
    settings: dict[str, Any]
    data: dict[str, str] = {}  # fingerprints, by setting
    clock: datetime | None = None  # that chat templates saw
    kept_step: int | None = None  # under train.keep_best, the step whose weights it holds; `step` is the run's last
    stopped_early: bool = False  # by train.patience

    def is_result_of(self, settings: Settings, data: Mapping[str, str], total_steps: int) -> bool:
        """Whether training from the start under these settings would only make the same result again."""
        current = flatten(settings)
        is_same_layout = all(self.settings.get(key) == current[key] for key in ("lora.export", "lora.uniform_rank"))
        is_same_data = all(self.data.get(key, fingerprint) == fingerprint for key, fingerprint in data.items())
        is_same_recipe = is_same_layout and not _changed_settings(self.settings, settings)
        is_at_the_end = self.step == total_steps or (self.stopped_early and self.step < total_steps)
        return is_at_the_end and is_same_data and is_same_recipe


def continue_warm_start(settings: Settings, earlier: Mapping[str, Any], saved: SavedState | None) -> Settings:
    """A warm start goes on with the dropout that it had. Without `adapter=`, its checkpoint gives the shape."""
    # A change of `tuning` is left to `check_same_settings`, whose message names the real mistake.
    if not (earlier and (earlier.get("adapter") or settings.adapter)) or settings.tuning == "full":
        return settings
    changes = {} if "dropout" in settings.lora.model_fields_set else {"lora.dropout": earlier["lora.dropout"]}
    if saved and not settings.adapter:
        changes["adapter"] = str(saved.folder)
    return with_overrides(settings, changes)


def record_sizes(config: ModelConfig) -> dict[str, Any]:
    """For a checkpoint's notes. The sizes decide how a step is cut up, and so the last bits of its result."""
    return {"micro_batch_tokens": config.micro_batch_tokens, "cache_gib": config.cache_gib, "for": _sized_for(config)}


def earlier_sizes(recorded: Mapping[str, Any] | None, config: ModelConfig) -> Sizes | None:
    """The recorded sizes, unless they were chosen for another kind of device or under other settings."""
    if not recorded or recorded["for"] != _sized_for(config):
        return None
    return Sizes(recorded["micro_batch_tokens"], recorded["cache_gib"])


def _sized_for(config: ModelConfig) -> list[Any]:
    settings = config.settings
    given = settings.memory_gib, settings.train.micro_batch_tokens, settings.sampling.cache_limit
    return [config.runtime.device.type, *config.parallel_dims, *given]


def check_same_settings(saved: Mapping[str, Any], settings: Settings) -> None:
    changed = _changed_settings(saved, settings)
    for key, value in changed.items():
        if SETTINGS[key].on_resume in ("fixed", "adapter_shape"):
            raise UserError(
                f"This run was started with {key}={_as_text(saved[key])}, and cannot resume with {_as_text(value)}. "
                "Restore it, or choose another output."
            )
    for key, value in changed.items():
        # A teacher that has only moved is no news, unlike one that comes or goes.
        if SETTINGS[key].on_resume == "logged" or (key.startswith("distill.teacher") and None in (value, saved[key])):
            log.info("Resuming with %s=%s; it was %s.", key, _as_text(value), _as_text(saved[key]))


def check_result_is_continued(result: Path, origin: ResultOrigin, settings: Settings, total_steps: int) -> None:
    """For a result that is ahead of the checkpoint: its steps must be trained again as they were, and all of them."""
    keys = [key for key in _changed_settings(origin.settings, settings) if SETTINGS[key].on_resume == "logged"]
    changed = [f"{key}={_as_text(origin.settings[key])}" for key in keys if key not in ("train.steps", "train.epochs")]
    if changed or total_steps < origin.step:
        raise UserError(
            f"{result} was trained to step {origin.step}{f' with {changed[0]}' if changed else ''}, and has no sound "
            "checkpoint of that step. This resume would write over it with something else. Train as it was trained, "
            "and at least as far, or move it away first."
        )


def check_same_data(saved: Mapping[str, str], fingerprints: Mapping[str, str], new_run_advice: str) -> None:
    """Validation rows may be added or left out, but not swapped: one curve would then mix two measures."""
    for key, fingerprint in fingerprints.items():
        if saved.get(key, fingerprint) != fingerprint:
            if key == "adapter":
                raise UserError("adapter= is not what this run started from. Restore it, or choose another output.")
            way_on = "leave out data.eval." if key == "data.eval" else f"start a new run. {new_run_advice}"
            raise UserError(
                f"{key} does not give the tokens that this run was started on: its rows, the tokenizer, the template "
                "or data.max_length have changed (or data.max_rows, data.overflow or the sources' weights), or another "
                f"version of graftwork read them differently. Restore them, or {way_on}"
            )


def check_same_teacher(saved: str, fingerprint: str) -> None:
    if saved != fingerprint:
        raise UserError(
            "The teacher is not the one that this run was started with: the weights of distill.teacher or of "
            "distill.teacher_adapter differ. Restore them, or start a new run with another output."
        )


def _changed_settings(saved: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The new value of each changed setting that bears on the result. A warm start's shape is its adapter's."""
    ignored = ("free", "adapter_shape") if saved.get("adapter") or settings.adapter else ("free",)
    changed = {key: value for key, value in flatten(settings).items() if saved.get(key, value) != value}
    return {key: value for key, value in changed.items() if SETTINGS[key].on_resume not in ignored}


def _as_text(value: Any) -> str:
    if value is None:
        return "unset"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
