"""Tells the entries of `rl.reward` apart without the network: built-ins, functions and reward models."""

import os
import re

from graftwork.files import user_path

BUILTIN_REWARDS = ("exact_match", "number", "regex", "math")  # trainers/rewards/builtin.py defines them

_PYTHON_FILE = re.compile(r".*\.py(:[^/]*)?", re.DOTALL)


def is_reward_model(spec: str) -> bool:
    """A hub id must have its owner, so that a misspelt built-in is never looked for on the hub."""
    if spec in BUILTIN_REWARDS or _PYTHON_FILE.fullmatch(spec):
        return False
    source, _ = split_label(spec)
    return "/" in source or _is_folder(source)


def split_label(spec: str) -> tuple[str, str]:
    """A reward model is MODEL or MODEL:LABEL. Returns both parts, of which the label may be empty."""
    source, _, label = spec.rpartition(":")
    return (source, label) if source and "/" not in label and not _is_folder(spec) else (spec, "")


def reward_name(spec: str) -> str:
    """As TRL names its metric: a function's own name, or the last part of a model's."""
    if not is_reward_model(spec):
        return spec.rpartition(":")[2]
    return user_path(split_label(spec)[0]).absolute().name


def _is_folder(source: str) -> bool:
    return os.path.isdir(user_path(source))  # noqa: PTH112 (never raises)
