import resource
import shlex
import shutil
import signal
from datetime import datetime

import pytest
from harness.files import edit_json, edit_tensors
from harness.models import CHATML, with_tokenizer
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import RESUME, assert_same_run, column, contents, start, wait_for_steps, zero_the_end


@pytest.fixture
def recipe(model, tmp_path):
    return {
        "model": model("qwen3_moe"),
        "data.train": write_rows(tmp_path / "rows.jsonl", random_examples((6, 47, 2, 21, 33, 9, 14))),
        "dtype": "float32",
        "output": tmp_path / "out",
        "train.batch_size": 2,
        "train.steps": 8,
        "optim.lr": 0.01,
        "optim.schedule": "constant",
        "optim.warmup_steps": 2,
        "lora.dropout": 0.1,
    }


@pytest.mark.parametrize(
    "tuning", [{}, {"tuning": "full", "lora.dropout": None, "dtype": "bfloat16"}], ids=["lora", "full"]
)
def test_a_run_extended_inside_its_second_epoch_equals_one_run(command, recipe, tmp_path, tuning):
    command("train", recipe, tuning, {"output": tmp_path / "whole"})
    command("train", recipe, tuning, {"train.steps": 5})
    command("train", recipe, tuning, RESUME)
    assert_same_run(tmp_path / "whole", recipe["output"])


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGUSR1, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda number: number.name,
)
def test_a_signal_loses_nothing(command, recipe, tmp_path, number):
    folder, endless = recipe["output"], {"train.steps": 10**6, "train.save_every": 4}
    with start(recipe, endless) as process:
        wait_for_steps(process, folder, 6)
        process.send_signal(signal.SIGSTOP)
        in_use = command("train", recipe, RESUME, expect=2).err
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate(timeout=60)[1]
    assert "in use" in in_use and "Traceback" not in stderr
    done = (folder / "metrics.jsonl").read_text().count("\n")
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and f"Saved step {done}" in stderr
        assert (folder / f"checkpoints/step-{done:07}").is_dir() and (folder / "adapter").is_dir()
    command("train", recipe, {"train.steps": done + 3}, RESUME)
    command("train", recipe, {"train.steps": done + 3, "output": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", folder)


def test_a_full_disk_leaves_the_last_checkpoint_whole(command, recipe, tmp_path):
    command("train", recipe, {"train.steps": 3})
    # The kernel refuses to grow a file past this, as a full disk would. Metrics fit, a checkpoint does not.
    process = start(recipe, RESUME, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)))
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Traceback" not in stderr
    assert "Cannot write" in stderr and "step-0000003 is whole" in stderr
    assert [path.name for path in (recipe["output"] / "checkpoints").iterdir()] == ["step-0000003"]
    command("train", recipe, RESUME)
    command("train", recipe, {"output": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", recipe["output"])


def test_a_loss_that_diverges_stops_the_run(command, recipe):
    sgd = {"optim.name": "sgd", "optim.clip": 0}
    command("train", recipe, sgd, {"train.steps": 3})
    stderr = command("train", recipe, sgd, RESUME, {"optim.lr": 1e38}, expect=1).err
    assert "not finite" in stderr and "diverged-step-0000004" in stderr and "step-0000003 is whole" in stderr
    command("train", recipe, sgd, RESUME)
    assert [line["step"] for line in read_rows(recipe["output"] / "metrics.jsonl")] == list(range(1, 9))


def test_a_damaged_checkpoint_is_skipped_and_its_result_is_only_continued(command, recipe, tmp_path):
    command("train", recipe, {"train.save_every": 2})
    folder = recipe["output"]
    assert sorted(path.name[-1] for path in (folder / "checkpoints").iterdir()) == ["6", "8"]
    shutil.copytree(folder, tmp_path / "whole")
    zero_the_end(folder / "checkpoints/step-0000008/tensors.safetensors")
    assert "with optim.lr=0.01" in command("train", recipe, RESUME, {"optim.lr": 0.5}, expect=2).err
    assert "trained to step 8" in command("train", recipe, RESUME, {"train.steps": 7}, expect=2).err
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    stderr = command("train", recipe, RESUME).err
    assert "does not match its checksum" in stderr and "resuming after 6" in stderr
    assert_same_run(tmp_path / "whole", folder)

    shutil.rmtree(folder / "checkpoints/step-0000008")
    assert "trained to step 8" in command("train", recipe, RESUME, {"optim.lr": 0.5}, expect=2).err
    (folder / ".result.json").unlink()  # as in a run of the first release
    assert "trained to step 8" in command("train", recipe, RESUME, {"optim.lr": 0.5}, expect=2).err
    edit_json(folder / "checkpoints/step-0000006/state.json", format_version=1)
    assert "nothing to train" in command("train", recipe, RESUME).err
    assert "write over it" in command("train", recipe, RESUME, {"optim.lr": 0.5}, expect=2).err
    shutil.rmtree(folder / "adapter")
    assert "No checkpoint" in command("train", recipe, RESUME, expect=2).err


def test_resuming_a_finished_run_restores_its_adapter(command, recipe):
    command("train", recipe)
    file = recipe["output"] / "adapter/adapter_model.safetensors"
    content = file.read_bytes()
    shutil.rmtree(file.parent)
    command("train", recipe, RESUME)
    assert file.read_bytes() == content


def test_a_resume_refuses_changes_but_lets_files_move(command, recipe, tmp_path):
    command("train", recipe, {"train.steps": 3})
    before = contents(recipe["output"])
    moved, retrained = (shutil.copytree(recipe["model"], tmp_path / name) for name in ("moved", "retrained"))
    edit_tensors(
        retrained / "model.safetensors",
        lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1.01},
    )
    for change, named in [
        ({"model": retrained}, "another model"),
        ({"data.train": write_rows(tmp_path / "other.jsonl", random_examples())}, "data.train"),
        ({"data.max_length": 30}, "data.max_length"),
        ({"seed": 1}, "seed=0"),
        ({"lora.rank": 4}, "lora.rank=16"),
        ({"train.batch_size": 3}, "train.batch_size=2"),
        ({"train.steps": 2}, "at step 3"),
        ({"adapter": recipe["output"] / "adapter"}, "write over"),
        ({"adapter": recipe["output"] / "checkpoints/step-0000003"}, "write over"),
        ({"resume": False}, "resume=true"),
    ]:
        assert named in command("train", recipe, RESUME, change, expect=2).err
    assert contents(recipe["output"]) == before
    command("train", recipe, RESUME, {"model": moved, "data.train": shutil.copy(recipe["data.train"], moved)})


def test_a_template_that_prints_the_time_resumes(command, recipe, tmp_path):
    folder = with_tokenizer(recipe["model"], tmp_path / "model", "{{ strftime_now('%Y %f') }}" + CHATML)
    chat = {
        "model": folder,
        "data.train": write_rows(tmp_path / "chat.jsonl", [{"prompt": "a", "completion": "b"}]),
    }
    assert str(datetime.now().year) in command("data", chat).out
    command("train", recipe, chat, {"train.steps": 1})
    command("train", recipe, chat, {"train.steps": 2}, RESUME)


def test_a_checkpoint_that_has_diverged_is_set_aside(command, recipe):
    sgd = {"optim.name": "sgd", "optim.clip": 0, "train.save_every": 1, "train.keep_checkpoints": 1}
    command("train", recipe, sgd, {"train.steps": 3})
    assert "step-0000003 is whole" in command("train", recipe, sgd, RESUME, {"optim.lr": 1e38}, expect=1).err
    command("train", recipe, sgd, RESUME)
    kept = sorted(path.name for path in (recipe["output"] / "checkpoints").iterdir())
    assert kept == ["diverged-step-0000004", "step-0000008"]


def test_a_last_step_that_diverges_in_validation_leaves_the_adapter(command, recipe):
    sgd = {"optim.name": "sgd", "optim.clip": 0, "data.holdout": 2}
    command("train", recipe, sgd, {"train.steps": 3})
    content = (file := recipe["output"] / "adapter/adapter_model.safetensors").read_bytes()
    assert "not finite" in command("train", recipe, sgd, RESUME, {"optim.lr": 1e38, "train.steps": 4}, expect=1).err
    assert file.read_bytes() == content and (recipe["output"] / "checkpoints/diverged-step-0000004").is_dir()


def test_a_result_without_checkpoints_is_not_replaced(command, recipe):
    recipe |= {"train.steps": 2}
    command("train", recipe)
    shutil.rmtree(recipe["output"] / "checkpoints")
    before, rows = contents(recipe["output"]), recipe["data.train"].read_bytes()
    finished = command("train", recipe, RESUME, {"train.save_every": 1})
    assert "nothing to train" in finished.err and finished.out == f"{recipe['output']}/adapter\n"
    for change in ({"optim.lr": 1e-6}, {"train.steps": 3}, {"seed": 1}, {"lora.rank": 2}, {"lora.export": "fused"}):
        assert "write over it" in command("train", recipe, RESUME, change, expect=2).err
    write_rows(recipe["data.train"], random_examples())
    assert "write over it" in command("train", recipe, RESUME, expect=2).err
    assert contents(recipe["output"]) == before
    recipe["data.train"].write_bytes(rows)
    zero_the_end(recipe["output"] / "adapter/adapter_model.safetensors")
    assert "write over it" in command("train", recipe, RESUME, expect=2).err
    shutil.rmtree(recipe["output"] / "adapter")
    assert "starts again" in command("train", recipe, RESUME).err


@pytest.mark.parametrize("tuning", [{}, {"tuning": "full", "lora.dropout": None}], ids=["lora", "full"])
def test_a_resume_on_other_tokens_names_a_way_to_keep_the_weights(command, recipe, tmp_path, monkeypatch, tuning):
    monkeypatch.chdir(tmp_path)
    recipe |= tuning | {"train.steps": 1}
    command("train", recipe)
    write_rows(recipe["data.train"], random_examples())
    refusal = command("train", recipe, RESUME, expect=2).err
    if tuning:
        exec(shlex.split(refusal.splitlines()[-1])[-1])
    start = {"model": "step-0000001-model"} if tuning else {"adapter": refusal.split("adapter=")[1].split()[0]}
    command("train", recipe, start, {"output": "next", "optim.lr": 0})
    weights = "model/model.safetensors" if tuning else "adapter/adapter_model.safetensors"
    assert (tmp_path / "next" / weights).read_bytes() == (recipe["output"] / weights).read_bytes()


def test_a_resume_refuses_a_warm_start_that_it_would_ignore(command, recipe, tmp_path):
    command("train", recipe, {"train.steps": 2})
    other = {"adapter": shutil.copytree(recipe["output"] / "adapter", tmp_path / "other")}
    assert "adapter= is not what" in command("train", recipe, RESUME, other, expect=2).err


def test_a_recipe_that_the_user_wrote_in_the_runs_folder_is_kept(command, recipe):
    recipe["output"].mkdir()
    (recipe["output"] / "recipe.yaml").write_text("seed: 3\n")
    command("train", recipe, RESUME, {"train.steps": 1})
    assert (recipe["output"] / "recipe.yaml.kept").read_text() == "seed: 3\n"


def test_an_extended_run_does_not_warm_up_again(command, recipe):
    command("train", recipe, {"optim.warmup_steps": None, "train.steps": 1})
    command("train", recipe, RESUME, {"optim.warmup_steps": None, "train.steps": 60, "train.batch_size": 2})
    assert set(column(recipe["output"], "lr")) == {0.01}


def test_a_validation_that_was_interrupted_runs_on_resume(command, recipe):
    command("train", recipe, {"data.holdout": 2})
    lines = read_rows(path := recipe["output"] / "metrics.jsonl")
    write_rows(path, [*lines[:-1], {key: value for key, value in lines[-1].items() if key != "eval_loss"}])
    command("train", recipe, RESUME, {"data.holdout": 2})
    assert read_rows(path) == lines
