"""The CUDA kernels of an MoE's routing and experts, and of LoRA with several adapters, against the reference."""

from functools import partial

import pytest
import torch
from harness.checks import random
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks

from graftwork.batch.forward_batch import LoraMapping
from graftwork.kernels.activation import ACTIVATIONS, SWIGLU, ClampedSwiglu, Situ
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.cast_copy import use_copy
from graftwork.kernels.cuda import expert_probes as probes
from graftwork.kernels.cuda.backend import CudaKernels
from graftwork.kernels.cuda.self_check import probe_error
from graftwork.kernels.grouped_gemm import TILE_ROWS, SortedRoutes
from graftwork.kernels.lora import LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.kernels.quantization import MXFP4, NF4
from graftwork.kernels.routing import RoutingRule, SigmoidRoutingSpec
from graftwork.kernels.streamed_experts import ExpertOperands

FAST = CudaKernels(self_check=False)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
CASES = [
    (probes.probe_route, (100, 3, True, None)),
    (probes.probe_route, (6, 2, False, None)),
    (probes.probe_route, (12, 3, True, SigmoidRoutingSpec(2.5, groups=3, top_groups=2))),
    (probes.probe_route, (6, 2, False, SigmoidRoutingSpec(2.5))),
    (probes.probe_route, (6, 2, True, SigmoidRoutingSpec(shared=2))),
    (probes.probe_sort, ()),
    (probes.probe_permute_and_project, (None, 20, range(150), 16, 3, 7, True)),
    (probes.probe_permute_and_project, (MXFP4, 20, range(5, 45), 16, 3, 2)),
    (probes.probe_project_and_unpermute, (None, 150, range(20), 16, 8, 33)),
    (probes.probe_project_and_unpermute, (NF4, 20, range(5, 45), 16, 8, 0)),
    (probes.probe_expert_activation, (SWIGLU, 70, 3, 17, True)),
    (probes.probe_expert_activation, (ACTIVATIONS["gelu"], 5, 0, 0, False)),
    (probes.probe_expert_activation, (ACTIVATIONS["gelu_pytorch_tanh"], 5, 0, 1, False)),
    (probes.probe_expert_activation, (ACTIVATIONS["relu"], 5, 1, 0, False)),
    (probes.probe_expert_activation, (ClampedSwiglu(1.702, 2.0), 5, 0, 0, True)),
    (probes.probe_expert_activation, (Situ(2.0, 3.0), 5, 0, 0, False)),
    *((probes.probe_grouped_lora, (rank, 200, 150, 0, 150)) for rank in (1, 64)),
    (probes.probe_grouped_lora, (3, 5, 40, 20, 40)),
    (probes.probe_grouped_lora, (65, 16, 16, 0, 16)),
    (probes.probe_multi_lora, (70, 20, 30, 0, 30, False)),
    (probes.probe_multi_lora, (3, 20, 30, 15, 30, True)),
    *((probes.probe_permute, sizes) for sizes in ((1, 3), (8, 1500))),
    *((probes.probe_unpermute, sizes) for sizes in ((1, 3, True), (8, 1500, True), (2, 3, False))),
]
HOPPER_CASES = [
    (probes.probe_route, 256, 8, True, SigmoidRoutingSpec(2.5, groups=8, top_groups=4)),
    (probes.probe_permute_and_project, None, 1536, range(2048), 128, 8, 16),
    (probes.probe_project_and_unpermute, MXFP4, 2048, range(768), 16, 8, 64, True),
    (probes.probe_expert_activation, ClampedSwiglu(1.702, 7.0), 2880, 64, 2, True),
    (probes.probe_multi_lora, 64, 2048, 1536, 768, 1536, True),
    (probes.probe_permute, 16, 3584),
    (probes.probe_unpermute, 8, 2048, True),
]


