"""The CUDA products with base weights against the PyTorch reference."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness.checks import assert_matches, random

from graftwork.kernels.cuda import launch, matmul, triton_matmul
from graftwork.kernels.cuda.backend import CudaKernels
from graftwork.kernels.cuda.matmul import (
    probe_dequantize,
    probe_grouped_matmul,
    probe_grouped_mm,
    probe_quantized_matmul,
)
from graftwork.kernels.cuda.self_check import ProbeInputs, probe_error
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.quantization import (
    BNB_NF4,
    INT4,
    MXFP4,
    NF4,
    NVFP4,
    QuantCodec,
    QuantizedWeight,
    fp8,
    with_zero_points,
)

FAST = CudaKernels(self_check=False)
INT8, ASYMMETRIC_INT4 = QuantCodec("int8", 8, 128, torch.bfloat16), QuantCodec("int4", 4, 128, torch.int32)
CHECKPOINT_CODECS = [BNB_NF4, replace(BNB_NF4, group_size=8), NVFP4, INT8, ASYMMETRIC_INT4]
CHECKPOINT_CODECS += [replace(INT8, scale_dtype=torch.int32), replace(INT4, group_size=256)]
CASES = [
    (probe_quantized_matmul, (MXFP4, 70, range(9, 150), 16)),
    (probe_quantized_matmul, (NF4, 130, range(128), 64)),
    (probe_quantized_matmul, (INT4, 5, range(31, 33), matmul.MAX_FUSED_ROWS + 10)),
    (probe_quantized_matmul, (ASYMMETRIC_INT4, 9, range(100, 150), 16)),
    (probe_quantized_matmul, (replace(BNB_NF4, group_size=8), 9, range(3, 24), 16)),
    (probe_dequantize, (fp8(6), 35, range(5, 270))),
    (probe_grouped_matmul, (MXFP4, 70, range(30, 100), 128, False)),
    (probe_grouped_matmul, (INT4, 20, range(64), 64, False, True)),
    (probe_grouped_matmul, (fp8(256), 9, range(200, 260), 16, False)),
    (probe_grouped_matmul, (None, 131, range(20), 16, True)),
    (probe_grouped_mm, (24, range(16), True)),
]
HOPPER_CASES = [
    (probe_grouped_matmul, MXFP4, 256, range(2048), 128, False),
    (probe_grouped_matmul, None, 256, range(768), 16, True),
    (probe_grouped_matmul, None, 256, range(2048), 64, False, True),
    (probe_quantized_matmul, NF4, 256, range(3584), 16),
    (probe_dequantize, fp8(128), 256, range(7168)),
    (probe_dequantize, INT4, 256, range(7168)),
    (probe_quantized_matmul, ASYMMETRIC_INT4, 256, range(4096), 16),
]


@pytest.mark.parametrize(("probe", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel_matches_the_reference(like, probe, sizes):
    assert probe_error(FAST, probe, like, sizes) < 1


@pytest.mark.parametrize("codec", [None, MXFP4], ids=str)
def test_after_a_failed_check_experts_are_still_found_in_their_slots(monkeypatch, codec):
    monkeypatch.setattr(CudaKernels, "passes", lambda *_: False)
    inputs = ProbeInputs(torch.device("cpu"), torch.float32, upcast=False)
    weight, routes = matmul.random_experts(inputs, codec, 8, range(32), in_slots=True), inputs.routes(9, 1, "torch_mm")
    dense = replace(weight, slots=None).dequantize()[weight.slots.on_device[routes.experts]]
    assert_matches(
        lambda x: FAST.grouped_linear(x, weight, routes), lambda x: torch.einsum("ni,noi->no", x, dense), random(9, 32)
    )


@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
@pytest.mark.parametrize(
    "codec", [MXFP4, NF4, INT4, replace(INT4, scale_dtype=torch.float32), fp8(128), *CHECKPOINT_CODECS], ids=str
)
def test_every_code_dequantizes_to_exactly_the_reference_value(like, codec):
    shape = 8, 256 // codec.bytes_per_group
    if codec == MXFP4:  # fp16 cannot hold the extreme scales
        exponents = range(120, 128) if like.dtype == torch.float16 else (0, 1, 2, 100, 127, 200, 254, 255)
        scales = torch.tensor(exponents, dtype=torch.uint8)[:, None].expand(shape)
    elif codec.has_zero_points:
        scales = with_zero_points(random(*shape).bfloat16().float(), torch.arange(-128, 128, 36).int()[:, None])
    else:
        scales = random(*shape, dtype=codec.scale_dtype)
    codes = torch.arange(256, dtype=torch.uint8, device=like.device).repeat(8, 1)
    weight = QuantizedWeight(codes, like.dtype, range(2048 // codec.bits), codec, scales.to(like.device))
    torch.testing.assert_close(FAST.dequantize(weight), weight.dequantize(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("counts", [(0, 0, 1), (33, 0, 0), (16, 17, 15)], ids=str)
def test_any_routing_is_covered_and_idle_experts_are_not_read(like, counts):
    counts = torch.tensor(counts, device=like.device)
    experts, ends = torch.repeat_interleave(counts), counts.cumsum(0).int()
    x, weight = (random(*shape, dtype=like.dtype, device=like.device) for shape in ((len(experts), 5), (3, 7, 5)))
    weight[counts == 0] = torch.nan
    assert_matches(
        lambda x, weight: triton_matmul.grouped_linear(x, weight, ends),
        lambda x, weight: torch.einsum("ni,noi->no", x, weight[experts]),
        x,
        weight,
        tolerance=2e-2,
    )


@pytest.mark.parametrize("width", [8, 5], ids=["grouped_mm", "triton"])
def test_no_rows_give_a_zero_weight_gradient(like, width):
    routes = SortedRoutes.sort(like.new_empty(0, 1, dtype=torch.int64), 3, "torch_mm")
    x, weight = like.new_empty(0, width, requires_grad=True), like.new_ones(3, 8, width, requires_grad=True)
    y = FAST.grouped_linear(x, weight, routes)
    dx, d_weight = torch.autograd.grad(y.sum(), (x, weight))
    assert y.shape == (0, 8) and dx.shape == x.shape and torch.equal(d_weight, torch.zeros_like(weight))


@pytest.mark.parametrize("triton_works", [True, False])
def test_a_grouped_mm_with_a_gradient_for_idle_experts_is_replaced(like, caplog, monkeypatch, triton_works):
    def leaky(x, weight, offs, grouped_mm=F.grouped_mm):
        return grouped_mm(x, weight, offs=offs) + 1e-4 * (weight - weight.detach()).mean(1).sum(0)

    monkeypatch.setattr(F, "grouped_mm", leaky)
    monkeypatch.setattr(matmul, "_has_grouped_kernel", lambda device: True)
    if not triton_works:
        monkeypatch.setattr(triton_matmul, "launch", None)
    routes = SortedRoutes.sort(torch.tensor([[0], [2], [2]], device=like.device), 3, "torch_mm")
    x, weight = (random(*shape, dtype=like.dtype, device=like.device) for shape in ((3, 8), (3, 16, 8)))
    CudaKernels().grouped_linear(x, weight.requires_grad_(), routes).sum().backward()
    expected = torch.stack([x[0], torch.zeros_like(x[0]), x[1] + x[2]])[:, None].expand_as(weight)
    torch.testing.assert_close(weight.grad, expected, atol=0, rtol=1e-2)
    assert len(caplog.messages) == (1 if triton_works else 2) and "grouped mm" in caplog.messages[0]


def test_decoding_is_charged_for_the_experts_that_are_expected_to_have_rows(monkeypatch):
    costs = []
    monkeypatch.setattr(launch, "meta_observers", [costs.append])
    with torch.device("meta"):
        codes, scales = torch.empty(128, 1536, 1024, dtype=torch.uint8), torch.empty(128, 1536, 64, dtype=torch.uint8)
        weight = QuantizedWeight(codes, torch.bfloat16, range(2048), MXFP4, scales)
        triton_matmul.matmul(torch.empty(64, 2048, dtype=torch.bfloat16), weight, torch.empty(128, dtype=torch.int32))
    draws = torch.randint(128, (500, 64), generator=torch.Generator().manual_seed(0))
    busy = torch.zeros(500, 128).scatter(1, draws, 1).sum(1).mean().item()
    (cost,) = costs
    assert cost.nbytes == pytest.approx(busy * 1536 * 2048 * 4.25 / 8 + 64 * (2048 + 1536) * 2, rel=0.01)
    assert cost.flop == 2 * 64 * 1536 * 2048
