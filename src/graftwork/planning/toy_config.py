"""Shrinks a config.json to a toy's, and keeps every field that changes the maths, known to graftwork or not.

The toy has all the layers, so per-layer lists and periods hold, and heads of their real width, so RoPE's lists and
shares do. Everything here goes by the names that transformers gives its fields, and knows no family.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from typing import Any

CONTEXT = 128  # the toy's context is not cut below this
_HIDDEN_SIZE, _VOCAB_SIZE, _EXPERTS, _TOP_K, _GROUPS = 96, 256, 8, 3, 4
_MAX_HIDDEN_SIZE = 512
_THRESHOLD = 1.5  # activations of unit variance often pass this

_HIDDEN = re.compile(r"hidden_size|n_embd|n_embed|d_model|embed_dim")
_VOCAB = re.compile(r".*vocab_size.*")
_WIDTH = re.compile(r".*(intermediate_size|hidden_size|ffn_dim|lora_rank).*|n_inner|d_ff|dff")
_HEADS = re.compile(r"(?!index).*(_heads|n_head)")
_INDEXER_HEADS = re.compile(r"index(er)?_n_heads")
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_TOP_K_FIELD = re.compile(r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k")
_GROUP_COUNT = re.compile(r"n_group|num_expert_group")
_CONTEXT = re.compile(r"max_position_embeddings|model_max_length|n_positions|n_ctx|max_seq_len")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LENGTH = re.compile(r"(?!max_window_layers).*(window|chunk_size|extent|floor).*")
_SELECTED_KEYS = re.compile(r"index_topk|indexer_budget")
_LIMIT = re.compile(r".*(softcap|soft_cap|swiglu_limit|clip_qkv|clamp).*")
_TOWER_DEPTH = re.compile(r"depth|.*(num_hidden_layers|n_layers)")
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_NOT_A_LENGTH = re.compile(r".*(token_id|token_index|_dim|theta|_base|_freq|layers?).*")
_STORAGE = ("quantization_config", "dtype", "torch_dtype")  # the toy's weights are plain fp32

Fields = dict[str, Any]


def shrink_config(config: Mapping[str, Any], resolved: Mapping[str, Any], unread: Collection[str] = ()) -> Fields:
    """`resolved` is the config with transformers' defaults filled in, which supplies the sizes that `config` omits.

    Other omitted fields stay omitted, so that the toy shows where a family's defaults differ from transformers'.
    `unread` names the fields that the family does not read, as `flatten` spells them.
    """
    toy = deepcopy(dict(config))
    for name, section in resolved.items():
        if name != "text_config" and isinstance(section, dict) and "model_type" in section:
            toy[name] = _shrink_tower(toy.get(name) or {}, section)
    text = toy["text_config"] if isinstance(toy.get("text_config"), dict) else toy
    real = dict(resolved if text is toy else resolved.get("text_config", {})) | text
    sizes = _sizes(real) | _lengths(real, {name.removeprefix("text_config.") for name in unread})
    if text.get("head_dim") and sizes.get("hidden_size", 0) > _MAX_HIDDEN_SIZE:  # these heads do not derive their width
        sizes["hidden_size"] = _HIDDEN_SIZE
    sizes |= _mamba_sizes(real, sizes.get("hidden_size", _HIDDEN_SIZE))
    for name, value in sizes.items():
        *parents, field = name.split(".")
        if parents and parents[0] not in text:
            if parents[0] == "rope_parameters" and "rope_scaling" in text:
                continue  # transformers derives it from that older spelling
            text[parents[0]] = deepcopy(real[parents[0]])
        section = text
        for parent in parents:
            section = section[parent]
        section[field] = value
    for section in (toy, text):
        section |= {name: token for name, token in _SPECIAL_TOKENS.items() if (real | section).get(name) is not None}
        for name in _STORAGE:
            section.pop(name, None)
    return toy


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value with its dotted name, such as `rope_scaling.factor`."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _numbers(config: Mapping[str, Any], pattern: re.Pattern[str], kinds: tuple[type, ...] = (int,)) -> Fields:
    """The positive numbers, at any depth, whose fields match. Sections for towers and for storage are left out."""
    own = {
        name: value
        for name, value in config.items()
        if name not in _STORAGE and not (isinstance(value, dict) and "model_type" in value)
    }
    return {
        name: value
        for name, value in flatten(own)
        if type(value) in kinds and value > 0 and pattern.fullmatch(name.rpartition(".")[2])
    }


def _ranked(fields: Mapping[str, int], first: int, step: int) -> dict[str, int]:
    """Small values in the same order. Only equal fields stay equal, so reading one in place of another still shows."""
    order = sorted(set(fields.values()))
    return {name: min(value, first + step * order.index(value)) for name, value in fields.items()}


def _sizes(real: Mapping[str, Any]) -> Fields:
    heads, hidden = _numbers(real, _HEADS), _numbers(real, _HIDDEN)
    sizes = _ranked(_numbers(real, _VOCAB), _VOCAB_SIZE, 8) | _ranked(_numbers(real, _WIDTH), 32, 8)
    sizes |= _head_counts(heads) | dict.fromkeys(hidden, _HIDDEN_SIZE)
    if queries := next((name for name in _QUERY_HEADS if name in heads), None):
        for name, size in hidden.items():
            width = size // heads[queries]
            if (real.get("v_head_dim") or real.get("head_dim") or width) == width:  # the heads may derive their width
                sizes[name] = sizes[queries] * width
    sizes |= {name: min(size, _HIDDEN_SIZE) for name, size in hidden.items() if size < sizes[name]}
    # An indexer sums a ReLU over its heads. With few, many keys tie at zero, and transformers picks any of those.
    return sizes | dict.fromkeys(_numbers(real, _INDEXER_HEADS), 32) | _expert_counts(real)


def _head_counts(heads: Mapping[str, int]) -> dict[str, int]:
    """Heads that were grouped stay so, two to a group."""
    counts = {}
    for name, count in heads.items():
        kind = re.split(r"num_|n_head", name)[0]  # the prefix of one kind of attention, such as "swa_" or "linear_"
        fewest = min(other for field, other in heads.items() if re.split(r"num_|n_head", field)[0] == kind)
        is_only_kv = "key_value" in name and fewest == count
        counts[name] = min(fewest, 2) * (1 if count == fewest or is_only_kv else 2)
    return counts


def _mamba_sizes(real: Mapping[str, Any], hidden_size: int) -> dict[str, int]:
    """The heads of a Mamba-2 layer must together be as wide as its expanded hidden state."""
    if not (expand := real.get("mamba_expand") or real.get("expand")):
        return {}
    inner = int(expand * hidden_size)
    sizes = {"mamba_d_ssm": inner, "mamba_n_heads": 4, "mamba_d_head": inner // 4}
    sizes |= {"num_heads": 4, "head_dim": inner // 4} if "num_heads" in real else {}
    sizes |= {name: min(real.get(name) or 1, 2) for name in ("mamba_n_groups", "n_groups")}
    return {name: size for name, size in sizes.items() if isinstance(real.get(name), int)}


def _expert_counts(real: Mapping[str, Any]) -> dict[str, int]:
    groups = _numbers(real, _GROUP_COUNT)
    count = max(groups.values(), default=1)
    sizes = {name: min(value, _GROUPS) for name, value in groups.items()}
    if count > _GROUPS and (chosen := real.get("topk_group")):
        sizes["topk_group"] = _GROUPS if chosen == count else min(chosen, _GROUPS // 2)
    experts = _EXPERTS if count == 1 else 3 * min(count, _GROUPS)  # a group's score is that of its best two
    sizes |= {name: min(value, experts) for name, value in _numbers(real, _EXPERT_COUNT).items()}
    return sizes | {name: min(value, _TOP_K) for name, value in _numbers(real, _TOP_K_FIELD).items()}


def _lengths(real: Mapping[str, Any], unread: Collection[str]) -> Fields:
    """Brings windows, RoPE's original context and clamps within the reach of a short row with small activations.

    A large integer that the family does not read may be a new kind of length, so it counts as one. A window that is
    longer than the real context never acts, and is left so.
    """
    contexts = _numbers(real, _CONTEXT)
    known = _sizes(real).keys() | contexts.keys() | _numbers(real, _NOT_A_LENGTH).keys()
    integers = {name: value for name, value in _numbers(real, re.compile(".*")).items() if name not in known}
    original = {name: value for name, value in integers.items() if name.endswith(_ORIGINAL_CONTEXT)}
    named, longest = _numbers(real, _LENGTH), max(contexts.values(), default=math.inf)
    reachable = {
        name: value
        for name, value in integers.items()
        if value <= longest and (name in named or (name in unread and value >= CONTEXT // 2))
    }
    lengths = _ranked(reachable, 16, 4)
    # Each query that must choose among keys may meet a near tie in every layer, so only the last few have to.
    lengths |= _ranked(_numbers(real, _SELECTED_KEYS), CONTEXT - 16, 4)
    lengths |= _ranked(original, CONTEXT // 2, 4)
    # YaRN and LongRoPE may derive their factor from the ratio of the two contexts, so that is kept.
    scale = min((lengths[name] / value for name, value in original.items()), default=0)
    lengths |= {name: min(value, max(CONTEXT, round(value * scale))) for name, value in contexts.items()}
    limits = _numbers(real, _LIMIT, (int, float))
    return lengths | {name: min(float(value), _THRESHOLD) for name, value in limits.items()}


def _shrink_tower(section: Mapping[str, Any], resolved: Mapping[str, Any]) -> Fields:
    """A vision or audio tower never runs, and only has to be small."""
    real = {name: value for name, value in (dict(resolved) | dict(section)).items() if not isinstance(value, dict)}
    depths = {name: min(value, 2) for name, value in _numbers(real, _TOWER_DEPTH).items()}
    return dict(section) | _sizes(real) | depths
