"""The sampler under pipeline stages, under FSDP a layer at a time, and through HybridEP."""

from functools import partial

import numpy as np
import pytest
from harness import cluster_ranks, sampling_ranks
from harness.engines import make_engine, randomized
from harness.models import with_tokenizer
from harness.wrapped import save_wrapped

from graftwork import launch, load_settings
from graftwork.config.parse import with_overrides
from graftwork.distributed.launch import run_on_ranks

PP2, FSDP2 = {"pp": 2}, {"dp": 2, "fsdp": True}
LAYERWISE = {"fsdp": True, "reshard_when_sampling": True}
LAYER_BYTES, HEAD_BYTES = 4 * 32 * (32 + 16 + 16 + 32 + 3 * 28), 4 * 32 * 272  # of the tiny Llama's projections
TIGHT = {"train.micro_batch_tokens": 24, "sampling.max_batch": 7}


def job(function, folder, layout, **settings):
    return function, load_settings(model=folder, parallel=layout, **{"dtype": "float32"} | settings)


def scripted(folder, scratch, layout):
    folder = with_tokenizer(folder, scratch / "model")
    randomized(make_engine(folder, lora={"targets": "*"})).export(scratch / "adapter")
    return job(sampling_ranks.scripted_outputs, folder, layout, adapter=scratch / "adapter", **TIGHT)


def hybridep(model, layout):
    folder = model("granitemoe", num_local_experts=8, max_position_embeddings=256)
    given = {"dtype": "bfloat16", "moe.dispatcher": "hybridep", "train.micro_batch_tokens": 50, "data.max_length": 50}
    return job(sampling_ranks.hybridep_decoding, folder, layout, **given)


def run(jobs):
    return launch(partial(sampling_ranks.run_all, jobs=jobs), next(iter(jobs.values()))[1])


def in_one_process(function, settings):
    alone = {f"parallel.{key}": 1 for key in ("dp", "cp", "tp", "pp", "ep")}
    return function(with_overrides(settings, alone | {"parallel.fsdp": False, "parallel.reshard_when_sampling": None}))


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    """Name -> a job and its result. Starting the ranks is what costs, so they run all jobs."""
    dense, head_only = model("llama", tie_word_embeddings=True), {"targets": "lm_head"}
    checkpoint = tmp_path_factory.mktemp("load") / "checkpoint"
    jobs = {
        "script": scripted(model("kimi_k3"), tmp_path_factory.mktemp("k3"), PP2),
        "errors": job(sampling_ranks.errors_and_recovery, dense, PP2, lora=head_only),
        "load": job(sampling_ranks.cached_after_loading, dense, PP2, lora=head_only, output=checkpoint),
        "overlap": job(sampling_ranks.passes_that_meet, dense, PP2, kernels="torch"),
        "fsdp": job(sampling_ranks.most_gathered, dense, FSDP2 | LAYERWISE),
        "hybridep": hybridep(model, {"dp": 2, "ep": 2}),
    }
    return {name: (jobs[name], result) for name, result in run(jobs).items()}


def assert_same_tokens(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.token, list(one.extra_draws)) == (other.token, list(other.extra_draws))
        ours, theirs = ([t.logprob, t.entropy, *t.target_logprobs, *np.ravel(t.top_logprobs)] for t in (one, other))
        assert ours == pytest.approx(theirs, abs=2e-4)


def assert_same_outputs(found, expected, has_one_cache=True):
    assert found.keys() == expected.keys() and (3, 0) not in found  # that request was aborted
    for key, outputs in found.items():
        assert_same_tokens(*([output.token for output in side[key]] for side in (found, expected)))
        assert_same_tokens(outputs[0].prompt_logprobs, expected[key][0].prompt_logprobs)
        one, other = outputs[-1].sample, expected[key][-1].sample
        assert (one.completion_ids, one.text, one.finish) == (other.completion_ids, other.text, other.finish)
        np.testing.assert_equal(one.replay.kept_ids, other.replay.kept_ids)
        if one.replay.routes is not None or other.replay.routes is not None:
            # Which prompt tokens have a route in the last layer depends on where the chunks ended.
            for part in (np.s_[:, :-1], np.s_[len(one.prompt_ids) - 1 :]):
                np.testing.assert_equal(np.sort(one.replay.routes[part]), np.sort(other.replay.routes[part]))
    assert {found[4, index][-1].finish for index in range(3)} >= {"stop"}
    if has_one_cache:
        cached, expected_cached = (
            [side[turn, 0][0].num_cached_tokens for turn in (6, 7)] for side in (found, expected)
        )
        assert cached == expected_cached and min(cached) >= 48


