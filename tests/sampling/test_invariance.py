"""Under `batch_invariant=true` a token's log-probability has the same bits everywhere, or the engine is refused."""

from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from harness import invariance, offloading
from harness.engines import all_samples, make_engine, randomized
from harness.invariance import assert_invariant, assert_trainer_agrees
from harness.oracles import completion_logprobs, load_oracle, save_peft_adapter
from harness.rows import random_prompts
from harness.sizes import ALL_FAMILIES, DISTINCT_FAMILIES, LONGROPE
from hypothesis import example, given, settings
from hypothesis import strategies as st

from graftwork import UserError, launch, load_settings
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.engine import MixedExample, ModelConfig
from graftwork.engine.losses import CROSS_ENTROPY
from graftwork.models.registry import FAMILIES
from graftwork.sampling.request import Request

DTYPES = ("float32", "bfloat16")
REFUSED = {
    "sparse attention": ("glm_moe_dsa", "deepseek_v32", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"),
    "relative position scores": ("inkling_text", "inkling_mm_model"),
    "LongRoPE": ("phi3",),
}
CAUSES = {family: cause for cause, families in REFUSED.items() for family in families}


@pytest.fixture(autouse=True)
def graphs_must_not_fail(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "without graphs" in record.getMessage()]


def exact_engine(folder, **options):
    return randomized(make_engine(folder, batch_invariant=True, **options))


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


# Any batch

# Attention takes its keys in chunks of 256. Two of these samples cross into the next chunk while they are decoded.
PROMPTS = [*random_prompts((1, 23)), *random_prompts((3, 13, 270, 300), prefix=240, seed=1)]
ADAPTERS = ("default", "other")
WINDOW = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}


def engine_with_two_adapters(folder, dtype, **options):
    engine = exact_engine(folder, dtype=dtype, **options)
    engine.add_adapter("other", rank=3)
    generator = torch.Generator().manual_seed(3)
    for parameter in engine.trainable_parameters("other").values():
        parameter.detach().normal_(std=0.1, generator=generator)
    return engine


def sample_together(engine, requests, n):
    """`requests` are pairs of a prompt's index and an adapter. One joins the running batch in each step."""
    sampling, outputs = SamplingSettings(n=n, max_new_tokens=7), []
    for number, (prompt, adapter) in enumerate(requests):
        engine.sampler.add_request(number, Request(PROMPTS[prompt], sampling, frozenset(), prompt, adapter))
        outputs += engine.sampler.step()
    outputs += engine.sampler.drain()
    samples = {(output.request_id, output.sample_index): output.sample for output in outputs if output.sample}
    return [[samples[number, index] for index in range(n)] for number in range(len(requests))]


@cache
def sample_alone(folder, dtype, request):
    return sample_together(engine_with_two_adapters(folder, dtype), [request], 1)[0][0]


@pytest.mark.parametrize(
    ("family", "config", "dtype"),
    [
        pytest.param("qwen3", WINDOW, "float32", id="dense-float32"),
        pytest.param("qwen3", WINDOW, "bfloat16", id="dense-bfloat16", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, "float32", id="moe-float32", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, "bfloat16", id="moe-bfloat16"),
    ],
)
@settings(max_examples=6)
@given(
    requests=st.lists(st.tuples(st.integers(0, len(PROMPTS) - 1), st.sampled_from(ADAPTERS)), min_size=1, max_size=4),
    n=st.integers(1, 3),
    micro_batch_tokens=st.sampled_from([37, 256, 300, 2048]),
    max_batch=st.sampled_from([1, 3, 16]),
    thread_count=st.integers(1, 3),
)
@example(requests=[(4, "default")], n=1, micro_batch_tokens=2048, max_batch=1, thread_count=3)  # splits over keys
@example(
    requests=[(3, "other"), (5, "default"), (4, "other")], n=3, micro_batch_tokens=99, max_batch=16, thread_count=2
)
def test_no_batch_changes_a_token(
    model, family, config, dtype, requests, n, micro_batch_tokens, max_batch, thread_count
):
    folder = model(family, **config)
    expected = [sample_alone(folder, dtype, request) for request in requests]
    limits = {"train": {"micro_batch_tokens": micro_batch_tokens}, "sampling": {"max_batch": max_batch}}
    engine = engine_with_two_adapters(folder, dtype, **limits)
    with threads(thread_count):
        groups = sample_together(engine, requests, n)
        assert [group[0] for group in groups] == expected
        drawn = [(sample, adapter) for group, (_, adapter) in zip(groups, requests, strict=True) for sample in group]
        mixed = [MixedExample(sample.example(), CROSS_ENTROPY, adapter) for sample, adapter in drawn]
        trained = engine.run_mixed_batch(mixed, backward=True)
        assert [result.logprobs.tolist() for result in trained] == [sample.logprobs for sample, _ in drawn]
        for (sample, adapter), item in zip(drawn[::n], mixed[::n], strict=True):
            assert engine.score([item.example], adapter=adapter, weighted_only=True)[0].tolist() == sample.logprobs


