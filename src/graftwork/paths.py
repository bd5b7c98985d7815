"""Paths as users type them."""

import os
from os import PathLike
from pathlib import Path


def user_path(path: str | PathLike[str]) -> Path:
    """Expands `~`. As in a shell, an unknown `~name` is left as it is, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