def test_pipeline_stages_give_every_output_of_one_process(two_ranks):
    given, (found, _) = two_ranks["script"]
    assert_same_outputs(found, in_one_process(*given)[0])


@pytest.mark.slow
def test_pipeline_stages_on_a_second_device_replay_graphs_over_pooled_states(model, tmp_path):
    _, settings = scripted(model("kimi_linear", first_k_dense_replace=2), tmp_path, PP2)
    found, used_graphs = run_on_ranks(cluster_ranks.sample_on_the_card, with_overrides(settings, {"kernels": "torch"}))
    assert_same_outputs(found, in_one_process(partial(sampling_ranks.scripted_outputs, other="default"), settings)[0])
    assert used_graphs == [True, True]


def test_all_stages_fail_together_and_go_on(two_ranks):
    given, found = two_ranks["errors"]
    assert found == in_one_process(*given) and [cached for _, cached in found] == [0, 0]


def test_a_load_outdates_the_prefixes_even_of_a_stage_that_holds_none_of_the_adapter(two_ranks):
    assert two_ranks["load"][1] == [0, 32, 0]


def test_stages_work_on_different_groups_at_once_even_one_step_at_a_time(two_ranks):
    met, tokens_by_call = two_ranks["overlap"][1]
    assert met == [[1, 2], [2, 1]] * 3 + [[1, 2]]
    assert tokens_by_call == [3, 2, 3, 3, 3, 1]


def test_fsdp_gathers_one_layer_at_a_time(two_ranks):
    given, (samples, gathered) = two_ranks["fsdp"]
    assert samples == in_one_process(*given)[0] and gathered == LAYER_BYTES + HEAD_BYTES


@pytest.mark.slow
def test_fsdp_keeps_what_fits_gathered_and_paces_a_model_that_runs_once_for_each_prompt(model, tmp_path):
    save_wrapped(tmp_path, "trocr")
    jobs = {
        "fits": job(sampling_ranks.most_gathered, model("llama", num_hidden_layers=6), FSDP2),
        "deep": job(sampling_ranks.most_gathered, model("llama", num_hidden_layers=6), FSDP2 | LAYERWISE),
        "own cache": job(sampling_ranks.most_gathered, tmp_path, FSDP2 | LAYERWISE),
    }
    found = run(jobs)
    assert all(samples == in_one_process(*jobs[name])[0] for name, (samples, _) in found.items())
    assert (found["fits"][1], found["deep"][1]) == (6 * LAYER_BYTES + HEAD_BYTES, LAYER_BYTES + HEAD_BYTES)


def assert_hybridep_decoded(found, layers):
    (dispatches, gap), (mixed_dispatches, mixed_gap) = found
    assert dispatches == 6 * layers and mixed_dispatches < dispatches and max(gap, mixed_gap) < 0.05


def test_hybridep_decodes_beside_an_idle_replica_and_leaves_mixed_adapters_to_all_to_all(two_ranks):
    assert_hybridep_decoded(two_ranks["hybridep"][1], layers=2)


@pytest.mark.slow
def test_pipeline_stages_compose_with_every_other_layout(model, tmp_path_factory):
    scratch, k3 = tmp_path_factory.mktemp, model("kimi_k3")
    deep = model("qwen3_moe", num_hidden_layers=4, mlp_only_layers=[1], tie_word_embeddings=True)
    jobs = {
        "middle stages": scripted(deep, scratch("a"), {"pp": 4}),
        "tp": scripted(model("inkling_text"), scratch("b"), PP2 | {"tp": 2}),
        "cp": scripted(k3, scratch("c"), PP2 | {"cp": 2, "ep": 2} | LAYERWISE),
        "dp": scripted(model("gemma4_text"), scratch("d"), PP2 | {"dp": 2}),
        "hybridep": hybridep(model, PP2 | {"dp": 2, "ep": 2}),
    }
    found = run(jobs)
    assert_hybridep_decoded(found.pop("hybridep"), layers=1)
    for name, (outputs, used_graphs) in found.items():
        expected, (alone_used_graphs,) = in_one_process(*jobs[name])
        assert_same_outputs(outputs, expected, has_one_cache=name in ("middle stages", "tp"))
        assert used_graphs == [alone_used_graphs and name in ("middle stages", "dp")] * 4
