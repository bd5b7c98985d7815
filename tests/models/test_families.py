import shutil

import pytest
import tiny
import torch

from graftwork import UserError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}
VARIANTS = [
    *((family, {}) for family in tiny.FAMILIES),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "rms_norm_eps": 0.01}),
    ("llama", {"tie_word_embeddings": True, "num_key_value_heads": None, "hidden_act": "gelu"}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh", "pad_token_id": int(tiny.examples()[1].tokens[3])}),
    ("mistral", {"sliding_window": 5, "head_dim": 10}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 7, "max_window_layers": 0}),
    (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
    ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "hidden_act": "relu"}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    ("kimi_linear", {"q_lora_rank": 7, "attention_bias": True, "v_head_dim": 14}),
    ("kimi_linear", {"num_experts": 8, "n_group": 4, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("kimi_linear", {"linear_conv_kernel_dim": 2, "layer_types": ["linear_attention"] * 2, "first_k_dense_replace": 0}),
]


def edited(source, folder, remove=(), **changes):
    shutil.copytree(source, folder)
    tiny.edit_json(folder / "config.json", remove, **changes)
    return folder


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_scores_and_every_gradient_equal_transformers(model, family, config):
    folder, batch = model(family, **config), tiny.examples(prefix=18)
    live, reference = tiny.engine(folder, tuning="full"), tiny.oracle(folder)
    tiny.assert_same_scores(live, reference, batch)
    loss = tiny.mean_loss(reference, batch)
    loss.backward()
    expected = {
        name + ".weight" * (".experts." in name): each.grad.flatten() if name.endswith("A_log") else each.grad
        for name, each in reference.named_parameters()
    }
    tiny.assert_close(tiny.gradients(live, batch), expected | {"loss": loss.detach()})


@pytest.mark.parametrize("spelling", ["new", "old", "oldest"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"original_max_position_embeddings": 700, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"attention_factor": 0.8},
    ],
    ids=str,
)
def test_rope_in_every_spelling(model, tmp_path, rope, spelling):
    changes = {
        "new": {"rope_parameters": rope | {"rope_theta": 300.0}},
        "old": {"rope_theta": 300.0, "rope_scaling": rope},
        "oldest": {"rope_theta": 300.0, "rope_scaling": {k.replace("rope_type", "type"): v for k, v in rope.items()}},
    }[spelling]
    folder = edited(model("llama", head_dim=16), tmp_path / "model", ["rope_parameters"], **changes)
    tiny.assert_same_scores(tiny.engine(folder), tiny.oracle(folder))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_absent_fields_take_the_defaults_of_transformers(model, tmp_path, family):
    optional = (
        "rope_parameters rms_norm_eps hidden_act tie_word_embeddings attention_bias mlp_bias sliding_window "
        "use_sliding_window norm_topk_prob decoder_sparse_step mlp_only_layers max_position_embeddings "
        "embedding_multiplier attention_multiplier residual_multiplier logits_scaling"
    )
    optional += " routed_scaling_factor n_group topk_group n_shared_experts mlp_layer_types"
    optional += " layer_types" * (family != "kimi_linear")  # by default its first layers are of one kind
    folder = edited(model(family), tmp_path / "model", optional.split())
    tiny.assert_same_scores(tiny.engine(folder), tiny.oracle(folder))


def test_the_released_spelling_of_the_expert_count(model, tmp_path):
    folder = edited(model("qwen3_moe"), tmp_path / "model", ["num_local_experts"], num_experts=tiny.EXPERTS)
    tiny.assert_same_scores(tiny.engine(folder), tiny.oracle(folder))


def test_kimi_linear_in_moonshots_spelling(model, tmp_path):
    delta = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 6, "short_conv_kernel_size": 4}
    own = {"num_experts": tiny.EXPERTS, "num_experts_per_token": 3, "moe_renormalize": False, "num_shared_experts": 1}
    theirs = "num_local_experts num_experts_per_tok norm_topk_prob n_shared_experts"
    theirs += " layer_types linear_num_heads linear_head_dim"
    folder = edited(model("kimi_linear"), tmp_path / "model", theirs.split(), linear_attn_config=delta, **own)
    tiny.assert_same_scores(tiny.engine(folder), tiny.oracle(folder))


def test_mistral_with_windows_on_some_layers(model, tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    folder = edited(model("mistral", sliding_window=5, head_dim=10), tmp_path / "model", layer_types=layer_types)
    tiny.assert_same_scores(tiny.engine(folder), tiny.oracle(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported.*qwen3_moe"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10.0}}}, "rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
    ],
    ids=str,
)
def test_what_is_not_honoured_is_refused_by_name(model, tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        tiny.engine(edited(model("qwen3"), tmp_path / "model", **changes))


@pytest.mark.parametrize("family", ["qwen3", "granitemoe", "kimi_linear", "kimi_k3"])
def test_packed_examples_do_not_leak(model, family):
    live = tiny.engine(model(family), tuning="full")
    first, *others = (tiny.Example(range(start, start + length)) for start, length in ((0, 5), (50, 2), (100, 9)))
    for alone, packed in zip(others, live.score([first, *others])[1:], strict=True):
        torch.testing.assert_close(packed, live.score([alone])[0], atol=1e-5, rtol=0)

    live.forward_backward([first, *others], loss=lambda logprobs, _, index: logprobs.sum() * (index > 0))
    embedding = next(each.grad for name, each in live.trainable_parameters().items() if "embed_tokens" in name)
    assert embedding.any(1).nonzero().flatten().tolist() == [50, *range(100, 108)]
