"""The peer's adapter: the same targets as graftwork's default."""

import torch
from peft import LoraConfig

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


def lora_config(model: torch.nn.Module, rank: int, alpha: int) -> LoraConfig:
    modules = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    experts = [name for name in EXPERTS if any(key.endswith(name) for key in model.state_dict())]
    return LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=[name for name in PROJECTIONS if name in modules],
        target_parameters=experts or None,
        task_type="CAUSAL_LM",
    )
