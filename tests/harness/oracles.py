"""Expected values, computed by transformers and PEFT."""

import json
import re
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from graftwork import Example
from harness.models import auto_class
from harness.rows import random_examples


def load_oracle(folder, adapter=None):
    """Loads a model with transformers in fp32, and its adapter with PEFT."""
    family = json.loads(Path(folder, "config.json").read_text())["model_type"]
    base = auto_class(family).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    if adapter is None:
        return base.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def save_peft_adapter(folder, base, save=None, **options):
    """Saves an adapter that PEFT made, with random changes. By default it adapts attention, MLPs and experts."""
    base = load_oracle(base)
    linears = [
        name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear) and name != "lm_head"
    ]
    stacked = [name for name, _ in base.named_parameters() if ".experts." in name]
    options = {"r": 3, "lora_alpha": 7, "target_modules": linears, "target_parameters": stacked or None} | options
    torch.manual_seed(1)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(base, LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(std=0.15)
            elif parameter.requires_grad and not re.search(r"lora_A|lora_embedding_B", name):
                parameter.add_(torch.randn_like(parameter), alpha=0.05)  # DoRA, copies, token rows, the embedding's A
        adapted.save_pretrained(folder, **save or {})
    return folder


def oracle_logprobs(reference, example, temperature=1.0):
    tokens = torch.tensor(example.tokens)
    logits = reference(tokens[None]).logits[0, :-1] / temperature
    return -torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")


def completion_logprobs(reference, prompt, completion, temperature=1.0):
    return oracle_logprobs(reference, Example(prompt + completion), temperature)[len(prompt) - 1 :]


def oracle_kl(teacher, student, example):
    """At each trained token. The teacher's distribution is over the ids that both models have."""
    tokens = torch.tensor(example.tokens)[None]
    ours, theirs = (model(tokens).logits[0, :-1][torch.tensor(example.weights) != 0] for model in (student, teacher))
    theirs = theirs.detach()[:, : ours.shape[1]].log_softmax(1)
    return (theirs.exp() * (theirs - ours.log_softmax(1)[:, : theirs.shape[1]])).sum(1)


def mean_loss(reference, batch):
    total = sum(oracle_logprobs(reference, example) @ torch.tensor(example.weights) for example in batch)
    return -total / sum(example.trained_tokens for example in batch)


def assert_same_scores(engine, reference, batch=None, atol=5e-5):
    batch = batch or random_examples()
    with torch.no_grad():
        for example, scores in zip(batch, engine.score(batch), strict=True):
            torch.testing.assert_close(scores, oracle_logprobs(reference, example), atol=atol, rtol=0)
