"""LoRA adapters that are written by hand, in the layouts of other tools, and the logits that they should give."""

import json
from functools import cache

import torch
from safetensors.torch import save_file

from harness.oracles import load_oracle

RANK, ALPHA = 3, 5
TOKENS = torch.randint(3, 90, (1, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


@cache
def random_update(folder, shared, head=True):
    """Returns random (A, B) pairs by module, and the logits of the model with them merged by hand.

    Stacked experts get separate pairs for gate and up. With `shared`, experts share the matrix on the hidden side.
    """
    model, generator, loras = load_oracle(folder), torch.Generator().manual_seed(1), {}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        module, weight = name.removesuffix(".weight"), parameter.detach()
        block, _, leaf = module.rpartition(".")
        is_text = ".layers." in name and "vis" not in name and "indexer" not in name and not leaf.endswith("bias")
        if not ((is_text and "_proj" in leaf and weight.ndim > 1) or (module == "lm_head" and head)):
            continue
        weight = weight.mT if is_gpt_oss and weight.ndim == 3 else weight
        parts = {module: weight}
        if leaf == "gate_up_proj" and weight.ndim == 3:
            halves = (weight[:, 0::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, dim=1)
            parts = dict(zip((f"{block}.gate_proj", f"{block}.up_proj"), halves, strict=True))
        for part, view in parts.items():
            *experts, outputs, inputs = view.shape
            one = [1] if shared and experts else experts
            a = torch.randn(*(experts if leaf == "down_proj" else one), RANK, inputs, generator=generator) * 0.2
            b = torch.randn(*(one if leaf == "down_proj" else experts), outputs, RANK, generator=generator) * 0.1
            loras[part] = a, b
            view += ALPHA / RANK * b @ a
    return loras, logits(model)


def stacks_of(loras):
    return {module: pair for module, pair in loras.items() if pair[0].ndim == 3}


def as_per_expert(loras):
    pairs = {module: pair for module, pair in loras.items() if pair[0].ndim == 2}
    for module, (a, b) in stacks_of(loras).items():
        block, _, leaf = module.rpartition(".")
        pairs |= {f"{block}.{e}.{leaf}": (a[e % len(a)], b[e % len(b)]) for e in range(max(len(a), len(b)))}
    return pairs, {"target_modules": list(loras)}


def as_shared_outer(loras):
    def renamed(module):
        block, _, leaf = module.rpartition(".")
        return f"{block}.{ {'gate_proj': 'w1', 'up_proj': 'w3', 'down_proj': 'w2'}[leaf] }"

    pairs = {renamed(module) if pair[0].ndim == 3 else module: pair for module, pair in loras.items()}
    return pairs, {"target_modules": list(pairs)}


def write(folder, pairs, config, prefix="base_model.model."):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"{prefix}{module}.lora_{side}.weight": matrix.contiguous().clone()
        for module, pair in pairs.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA}
    (folder / "adapter_config.json").write_text(json.dumps(common | config))
    return folder
