"""Every family trains, saves, samples and serves on the second device, and agrees with the CPU.

Triton's interpreter makes a bf16 case slow. So by default each distinct family runs once, and the bf16 cases reach
most kinds of layer. With SECOND_DEVICE=all, which `make test-second-device` sets, each runs in both dtypes.
"""

import os

import pytest
from harness import card
from harness.card import workloads
from harness.sizes import ALL_FAMILIES, DISTINCT_FAMILIES, VARIED_FAMILIES

# Settings with code of their own on a GPU, spread over the families.
SETTINGS = {
    "llama": {"quantize": "nf4"},
    "mistral": {"lora.dropout": 0.1, "train.recompute": "selective"},
    "qwen2": {"tuning": "full"},
    "granitemoe": {"tuning": "full", "moe.aux_loss_coef": 0.01},
    "glm4_moe": {"lora.dropout": 0.1, "lora.experts": "separate"},
    "qwen3_5_moe_text": {"lora.experts": "shared_outer"},
    "deepseek_v3": {"train.recompute": "full"},
    "kimi_k25": {"quantize": "nf4"},
}
# A norm after a block undoes small weights, and Gemma 4 does not scale its scores. A large epsilon damps both.
DAMPED = {family: {"rms_norm_eps": 0.5} for family in ("gemma4", "gemma4_text", "olmo2", "olmo3")}
DAMPED |= {family: {"indexer_budget": 72} for family in ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text")}
DAMPED |= {family: {"index_topk": 32} for family in ("glm_moe_dsa", "deepseek_v32")}
IN_BFLOAT16 = ("qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_text")
CASES = [
    pytest.param(family, dtype, marks=() if family in VARIED_FAMILIES else pytest.mark.slow)
    for family in ALL_FAMILIES
    for dtype in ("float32", "bfloat16")
    if os.environ.get("SECOND_DEVICE") == "all"
    or (family in (*DISTINCT_FAMILIES, *SETTINGS) and (dtype == "bfloat16") == (family in IN_BFLOAT16))
]


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_a_family_trains_saves_samples_and_serves(model, tmp_path, family, dtype):
    config, options = {}, SETTINGS.get(family, {})
    if dtype == "bfloat16" and family == "kimi_k3":  # its weights are large, and the CPU's bf16 is as far from fp32
        options = options | {"gradient_tolerance": 0.25}
    elif dtype == "bfloat16":  # smaller weights magnify rounding less, and no key is dropped that rounding could swap
        config = {"initializer_range": 0.08} | DAMPED.get(family, {})
    launched = card.run(workloads.run_all, model(family, **config), tmp_path, dtype, **options)
    assert len(launched) > 2 and "graph" in launched if dtype == "bfloat16" else not launched
