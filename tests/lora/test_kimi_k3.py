"""LoRA on the golden Kimi K3 checkpoint, which PEFT cannot load."""

import pytest
import torch
from harness.checks import assert_close
from harness.engines import loss_and_gradients, make_engine, randomized
from harness.kimi_k3 import GOLDEN
from safetensors.torch import load_file

from graftwork import Example
from graftwork.config.settings import Settings
from graftwork.lora.spec import resolve_lora_specs
from graftwork.models.source import ModelSource

ROWS = [Example(ids) for ids in load_file(GOLDEN / "expected.safetensors")["input_ids"].tolist()]
EVERYWHERE = {"targets": "*", "rank": 4}


@pytest.mark.parametrize("experts", ["fused", "separate", "shared_outer"])
def test_lora_gradients_are_those_of_the_merged_weights(command, tmp_path, experts):
    """The oracle is full tuning, which the golden gradients check: dB = scale * dW @ A'."""
    engine = randomized(make_engine(GOLDEN, lora=EVERYWHERE | {"experts": experts, "moe_rank_scaling": True}))
    engine.export(tmp_path / "adapter")
    command(
        "adapter merge",
        {"model": GOLDEN, "adapter": tmp_path / "adapter", "output": tmp_path / "merged", "dtype": "float32"},
    )
    merged = make_engine(tmp_path / "merged", tuning="full")
    torch.testing.assert_close(merged.score(ROWS), engine.score(ROWS), atol=2e-4, rtol=0)
    whole, found = loss_and_gradients(merged, ROWS), loss_and_gradients(engine, ROWS)
    parameters = engine.trainable_parameters()
    expected = {"loss": whole["loss"]}
    schema = ModelSource.open(Settings(model=str(GOLDEN))).schema
    for target in resolve_lora_specs(schema, engine.settings.lora):
        names = target.parameter_names
        a, b = map(parameters.get, names)
        rows = schema.projections[target.projection].rows(target.part)
        update = b @ a * 32 / a.shape[-2]
        gradients = torch.autograd.grad(update, (a, b), whole[f"{target.projection}.weight"][..., rows, :])
        expected |= dict(zip(names, gradients, strict=True))
    assert_close(found, expected, tolerance=1e-3)
    assert all(gradient.any() for gradient in found.values()), "no adapter goes where it would get no gradient"
