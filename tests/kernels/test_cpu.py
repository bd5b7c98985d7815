"""The C++ kernels against the PyTorch reference, at sizes around the edges of every tile, and on several threads."""

from functools import partial

import pytest
import torch
from harness.checks import assert_close, assert_matches, output_and_gradients, random
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, random_prompts
from hypothesis import given
from hypothesis import strategies as st

from graftwork.batch.forward_batch import LoraMapping, Segment
from graftwork.kernels.activation import ACTIVATIONS, SWIGLU, Situ
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.cuda.matmul import random_quantized
from graftwork.kernels.cuda.self_check import ProbeInputs
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.kernels.quantization import BNB_NF4, MXFP4, NF4, NVFP4, QuantCodec, QuantizedWeight, fp8
from graftwork.kernels.streamed_experts import ExpertOperands

FAST = CpuKernels()
ROWS, WIDTHS = st.sampled_from([1, 3, 7, 40, 41, 70]), st.sampled_from([1, 5, 16, 33, 64, 130, 1024, 1200, 2048])
RANKS = st.sampled_from([1, 2, 7, 16, 70])


@pytest.fixture(autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def assert_backends_agree(operation, *inputs):
    assert_matches(partial(operation, FAST), partial(operation, TORCH_KERNELS), *inputs, tolerance=2e-5)


def with_lora(weight, *matrices):
    """`matrices` alternates A and B. Each pair adapts the next equal part of the output columns."""
    pairs, size = zip(matrices[::2], matrices[1::2], strict=True), matrices[1].shape[-2]
    terms = [LoraTerm(a, b, 0.7, slice(i * size, (i + 1) * size), None) for i, (a, b) in enumerate(pairs)]
    return ProjectionOperands(weight, terms)


@given(ROWS, WIDTHS, WIDTHS, RANKS)
def test_projections_of_one_input_match(rows, width, out_features, rank):
    def project(kernels, x, first, a, b, second):
        return torch.cat(list(kernels.project(x, [with_lora(first, a, b), ProjectionOperands(second)])), dim=1)

    lora = random(rank, width).flip(0), random(out_features, rank)
    assert_backends_agree(project, random(rows, width).cos(), random(out_features, width), *lora, random(9, width))


@given(ROWS, WIDTHS, RANKS)
def test_swiglu_fused_with_its_projection_matches(rows, width, rank):
    def project(kernels, gate, up, *down):
        return kernels.activate_and_project(SWIGLU, gate, up, with_lora(*down))

    inputs = 20 * random(rows, width), random(rows, width).cos(), random(6, width), random(rank, width), random(6, rank)
    assert_backends_agree(project, *inputs)


@pytest.mark.parametrize("codec", [None, NF4, MXFP4, fp8(32)], ids=["bf16", "nf4", "mxfp4", "fp8"])
@pytest.mark.parametrize("columns", [range(192), range(7, 150), range(32, 35)], ids=str)
@pytest.mark.parametrize("rows", [2, 50])
def test_a_quantized_weight_gives_the_same_bits_as_its_dequantized_values(codec, columns, rows):
    dense = random(70, 192)
    if codec is None:
        quantized = QuantizedWeight(dense.bfloat16()[:, columns], torch.float32, range(len(columns)))
    else:
        codes, scales = (dense.to(torch.float8_e4m3fn), random(70, 6)) if codec.name == "fp8" else codec.quantize(dense)
        quantized = QuantizedWeight(codes.view(torch.uint8), torch.float32, columns, codec, scales)

    def run(weight):
        projections = [ProjectionOperands(weight)]
        return output_and_gradients(lambda x: FAST.project(x, projections)[0], random(rows, len(columns)))

    torch.testing.assert_close(run(quantized), run(quantized.dequantize()), atol=0, rtol=0)


@pytest.mark.parametrize(
    "codec",
    [BNB_NF4, NVFP4, QuantCodec("bnb-nf4", 4, 8, torch.float32)]
    + [QuantCodec(f"int{bits}", bits, 128, dtype) for bits in (4, 8) for dtype in (torch.bfloat16, torch.int32)],
    ids=str,
)
@pytest.mark.parametrize("columns", [range(256), range(7, 150)], ids=str)
def test_a_checkpoints_format_gives_the_same_bits_as_its_dequantized_values(codec, columns):
    quantized = random_quantized(ProbeInputs(torch.device("cpu"), torch.float32, upcast=False), codec, (70,), columns)

    def run(weight, rows):
        return output_and_gradients(
            lambda x: FAST.project(x, [ProjectionOperands(weight)])[0], random(rows, len(columns))
        )

    for rows in (2, 50):
        torch.testing.assert_close(run(quantized, rows), run(quantized.dequantize(), rows), atol=0, rtol=0)


def experts_problem(tokens, rank, activation):
    """Return an operation and its inputs. Expert 0 is idle, gate and up have their own A, and down has a shared B."""
    routes = SortedRoutes.sort(random(tokens, 4).topk(2).indices + 1, experts=5)
    gate_up, down = random(5, 2 * 35, 70) / 8, random(5, 70, 35)

    def experts(kernels, x, gates, *lora):
        projections = with_lora(gate_up, *lora[:4]), with_lora(down, lora[4], lora[5].expand(5, -1, -1))
        return kernels.streamed_experts(x, gates, ExpertOperands(routes, *projections, activation))

    halves = [random(5, rank, 70) / 8, random(5, 35, rank), random(5, rank, 70).cos() / 8, -random(5, 35, rank)]
    return experts, random(tokens, 70), random(tokens, 2), *halves, random(5, rank, 35), random(1, 70, rank)


@pytest.mark.parametrize("activation", [SWIGLU, ACTIVATIONS["gelu"], Situ(4, 25)], ids=["silu", "gelu", "situ"])
@pytest.mark.parametrize(("tokens", "rank"), [(1, 1), (9, 2), (150, 17)])
def test_the_experts_match(tokens, rank, activation):
    assert_backends_agree(*experts_problem(tokens, rank, activation))


def test_the_experts_give_the_same_bits_on_any_number_of_threads():
    experts, *inputs = experts_problem(150, 5, SWIGLU)
    on_three = output_and_gradients(partial(experts, FAST), *inputs)
    torch.set_num_threads(1)
    torch.testing.assert_close(on_three, output_and_gradients(partial(experts, FAST), *inputs), atol=0, rtol=0)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (3, 3, 80), (150, 3, 6)])
