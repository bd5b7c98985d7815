"""The CUDA kernels of `batch_invariant=true`: equal bits in every batch, and the reference's values."""

import pytest
import torch
from harness.checks import assert_close
from harness.engines import all_samples, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.ordered_dot import ordered_dot
from harness.rows import random_examples, random_prompts

from graftwork import Example, Loss, load_settings
from graftwork.engine import MixedExample
from graftwork.engine.model_config import ModelConfig
from graftwork.errors import UserError
from graftwork.kernels.activation import SWIGLU, ClampedSwiglu
from graftwork.kernels.base import TORCH_KERNELS
from graftwork.kernels.cuda import triton_matmul
from graftwork.kernels.cuda.attention import AttentionSizes
from graftwork.kernels.cuda.invariant import attention, probes
from graftwork.kernels.cuda.invariant.backend import InvariantCudaKernels
from graftwork.kernels.cuda.self_check import probe_error
from graftwork.kernels.draw import TokenFilter
from graftwork.kernels.quantization import MXFP4, NF4
from graftwork.kernels.routing import SigmoidRoutingSpec
from graftwork.kernels.runtime import choose_runtime
from graftwork.models import base

BACKEND = InvariantCudaKernels
KERNELS = BACKEND(self_check=False)
ON_GPU = torch.cuda.is_available()
CASES = [
    (probes.probe_invariant_matmul, (None, 70, range(200))),
    (probes.probe_invariant_matmul, (NF4, 20, range(128))),
    (probes.probe_invariant_grouped_matmul, (None, 20, range(72), True, False)),
    (probes.probe_invariant_lora, (3, 136, 40, 8, 32, False)),
    (probes.probe_invariant_lora, (70, 24, 20, 0, 20, True)),
    (probes.probe_invariant_route, (6, 3, False, None)),
    (probes.probe_invariant_route, (8, 3, True, SigmoidRoutingSpec(2.5, groups=2, top_groups=1))),
    (probes.probe_invariant_unpermute, (3, 40)),
    (probes.probe_invariant_rms_norm, (200,)),
    (probes.probe_invariant_activation, (ClampedSwiglu(1.7, 1.0), 300)),
    (probes.probe_invariant_attention, (AttentionSizes(3, 1, 24, 24, 0.2),)),
    (probes.probe_invariant_attention, (AttentionSizes(2, 2, 16, 16, 0.2, 20, has_sinks=True, soft_cap=2.0),)),
    (probes.probe_invariant_logprobs, (8195,)),
]
HOPPER_CASES = [
    (probes.probe_invariant_matmul, MXFP4, 256, range(2048)),
    (probes.probe_invariant_rms_norm, 3584),
    (probes.probe_invariant_activation, SWIGLU, 768),
    (probes.probe_invariant_attention, AttentionSizes(28, 4, 128, 128, 0.1, 20, has_sinks=True, soft_cap=50.0)),
]


@pytest.fixture
def like():
    """Without a GPU, fp32 alone, where no rounding hides a sum in another order."""
    return torch.empty(0, dtype=torch.bfloat16, device="cuda") if ON_GPU else torch.empty(0)


@pytest.fixture(autouse=True)
def _tensor_core_order():
    with ordered_dot():
        yield


