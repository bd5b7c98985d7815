"""Decides whether HybridEP, from the hybrid-ep branch of DeepEP, can dispatch tokens, and sets it up.

DeepEP aborts the process on most things that it cannot do, so its needs are checked first. `is_chosen` knows those of
the settings and the machine. `prepare` knows those of the model and the network, and then tries the kernels.
"""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.mesh import ParallelDims
from graftwork.distributed.token_dispatch import (
    AllToAllDispatcher,
    HybridEpBuffer,
    HybridEpDispatcher,
    TokenDispatcher,
    hybridep_buffers,
)
from graftwork.errors import UserError

log = logging.getLogger(__name__)

_CAPACITY_MULTIPLE = 128  # the largest chunk of tokens that a build works in
_MAX_CAPACITY_ACROSS_NODES = 21_760  # the last such multiple within the 21,844 that an InfiniBand queue allows
_NUM_SMS = 20
_DOMAIN_VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_MULTI_NODE_FLAG = b"-DHYBRID_EP_BUILD_MULTINODE_ENABLE"  # only such a build passes it to nvcc, and so contains it
_TOLERANCE = 2e-2  # relative to a result's norm, in bf16


def is_chosen(settings: Settings, on_cuda: bool, bfloat16: bool, assume_gpu: bool) -> bool:
    """Resolves `moe.dispatcher` from the settings and this machine. It imports DeepEP only if nothing else is amiss."""
    asked = settings.moe.dispatcher
    if asked == "all_to_all" or (asked == "auto" and not on_cuda):
        return False
    needs = {
        "experts spread over data replicas, so a factor common to parallel.ep and dp x cp": (
            ParallelDims.from_settings(settings.parallel).dispatch_size > 1
        ),
        "dtype=bfloat16": bfloat16,
        "lora.dropout=0": not settings.lora.dropout,
        "DeepEP, built from its hybrid-ep branch, which is not installed": assume_gpu or _is_installed(),
    }
    need = next((need for need, is_met in needs.items() if not is_met), None)
    if need and asked == "auto":
        return False
    if not (need or assume_gpu):
        need = _unmet_by_library() or (_unmet_by_machine() if on_cuda else None)
    if need:
        refuse_or_warn(settings, need)
    return not need


def refuse_or_warn(settings: Settings, need: str) -> None:
    if settings.moe.dispatcher == "hybridep":
        raise UserError(f"moe.dispatcher=hybridep needs {need}. Without that, set moe.dispatcher=all_to_all.")
    _warn_once(need)


def prepare(group: RankGroup, width: int, num_local_experts: int, tokens: int, device: torch.device) -> str | None:
    """Makes the buffer for `tokens` a rank, and compiles and checks its kernels. Returns what HybridEP lacks, if any.

    Every rank of the job must call it, and all get the same answer.
    """
    key, world = (group, width, num_local_experts), parallel_state.get_untimed_group()
    if key in hybridep_buffers:
        return None

    def first_unmet(step: Callable[[], str | None]) -> str | None:
        try:
            need = step()
        except Exception as error:  # DeepEP, nvcc and the driver may raise anything
            need = f"kernels that build and run here ({_describe(error)})"
        return next(filter(None, world.all_gather_object(need)), None)

    def allocate() -> None:
        capacity = tokens + -tokens % _CAPACITY_MULTIPLE
        if _nvlink_domain(group) < group.size:
            capacity = min(capacity, _MAX_CAPACITY_ACROSS_NODES)
        library = import_module("deep_ep").HybridEPBuffer(
            group=group.process_group,
            hidden_dim=width,
            max_num_of_tokens_per_rank=capacity,
            num_local_experts=num_local_experts,
            use_fp8=False,
            num_sms_dispatch_api=_NUM_SMS,
            num_sms_combine_api=_NUM_SMS,
        )
        hybridep_buffers[key] = HybridEpBuffer(library, capacity)

    with parallel_state.holding_the_gil():  # each of the five kernels runs nvcc on its first call
        need = (
            first_unmet(lambda: _unmet_by_layout(*key))
            or first_unmet(allocate)
            or first_unmet(lambda: _compare_with_all_to_all(*key, device))
        )
    if need:
        hybridep_buffers.pop(key, None)
    return need


