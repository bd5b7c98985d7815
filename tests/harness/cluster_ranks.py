"""Functions for ranks that take the paths of a GPU cluster. Every rank imports this file, so it avoids slow imports."""

import os
import time
from contextlib import suppress
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from graftwork import Engine, UserError
from graftwork.config.parse import with_overrides
from graftwork.distributed.mesh import FirstPassTimeout
from graftwork.distributed.parallel_state import get_untimed_group
from graftwork.engine.launch import init_mesh
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.sampling import model_runner
from harness import hybridep_stand_in
from harness.on_ranks import gradients
from harness.sampling_ranks import scripted_outputs


def both_dispatchers(settings, batch):
    """The gradients under `settings` and under all_to_all, and the calls that the first made to DeepEP."""
    hybridep_stand_in.install()
    found, calls = gradients(settings, batch), hybridep_stand_in.calls.copy()
    return found, gradients(with_overrides(settings, {"moe.dispatcher": "all_to_all"}), batch), calls


def hybridep_refusals(settings, other_model):
    """Why an engine is refused: for a model with too few experts, a wrong size of domain, and a faulty kernel."""
    hybridep_stand_in.install()

    def refusal(settings):
        with pytest.raises(UserError) as error:
            Engine(settings)
        return str(error.value)

    refusals = [refusal(with_overrides(settings, {"model": str(other_model)}))]
    os.environ["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] = "8"
    refusals.append(refusal(settings))
    del os.environ["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"]
    hybridep_stand_in.gate_error = 1 + 0.2 * dist.get_rank()
    return [*refusals, refusal(settings)]


def _join_the_card():
    """Makes the second device available to this rank. gloo works on the memory behind it."""
    from harness.card import device, log, memory  # noqa: F401

    def to_host(value):
        if isinstance(value, list):
            return list(map(to_host, value))
        return memory.host_view(value) if memory.is_on_card(value) else value

    def on_host(collective):
        return lambda *args, **kwargs: collective(*map(to_host, args), **kwargs)

    for name in ("all_reduce", "all_gather", "all_to_all_single"):
        setattr(dist, name, on_host(getattr(dist, name)))
    return log


def sample_on_the_card(settings):
    """`scripted_outputs` on the second device, with pooled recurrent states and with graphs of PyTorch's kernels."""
    with (
        _join_the_card().no_faults(),
        patch.object(model_runner, "supports_graphs", lambda _: True),
        patch.object(TORCH_KERNELS, "has_paged_decode", True),
    ):
        return scripted_outputs(settings, trains=False, other="default")  # these kernels mix adapters on the host


def step_on_the_card(settings, batch):
    """The gradients on the second device, and where its micro-batches waited."""
    with (log := _join_the_card()).no_faults():
        engine = Engine(settings)
        engine.forward_backward(batch)
        found = engine.gradients()
        engine.optim_step()
    assert engine.config.runtime.device.type == "card"
    return found, [wait.description for wait in log.waits if wait.in_micro_batch]


def wait_for_a_slow_stage(settings):
    """The last stage waits twice for the first, for longer than the time-out. Returns how many waits succeeded."""
    mesh, succeeded = init_mesh(settings), []
    first_pass = FirstPassTimeout(mesh, timeout=0.2, compiles=True)
    store = mesh.pp.process_group.get_group_store()
    store.set_timeout(timedelta(seconds=0.2))
    with first_pass.during("forward"):  # as NCCL waits for a sender's id, before their first message
        if mesh.is_last_stage:
            store.get("id")
        else:
            time.sleep(0.6)
            store.set("id", "")
    assert store.timeout == timedelta(seconds=0.2)
    store.set_timeout(timedelta(seconds=60))
    for _ in range(2):
        with first_pass.during("backward"), suppress(RuntimeError):
            time.sleep(0 if mesh.is_last_stage else 1.5)
            mesh.pp.all_reduce(torch.ones(1))
            succeeded.append(True)
    return get_untimed_group().all_gather_object(len(succeeded))[-1]
