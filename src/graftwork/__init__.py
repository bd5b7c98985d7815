"""Post-training of dense and Mixture-of-Experts language models.

The names in `__all__`, and those of `graftwork.families`, are the public Python surface. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graftwork.errors import RunError, UserError

if TYPE_CHECKING:
    from graftwork.batch.example import Example
    from graftwork.config.parse import load_settings
    from graftwork.config.settings import Settings
    from graftwork.engine import BatchResult, Engine, Loss
    from graftwork.engine.launch import launch
    from graftwork.sampling.request import Sample

__all__ = [
    "BatchResult",
    "Engine",
    "Example",
    "Loss",
    "RunError",
    "Sample",
    "Settings",
    "UserError",
    "launch",
    "load_settings",
]

# Imported on first use, so that `graftwork --help` does not wait for torch, nor a reward's worker for pydantic.
_LAZY = {
    "BatchResult": "engine",
    "Engine": "engine",
    "Example": "batch.example",
    "Loss": "engine",
    "Sample": "sampling.request",
    "Settings": "config.settings",
    "launch": "engine.launch",
    "load_settings": "config.parse",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'graftwork' has no attribute {name!r}")
        return getattr(import_module(f"graftwork.{_LAZY[name]}"), name)
