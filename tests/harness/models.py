"""Saves tiny random models. Tests get them from the `model` fixture, which saves each one once."""

import shutil
from copy import deepcopy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from harness import kimi_k3
from harness.files import edit_json
from harness.sizes import MULTIMODAL, SIZES, TEXT_CHANGES

CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def auto_class(family):
    return AutoModelForMultimodalLM if family in MULTIMODAL else AutoModelForCausalLM


def save_model(folder, family, variant="training", save=None, **changes):
    """`changes` override fields of the text model's config, and `save` holds options of `save_pretrained`."""
    if family == "kimi_k3":
        return kimi_k3.save_model(folder, **changes)
    config = _config(family, variant, changes)
    torch.manual_seed(0)
    model = auto_class(family).from_config(config)
    _perturb(model)
    model.save_pretrained(folder, **save or {})
    return folder


def _config(family, variant, changes):
    text_family, outer = MULTIMODAL.get(family, (family, None))
    fields = deepcopy(SIZES[text_family][variant] | TEXT_CHANGES.get(family, {}) | changes)
    if outer:
        tied = {"tie_word_embeddings": fields.get("tie_word_embeddings", False)}
        return AutoConfig.for_model(family, text_config=tied | fields, **tied | deepcopy(outer))
    if family == "kimi_linear" and "linear_attn_config" not in SIZES[family][variant]:
        fields.setdefault("layer_types", ["linear_attention", "full_attention"] * (fields["num_hidden_layers"] // 2))
    return AutoConfig.for_model(family, **{"tie_word_embeddings": False} | fields)


@torch.no_grad()
def _perturb(model):
    """Moves norms and scales away from 1 and biases away from 0, since those initial values would hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("_bias"):
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        if name.endswith("linear_attn.A_log"):  # at its initial value, the state is forgotten within one token
            parameter.sub_(3)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)


def with_tokenizer(source, folder, template=CHATML):
    """Copies a model and adds a tokenizer with one token per byte, whose pad token is its EOS token."""
    shutil.copytree(source, folder)
    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(letters, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>", "bos_token": "<|im_start|>"})
    tokenizer.save_pretrained(folder)
    for path in filter(Path.exists, (folder / "config.json", folder / "generation_config.json")):
        edit_json(path, eos_token_id=tokenizer.eos_token_id)
    return folder