# Families


def test_every_native_family_is_tested_here():
    assert set(FAMILIES) <= set(ALL_FAMILIES)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", [family for family in DISTINCT_FAMILIES if family not in CAUSES])
def test_a_family_is_exact(model, family, dtype):
    assert_invariant(exact_engine(model(family), dtype=dtype, train={"micro_batch_tokens": 29}))


@pytest.mark.parametrize("family", CAUSES)
def test_a_family_is_refused(model, family):
    with pytest.raises(UserError, match=CAUSES[family]):
        ModelConfig(load_settings(model=model(family), batch_invariant=True))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "phi3",
            {"rope_parameters": LONGROPE | {"short_factor": LONGROPE["long_factor"], "partial_rotary_factor": 0.75}},
        ),
        ("qwen3_moe", {"hidden_act": "relu"}),
        ("ministral3", {}),  # its queries grow with the position
    ],
    ids=["one set of LongRoPE factors", "relu", "query growth"],
)
def test_a_variant_is_exact(model, family, config):
    assert_invariant(exact_engine(model(family, **config)))


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_k3"])
def test_the_delta_rule_is_exact_over_several_spans_and_threads(model, family):
    folder, prompts, options = model(family), random_prompts((9, 40), prefix=245), {"seed": 0, "max_new_tokens": 5}
    engine = exact_engine(folder)
    expected = engine.sample(prompts, n=2, **options)
    with threads(3):
        assert exact_engine(folder, train={"micro_batch_tokens": 100}).sample(prompts, n=2, **options) == expected
        assert_trainer_agrees(engine, all_samples(expected))


@torch.no_grad()
def test_latent_attention_caches_expanded_keys_and_values_and_stays_right(model, tmp_path):
    folder = model("deepseek_v3")
    adapter = save_peft_adapter(tmp_path, folder)
    engine, reference = make_engine(folder, adapter=adapter, batch_invariant=True), load_oracle(folder, adapter)
    for sample in all_samples(engine.sample(random_prompts((3, 20)), max_new_tokens=6)):
        expected = completion_logprobs(reference, sample.prompt_ids, sample.completion_ids, 1.0)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
    latent = ModelConfig(load_settings(model=folder, dtype="float32")).cache_capacity
    assert engine.config.cache_capacity.page_bytes * (14 + 4) == latent.page_bytes * 4 * (6 + 4 + 5)


# Settings


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "nf4"},
        {"quantize": "mxfp4"},
        {"tuning": "full"},
        {"lora": {"targets": ["attn", "mlp", "lm_head", "gate"]}},
        {"lora": {"experts": "shared_outer"}, "train": {"recompute": "full"}},
    ],
    ids=str,
)
def test_a_setting_is_exact_before_and_after_a_step(model, dtype, options):
    engine = exact_engine(model("qwen3_moe"), dtype=dtype, **options)
    assert_invariant(engine, top_k=20, top_p=0.9)
    engine.optim_step(0.01)
    assert_invariant(engine)


