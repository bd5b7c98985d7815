"""How a run sizes itself to its memory, and what it does when the memory runs out all the same."""

import json
import math
import re
from functools import partial

import pytest
import torch
from harness import card
from harness.engines import make_engine
from harness.out_of_memory import run_out_above, step_that_runs_out
from harness.rows import random_examples, random_prompts, write_rows
from harness.runs import RESUME

from graftwork import launch, load_settings
from graftwork.engine import ModelConfig, RowLengths, Sizer, Sizes
from graftwork.engine.free_memory import GIB, MemoryBudget, _callers_fraction, free_host_bytes
from graftwork.engine.memory import MetaModel
from graftwork.errors import UserError
from graftwork.kernels.runtime import choose_runtime

SMOLLM2_135M = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2_135M |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOLLM2_135M |= {"tie_word_embeddings": True, "max_position_embeddings": 8192}
ROWS = RowLengths(200, 200)


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    (folder / "config.json").write_text(json.dumps(SMOLLM2_135M))
    return folder


def meta_model(folder, **settings):
    return MetaModel(ModelConfig(load_settings(model=folder, device="cpu", dtype="float32", **settings)))


def sizer(model, gib, rows=ROWS, earlier=None):
    return Sizer(model, MemoryBudget.assumed(model.runtime.device, gib * GIB), rows, earlier)


def test_a_cpu_with_room_keeps_the_defaults_and_measures_nothing(weightless):
    model = meta_model(weightless, algorithm="grpo")
    roomy = sizer(model, 32)
    assert (roomy.choose(), roomy.recompute(2048)) == (Sizes(1024, 4.0), "none")
    assert model.measure.cache_info().misses == 0


def test_less_memory_gives_smaller_sizes_that_fit_it(weightless):
    model, chosen = meta_model(weightless, algorithm="grpo", memory_gib=4), []
    for gib in (4, 2.2):
        tight = sizer(model, gib)
        chosen.append(sizes := tight.choose())
        work = tight.work(sizes.micro_batch_tokens)
        (stage,) = tight.stages(work, tight.recompute(work.micro_batch_tokens))
        assert max(stage.memory.peak, stage.forward_peak + sizes.cache_gib * GIB) <= gib * GIB
    assert all(larger > smaller for larger, smaller in zip(*chosen, strict=True))

    # A resume keeps its sizes where they fit, even though larger ones would.
    assert sizer(model, 4, earlier=chosen[1]).choose() == chosen[1]
    assert sizer(model, 1.9, earlier=chosen[0]).choose().cache_gib < chosen[1].cache_gib


def test_without_memory_gib_a_cpu_keeps_its_micro_batch_and_is_refused_only_for_its_weights(weightless, caplog):
    model = meta_model(weightless, offload="none")
    tight = sizer(model, 2.2)
    assert tight.choose_or_refuse().micro_batch_tokens == 1024 and tight.recompute(1024) != "none"
    assert not caplog.text
    assert sizer(model, 1).choose_or_refuse() == Sizes(1024, 4.0)
    assert "1.0 GiB are free, so the system may end the run" in caplog.text
    with pytest.raises(UserError, match="to try anyway"):
        sizer(model, 0.5).choose_or_refuse()


def test_without_memory_gib_a_cpu_offloads_only_where_it_would_otherwise_be_warned(weightless, caplog):
    model = meta_model(weightless)
    tight, short = sizer(model, 2.2), sizer(model, 1)
    assert tight.choose_or_refuse().micro_batch_tokens == 1024 and tight.offload is None
    work = short.work(short.choose_or_refuse().micro_batch_tokens)
    assert short.offload and short.stages(work, "full")[0].memory.peak <= GIB and not caplog.text


