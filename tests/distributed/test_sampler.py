"""The sampler under pipeline stages, under FSDP a layer at a time, and through HybridEP."""

from functools import partial

import numpy as np
import pytest
from harness import sampling_ranks
from harness.engines import make_engine, randomized
from harness.models import with_tokenizer
from harness.wrapped import save_wrapped

from graftwork import launch, load_settings
from graftwork.config.parse import with_overrides

PP2, FSDP2 = {"pp": 2}, {"dp": 2, "fsdp": True}
TIGHT = {"train.micro_batch_tokens": 24, "sampling.max_batch": 7}


def scripted(folder, scratch, layout, **settings):
    folder = with_tokenizer(folder, scratch / "model")
    randomized(make_engine(folder, lora={"targets": "*"})).export(scratch / "adapter")
    given = {"model": folder, "adapter": scratch / "adapter", "dtype": "float32", "parallel": layout}
    return sampling_ranks.scripted_outputs, load_settings(**given, **TIGHT, **settings)


def hybridep(model, layout):
    folder = model("granitemoe", num_local_experts=8, max_position_embeddings=256)
    given = {"dtype": "bfloat16", "moe.dispatcher": "hybridep", "train.micro_batch_tokens": 50, "data.max_length": 50}
    return sampling_ranks.hybridep_decoding, load_settings(model=folder, parallel=layout, **given)


def run(jobs):
    return launch(partial(sampling_ranks.run_all, jobs=jobs), next(iter(jobs.values()))[1])


def in_one_process(job):
    function, settings = job
    alone = {f"parallel.{key}": 1 for key in ("dp", "cp", "tp", "pp", "ep")}
    return function(with_overrides(settings, alone | {"parallel.fsdp": False, "parallel.reshard_after_forward": True}))


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    """Name -> a job and its result. Starting the ranks is what costs, so they run all jobs."""

    def job(function, folder, layout, **settings):
        return function, load_settings(model=folder, dtype="float32", parallel=layout, **settings)

    scratch, dense = tmp_path_factory.mktemp, model("llama", num_hidden_layers=6)
    save_wrapped(own_cache := scratch("trocr"), "trocr")
    jobs = {
        "graphs": scripted(model("qwen3_moe", tie_word_embeddings=True), scratch("moe"), PP2),
        "recurrent": scripted(model("kimi_k3"), scratch("k3"), PP2),
        "errors": job(sampling_ranks.errors_and_recovery, dense, PP2, lora={"targets": "lm_head"}),
        "overlap": job(sampling_ranks.passes_that_meet, dense, PP2, kernels="torch"),
        "layerwise": job(sampling_ranks.most_gathered, dense, FSDP2 | {"reshard_after_forward": True}),
        "unsharded": job(sampling_ranks.most_gathered, dense, FSDP2 | {"reshard_after_forward": False}),
        "own cache": job(sampling_ranks.uneven_samples, own_cache, FSDP2 | {"reshard_after_forward": True}),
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


@pytest.mark.parametrize("name", ["graphs", "recurrent"])
def test_pipeline_stages_give_every_output_of_one_process(two_ranks, name):
    job, (found, used_graphs) = two_ranks[name]
    expected, (alone_used_graphs,) = in_one_process(job)
    assert_same_outputs(found, expected)
    assert used_graphs == [alone_used_graphs] * 2


def test_all_stages_fail_together_and_go_on(two_ranks):
    job, found = two_ranks["errors"]
    assert found == in_one_process(job) and [cached for _, cached in found] == [0, 0]


def test_stages_work_on_different_groups_at_once_even_one_step_at_a_time(two_ranks):
    met, tokens_by_call = two_ranks["overlap"][1]
    assert met == [[1, 2], [2, 1]] * 3 + [[1, 2]]
    assert tokens_by_call == [3, 2, 3, 3, 3, 1]


def test_fsdp_gathers_one_layer_at_a_time(two_ranks):
    (job, (samples, layerwise)), (_, (gathered_samples, whole)) = two_ranks["layerwise"], two_ranks["unsharded"]
    assert samples == gathered_samples == in_one_process(job)[0]
    layer, head = 4 * 32 * (32 + 16 + 16 + 32 + 3 * 28), 4 * 32 * 272  # bytes of the projections
    assert (layerwise, whole) == (layer + head, 6 * layer + head)


def test_fsdp_keeps_in_step_replicas_that_run_a_wrapped_model_unequally_often(two_ranks):
    job, found = two_ranks["own cache"]
    assert found == in_one_process(job)


def assert_hybridep_decoded(found, layers):
    (dispatches, gap), (mixed_dispatches, mixed_gap) = found
    assert dispatches == 6 * layers and mixed_dispatches < dispatches and max(gap, mixed_gap) < 0.05


def test_hybridep_decodes_beside_an_idle_replica_and_leaves_mixed_adapters_to_all_to_all(two_ranks):
    assert_hybridep_decoded(two_ranks["hybridep"][1], layers=2)


@pytest.mark.slow
def test_pipeline_stages_compose_with_every_other_layout(model, tmp_path_factory):
    scratch, k3, layerwise = tmp_path_factory.mktemp, model("kimi_k3"), {"fsdp": True, "reshard_after_forward": True}
    jobs = {
        "middle stages": scripted(
            model("qwen3_moe", num_hidden_layers=4, mlp_only_layers=[1]), scratch("a"), {"pp": 4}
        ),
        "tp": scripted(model("inkling_text"), scratch("b"), PP2 | {"tp": 2}),
        "cp": scripted(k3, scratch("c"), PP2 | {"cp": 2, "ep": 2} | layerwise),
        "dp": scripted(model("gemma4_text"), scratch("d"), PP2 | {"dp": 2}),
        "hybridep": hybridep(model, PP2 | {"dp": 2, "ep": 2}),
    }
    found = run(jobs)
    assert_hybridep_decoded(found.pop("hybridep"), layers=1)
    for name, (outputs, _) in found.items():
        assert_same_outputs(outputs, in_one_process(jobs[name])[0], has_one_cache=name in ("middle stages", "tp"))