@pytest.mark.parametrize("window", [None, 70])
def test_attention_in_two_trees_matches(heads, kv_heads, dim, window):
    segments = [Segment(90, None), Segment(3, None), Segment(60, 0), Segment(1, 1), Segment(17, 2), Segment(20, 0)]
    inputs = 3 * random(191, heads, dim).flip(0), random(191, kv_heads, dim), random(191, kv_heads, dim).cos()
    assert_backends_agree(lambda kernels, *qkv: kernels.tree_attention(*qkv, segments, 0.2, window), *inputs)


@pytest.mark.parametrize("window", [None, 70, 600])
def test_attention_matches_on_long_paths_that_are_split_among_threads(window):
    segments = [Segment(1100, None), Segment(530, 0), Segment(9, 0)]
    inputs = 3 * random(1639, 6, 24).flip(0), random(1639, 3, 24), random(1639, 3, 24).cos()
    torch.set_num_threads(2)
    assert_backends_agree(lambda kernels, *qkv: kernels.tree_attention(*qkv, segments, 0.2, window), *inputs)


@pytest.mark.parametrize("shape", [(1, 3, 2), (70, 5, 38)])
def test_rms_norm_and_rotary_match(shape):
    weight, angles = random(shape[2]), random(shape[0], 1, shape[2] // 2)
    assert_backends_agree(lambda kernels, x: kernels.rms_norm(x, weight, 0.5), random(*shape))
    assert_backends_agree(lambda kernels, x: kernels.apply_rotary(x, angles.cos(), 2 * angles.sin()), random(*shape))


@pytest.mark.parametrize("vocab_size", [1, 17, 5000])
def test_logprobs_of_extreme_logits_match(vocab_size):
    logits, targets = random(6, vocab_size) * torch.logspace(-2, 3, 6)[:, None], torch.arange(6) % vocab_size
    logits[0, 1:] = -1e30
    actual, expected = (kernels.target_logprobs(logits.clone(), targets, True) for kernels in (FAST, TORCH_KERNELS))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)
    logits[3, -1] = torch.nan
    logprobs, _ = FAST.target_logprobs(logits, targets, with_gradient=False)
    assert logprobs.isnan().tolist() == [row == 3 for row in range(6)]


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "kimi_k3"])
@pytest.mark.parametrize("settings", [{"lora": {"targets": "*"}}, {"tuning": "full"}], ids=["lora", "full"])
def test_a_model_trains_and_samples_alike_on_both_backends(model, family, settings):
    fast, reference = (
        randomized(make_engine(model(family), kernels=kernels, **settings)) for kernels in ("compiled", "torch")
    )
    batch = random_examples(prefix=20)
    assert_close(loss_and_gradients(fast, batch), loss_and_gradients(reference, batch), tolerance=3e-4)
    for sampler, trainer in ((fast, reference), (reference, fast)):
        assert (
            logprob_gap(trainer, all_samples(sampler.sample(random_prompts(prefix=20), n=3, max_new_tokens=5))) < 2e-4
        )


def test_a_bf16_checkpoint_stays_bf16_under_the_compiled_kernels(model, tmp_path):
    load_oracle(model("granitemoe", tie_word_embeddings=True)).bfloat16().save_pretrained(tmp_path)
    for kernels, dtype in (("compiled", torch.bfloat16), ("torch", torch.float32)):
        engine = make_engine(tmp_path, kernels=kernels)
        weights = decoder_of(engine).base_parameters()
        assert {weight.dtype for name, weight in weights.items() if weight.ndim > 1 and "router" not in name} == {dtype}
        assert_same_scores(engine, load_oracle(tmp_path))
