"""The KL to a teacher, against transformers and PEFT, and what a teacher takes of the memory."""

import json

import pytest
import torch
from harness.engines import make_engine
from harness.oracles import assert_same_scores, load_oracle, oracle_kl, save_peft_adapter
from harness.rows import random_examples
from harness.sizes import VOCABULARY
from harness.wrapped import save_wrapped
from torch.utils._python_dispatch import TorchDispatchMode

from graftwork import Example, UserError, load_settings
from graftwork.engine import ModelConfig, RowLengths, Sizer, open_teacher
from graftwork.engine.free_memory import GIB, MemoryBudget
from graftwork.engine.memory import MetaModel
from graftwork.kernels import logprobs

BATCH = [*random_examples(), *random_examples((4, 9), prefix=25, seed=1)]
SGD = {"optim": {"name": "sgd", "lr": 0.1, "clip": 0}, "train.micro_batch_tokens": 64}
HEAD = {"target_modules": ["q_proj", "lm_head"], "target_parameters": None}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 20 * VOCABULARY)


def assert_distills(engine, student, teacher):
    expected = [oracle_kl(teacher, student, example) for example in BATCH]
    for found, wanted in zip(engine.teacher_kl(BATCH), expected, strict=True):
        torch.testing.assert_close(found, wanted.detach(), atol=5e-5, rtol=0)
    (loss := torch.cat(expected).mean()).backward()
    assert engine.distill(BATCH).loss == pytest.approx(loss.item(), abs=1e-5)
    engine.optim_step()
    torch.optim.SGD(student.parameters(), lr=0.1).step()
    assert_same_scores(engine, student, atol=2e-4)


@pytest.mark.parametrize(
    ("families", "options", "settings"),
    [
        (("gemma2", "granite"), {"trainable_token_indices": [3, 200]}, {}),  # a soft cap, and a scale
        (("granite", "gemma2"), HEAD, {"offload": "disk"}),
    ],
)
def test_a_step_on_another_models_distribution_is_that_of_peft(model, tmp_path, families, options, settings):
    student, teacher = model(families[0]), model(families[1], hidden_size=48)
    adapter = save_peft_adapter(tmp_path / "student", student, **options)
    expert = save_peft_adapter(tmp_path / "teacher", teacher, **HEAD)
    distill = {"teacher": teacher, "teacher_adapter": expert, "on_policy": False}
    engine = make_engine(student, adapter=adapter, algorithm="distill", distill=distill, **SGD | settings)
    assert (engine.config.teacher.model.offload is not None) == bool(settings)
    assert_distills(engine, load_oracle(student, adapter), load_oracle(teacher, expert))


def test_wrapped_models_teach_and_learn_although_they_pack_differently(tmp_path):
    student, teacher = save_wrapped(tmp_path / "student", "phi"), save_wrapped(tmp_path / "teacher", "vaultgemma")
    engine = make_engine(student, tuning="full", **{"distill.teacher": teacher}, **SGD)
    assert_distills(engine, load_oracle(student), load_oracle(teacher))


def test_the_bare_base_teaches_from_the_students_own_weights(model, tmp_path):
    base = model("llama")
    adapter = save_peft_adapter(tmp_path / "adapter", base, use_dora=True, **HEAD)
    engine = make_engine(base, algorithm="distill", adapter=adapter, **SGD)
    assert engine.config.teacher.shares_base
    assert_distills(engine, load_oracle(base, adapter), load_oracle(base))


def test_no_tensor_holds_the_logits_of_a_micro_batch(model):
    engine, rows = make_engine(model("llama"), **{"distill.teacher": model("granite")}), []

    class RecordLogits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (VOCABULARY,):
                rows.append(len(result))
            return result

    with RecordLogits():
        engine.distill([Example(range(100))])
    assert 0 < max(size for size in rows if size != 32) <= 10  # a transposed head has the hidden size as its rows
    with pytest.raises(UserError, match="takes no targets"):
        engine.distill([Example([1, 2], targets=[2, 3])])


def sized(folder, gib, teacher_layers=None, **settings):
    """A student of 0.2 GiB, and a teacher with 36 MiB in each layer."""
    config = {"model_type": "llama", "vocab_size": 49152, "num_attention_heads": 8, "intermediate_size": 2048}
    for name, width, layers in (("student", 512, 2), ("teacher", 960, teacher_layers)):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(
            json.dumps(config | {"hidden_size": width, "num_hidden_layers": layers})
        )
    if teacher_layers:
        settings |= {"algorithm": "distill", "distill": {"teacher": folder / "teacher", "on_policy": False}}
    settings["train"] = {"micro_batch_tokens": 128, "recompute": "full"}  # so that little has to be measured
    config = ModelConfig(load_settings(model=folder / "student", device="cpu", dtype="float32", **settings))
    open_teacher(config)
    return Sizer(MetaModel(config), MemoryBudget.assumed(config.runtime.device, gib * GIB), RowLengths(16, 16))


def first_stage(sizer, measure=False):
    return sizer.stages(sizer.least_work(), "full", measure)[0]


def test_the_teacher_is_counted_and_is_the_first_to_be_offloaded(tmp_path, monkeypatch):
    monkeypatch.undo()
    alone, taught = sized(tmp_path, 2.5), sized(tmp_path, 2.5, teacher_layers=64, memory_gib=2.5)
    added = first_stage(taught).memory.weights - first_stage(alone).memory.weights
    assert added == 4 * taught.teacher.config.parameters > 2.5 * GIB
    taught.choose_or_refuse()
    assert taught.teacher.offload and not taught.offload and first_stage(taught, True).memory.peak <= 2.5 * GIB
    with pytest.raises(UserError, match=r"needs at least 3\.\d GiB .*distill\.teacher_quantize=mxfp4"):
        sized(tmp_path, 2.5, teacher_layers=64, memory_gib=2.5, offload="none").choose_or_refuse()


def test_stale_rollouts_keep_snapshots_and_the_kv_cache_during_training(tmp_path):
    fresh, stale = (sized(tmp_path, 2, algorithm="grpo", memory_gib=2, rl={"max_staleness": lag}) for lag in (0, 2))
    before, after = first_stage(fresh).memory, first_stage(stale).memory
    assert after.weights - before.weights == 3 * before.gradients
    sizes = stale.choose()
    assert sizes.cache_gib > 0.1 and first_stage(stale, True).memory.peak + sizes.cache_gib * GIB <= 2 * GIB
