"""An invalid parallel layout is refused before any rank starts."""

import re

import pytest
from harness.engines import make_engine

from graftwork import UserError, load_settings
from graftwork.engine.model_config import ModelConfig


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("qwen3_moe", {"tp": 3}, "4 attention heads"),
        ("qwen3_moe", {"dp": 3, "ep": 3}, "4 experts"),
        ("qwen3_moe", {"dp": 2, "ep": 4}, "does not divide dp x cp x tp = 2"),
        ("qwen3_moe", {"pp": 4}, "2 layers"),
        ("llama", {"dp": 2, "ep": 2}, "has none"),
    ],
    ids=str,
)
def test_an_invalid_layout_is_refused_with_valid_suggestions(command, model, family, layout, message):
    given = {f"parallel.{key}": size for key, size in layout.items()}
    stderr = command("train", {"model": model(family), "data.train": "unread.jsonl"}, given, expect=2).err
    assert message in stderr
    for suggestion in re.search(r"would work: (.*)\.", stderr)[1].split("; "):
        overrides = dict(argument.split("=") for argument in suggestion.split())
        ModelConfig(load_settings(model=model(family), **{key: int(size) for key, size in overrides.items()}))


def test_a_layout_must_fill_the_ranks_that_torchrun_started(command, model, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    stderr = command("train", {"model": model("llama"), "parallel.tp": 2}, expect=2).err
    assert "4 ranks were started" in stderr and "parallel.dp=2 parallel.tp=2" in stderr


def test_an_engine_does_not_run_a_layout_on_one_process(model):
    with pytest.raises(UserError, match="needs its ranks started"):
        make_engine(model("llama"), parallel={"dp": 2})
