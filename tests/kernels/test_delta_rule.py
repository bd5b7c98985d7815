"""The delta rule against its token-by-token definition in fp64, and the CPU's steps around it against PyTorch's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.checks import assert_close, assert_matches, random
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.delta_rule import SPAN_TOKENS, DeltaInputs, chunked_delta_rule

CPU_KERNELS = CpuKernels()
on_both_backends = pytest.mark.parametrize("kernels", [TORCH_KERNELS, CPU_KERNELS], ids=["torch", "cpu"])


def random_inputs(tokens, forgetting=1.0, heads=2, keys=5, values=3):
    torch.manual_seed(tokens)
    q, k = F.normalize(torch.randn(2, tokens, heads, keys), dim=-1)
    v, log_decay = torch.randn(tokens, heads, values), -forgetting * torch.rand(tokens, heads, keys) ** 4
    return DeltaInputs(*(tensor.clone().requires_grad_() for tensor in (q, k, v, log_decay, torch.rand(tokens, heads))))


def token_by_token(inputs, state):
    outputs, state = [], state.double()
    for q, k, v, log_decay, beta in zip(*(tensor.double() for tensor in inputs), strict=True):
        state = log_decay.exp()[..., None] * state
        state = state + torch.einsum("n,nk,nv->nkv", beta, k, v - torch.einsum("nkv,nk->nv", state, k))
        outputs.append(torch.einsum("nkv,nk->nv", state, q))
    return torch.stack(outputs).float(), state.float()


def assert_close_with_gradients(actual, expected, leaves, **tolerance):
    torch.testing.assert_close(actual, expected, **tolerance)
    d_outputs = [torch.randn_like(output) for output in expected]
    gradients = (torch.autograd.grad(outputs, leaves, d_outputs) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, **tolerance)


@on_both_backends
@settings(max_examples=20)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 3, 17, 64, 65, SPAN_TOKENS + 7]), min_size=1, max_size=3),
    forgetting=st.sampled_from([0.01, 5, 500]),
)
def test_the_chunked_form_matches_with_a_decay_per_channel(kernels, lengths, forgetting):
    inputs, states = random_inputs(sum(lengths), forgetting), torch.randn(len(lengths), 2, 5, 3, requires_grad=True)
    output, final_states = kernels.chunked_delta_rule(inputs, lengths, states.unbind())
    outputs, expected_states = zip(*map(token_by_token, inputs.split(lengths), states), strict=True)
    expected = [torch.cat(outputs), *expected_states]
    assert_close_with_gradients([output, *final_states], expected, [*inputs, states], atol=5e-5, rtol=1e-4)


@on_both_backends
@pytest.mark.parametrize("forgetting", [0.05, 16.0])
def test_the_chunked_form_matches_with_a_decay_per_head(kernels, forgetting):
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, 150, 3, 6), dim=-1)
    tensors = q, k, torch.randn(150, 3, 5), -forgetting * F.softplus(torch.randn(150, 3, 1)), torch.rand(150, 3)
    inputs, state = DeltaInputs(*(tensor.clone().requires_grad_() for tensor in tensors)), torch.zeros(3, 6, 5)
    actual, expected = (
        dict(enumerate([output.detach(), *torch.autograd.grad(output.sin().sum(), inputs)]))
        for output, _ in (kernels.chunked_delta_rule(inputs, [150], [state]), token_by_token(inputs, state))
    )
    assert_close(actual, expected, tolerance=1e-5)


@on_both_backends
@pytest.mark.parametrize(("keys", "values"), [(5, 3), (37, 83), (128, 128)])
@torch.no_grad()
def test_the_recurrent_form_matches(kernels, keys, values):
    inputs, states = random_inputs(4, keys=keys, values=values), torch.randn(4, 2, keys, values)
    outputs, final_states = zip(*map(token_by_token, inputs.split(1), states), strict=True)
    expected = torch.cat(outputs), torch.stack(final_states)
    torch.testing.assert_close(kernels.recurrent_delta_rule(inputs, states), expected)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (lambda kernels, *inputs: kernels.convolve(*inputs), [(9, 37), (37, 1, 4)]),
        (lambda kernels, *inputs: kernels.convolve(*inputs), [(3, 4, 37), (37, 1, 4)]),
        (lambda kernels, x: kernels.softplus(x * 15), [(7, 37)]),
        (lambda kernels, x: torch.cat(kernels.delta_qkv(x / 500, (4, 18, 5), torch.float32), dim=2), [(7, 92)]),
        (lambda kernels, x: torch.cat(kernels.delta_qkv(x * 3, (4, 18, 5), torch.float32), dim=2), [(7, 92)]),
        (lambda kernels, *inputs: kernels.gated_rms_norm(*inputs, 0.01, True), [(7, 3, 18), (7, 54), (18,)]),
        (lambda kernels, *inputs: kernels.gated_rms_norm(*inputs, 0.01, False), [(7, 3, 18), (7, 54), (18,)]),
        (lambda kernels, query, x: kernels.residual_mix(x.unbind(1), query / 4, 0.1), [(37,), (7, 3, 37)]),
    ],
    ids=["conv", "decoded conv", "softplus", "tiny qkv", "qkv", "silu gate", "sigmoid gate", "attention residuals"],
)
def test_a_step_around_the_delta_rule_matches_pytorch(step, shapes):
    inputs = [random(*shape) for shape in shapes]
    assert_matches(partial(step, CPU_KERNELS), partial(step, TORCH_KERNELS), *inputs)


def test_the_flops_of_the_chunked_form_are_linear_in_the_length():
    def flops(tokens):
        with FlopCounterMode(display=False) as counter:
            chunked_delta_rule(random_inputs(tokens), [tokens], [torch.zeros(2, 5, 3)])[0].sum().backward()
        return counter.get_total_flops()

    assert 4 <= flops(4 * 2 * SPAN_TOKENS) / flops(2 * SPAN_TOKENS) < 4.1
