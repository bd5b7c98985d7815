"""What a run says in its result's model card: the data, the settings and the results, without paths or secrets."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from graftwork.config.parse import flatten, to_recipe
from graftwork.config.reward_specs import is_reward_model, split_label
from graftwork.config.settings import SETTINGS, Settings
from graftwork.config.sources import gym_task
from graftwork.config.training import training_values
from graftwork.data.readers.arrow_rows import HUB_SOURCE
from graftwork.engine import Contents, ModelCard, ModelConfig, code_block, code_span, summarize
from graftwork.files import folders, user_path
from graftwork.files.manifest import CARD_FILE
from graftwork.hub import public_name
from graftwork.trainers.callbacks import Metrics

log = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("algorithm", "tuning", "seed", "train.batch_size", "optim.name", "optim.schedule")
_SHAPE = ("lora.rank", "lora.alpha", "lora.targets")
_NEVER_SHOWN = ("output", "resume", "report.", "serve.")  # they say nothing of the weights, and may be private
_FILE_KEYS = ("data.template", "rl.reward", "rl.environment", "rl.agent")  # besides the model, the adapter and the data
_SECRET_NAME = re.compile(r"key|secret|password|credential|(auth|access|api|hf)_?token|^token$", re.IGNORECASE)
_URL = re.compile(r"\b([a-z][a-z0-9+.-]*)://\S+", re.IGNORECASE)
_HIDDEN = "(not shown)"
_TRAINING_METRICS = ("loss", "reward", "teacher_kl")


class RunCard:
    """Make it while the run's inputs are still in place, since that tells a local folder from an id on the hub."""

    def __init__(
        self, settings: Settings, config: ModelConfig, warm_start: str | None, revisions: Mapping[str, str]
    ) -> None:
        """`revisions` has the commit of each model or adapter that came from the hub."""
        export, text = None if config.tunes_base else config.adapter.export_options, config.processor
        self._contents = Contents(
            settings, config.schema, export, text.files.tokenizer_files.exists, text.chat.names_in_use
        )
        self._trainable = summarize(config)["Trainable"]
        self._base = _describe_model(settings.model, revisions)
        self._datasets: list[str] = []
        judges = filter(is_reward_model, settings.rl.reward if settings.is_rl else ())
        self._reward_models = [_describe_model(split_label(spec)[0], revisions) for spec in judges]
        values, defaults = training_values(settings), flatten(Settings(model=settings.model))
        shown = ("model", *_ALWAYS_SHOWN, *(() if warm_start else _SHAPE))
        self._values = {
            key: self._public(key, value)
            for key, value in (values | {"adapter": None}).items()
            if (key in shown or value != defaults[key]) and not key.startswith(_NEVER_SHOWN)
            if not (warm_start and SETTINGS[key].on_resume == "adapter_shape")
        }
        if warm_start:
            is_on_hub = warm_start in revisions
            self._values["adapter"] = warm_start if is_on_hub else public_name(os.path.abspath(warm_start)).name  # noqa: PTH100

    def text(self, history: Sequence[Metrics], step: int, rows: tuple[int, int]) -> str:
        """The card of the weights after `step`. `rows` counts those to train on and those held out."""
        sections = ["## Training", self._training(history, step, rows), *_results(history, step), "## Settings"]
        sections.append("The others have graftwork's defaults. A local file or folder is given by its name alone.")
        sections.append(code_block("yaml", to_recipe(self._values)))
        metadata: dict[str, Any] = {"tags": ["graftwork", self._contents.settings.algorithm]}
        metadata |= {"datasets": list(dict.fromkeys(self._datasets))} if self._datasets else {}
        return ModelCard(metadata, below="\n\n".join(sections)).render(self._contents)

    def _training(self, history: Sequence[Metrics], step: int, rows: tuple[int, int]) -> str:
        def sources(key: str) -> str:
            entries = self._values[key] if isinstance(self._values[key], list) else [self._values[key]]
            return ", ".join(code_span(entry["path"] if isinstance(entry, dict) else entry) for entry in entries)

        lines = [line for line in history if line["step"] <= step]
        is_chosen = self._contents.settings.train.keep_best and len(lines) < len(history)
        length = f"{step:,}" + (", where validation was best" if is_chosen else "")
        if len(lines) == step:  # the user may have removed lines from the log
            trained = sum(line["trained_tokens"] for line in lines)
            length += f" (epochs: {lines[-1]['epoch']:.3g}, trained tokens: {trained:,.0f})"
        held_out = sources("data.eval") if "data.eval" in self._values else "the training data"
        if "data.train" in self._values:
            data = f"{rows[0]:,} rows of {sources('data.train')}"
        else:
            data = f"The tasks that {sources('rl.agent' if 'rl.agent' in self._values else 'rl.environment')} brings"
        facts = {
            "Base": self._base,
            "Method": f"`{self._contents.settings.algorithm}` in graftwork, on {self._trainable}",
            "Data": data,
            **({"Held out": f"{rows[1]:,} rows of {held_out}"} if rows[1] else {}),
            **({"Reward model": ", ".join(self._reward_models)} if self._reward_models else {}),
            "Steps": length,
        }
        return "\n".join(f"- **{label}:** {text}" for label, text in facts.items())

    def _public(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._public(key, entry) for entry in value]
        if isinstance(value, dict) and key in ("data.train", "data.eval"):
            return {name: self._public(key if name == "path" else "", entry) for name, entry in value.items()}
        if isinstance(value, dict):
            has_secrets = key == "data.template_args"
            return {
                name: _HIDDEN if has_secrets and _SECRET_NAME.search(name) else self._public(key, entry)
                for name, entry in value.items()
            }
        if not isinstance(value, str):
            return value
        if key in ("model", "distill.teacher", "distill.teacher_adapter"):
            return public_name(value).name
        if key in ("data.train", "data.eval", "rl.environment") and gym_task(value) is not None:
            return value
        if key in ("data.train", "data.eval"):
            return self._public_source(value, is_trained_on=key == "data.train")
        if key == "rl.reward" and is_reward_model(value):
            source, label = split_label(value)
            return public_name(source).name + (f":{label}" if label else "")
        if key == "rl.environment" and value.startswith("openenv:"):
            return f"openenv:{_HIDDEN}"
        if _URL.search(value):  # a host may be private, and a URL may hold a password
            return _URL.sub(rf"\1://{_HIDDEN}", value)
        is_path = key in _FILE_KEYS or (value.startswith(("/", "~")) and os.path.exists(user_path(value)))  # noqa: PTH110
        return PurePath(value).name if is_path else value

    def _public_source(self, source: str, is_trained_on: bool) -> str:
        path = user_path(source)
        if path.exists():
            return Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its own name)
        if not (on_hub := HUB_SOURCE.fullmatch(source)):
            return path.name  # a glob
        self._datasets += [on_hub["name"]] if is_trained_on else []
        return source