def caps_on_the_card():
    gpu = torch.get_device_module("card")
    gpu.set_per_process_memory_fraction(0.5)  # the caller's own, of 80 GiB
    _callers_fraction.cache_clear()  # other tests share this process
    try:
        for memory_gib, limit, cap in ((21, 21, 20), (None, 41, 40), (70, 70, 40)):
            assert MemoryBudget.at_hand(torch.device("card"), memory_gib).limit == limit * GIB
            assert gpu.get_per_process_memory_fraction() == cap / 80
    finally:
        gpu.set_per_process_memory_fraction(1.0)
        _callers_fraction.cache_clear()


def test_the_allocators_cap_follows_the_latest_engine_and_stays_within_the_callers():
    card.run(caps_on_the_card)


def test_a_resume_keeps_the_sizes_of_its_checkpoint(command, model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples((100,) * 4))
    recipe = {"model": model("llama"), "data.train": rows, "output": tmp_path / "run", "train.steps": 1}
    with pytest.MonkeyPatch.context() as patch:  # as if memory had been short when the run began
        patch.setattr(ModelConfig, "default_micro_batch_tokens", 128)
        command("train", recipe)
    assert "micro-batches of 128 tokens" in command("train", recipe, {"train.steps": 2}, RESUME).err
    assert "micro-batches of 1,024 tokens" in command("train", recipe, {"train.steps": 3, "memory_gib": 64}, RESUME).err


def test_a_longer_row_is_recomputed_more_and_given_settings_are_kept(weightless):
    tight = sizer(meta_model(weightless), 3, rows=None)
    short, middle, long = (tight.recompute(tokens) for tokens in (512, 2048, 4096))
    assert (short, long) == ("none", "full") and middle in ("attention", "selective")
    given = {"train.micro_batch_tokens": 3000, "train.recompute": "none", "sampling.cache_gib": 9}
    fixed = sizer(meta_model(weightless, **given), 3, rows=None)
    assert (fixed.choose(), fixed.recompute(4096)) == (Sizes(3000, 9), "none")


def test_too_little_memory_is_refused_before_the_weights_load(weightless):
    with pytest.raises(UserError, match=r"needs at least [\d.]+ GiB on a rank, and memory_gib is 0.5"):
        make_engine(weightless, memory_gib=0.5)


@pytest.mark.slow
def test_the_refusal_of_a_long_row_names_a_cp_that_fits_it(weightless):
    settings, rows = {"memory_gib": 2.2, "offload": "none", "train.recompute": "full"}, RowLengths(8000, 8000)
    with pytest.raises(UserError, match=r"8,000 tokens at once needs .* parallel\.cp=\d") as refusal:
        sizer(meta_model(weightless, **settings), 2.2, rows).choose_or_refuse()
    cp = int(re.findall(r"parallel\.cp=(\d+)", str(refusal.value))[0])
    split = sizer(meta_model(weightless, **settings, parallel={"cp": cp}), 2.2, rows)
    assert split.fits(8000 // cp, "full") and not split.fits(8000, "full")
    work = split.least_work()
    assert (work.micro_batch_tokens, work.sequence_tokens) == (8000 / cp, 8000)
    with pytest.raises(UserError) as refusal:  # the weights alone are too large
        sizer(meta_model(weightless, **settings), 1, rows).choose_or_refuse()
    assert "parallel.cp" not in str(refusal.value)


def test_a_row_too_long_for_hybrideps_buffer_is_counted_as_all_to_all(model):
    def counter(dispatcher):
        recipe = {"moe.dispatcher": dispatcher, "parallel": {"cp": 2, "ep": 2}, "data.max_length": 32}
        settings = load_settings(model=model("qwen3_moe"), **recipe)
        return sizer(MetaModel(ModelConfig(settings, runtime=choose_runtime(settings, assume_gpu=True))), 80)

    hybridep, all_to_all = counter("hybridep"), counter("all_to_all")
    within = hybridep.model.measure(64, 128, "none")
    hybridep.set_hybridep_capacity(63)
    beyond = hybridep.model.measure(64, 128, "none")
    assert beyond == all_to_all.model.measure(64, 128, "none") and beyond[1].saved > within[1].saved


def test_fsdps_weights_stay_gathered_in_a_rollout_only_where_they_fit(weightless):
    settings = {"algorithm": "grpo", "memory_gib": 4, "train.micro_batch_tokens": 128, "train.recompute": "full"}
    # The recipe that an earlier version wrote into a run's folder spells out that default, which must decide nothing.
    settings |= {"parallel.dp": 8, "parallel.fsdp": True, "parallel.reshard_after_forward": True}
    model = meta_model(weightless, **settings)
    roomy, tight = sizer(model, 3), sizer(model, 1.45)
    forced = sizer(meta_model(weightless, **settings | {"parallel.reshard_when_sampling": True}), 3)
    caches = [chooser.choose_or_refuse().cache_gib for chooser in (roomy, tight, forced)]
    assert [chooser.samples_unsharded for chooser in (roomy, tight, forced)] == [True, False, False]
    assert "gathered for every sampled token" in tight.describe() and caches[0] < caches[2]


def test_a_run_fits_the_least_that_its_refusal_names_and_freezes_no_choice(command, model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in random_prompts([20] * 4)])
    recipe = {"model": model("llama"), "data.train": rows, "output": tmp_path / "run", "train.steps": 1}
    refusal = command("train", recipe, {"memory_gib": 0.01}, expect=2).err
    least = re.search(r"set\s+memory_gib=([\d.]+\d|\d)", refusal)[1]
    said = command("train", recipe, {"memory_gib": least}).err
    assert f"memory_gib={least}: micro-batches of" in said
    assert load_settings(tmp_path / "run/recipe.yaml").train.micro_batch_tokens is None