@pytest.mark.parametrize(("probe", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel_matches_the_reference_and_gives_equal_bits_in_every_batch(like, probe, sizes):
    assert probe_error(KERNELS, probe, like, sizes) < 1


@pytest.mark.parametrize("token_filter", [TokenFilter(), TokenFilter(7), TokenFilter(0, 0.6), TokenFilter(9, 0.8)])
def test_the_draw_matches_the_reference_and_the_trainer(like, token_filter):
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(12, 301, generator=generator)).to(like.device)
    uniform = torch.rand(12, 1, generator=generator, dtype=torch.float64).to(like.device)
    drawn = KERNELS.draw_tokens(logits, token_filter, uniform, 12)
    expected = TORCH_KERNELS.draw_tokens(logits, token_filter, uniform, 12)
    for found, wanted in zip((*drawn[:3], drawn.top[0]), (*expected[:3], expected.top[0]), strict=True):
        torch.testing.assert_close(found, wanted)
    assert torch.equal(drawn.top[1][:, 0], logits.argmax(1))

    masked = logits if drawn.thresholds is None else logits.masked_fill(logits < expected.thresholds, -1e30)
    assert torch.equal(drawn.logprobs[:, 0], KERNELS.target_logprobs(masked.clone(), drawn.tokens[:, 0], True)[0])
    alone = KERNELS.draw_tokens(logits[5:6], token_filter, uniform[5:6], 12)
    assert all(map(torch.equal, (*alone[:3], *alone.top), (values[5:6] for values in (*drawn[:3], *drawn.top))))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_that_is_not_finite_draws_a_token_whose_logprob_is_nan(like):
    logits = torch.tensor([[0, torch.nan, 1], [torch.inf, 0, 1]], device=like.device)
    drawn = KERNELS.draw_tokens(logits, TokenFilter(2, 0.5), logits.new_full((2, 1), 0.5, dtype=torch.float64), 0)
    assert drawn.logprobs.isnan().all() and set(drawn.tokens.flatten().tolist()) <= {0, 1, 2}


def test_a_matmul_whose_sums_depend_on_the_batch_is_refused(like, monkeypatch):
    matmul = triton_matmul.matmul

    def split_if_small(x, weight, **options):
        if len(x) > 1:
            return matmul(x, weight, **options)
        return matmul(x[:, :64], weight[:, :64], **options) + matmul(x[:, 64:], weight[:, 64:], **options)

    monkeypatch.setattr(triton_matmul, "matmul", split_if_small)
    checked = InvariantCudaKernels()
    for _ in range(2):
        with pytest.raises(UserError, match="The invariant matmul kernel gives a row other bits in another batch"):
            checked.matmul(like.new_ones(2, 200), like.new_ones(40, 200))


def test_attention_that_decodes_in_another_order_is_refused(like, monkeypatch):
    def backwards(q, keys, values, *others):  # the same scores, with each head's products in the opposite order
        return attend(q.flip(2), keys.flip(2), values, *others)

    attend = attention.attend_in_cache
    monkeypatch.setattr(attention, "attend_in_cache", backwards)
    q = like.new_ones(1, 1, 64)
    with pytest.raises(UserError, match="The invariant attention kernel gives a row other bits"):
        InvariantCudaKernels().tree_attention(q, q, q, [(1, None)], 0.5, None)


def test_a_kernel_that_fails_has_no_fallback(like, monkeypatch):
    monkeypatch.setattr("graftwork.kernels.cuda.invariant.rowwise.rms_norm", lambda x, *_: 2 * x)
    with pytest.raises(UserError, match=r"The invariant rms norm kernel differs .* Remove the setting"):
        InvariantCudaKernels().rms_norm(like.new_ones(2, 8), like.new_ones(8), 0.1)


def invariant_engine(folder, monkeypatch, **settings):
    """Without a GPU, the CUDA backend runs on the CPU's tensors, in fp32."""
    if ON_GPU:
        return randomized(make_engine(folder, dtype="bfloat16", batch_invariant=True, **settings))
    monkeypatch.setattr(base, "get_kernels", lambda _: KERNELS)
    return randomized(make_engine(folder, **settings))


@pytest.mark.parametrize(
    ("family", "settings", "sampling"),
    [
        ("qwen3", {}, {"temperature": 0.7, "top_k": 40, "top_p": 0.9}),
        pytest.param("gpt_oss", {"moe.experts": "torch_mm", "lora.experts": "separate"}, {}, marks=pytest.mark.slow),
    ],
)
def test_the_sampler_equals_the_trainer_and_both_are_right(model, monkeypatch, family, settings, sampling):
    folder, settings = model(family, initializer_range=0.05), {"lora.rank": 4} | settings
    reference = randomized(make_engine(folder, device="cpu", kernels="torch", **settings))
    engine, batch = invariant_engine(folder, monkeypatch, **settings), random_examples((6, 3), prefix=17)
    found = {name: value.cpu() for name, value in loss_and_gradients(engine, batch).items()}
    if not (ON_GPU and "moe.experts" in settings):  # bf16 sends some tokens to other experts
        assert_close(found, loss_and_gradients(reference, batch), 0.15 if ON_GPU else 1e-4)

    prompts = random_prompts((9, 2), prefix=3)
    samples = all_samples(engine.sample(prompts, n=2, max_new_tokens=2, seed=0, **sampling))
    assert logprob_gap(engine, samples) == 0

    # Two of them again, with autograd, and beside the row of another adapter.
    engine.add_adapter("other", rank=3)
    loss = Loss("cross_entropy")
    mixed = [MixedExample(sample.example(), loss, "default") for sample in samples[1:3]]
    results = engine.run_mixed_batch([MixedExample(Example(prompts[1]), loss, "other"), *mixed], backward=True)
    assert [result.logprobs.tolist() for result in results[1:]] == [sample.logprobs for sample in samples[1:3]]


@pytest.mark.parametrize(
    ("family", "settings", "gap"),
    [
        ("deepseek_v3", {}, r"latent attention \(MLA\)"),
        ("qwen3_5_text", {}, "the delta rule"),
        ("inkling_text", {}, "relative position scores"),
        ("qwen3_moe", {"moe.experts": "loop"}, "moe.experts=loop"),
        ("qwen3_moe", {"offload": "disk"}, "offload=disk for a model with experts"),
    ],
)
def test_what_is_not_covered_is_refused(model, family, settings, gap):
    settings = load_settings(model=model(family), batch_invariant=True, **settings)
    with pytest.raises(UserError, match=f"batch_invariant=true on CUDA does not cover {gap}"):
        ModelConfig(settings, runtime=choose_runtime(settings, assume_gpu=True))