def card_files(result: Path, card: str) -> dict[str, str]:
    """The card for `Engine.export`, unless the result has a README.md that the user has written or edited."""
    if not folders.has_users_card(result):
        return {CARD_FILE: card}
    log.info("%s is your own, so it is kept as it is. Remove it to get a new one on a resume.", result / CARD_FILE)
    return {}


def _describe_model(source: str, revisions: Mapping[str, str]) -> str:
    public = public_name(source)
    commit = revisions.get(source) or public.revision
    return code_span(public.name) + (f" at commit `{commit}`" if commit else "")


def _results(history: Sequence[Metrics], step: int) -> list[str]:
    first, last = (next((line for line in history if line["step"] == wanted), {}) for wanted in (1, step))
    if not last:
        return []
    rows = [(key, first.get(f"initial_{key}"), last[key]) for key in last if key.startswith("eval_")]
    rows += [(key, first.get(key), last[key]) for key in _TRAINING_METRICS if key in last]
    table = [f"| Metric | At the start | At step {step:,} |", "|---|--:|--:|"]
    for key, start, end in rows:
        label = code_span(key).replace("|", "\\|")  # a bar in a source's name would end the cell, and its code span
        table.append(f"| {label} | {'' if start is None else f'{start:.4g}'} | {end:.4g} |")
    note = "A metric that begins with `eval_` is of the held-out rows. The others are of one training batch each."
    return ["## Results", "\n".join(table), note]