@pytest.mark.parametrize("plan", [{}, offloading.TIGHT], ids=["whole layers", "blocks of experts"])
def test_offloading_changes_no_bit(model, plan):
    settings = offloading.settings_of(model("qwen3_moe"), batch_invariant=True, dtype="bfloat16")
    assert assert_invariant(offloading.engine_with(settings, plan)) == assert_invariant(
        offloading.engine_with(settings)
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "kimi_linear"])
def test_a_cached_prefix_changes_no_bit(model, family):
    engine, options = exact_engine(model(family)), {"seed": 0, "n": 2, "max_new_tokens": 20}
    first = engine.sample(random_prompts([21]), keep_cache=True, **options)[0][0]
    prompts = [first.prompt_ids + first.completion_ids + [5, 6]]
    assert engine.sample(prompts, **options) == engine.sample(prompts, **options)  # only the first finds the prefix


def test_replicas_and_pipeline_stages_change_no_bit(model):
    def settings_of(**options):
        return load_settings(model=model("qwen3_moe"), batch_invariant=True, dtype="bfloat16", **options)

    plain = [settings_of(), settings_of(tuning="full")]
    sharded = [settings_of(tuning=tuning, parallel={"dp": 2, "fsdp": True}) for tuning in ("lora", "full")]
    cases = [settings_of(parallel={"dp": 2}), settings_of(parallel={"pp": 2}), *sharded]
    lora, full = invariance.checked_results(None, plain)
    replicated, staged, sharded_lora, sharded_full = launch(partial(invariance.checked_results, cases=cases), cases[0])
    assert replicated == staged == sharded_lora == lora
    # FSDP gathers fp32 weights in bf16, so this case is invariant only within itself.
    assert sharded_full["scores"] == pytest.approx(full["scores"], abs=0.3)


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        ({}, {"kernels": "torch"}, "Set kernels=compiled"),
        ({}, {"backend": "transformers"}, "native family"),
        ({}, {"parallel.tp": 2}, "parallel.tp"),
        ({}, {"parallel.dp": 2, "parallel.ep": 2}, "parallel.ep"),
        ({}, {"moe.experts": "loop"}, "moe.experts=loop"),
        ({}, {"moe.experts": "torch_mm"}, "moe.experts=torch_mm"),
        ({}, {"lora.dropout": 0.1}, "Set lora.dropout=0"),
        ({"hidden_act": "gelu"}, {}, "GELU"),
    ],
    ids=str,
)
def test_a_setting_is_refused(model, config, options, named):
    with pytest.raises(UserError, match=f"batch_invariant=true .*{named}"):
        ModelConfig(load_settings(model=model("qwen3_moe", **config), batch_invariant=True, **options))


def test_a_saved_or_added_adapter_cannot_bring_dropout(model, tmp_path):
    folder = model("qwen3")
    make_engine(folder, lora={"dropout": 0.1}).export(tmp_path)
    with pytest.raises(UserError, match=r"dropout of 0\.1.*Set lora\.dropout=0"):
        exact_engine(folder, adapter=tmp_path)
    engine = exact_engine(folder, adapter=tmp_path, lora={"dropout": 0})
    with pytest.raises(UserError, match="Pass dropout=0"):
        engine.add_adapter("fresh", dropout=0.2)
    with pytest.raises(UserError, match="Pass dropout=0"):
        exact_engine(folder).add_adapter("saved", tmp_path)
    assert_invariant(engine)


@pytest.mark.parametrize("function", [torch.exp, torch.log1p, torch.tanh, torch.sin, torch.cos])
def test_the_functions_left_to_pytorch_round_alike_anywhere_in_a_tensor(function):
    x = torch.rand(999, generator=torch.Generator().manual_seed(0)) * 9
    assert torch.equal(function(x), torch.cat([function(part) for part in x.split(1)]))
