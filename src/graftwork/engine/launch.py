"""Runs a function on the ranks that a recipe needs."""

from collections.abc import Callable
from typing import TypeVar

from graftwork.config.settings import Settings
from graftwork.models.layouts import check_layout
from graftwork.models.source import ModelSource
from graftwork.ops.runtime import choose_runtime
from graftwork.parallel import job
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.launch import run_on_ranks

Result = TypeVar("Result")


def launch(function: Callable[[Settings], Result], settings: Settings) -> Result:
    """Runs `function(settings)` on each rank that `parallel.*` needs, and returns the first rank's result.

    Under torchrun, or if one rank is enough, that is a plain call. Otherwise `function` must be importable.
    """
    check_before_launch(settings, samples=settings.is_rl)
    return run_on_ranks(function, settings)


def check_before_launch(settings: Settings, samples: bool) -> None:
    spec = ModelSource.open(settings.model).family.decoder()
    check_layout(spec, Degrees.of(settings.parallel), job.started_ranks(), samples)
    choose_runtime(settings)
