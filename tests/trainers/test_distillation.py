"""Distillation through the commands. tests/engine/test_teacher.py has the KL over the vocabulary."""

import json
import shutil

import pytest
import torch
from harness.engines import make_engine
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.oracles import assert_same_scores, completion_logprobs, load_oracle, oracle_kl, save_peft_adapter
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import RESUME, column
from harness.sizes import VOCABULARY

from graftwork import UserError

SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.clip": 0, "train.steps": 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "distill", "rl.reward": None, "sampling.n": 1, "sampling.temperature": 0.7},
        {"algorithm": "gspo", "distill.coef": 0.3},
    ],
    ids=["alone", "beside a reward"],
)
def test_a_tokens_advantage_is_its_log_ratio_of_teacher_to_sampler(command, rl_recipe, model, tmp_path, settings):
    base, out, teacher = rl_recipe["model"], rl_recipe["output"], model("llama")
    start = save_peft_adapter(tmp_path / "start", base)
    command("train", rl_recipe, SGD, {"adapter": start, "distill.teacher": teacher}, settings)
    student, teacher, gains, log_ratios = load_oracle(base, start), load_oracle(teacher), [], []
    for line in read_rows(out / "rollouts.jsonl"):
        sample = line["prompt_ids"], line["completion_ids"], settings.get("sampling.temperature", 1)
        ours, theirs = completion_logprobs(student, *sample), completion_logprobs(teacher, *sample).detach()
        assert line["teacher_logprobs"] == pytest.approx(theirs.tolist(), abs=1e-4)
        log_ratios.append(theirs - ours.detach())
        gains.append(ours * (line["advantage"] + settings.get("distill.coef", 1) * log_ratios[-1]))
    gain = torch.stack([one.mean() for one in gains]) if settings["algorithm"] == "gspo" else torch.cat(gains)
    (-gain.mean()).backward()
    torch.optim.SGD(student.parameters(), lr=0.1).step()
    assert_same_scores(make_engine(base, adapter=out / "adapter"), student, atol=5e-4)
    assert column(out, "teacher_kl") == pytest.approx([-torch.cat(log_ratios).mean().item()], abs=1e-4)
    if settings["algorithm"] == "gspo":
        assert (
            "Resuming with distill.teacher=unset" in command("train", rl_recipe, SGD, {"algorithm": "gspo"}, RESUME).err
        )


def test_stale_episodes_learn_from_a_teacher_with_a_shorter_context_and_vocabulary(command, model, tmp_path):
    student = with_tokenizer(model("llama", vocab_size=VOCABULARY + 40), tmp_path / "student")
    teacher = with_tokenizer(model("granite", max_position_embeddings=60), tmp_path / "teacher")
    (tmp_path / "env.py").write_text("class Again:\n    def step(self, reply):\n        return 'More'\n")
    rows, out = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}, {"prompt": "Ho"}]), tmp_path / "out"
    recipe = {"model": student, "algorithm": "distill", "distill.teacher": teacher, "output": out, "data.eval": rows}
    recipe |= {"rl.environment": f"{tmp_path}/env.py:Again", "rl.concurrency": 2, "sampling.max_new_tokens": 50}
    command(
        "train",
        recipe,
        {"data.train": rows, "train.steps": 2, "train.batch_size": 2, "sampling.n": 1, "rl.max_staleness": 1},
    )
    lines = read_rows(out / "rollouts.jsonl")
    assert max(len(line["prompt_ids"] + line["completion_ids"]) for line in lines) == 60
    for line in lines:
        read = next(index for index, token in enumerate(line["completion_ids"]) if token >= VOCABULARY)
        assert line["teacher_logprobs"][read:] == line["logprobs"][read:]
        assert [*map(float.__ne__, line["teacher_logprobs"][:read], line["logprobs"])] == line["sampled"][:read]
    measured = json.loads(command("eval --json", recipe, {"adapter": out / "adapter", "sampling.n": 1}).out)
    assert measured["adapter"]["teacher_kl"] == pytest.approx(column(out, "eval_teacher_kl")[-1], abs=1e-4)


def test_on_data_the_held_out_kl_chooses_the_step_and_a_resume_needs_the_same_teacher(command, model, tmp_path):
    base, examples, out = model("llama"), random_examples(), tmp_path / "out"
    expert, rows = save_peft_adapter(tmp_path / "expert", base), write_rows(tmp_path / "rows.jsonl", examples)
    recipe = {"model": base, "algorithm": "distill", "distill.teacher_adapter": expert, "distill.on_policy": False}
    recipe |= {"data.train": rows, "data.eval": rows, "output": out, "dtype": "float32", "optim.lr": 0.003}
    shown = command("train", recipe, {"train.steps": 3, "train.eval_every": 1, "train.keep_best": True}).err
    assert (
        "step 3, the best by held-out teacher_kl" in shown and "KL to the teacher" in (out / "report.html").read_text()
    )
    assert str(tmp_path) not in (out / "adapter" / "README.md").read_text()
    trained, teacher = load_oracle(base, out / "adapter"), load_oracle(base, expert)
    expected = torch.cat([oracle_kl(teacher, trained, example) for example in examples]).mean().item()
    assert (
        column(out, "initial_eval_teacher_kl")[0] > column(out, "eval_teacher_kl")[-1] == pytest.approx(expected, 1e-4)
    )
    assert json.loads(command("eval --json", recipe, {"adapter": out}).out)["adapter"]["teacher_kl"] == pytest.approx(
        expected, 1e-4
    )

    more = RESUME | {"train.steps": 4, "distill.teacher_adapter": shutil.move(expert, tmp_path / "moved")}
    command("train", recipe, more)
    save_peft_adapter(tmp_path / "moved", base, r=2)
    assert "teacher is not the one" in command("train", recipe, more, {"train.steps": 5}, expect=2).err
    assert "write over its teacher" in command("train", recipe, more, {"distill.teacher_adapter": out}, expect=2).err


def test_an_unfit_teacher_is_refused_without_any_weights(command, model, chat_model, tmp_path):
    student, other = (shutil.copytree(chat_model, tmp_path / name) for name in ("student", "other"))
    for folder in (student, other):
        (folder / "model.safetensors").unlink()
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    edit_json(other / "tokenizer.json", model=tokenizer["model"])
    recipe = {"model": student, "algorithm": "distill", "data.train": "absent.jsonl", "output": tmp_path / "out"}
    for settings, message in [
        ({"distill.teacher": other}, "token 64 is 'b' for the teacher, and 'a' for the student"),
        ({"distill.teacher": chat_model, "data.new_tokens": "<new>"}, "is missing for the teacher, and '<new>'"),
        ({"distill.teacher": model("llama", vocab_size=300)}, "has 300 token ids"),
        ({"distill.teacher_adapter": other}, "distill.teacher_adapter="),
        ({"distill.teacher": student, "tuning": "full"}, "nothing to learn"),
        ({"distill.teacher": other, "algorithm": "sft"}, "distill.teacher has no effect"),
        ({"distill.on_policy": False, "algorithm": "grpo"}, "distill.on_policy has no effect"),
        ({"distill.on_policy": False, "sampling.n": 2}, "sampling.n has no effect"),
        ({"rl.resample": 2}, "rl.resample goes by rewards"),
    ]:
        assert message in " ".join(command("train", recipe, settings, expect=2).err.split())
    with pytest.raises(UserError, match="has no teacher"):
        make_engine(model("llama")).distill(random_examples())
