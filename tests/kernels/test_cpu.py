"""The C++ kernels against the PyTorch reference, at sizes around the edges of every tile, and on several threads."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from harness.checks import assert_close, assert_identical, assert_matches, output_and_gradients, random
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, random_prompts
from hypothesis import given
from hypothesis import strategies as st

from graftwork import UserError
from graftwork.batch.forward_batch import DecodeBlock, LoraMapping, Segment
from graftwork.kernels.activation import ACTIVATIONS, SWIGLU, ClampedSwiglu, Situ
from graftwork.kernels.attention import ScoreModifiers
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.cuda.matmul import random_quantized
from graftwork.kernels.cuda.self_check import ProbeInputs
from graftwork.kernels.draw import TokenFilter
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.lora import AdapterRows, KeyedDropout, LoraTerm, MultiLoraTerms, ProjectionOperands
from graftwork.kernels.quantization import BNB_NF4, MXFP4, NF4, NVFP4, QuantCodec, QuantizedWeight, fp8
from graftwork.kernels.routing import RoutingRule, SigmoidRoutingSpec
from graftwork.kernels.rowwise import NormOperands
from graftwork.kernels.streamed_experts import ExpertOperands

FAST = CpuKernels()
ROWS, WIDTHS = st.sampled_from([1, 2, 3, 7, 9, 13, 70]), st.sampled_from([1, 5, 16, 33, 64, 130, 1024, 1200, 2048])
RANKS, DTYPES = st.sampled_from([1, 2, 7, 16, 70]), [torch.float32, torch.bfloat16]
GATED = [SWIGLU, ACTIVATIONS["gelu_new"], ClampedSwiglu(1.702, 7.0)]


@pytest.fixture(autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def assert_backends_agree(operation, *inputs):
    assert_matches(partial(operation, FAST), partial(operation, TORCH_KERNELS), *inputs, tolerance=2e-5)


def assert_bfloat16_agrees(operation, *inputs):
    """The first input is the activation. The reference computes in fp32, from the same rounded values."""
    inputs = [tensor.bfloat16().float() for tensor in inputs]

    def in_bfloat16(x, *others):
        output = operation(FAST, x.bfloat16(), *others)
        assert output.dtype == torch.bfloat16
        return output.float()

    assert_matches(in_bfloat16, partial(operation, TORCH_KERNELS), *inputs, tolerance=2e-2)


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


@pytest.mark.parametrize(
    ("rows", "width", "out_features"), [(1, 33, 5), (7, 300, 70), (20, 129, 130), (400, 64, 33), (200, 3000, 2100)]
)
def test_a_projection_matches_in_bfloat16_and_when_it_is_cut_into_panels(rows, width, out_features):
    def project(kernels, x, *operands):
        return kernels.project(x, [with_lora(*operands)])[0]

    inputs = random(rows, width).cos(), random(out_features, width), random(9, width), random(out_features, 9)
    assert_bfloat16_agrees(project, *inputs)
    torch.set_num_threads(1)  # so that one thread has more columns than a panel
    assert_backends_agree(project, *inputs)


@given(WIDTHS, WIDTHS, RANKS, st.sampled_from(DTYPES), st.sampled_from([None, torch.bfloat16, NF4]), ROWS)
def test_a_rows_product_has_the_same_bits_in_any_company(width, out_features, rank, dtype, stored, rows):
    weight, x = random(out_features, width), random(205, width).cos().to(dtype)
    if stored is NF4:
        codes, scales = NF4.quantize(weight)
        weight = QuantizedWeight(codes, dtype, range(width), NF4, scales)
    projections = [
        with_lora(
            weight.to(stored) if stored is torch.bfloat16 else weight, random(rank, width), random(out_features, rank)
        )
    ]
    together = FAST.project(x, projections)[0]
    torch.set_num_threads(1 + rows % 2)
    assert_identical(FAST.project(x[100 : 100 + rows], projections)[0], together[100 : 100 + rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_keeps_its_masks_beside_the_compiled_base_product(dtype):
    dropout = KeyedDropout(0.5, torch.arange(12))

    def project(kernels, x, weight, a, b):
        term = LoraTerm(a, b, 0.7, slice(0, 20), dropout)
        return kernels.project(x, [ProjectionOperands(weight, [term])])[0]

    agree = assert_backends_agree if dtype == torch.float32 else assert_bfloat16_agrees
    agree(project, random(12, 40), random(20, 40), random(3, 40), random(20, 3))


@given(ROWS, WIDTHS, RANKS, st.sampled_from(GATED))
def test_an_activation_fused_with_its_projection_matches(rows, width, rank, activation):
    def project(kernels, gate, up, *down):
        return kernels.activate_and_project(activation, gate, up, with_lora(*down))

    gate, up = 20 * random(rows, width), 9 * random(rows, width).mul(3).cos()
    gate[:, 0] = up[:, 0] = 1  # so that no row is all but zero
    inputs = gate, up, random(6, width), random(rank, width), random(6, rank)
    assert_backends_agree(project, *inputs)


@pytest.mark.parametrize("codec", [None, NF4, MXFP4, fp8(32)], ids=["bf16", "nf4", "mxfp4", "fp8"])
@pytest.mark.parametrize("columns", [range(192), range(7, 150), range(32, 35)], ids=str)
@pytest.mark.parametrize("rows", [2, 50])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_quantized_weight_gives_the_same_bits_as_its_dequantized_values(codec, columns, rows, dtype):
    dense = random(70, 192)
    if codec is None:
        quantized = QuantizedWeight(dense.bfloat16()[:, columns], dtype, range(len(columns)))
    else:
        codes, scales = (dense.to(torch.float8_e4m3fn), random(70, 6)) if codec.name == "fp8" else codec.quantize(dense)
        quantized = QuantizedWeight(codes.view(torch.uint8), dtype, columns, codec, scales)

    def run(weight):
        projections = [ProjectionOperands(weight)]
        return output_and_gradients(lambda x: FAST.project(x, projections)[0], random(rows, len(columns), dtype=dtype))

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

    def experts(kernels, x, gates, gate_up, down, bias, *lora):
        projections = with_lora(gate_up, *lora[:4]), with_lora(down, lora[4], lora[5].expand(5, -1, -1))
        return kernels.streamed_experts(x, gates, ExpertOperands(routes, *projections, activation), bias)

    halves = [random(5, rank, 70) / 8, random(5, 35, rank), random(5, rank, 70).cos() / 8, -random(5, 35, rank)]
    base = random(5, 2 * 35, 70) / 8, random(5, 70, 35), random(5, 2 * 35)
    return experts, random(tokens, 70), random(tokens, 2), *base, *halves, random(5, rank, 35), random(1, 70, rank)


@pytest.mark.parametrize("activation", [SWIGLU, ACTIVATIONS["gelu"], Situ(4, 25)], ids=["silu", "gelu", "situ"])
@pytest.mark.parametrize(("tokens", "rank"), [(1, 1), (9, 2), (150, 17)])
def test_the_experts_match(tokens, rank, activation):
    assert_backends_agree(*experts_problem(tokens, rank, activation))
    if tokens > 1:  # a single token's gradients have too few terms to average out the rounding
        assert_bfloat16_agrees(*experts_problem(tokens, rank, activation))


def test_the_experts_give_the_same_bits_on_any_number_of_threads():
    experts, x, gates, gate_up, down, *others = experts_problem(150, 5, SWIGLU)

    def with_frozen_base(x, gates, *others):
        return experts(FAST, x, gates, gate_up, down, *others)

    on_three = output_and_gradients(with_frozen_base, x, gates, *others)
    torch.set_num_threads(1)
    assert_identical(on_three, output_and_gradients(with_frozen_base, x, gates, *others))


def only_for(terms, mapping, adapter):
    return [replace(term, rows=AdapterRows(mapping.adapter_indices, adapter)) for term in terms]


@given(ROWS, WIDTHS, RANKS)
def test_a_batch_of_several_adapters_matches(rows, width, rank):
    """The first adapter has no LoRA term, the second has one, and the third has one for each half of the columns."""
    mapping, weight = LoraMapping((None, "a", "b"), (1 + random(rows).mul(2).long().abs()) % 3), random(22, width)
    mapping.adapter_indices[0] = 2

    def project(kernels, x, a, b, *half):
        whole, halves = (with_lora(weight, *matrices).terms for matrices in ((a, b), half * 2))
        if kernels.mixes_adapters:
            terms = only_for(whole, mapping, 1) + only_for(halves, mapping, 2)
            return kernels.project(x, [ProjectionOperands(weight, terms)])[0]
        return kernels.add_multi_lora(x @ weight.T, x, MultiLoraTerms([[], whole, halves]), mapping, None)

    lora = random(rank, width).flip(0), random(22, rank), random(2, width).sin(), random(11, 2)
    assert_backends_agree(project, random(rows, width).cos(), *lora)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("sigmoid", [None, SigmoidRoutingSpec(2.5), SigmoidRoutingSpec(1.0, 4, 2)], ids=str)
def test_routing_and_its_sorting_match(sigmoid, renormalize):
    rule = RoutingRule(20, 3, renormalize, sigmoid, sigmoid and random(20) / 4)
    logits, replayed = 3 * random(50, 20), torch.full((50, 3), -1)
    replayed[:10] = torch.tensor([19, 0, 7])
    assert_backends_agree(lambda kernels, logits: kernels.route(logits, rule, replayed, True).gates, logits)
    ours, theirs = (kernels.route(logits, rule, replayed, False) for kernels in (FAST, TORCH_KERNELS))
    torch.testing.assert_close(ours[:2], theirs[:2])
    routes = [kernels.sort_routes(ours.topk_ids, 21, "loop") for kernels in (FAST, TORCH_KERNELS)]
    assert_identical(*([one.order, one.experts, one.ends, one.tokens, one.counts] for one in routes))
    for foreign in (replayed[:, :1], replayed + 1):
        with pytest.raises(UserError, match="routes of another model"):
            FAST.route(logits, rule, foreign, False)
    chosen = FAST.route(torch.full((1, 20), torch.nan), rule, None, False)
    assert len(chosen.topk_ids.unique()) == 3 and chosen.gates.isnan().all()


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


@pytest.mark.parametrize("window", [None, 70])
def test_attention_with_sinks_a_soft_cap_and_narrower_values_matches(window):
    segments = [Segment(300, None), Segment(40, 0), Segment(9, 0)]

    def attend(kernels, q, k, v, sinks):
        mods = ScoreModifiers(sinks, soft_cap=3.0)
        return kernels.modified_tree_attention(q, k.to(q.dtype), v.to(q.dtype), segments, 0.2, window, mods)

    inputs = 3 * random(349, 4, 40).flip(0), random(349, 2, 40), random(349, 2, 18), 2 + random(4)
    assert_backends_agree(attend, *inputs)
    assert_bfloat16_agrees(attend, *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("threads", [1, 3], ids=["whole", "split over keys"])
def test_decoding_gives_the_bits_of_attention_in_training(dtype, window, threads):
    """Two samples continue a prompt of 500 tokens, by 290 and by 3. Their keys lie in shuffled slots."""
    q, k, v = (random(793, heads, 24).mul(heads).sin().to(dtype) for heads in (6, 2, 2))
    segments, mods = [Segment(500, None), Segment(290, 0), Segment(3, 0)], ScoreModifiers(random(6))
    trained = FAST.modified_tree_attention(q, k, v, segments, 0.9, window, mods)[[789, 792]]

    slots = random(793).argsort()
    keys, values = (torch.empty_like(tensor).index_copy_(0, slots, tensor).transpose(0, 1) for tensor in (k, v))
    completions = torch.stack([slots[500:790], slots[790:].repeat(97)[:290]])
    distances = torch.tensor([[789], [502]]) - torch.arange(790)
    block = DecodeBlock(slots[None, :500], completions, distances, torch.arange(2), torch.arange(2))
    torch.set_num_threads(threads)
    assert_identical(FAST.decode_attention(q[[789, 792]], keys, values, block, 0.9, window, mods), trained)


@pytest.mark.parametrize("shape", [(1, 3, 2), (70, 5, 38)])
@pytest.mark.parametrize("agree", [assert_backends_agree, assert_bfloat16_agrees], ids=["fp32", "bf16"])
def test_the_rowwise_kernels_match(shape, agree):
    x, angles = random(*shape), random(shape[0], 1, shape[2] // 2)
    agree(lambda kernels, x, weight: kernels.rms_norm(x, weight, 0.5), x, random(shape[2]))
    agree(lambda kernels, x, weight: kernels.normalize(x, NormOperands(weight, 0.5, True)), x, random(shape[2]))
    agree(lambda kernels, x: kernels.apply_rotary(x, angles.cos().to(x.dtype), 2 * angles.sin().to(x.dtype)), x)
    agree(lambda kernels, x, update: kernels.add(x, update.to(x.dtype), 0.22), x, x.cos())
    agree(lambda kernels, x: kernels.sigmoid(x), x)
    waves = (kernels.cos_and_sin(1e5 * angles, 1.2, torch.float32) for kernels in (FAST, TORCH_KERNELS))
    torch.testing.assert_close(*waves, atol=1e-6, rtol=0)


@pytest.mark.parametrize("vocab_size", [1, 17, 5000])
def test_logprobs_of_extreme_logits_match(vocab_size):
    logits, targets = random(6, vocab_size) * torch.logspace(-2, 3, 6)[:, None], torch.arange(6) % vocab_size
    logits[0, 1:] = -1e30
    actual, expected = (kernels.target_logprobs(logits.clone(), targets, True) for kernels in (FAST, TORCH_KERNELS))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)
    logits[3, -1] = torch.nan
    logprobs, _ = FAST.target_logprobs(logits, targets, with_gradient=False)
    assert logprobs.isnan().tolist() == [row == 3 for row in range(6)]


@pytest.mark.parametrize("vocab_size", [1, 17, 3000])
@pytest.mark.parametrize(
    "token_filter", [TokenFilter(), TokenFilter(1), TokenFilter(5), TokenFilter(40, 0.7), TokenFilter(0, 0.9)], ids=str
)
def test_the_draw_matches_and_scores_as_the_trainer_does(vocab_size, token_filter):
    logits = (random(60, vocab_size) * torch.logspace(-1, 1.5, 60)[:, None]).bfloat16().float()  # which makes ties
    logits[::4, 1::2] = -torch.inf
    uniform = random(60, 1).double().frac().abs()
    for numbers in (None, uniform):
        ours, theirs = (kernels.draw_tokens(logits, token_filter, numbers, 3) for kernels in (FAST, TORCH_KERNELS))
        assert_identical((ours.tokens, ours.thresholds), (theirs.tokens, theirs.thresholds))
        torch.testing.assert_close((*ours[1:3], ours.top[0]), (*theirs[1:3], theirs.top[0]), atol=1e-5, rtol=1e-5)
    masked = logits.clone() if ours.thresholds is None else logits.masked_fill(logits < ours.thresholds, -1e30)
    assert_identical(FAST.score_tokens(masked, ours.tokens[:, 0], 0).logprobs, ours.logprobs)
    assert_identical(FAST.target_logprobs(masked, ours.tokens[:, 0], False)[0], ours.logprobs[:, 0])

    logits[1, -1], logits[2, 0] = torch.nan, torch.inf
    assert FAST.draw_tokens(logits, token_filter, uniform, 0).logprobs.isnan().nonzero()[:, 0].tolist() == [1, 2]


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
