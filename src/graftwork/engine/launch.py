"""Starts the ranks that a recipe needs, and joins them into a mesh."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from graftwork import hub
from graftwork.config.settings import Settings
from graftwork.distributed import hybridep, parallel_state
from graftwork.distributed.launch import run_on_ranks
from graftwork.distributed.mesh import Mesh, ParallelDims, build_mesh
from graftwork.distributed.token_dispatch import hybridep_buffers
from graftwork.engine.memory_count import MemoryCounter
from graftwork.errors import UserError
from graftwork.kernels.runtime import choose_runtime
from graftwork.models.backends import check_wrapped_settings
from graftwork.models.partition import check_parallel_dims
from graftwork.models.source import ModelSource

Result = TypeVar("Result")


def launch(function: Callable[[Settings], Result], settings: Settings) -> Result:
    """Runs `function(settings)` on each rank that `parallel.*` needs, and returns the first rank's result.

    Under torchrun, or if one rank is enough, that is a plain call. Otherwise `function` must be importable.
    """
    check_before_launch(settings)
    return run_on_ranks(function, settings)


def check_before_launch(settings: Settings) -> None:
    """Finds a bad parallel layout or device in this one process, before any rank is started."""
    join_started_ranks(settings)
    source, dims = ModelSource.open(settings), ParallelDims.from_settings(settings.parallel)
    spec = source.family.decoder_spec()
    if source.is_wrapped:
        check_wrapped_settings(settings, source.family.model_type)
    check_parallel_dims(spec, dims, parallel_state.launched_world_size())
    choose_runtime(settings)


def join_started_ranks(settings: Settings) -> None:
    """Joins the ranks that torchrun or the caller has started, so that they can share their first download."""
    if parallel_state.launched_world_size() != ParallelDims.from_settings(settings.parallel).world_size:
        return
    world = parallel_state.init_distributed(settings)
    teacher = {"distill.teacher": settings.distill.teacher, "distill.teacher_adapter": settings.distill.teacher_adapter}
    for key, source in {"model": settings.model, "adapter": settings.adapter, **teacher}.items():
        is_hub_id = world.all_gather_object(bool(source and hub.is_hub_id(source)))
        if any(is_hub_id) and not all(is_hub_id):
            raise UserError(
                f"{key}={source} is a folder for rank {is_hub_id.index(False)}, but not for rank "
                f"{is_hub_id.index(True)}. Put it at the same path on every node."
            )


def init_mesh(settings: Settings) -> Mesh:
    world, dims = parallel_state.init_distributed(settings), ParallelDims.from_settings(settings.parallel)
    if world.size != dims.world_size:
        raise UserError(f"{dims} needs its ranks started: by graftwork.launch, or by torchrun.")
    if world.size == 1:
        return Mesh()
    parallel = settings.parallel
    return build_mesh(dims, world, parallel_state.backend(settings), parallel.timeout, parallel.sequence)


def prepare_dispatcher(counter: MemoryCounter, mesh: Mesh) -> None:
    """Tries HybridEP before the weights are loaded. If it cannot run on some rank, `auto` becomes all_to_all on all."""
    config = counter.model.config
    spec, runtime = config.decoder.spec, config.runtime
    if spec.moe is None or mesh.dispatch.size == 1:
        return
    is_chosen = mesh.world.all_gather_object(runtime.dispatcher == "hybridep")
    if not any(is_chosen):
        return
    key = mesh.dispatch, spec.moe.latent or spec.hidden_size, spec.moe.experts // mesh.dims.ep
    if all(is_chosen):
        # A row that is longer than a micro-batch gets one of its own, so the buffer has room for the longest.
        longest = max(config.micro_batch_tokens, counter.least_work().micro_batch_tokens)
        need = hybridep.prepare(*key, counter.model.hybridep_capacity(longest), runtime.device)
    else:
        need = f"to be able to run on every node, and on that of rank {is_chosen.index(False)} it cannot"
    if need:
        hybridep.refuse_or_warn(config.settings, need)
        config.runtime = replace(runtime, dispatcher="all_to_all")
    counter.set_hybridep_capacity(0 if need else hybridep_buffers[key].capacity)