def _is_installed() -> bool:
    return "deep_ep" in sys.modules or find_spec("deep_ep") is not None


def _unmet_by_library() -> str | None:
    try:
        library = import_module("deep_ep")
    except Exception as error:  # its main branch asserts, as it is imported, that it finds CUDA and its own NCCL
        return f"a DeepEP that can be imported ({_describe(error)})"
    return None if hasattr(library, "HybridEPBuffer") else "DeepEP's hybrid-ep branch, and another one is installed"


def _unmet_by_machine() -> str | None:
    if not Path(os.environ.get("CUDA_HOME", "") + "/bin/nvcc").is_file():  # where DeepEP looks for it
        return "the CUDA compiler at $CUDA_HOME/bin/nvcc, which is not there"
    if torch.get_device_module().get_device_capability() < (9, 0):
        return "a GPU of compute capability 9.0 or above, such as an H100"
    return None


def _unmet_by_layout(group: RankGroup, width: int, num_local_experts: int) -> str | None:
    if width % 16:
        return f"experts whose input width is a multiple of 16, and this model's is {width}"
    domain = _nvlink_domain(group)
    if domain < 1 or group.size % domain:
        return f"NVLink domains that split its {group.size} ranks evenly, and one has {domain} (see {_DOMAIN_VARIABLE})"
    if domain % 2:
        return f"an even number of its ranks in each NVLink domain, and one has {domain}"
    if domain * num_local_experts % 4:
        return f"a multiple of 4 experts in each NVLink domain, and this layout has {domain * num_local_experts}"
    if domain < group.size and _MULTI_NODE_FLAG not in Path(inspect.getfile(_extension())).read_bytes():
        return "a DeepEP that was built with HYBRID_EP_MULTINODE=1, since its ranks are in several NVLink domains"
    return None


def _nvlink_domain(group: RankGroup) -> int:
    """How many of the group's ranks reach each other over NVLink, as DeepEP will count them. It is a collective."""
    detected = _extension().ExtendedMemoryAllocator().detect_accessible_ranks(group.process_group)
    return int(os.environ.get(_DOMAIN_VARIABLE, detected))


def _extension() -> ModuleType:
    return import_module("hybrid_ep_cpp")


@torch.enable_grad()
def _compare_with_all_to_all(group: RankGroup, width: int, num_local_experts: int, device: torch.device) -> str | None:
    """Runs every kernel once, forward and backward, with a different number of tokens on each rank."""
    generator, tokens = torch.Generator().manual_seed(group.rank), 50 + group.rank % 8
    topk_ids = torch.rand(tokens, group.size * num_local_experts, generator=generator).topk(2).indices
    gates, values = torch.rand(tokens, 2, generator=generator), torch.randn(2, tokens, width, generator=generator)
    topk_ids, gates, values = (tensor.to(device, non_blocking=True) for tensor in (topk_ids, gates, values.bfloat16()))

    def run(dispatch: TokenDispatcher) -> tuple[Tensor, ...]:
        inputs = values[0].clone().requires_grad_(), gates.clone().requires_grad_()
        received = dispatch(*inputs, topk_ids, None)
        scales = received.gates * (1 + received.expert_ids % 4 + group.rank % 4)  # stands in for the experts
        output = received.combine((received.rows * scales[:, None]).bfloat16())
        return output.detach(), *torch.autograd.grad(output, inputs, values[1])

    found, expected = (run(kind(group, num_local_experts)) for kind in (HybridEpDispatcher, AllToAllDispatcher))
    errors = [(a.float() - b).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
    error = float(torch.stack(errors).max())
    return None if error <= _TOLERANCE else f"kernels that agree with all_to_all, and these differ by {error:.1%}"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


@cache
def _warn_once(need: str) -> None:
    message = "Tokens go through all_to_all, since HybridEP needs %s. moe.dispatcher=all_to_all silences this."
    log.warning(message, need)