@pytest.mark.parametrize(
    ("membership", "folder", "files", "cache_key"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current"), "inactive_file"),
        ("4:memory:/hidden\n0::/", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_inactive_file"),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, files, cache_key):
    group = tmp_path / "sys/fs/cgroup" / folder
    texts = {tmp_path / "proc/self/cgroup": membership, group / "job/memory.max": "max\n"}
    texts |= {
        group / files[0]: "9000\n",
        group / files[1]: "5000\n",
        group / "memory.stat": f"anon 1\n{cache_key} 700\n",
    }
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert free_host_bytes(tmp_path) == 4700


def test_out_of_memory_halves_the_micro_batch_and_then_recomputes(model, caplog):
    settings = load_settings(model=model("qwen3_moe"), dtype="float32", train={"micro_batch_tokens": 64})
    passes = step_that_runs_out(settings, (21, 21, 21, 21, 21, 51))
    assert sorted(passes[-6:]) == [(20, "none")] * 5 + [(50, "full")]
    assert "micro-batches of 30 tokens" in caplog.text and "full recomputation from 50 tokens on" in caplog.text


def test_data_replicas_repeat_a_batch_together(model):
    settings = load_settings(model=model("llama"), dtype="float32", parallel={"dp": 2})
    passes = launch(partial(step_that_runs_out, lengths=(21,) * 6), settings)
    assert passes == [(60, "none")] + [(20, "none")] * 3


def step_on_the_card(folder):
    settings = load_settings(model=folder, dtype="float32", device="cuda", train={"micro_batch_tokens": 64})
    passes = step_that_runs_out(settings, (21, 21, 21), pending=True)
    assert passes[-4:] == [(60, "none")] + [(20, "none")] * 3


def test_on_a_gpu_the_gradient_of_earlier_calls_survives(model):
    card.run(step_on_the_card, model("llama"))


def test_a_batch_that_cannot_be_repeated_raises(model):
    engine = make_engine(model("llama"), **{"train.recompute": "none"})
    run_out_above(engine, 30)
    with pytest.raises(torch.OutOfMemoryError):
        engine.forward_backward(random_examples((41,)))

    engine.forward_backward(random_examples((9,)))
    with pytest.raises(torch.OutOfMemoryError, match="pending gradient is lost"):
        engine.forward_backward(random_examples((21, 21)))
    assert math.isfinite(engine.forward_backward(random_examples((21, 21))).loss)
