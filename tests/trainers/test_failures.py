"""Whatever ends a run, its last finished step is saved, and half of a step never is."""

from itertools import count

import pytest
import torch
from harness.runs import RESUME, assert_same_run, column

from graftwork import Engine
from graftwork.errors import NotFiniteError
from graftwork.report.page import ReportPage


def fail_at(patch, owner, method, call, error, after=False):
    """Makes the `call`-th call of a method raise, before it has done its work or after."""
    original, calls = getattr(owner, method), count(1)

    def failing(*arguments, **options):
        if next(calls) != call:
            return original(*arguments, **options)
        if after:
            original(*arguments, **options)
        raise error

    patch.setattr(owner, method, failing)


def checkpoints(recipe):
    return sorted(path.name for path in recipe["output"].glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "more"),
    [
        (Engine, "with_sampler", 3, torch.OutOfMemoryError(), {}),
        (Engine, "with_sampler", 4, torch.OutOfMemoryError(), {"data.holdout": 1, "train.eval_every": 2}),
        (Engine, "forward_backward", 3, NotFiniteError("The loss is not finite."), {}),
        (Engine, "forward_backward", 6, torch.OutOfMemoryError(), {"rl.minibatches": 2}),
        (ReportPage, "on_step_end", 2, torch.OutOfMemoryError(), {}),
    ],
    ids=["rollout", "validation", "one bad batch", "between updates", "callback"],
)
def test_an_error_saves_the_last_finished_step(command, rl_recipe, monkeypatch, owner, method, call, error, more):
    recipe, folder = rl_recipe | more | {"train.steps": 3}, rl_recipe["output"]
    with monkeypatch.context() as patch:
        fail_at(patch, owner, method, call, error)
        stderr = command("train", recipe, expect=1).err
    assert f"Saved step 2 in {folder}/checkpoints/step-0000002. Add resume=true" in stderr
    assert column(folder, "step") == [1, 2] and (folder / "adapter/adapter_model.safetensors").exists()
    command("train", recipe, RESUME)
    command("train", recipe, {"output": folder.with_name("whole")})
    assert_same_run(folder.with_name("whole"), folder)


@pytest.mark.parametrize(
    ("owner", "method", "call", "more"),
    [(torch.optim.AdamW, "step", 4, {}), (Engine, "forward_backward", 8, {"tuning": "full", "rl.minibatches": 2})],
    ids=["in the optimizer", "between updates"],
)
def test_a_step_that_has_changed_the_weights_is_not_saved(command, rl_recipe, monkeypatch, owner, method, call, more):
    fail_at(monkeypatch, owner, method, call, torch.OutOfMemoryError(), after=True)
    stderr = command("train", rl_recipe, more, {"train.steps": 5, "train.save_every": 2}, expect=1).err
    assert "had begun to change the weights" in stderr and "step-0000002 is whole" in stderr
    assert checkpoints(rl_recipe) == ["step-0000002"]


def test_the_users_lines_and_recipe_survive_a_resume(command, rl_recipe):
    folder, mine = rl_recipe["output"], b'\r\n{"step": 2, "judge": 1}\r\ncaf\xe9\r\n{"step": 3, "ju'
    command("train", rl_recipe, {"train.steps": 1})
    rollouts, recipe = folder / "rollouts.jsonl", folder / "recipe.yaml"
    first = rollouts.read_bytes()
    rollouts.write_bytes(b"\xef\xbb\xbf" + first + first.replace(b'{"step": 1', b'{"step": 2') + mine)
    recipe.write_text(commented := "# a lower rate was worse\n" + recipe.read_text())
    command("train", rl_recipe, RESUME)
    assert rollouts.read_bytes().startswith(b"\xef\xbb\xbf" + first + mine + b'\n{"step": 2, "group": 0')
    assert rollouts.read_bytes().count(b'"group"') == 16 and (folder / "recipe.yaml.kept").read_text() == commented
