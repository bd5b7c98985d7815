"""`graftwork verify` passes on a correct layout, and fails when a gradient reduction is missing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness.runs import ONE_THREAD, as_arguments

# Qwen3-30B-A3B's sizes, with a dense first layer. There are no weights.
LARGE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mlp_only_layers": [0],
}


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    return {"model": tmp_path}


def test_a_large_layout_is_shrunk_with_every_kind_of_layer_and_of_parallelism(command, large):
    layout = {"parallel.dp": 16, "parallel.tp": 8, "parallel.pp": 4, "parallel.ep": 16, "parallel.fsdp": True}
    layout |= {"parallel.cp": 4, "parallel.sequence": True}
    heading, *lines = command(
        "verify", large, layout, {"lora.targets": "*", "lora.exclude": "model.layers.40.*"}
    ).out.splitlines()
    assert "parallel.tp=2 parallel.pp=2 parallel.ep=2 parallel.cp=2, sequence parallelism, FSDP" in heading
    errors = dict(line.rsplit(maxsplit=1) for line in lines)
    assert {"mlp.up_proj.lora_A", "mlp.experts.down_proj.lora_B", "lm_head.lora_A", "sampled log-probabilities"} < set(
        map(str.strip, errors)
    )
    assert 0 < max(map(float, errors.values())) < 1e-4


@pytest.mark.parametrize(
    ("fault", "settings", "wrong"),
    [
        ("replicated_parameters", {"parallel.tp": 2}, "q_proj.lora_A"),
        pytest.param("replicated_parameters", {"parallel.tp": 8}, "k_proj.lora_B", marks=pytest.mark.slow),
        pytest.param(
            "replicated_parameters",
            {"parallel.tp": 2, "parallel.sequence": True, "lora.targets": "gate"},
            "mlp.gate.lora_B",
            marks=pytest.mark.slow,
        ),
        pytest.param("router_gates", {"parallel.tp": 2, "tuning": "full"}, "mlp.gate.weight", marks=pytest.mark.slow),
    ],
    ids=[
        "replicated LoRA weights",
        "replicated KV heads",
        "a replicated projection on a shard of the tokens",
        "router gates",
    ],
)
def test_verify_fails_when_a_reduction_is_missing(large, fault, settings, wrong):
    script = Path(__file__).with_name("skip_reduction.py")
    argv = [sys.executable, script, fault, "verify", *as_arguments(large, settings)]
    done = subprocess.run(argv, env=ONE_THREAD, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    failed = [line.split()[0] for line in done.stdout.splitlines() if line.endswith("FAILED")]
    assert any(wrong in name for name in failed), done.stdout + done.stderr
    assert "loss" not in failed, "only the backward pass is wrong"
