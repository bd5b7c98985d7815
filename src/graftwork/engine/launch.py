"""Runs a function on the ranks that a recipe needs."""

from collections.abc import Callable
from typing import TypeVar

from graftwork.config.settings import Settings
from graftwork.errors import UserError
from graftwork.models.layouts import check_layout
from graftwork.models.source import ModelSource
from graftwork.ops.runtime import choose_runtime
from graftwork.parallel import job
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.launch import run_on_ranks
from graftwork.parallel.mesh import Mesh, build_mesh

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


def joined_mesh(settings: Settings) -> Mesh:
    world, degrees = job.join(settings), Degrees.of(settings.parallel)
    if world.size != degrees.world:
        raise UserError(f"{degrees} needs its ranks started: by graftwork.launch, or by torchrun.")
    return Mesh() if world.size == 1 else build_mesh(degrees, world, job.backend(settings), settings.parallel.timeout)