@pytest.mark.parametrize(("probe", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel_matches_the_reference(like, probe, sizes):
    assert probe_error(FAST, probe, like, sizes) < 1


@given(st.lists(st.sampled_from([0, 1, TILE_ROWS - 1, TILE_ROWS, TILE_ROWS + 1, 200]), min_size=1, max_size=6))
def test_tiles_cover_each_row_once(counts):
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for kernels in (TORCH_KERNELS, FAST)[: 1 + (len(counts) < 4)]:  # the interpreter is slow
        tiles = kernels.sort_routes(experts[:, None].to(device), len(counts), "torch_mm").tiles.tolist()
        covered = [(row, expert) for expert, first, last in tiles for row in range(first, min(first + TILE_ROWS, last))]
        assert covered == list(enumerate(experts.tolist()))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_routing_chooses_distinct_experts_among_ties_and_keeps_a_nan(like):
    logits = like.new_tensor([[1] * 5, [-torch.inf] * 4 + [0], [0, 0, 0, torch.nan, 1]])
    topk_ids, gates, _ = FAST.route(logits, RoutingRule(5, 3, True), None, with_probabilities=False)
    assert topk_ids.tolist() == [[0, 1, 2], [4, 0, 1], [3, 4, 0]]
    assert gates[1].tolist() == [1, 0, 0] and gates[2].isnan().all()


@pytest.mark.parametrize(("tokens", "is_fused"), [(0, False), (0, True), (9, True)])
def test_experts_match_with_separate_terms_a_shared_matrix_and_no_rows(like, tokens, is_fused):
    """The oracle is the streamed kernel, which shares no step with either path."""
    topk_ids = torch.arange(2 * tokens, device=like.device).view(tokens, 2) % 3
    shapes = (tokens, 16), (4, 16, 16), (4, 16, 8), (1, 2, 16), (4, 8, 2), (4, 3, 16), (4, 8, 3), (4, 2, 8), (1, 16, 2)
    leaves = [(random(*shape, dtype=like.dtype, device=like.device) / 2).requires_grad_() for shape in shapes]
    leaves[1:3] = (weight.detach() for weight in leaves[1:3])  # the base weights are frozen
    gates, bias = (random(*shape, device=like.device).requires_grad_() for shape in ((tokens, 2), (4, 16)))

    def gradients(compute, routes, dtype):
        x, gate_up, down, *matrices = (leaf.to(dtype) for leaf in leaves)
        options = zip(
            matrices[::2], matrices[1::2], (0.5, 0.3, 2), (slice(0, 8), slice(8, 16), slice(0, 16)), strict=True
        )
        terms = [LoraTerm(*option, None).expand(4) for option in options]
        operands = ProjectionOperands(gate_up, terms[:2]), ProjectionOperands(down, terms[2:])
        output = compute(x, gates, ExpertOperands(routes, *operands, SWIGLU), bias)
        return output, *torch.autograd.grad(output.float().square().sum() / 16, (leaves[0], *leaves[3:], gates, bias))

    def step_by_step(x, gates, experts, bias):
        def project(rows, operands):
            y = FAST.grouped_linear(rows, operands.weight, experts.routes)
            for term in operands.terms:
                y = FAST.add_grouped_lora(y, rows, term, experts.routes)
            return y

        hidden = project(FAST.permute(x, experts.routes), experts.gate_up) + bias[experts.routes.experts]
        return FAST.unpermute(project(SWIGLU(*hidden.to(x.dtype).chunk(2, 1)), experts.down), gates, experts.routes)

    fast = gradients(
        partial(FAST.fused_experts, recompute=True) if is_fused else step_by_step,
        FAST.sort_routes(topk_ids, 4, "torch_mm"),
        like.dtype,
    )
    plain = gradients(TORCH_KERNELS.streamed_experts, SortedRoutes.sort(topk_ids, 4), torch.float32)
    for actual, expected in zip(fast, plain, strict=True):
        assert (actual - expected).float().norm() <= 2 * TOLERANCES[like.dtype] * expected.float().norm()


def test_gradients_of_cast_copies_add_up_in_the_parameters(like):
    options = {"dtype": like.dtype, "device": like.device}
    x, gate_up, down = (random(*shape, **options) / 2 for shape in ((5, 8), (2, 16, 8), (2, 8, 8)))
    copies = [random(*shape, **options).requires_grad_() for shape in ((2, 3, 8), (2, 16, 3), (2, 3, 8), (2, 8, 3))]
    parameters = [copy.detach().float().requires_grad_() for copy in copies]
    routes = FAST.sort_routes(torch.arange(5, device=like.device)[:, None] % 2, 2, "torch_mm")

    def loss(*matrices):
        terms = (LoraTerm(a, b, 0.1, slice(0, b.shape[1]), None) for a, b in (matrices[:2], matrices[2:]))
        operands = (ProjectionOperands(weight, [term]) for weight, term in zip((gate_up, down), terms, strict=True))
        return FAST.fused_experts(x, x[:, :1].float(), ExpertOperands(routes, *operands, SWIGLU)).sum()

    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    loss(*map(use_copy, parameters, copies)).backward()
    for parameter, expected in zip(parameters, torch.autograd.grad(loss(*copies), copies), strict=True):
        assert (parameter.grad - 1 - expected).norm() <= TOLERANCES[like.dtype] * expected.float().norm()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_diverged_adapter_spoils_no_other_and_an_idle_one_gets_zero_gradients(like):
    x, *matrices = (
        random(*shape, dtype=like.dtype, device=like.device).requires_grad_()
        for shape in [(6, 8), *[(2, 8), (8, 2)] * 3]
    )
    matrices[0].data.fill_(torch.nan)
    terms = [[LoraTerm(a, b, 0.5, slice(0, 8), None)] for a, b in zip(matrices[::2], matrices[1::2], strict=True)]
    mapping = LoraMapping(("diverged", "sound", "idle"), torch.arange(6, device=like.device) % 2)
    y = FAST.add_multi_lora(x * 1, x, MultiLoraTerms(terms), mapping, None)
    y.square().sum().backward()
    assert y[::2].isnan().all() and y[1::2].isfinite().all() and x.grad[1::2].isfinite().all()
    assert all(matrix.grad.isfinite().all() and matrix.grad.any() for matrix in matrices[2:4])
    assert not any(matrix.grad.any() for matrix in matrices[4:])


@pytest.mark.parametrize("recompute", [False, True])
def test_fused_experts_save_one_wide_tensor_of_routed_rows_or_none(recompute):
    with torch.device("meta"):
        x, gates, *matrices = (
            torch.empty(shape, requires_grad=True)
            for shape in [(9, 8), (9, 2), (4, 3, 8), (4, 16, 3), (4, 3, 8), (4, 8, 3)]
        )
        routes = FAST.sort_routes(torch.empty(9, 2, dtype=torch.long), 4, "torch_mm")
        gate_up, down = (
            ProjectionOperands(torch.empty(4, b.shape[1], 8), [LoraTerm(a, b, 1.0, slice(0, b.shape[1]), None)])
            for a, b in (matrices[:2], matrices[2:])
        )
    shapes = []
    with saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor):
        FAST.fused_experts(x, gates, ExpertOperands(routes, gate_up, down, SWIGLU), recompute=recompute)
    assert sorted(shape[1] for shape in shapes if shape[0] == 18) == ([3] if recompute else [3, 3, 16])


@pytest.mark.parametrize("experts", [(), (4,)])
def test_several_adapters_read_no_value_on_the_host(experts):
    """On the meta device, reading a tensor's value is an error."""
    with torch.device("meta"):
        x, a, b = (torch.empty(shape, requires_grad=True) for shape in ((6, 8), (*experts, 2, 8), (*experts, 8, 2)))
        indices = torch.empty(6, dtype=torch.long)
    routes = FAST.sort_routes(indices[:, None], 4, "torch_mm") if experts else None
    terms = MultiLoraTerms([[], [LoraTerm(a, b, 1.0, slice(0, 8), None)]])
    FAST.add_multi_lora(x * 1, x, terms, LoraMapping((None, "one"), indices), routes).sum().backward()
    assert a.grad.shape == a.shape and b.grad.shape == b.shape
