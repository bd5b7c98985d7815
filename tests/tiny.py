"""Tiny random models and rows, and right answers from transformers and PEFT."""

import json
import os
import random
import shutil
import warnings

import families
import kimi_k3
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from graftwork import Engine, Example, load_settings

VOCABULARY = 272
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granitemoe", "kimi_linear")
TIEABLE = FAMILIES[:-1]  # transformers never ties the head of kimi_linear
MOE_FAMILIES = ("qwen3_moe", "granitemoe")
EXPERTS, TOP_K = 4, 2
MANY_STOPS = list(range(2, 26))  # as EOS ids, they give completions of many lengths
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}  # as in this process, so that results agree bit for bit
CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
_OWN = {
    "kimi_linear": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "linear_num_heads": 4,
        "linear_head_dim": 6,
        "num_experts": EXPERTS,
        "num_experts_per_token": TOP_K,
        "moe_intermediate_size": 10,
        "pad_token_id": None,
        "use_cache": False,
    },
    "qwen3": {"head_dim": 12},
    "qwen3_moe": {"head_dim": 12, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 10},
    "granitemoe": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}
# Over the sizes of `families`, so that short rows reach every window, clamp and selection.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_FRONTIER = {
    "gpt_oss": {"sliding_window": 5, "swiglu_limit": 1.0},
    "qwen3_next": {"linear_value_head_dim": 5},
    "qwen3_5_text": {"linear_value_head_dim": 5},
    "qwen3_5_moe_text": {},
    "deepseek_v3": _GROUPED
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}, "max_position_embeddings": 256},
    "glm4_moe": _GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "glm_moe_dsa": {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
        "index_topk": 9,
        "index_n_heads": 16,
    },
    "inkling_text": {
        "vocab_size": VOCABULARY + 4,
        "unpadded_vocab_size": VOCABULARY,
        "sliding_window_size": 5,
        "rel_extent": 12,
        "log_scaling_n_floor": 9,
        "route_scale": 2.0,
    },
}
_FRONTIER |= {family: _FRONTIER[text] for family, (text, _) in families.MULTIMODAL.items()}
FRONTIER = tuple(_FRONTIER)


def save_model(folder, family, save=None, **config):
    if family in FRONTIER:
        common = {"vocab_size": VOCABULARY, "pad_token_id": None}
        return families.save_model(folder, family, save, **common | _FRONTIER[family] | config)
    if family == "kimi_k3":
        return kimi_k3.save_model(folder, **config)
    if family == "kimi_linear":
        config = {
            "layer_types": ["linear_attention", "full_attention"] * (config.get("num_hidden_layers", 2) // 2)
        } | config
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_COMMON | _OWN.get(family, {}) | config))
    families.unsettled(made).save_pretrained(folder, **save or {})
    return folder


def with_tokenizer(source, folder, template=CHATML):
    """A copy of a model with a tokenizer of one token a byte, whose pad is its EOS."""
    shutil.copytree(source, folder)
    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(letters, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>", "bos_token": "<|im_start|>"})
    tokenizer.save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=tokenizer.eos_token_id)
    return folder


def oracle(folder, adapter=None):
    base = families.load(folder)
    if adapter is None:
        return base.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def save_peft_adapter(folder, base, save=None, **options):
    """PEFT's own adapter, with random B. Targets default to attention, MLPs and experts."""
    base = oracle(base)
    linears = [name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear) and name != "lm_head"]
    stacked = [name for name, each in base.named_parameters() if ".experts." in name]
    options = {"r": 3, "lora_alpha": 7, "target_modules": linears, "target_parameters": stacked or None} | options
    torch.manual_seed(1)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(base, LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(std=0.15)
        adapted.save_pretrained(folder, **save or {})
    return folder


def engine(folder, **settings):
    return Engine(load_settings(model=folder, **{"dtype": "float32"} | settings))


def randomized(live, seed=2):
    """With B at zero, most faults are invisible."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in live.trainable_parameters().items():
            if name.endswith("lora_B"):
                parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return live


def examples(lengths=(6, 47, 2, 21, 33), prefix=0, seed=0):
    """Each trains a random tail. The first `prefix` tokens are common to all."""
    rng = random.Random(seed)
    common, made = rng.choices(range(VOCABULARY), k=prefix), []
    for length in lengths:
        tokens = common + rng.choices(range(VOCABULARY), k=length)
        start = rng.randrange(len(tokens) - 1)
        made.append(Example(tokens, [position >= start for position in range(len(tokens) - 1)]))
    return made


def prompts(lengths=(1, 37, 16, 5, 50), prefix=0, seed=0):
    rng = random.Random(seed)
    common = rng.choices(range(VOCABULARY), k=prefix)
    return [common + rng.choices(range(VOCABULARY), k=length) for length in lengths]


def logprobs(reference, example, temperature=1.0):
    tokens = torch.tensor(example.tokens)
    logits = reference(tokens[None]).logits[0, :-1] / temperature
    return -torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")


def completion_logprobs(reference, prompt, completion, temperature=1.0):
    return logprobs(reference, Example(prompt + completion), temperature)[len(prompt) - 1 :]


def flat(groups):
    return [sample for group in groups for sample in group]


def gap(live, samples):
    """The largest difference between the sampler and the trainer."""
    scores = live.score([sample.example() for sample in samples], weighted_only=True)
    return float((torch.cat(scores) - torch.tensor([x for each in samples for x in each.sampled_logprobs])).abs().max())


def mean_loss(reference, batch):
    total = sum(logprobs(reference, each) @ torch.tensor(each.weights) for each in batch)
    return -total / sum(each.trained_tokens for each in batch)


def assert_same_scores(live, reference, batch=None, atol=5e-5):
    batch = batch or examples()
    with torch.no_grad():
        for example, scores in zip(batch, live.score(batch), strict=True):
            torch.testing.assert_close(scores, logprobs(reference, example), atol=atol, rtol=0)


def gradients(live, batch, **options):
    result = live.forward_backward(batch, **options)
    return {"loss": torch.tensor(result.loss)} | {name: p.grad for name, p in live.trainable_parameters().items()}


def assert_close(actual, expected, tolerance=1e-4):
    """Two dicts of tensors, each tensor to within a share of its own size."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * tensor.norm() + 1e-7, name
    assert sum(bool(tensor.any()) for tensor in expected.values()) > len(expected) / 2


def edit_json(path, remove=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(content | changes))


def edit_tensors(path, edit):
    save_file({name: each.clone() for name, each in edit(load_file(path)).items()}, path, metadata={"format": "pt"})


def write_rows(path, rows):
    """Examples become `input_ids` rows."""

    def fields(row):
        if not isinstance(row, Example):
            return row
        tokens = row.tokens.tolist()
        return {
            "input_ids": tokens,
            "labels": [t if w else -100 for t, w in zip(tokens, [0, *row.weights], strict=True)],
        }

    path.write_text("".join(f"{json.dumps(fields(row))}\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def arguments(*sections):
    """key=value arguments from dicts, the later winning. None leaves a key out."""
    merged = {key: value for section in sections for key, value in section.items()}
    return [f"{key}={value}" for key, value in merged.items() if value is not None]
