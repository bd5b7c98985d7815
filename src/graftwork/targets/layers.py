"""Which blocks a family's layer has, by its index, and which weights its towers have."""

from collections.abc import Iterator
from contextlib import suppress

from graftwork.targets import blocks
from graftwork.targets.blocks import Weights
from graftwork.targets.sizes import Sizes
from graftwork.targets.weight import Weight

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_K3_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")  # those that its reference recipes adapt


def dense(sizes: Sizes, index: int) -> Weights:
    yield from blocks.attention(sizes)
    yield from blocks.mlp(sizes, sizes("intermediate_size"))


def granitemoe(sizes: Sizes, index: int) -> Weights:
    yield from blocks.attention(sizes)
    yield from blocks.experts(sizes, sizes(*_EXPERT_COUNTS), sizes("intermediate_size"), "block_sparse_moe", "router")


def gpt_oss(sizes: Sizes, index: int) -> Weights:
    yield from blocks.attention(sizes)
    yield from blocks.experts(sizes, sizes(*_EXPERT_COUNTS), sizes("intermediate_size"), router="router")


def qwen3_moe(sizes: Sizes, index: int) -> Weights:
    yield from blocks.attention(sizes)
    yield from _qwen_feed_forward(sizes, index, shared=False)


def qwen3_next(sizes: Sizes, index: int) -> Weights:
    yield from _qwen_mixer(sizes, index, fused_inputs=True)
    yield from _qwen_feed_forward(sizes, index, shared=True)


def qwen3_5(sizes: Sizes, index: int) -> Weights:
    yield from _qwen_mixer(sizes, index, fused_inputs=False)
    yield from blocks.mlp(sizes, sizes("intermediate_size"))


def qwen3_5_moe(sizes: Sizes, index: int) -> Weights:
    yield from _qwen_mixer(sizes, index, fused_inputs=False)
    yield from _qwen_experts(sizes, shared=True)


def deepseek_v3(sizes: Sizes, index: int) -> Weights:
    yield from blocks.latent_attention(sizes)
    yield from _deepseek_feed_forward(sizes, is_dense=index < sizes("first_k_dense_replace"))


def glm4_moe(sizes: Sizes, index: int) -> Weights:
    yield from blocks.attention(sizes)
    yield from _deepseek_feed_forward(sizes, is_dense=index < sizes("first_k_dense_replace"))


def glm_moe_dsa(sizes: Sizes, index: int) -> Weights:
    yield from blocks.latent_attention(sizes)
    since_first = max(0, index + 1 - sizes("index_skip_topk_offset", default=2))
    has_own = since_first % max(1, sizes("index_topk_freq", default=1)) == 0
    with suppress(TypeError, LookupError):
        has_own = sizes.fields["index_topk_pattern"][index] in ("F", "full")
    if sizes.is_type("indexer_types", index, "full", has_own):
        yield from blocks.indexer(sizes)
    yield from _deepseek_feed_forward(sizes, _is_dense(sizes, index, "first_k_dense_replace", 3))


def kimi_linear(sizes: Sizes, index: int) -> Weights:
    yield from (
        blocks.delta_attention(sizes, "forget_gate.") if _is_kda(sizes, index) else blocks.latent_attention(sizes)
    )
    yield from _deepseek_feed_forward(sizes, _is_dense(sizes, index, "first_k_dense_replace", 1))


def kimi_k3(sizes: Sizes, index: int) -> Weights:
    mixer = list(blocks.delta_attention(sizes, "") if _is_kda(sizes, index) else blocks.latent_attention(sizes))
    if not _is_kda(sizes, index) and sizes.fields.get("mla_use_output_gate"):
        mixer.insert(-1, Weight("self_attn.g_proj", mixer[-1].shape[::-1]))
    yield from (each._replace(group="attn" if each.leaf in _K3_ATTENTION else None) for each in mixer)
    is_dense, latent = index < sizes("first_k_dense_replace"), sizes("routed_expert_hidden_size")
    yield from _deepseek_feed_forward(sizes, is_dense, "block_sparse_moe", latent)
    shapes = {"routed_expert_down_proj": (latent, sizes.hidden), "routed_expert_up_proj": (sizes.hidden, latent)}
    yield from blocks.named("block_sparse_moe", None, {} if is_dense else shapes)


def inkling(sizes: Sizes, index: int) -> Weights:
    local = sizes.listed("local_layer_ids")
    slides = sizes.is_type(
        "layer_types", index, "hybrid_sliding", bool((index + 1) % 6) if local is None else index in local
    )
    *inputs, output = blocks.attention(sizes, prefix="swa_" * slides)
    relative = sizes("swa_" * slides + "num_attention_heads") * sizes("d_rel")
    yield from (*inputs, Weight("self_attn.r_proj", (relative, sizes.hidden), "attn"), output)
    if _is_dense(sizes, index, "dense_mlp_idx", 0):
        yield from blocks.mlp(sizes, sizes("dense_intermediate_size", "intermediate_size"))
        return
    # The vendor's configs give the experts' width as intermediate_size.
    width = sizes("intermediate_size" if sizes.fields.get("dense_intermediate_size") else "moe_intermediate_size")
    routed, shared = sizes(*_EXPERT_COUNTS), sizes("n_shared_experts")
    router, *stacks = blocks.experts(sizes, routed, width)
    yield from (router._replace(shape=(routed + shared, sizes.hidden)), *stacks)
    yield from blocks.mlp(sizes, width, "mlp.shared_experts", stacked=(shared,))


def qwen_towers(vision: Sizes) -> Iterator[str]:
    for index in range(vision("depth", default=0)):
        leaves = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
        yield from (f"model.visual.blocks.{index}.{leaf}" for leaf in leaves)
    yield from ("model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2")


def kimi_towers(vision: Sizes) -> Iterator[str]:
    for index in range(vision("num_hidden_layers", "vt_num_hidden_layers", default=0)):
        leaves = ("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.proj", "mlp.fc1", "mlp.fc2")
        yield from (f"model.vision_tower.layers.{index}.{leaf}" for leaf in leaves)
    yield from ("model.mm_projector.in_proj", "model.mm_projector.out_proj")


def inkling_towers(vision: Sizes) -> Iterator[str]:
    return (f"model.vision_tower.encoder_layers.{index}.projection" for index in range(vision("n_layers", default=0)))


def _qwen_mixer(sizes: Sizes, index: int, fused_inputs: bool) -> Weights:
    is_linear = bool((index + 1) % max(1, sizes("full_attention_interval", default=4)))
    if sizes.is_type("layer_types", index, "linear_attention", is_linear):
        return blocks.gated_delta_net(sizes, fused_inputs)
    return blocks.attention(sizes, gated=True)


def _qwen_feed_forward(sizes: Sizes, index: int, shared: bool) -> Weights:
    is_skipped = index in (sizes.listed("mlp_only_layers") or ()) or (index + 1) % max(
        1, sizes("decoder_sparse_step", default=1)
    )
    if is_skipped or not sizes(*_EXPERT_COUNTS):
        return blocks.mlp(sizes, sizes("intermediate_size"))
    return _qwen_experts(sizes, shared)


def _qwen_experts(sizes: Sizes, shared: bool) -> Weights:
    yield from blocks.experts(sizes, sizes(*_EXPERT_COUNTS), sizes("moe_intermediate_size"))
    if shared:
        yield from blocks.mlp(sizes, sizes("shared_expert_intermediate_size"), "mlp.shared_expert")
        yield Weight("mlp.shared_expert_gate", (1, sizes.hidden), kind="aside")


def _deepseek_feed_forward(sizes: Sizes, is_dense: bool, block: str = "mlp", latent: int = 0) -> Weights:
    if is_dense:
        yield from blocks.mlp(sizes, sizes("intermediate_size"))
        return
    width = sizes("moe_intermediate_size")
    yield from blocks.experts(sizes, sizes(*_EXPERT_COUNTS), width, block, latent=latent)
    yield from blocks.mlp(
        sizes, width * sizes("n_shared_experts", "num_shared_experts", default=0), f"{block}.shared_experts"
    )


def _is_dense(sizes: Sizes, index: int, first_layers: str, default: int) -> bool:
    return sizes.is_type("mlp_layer_types", index, "dense", index < sizes(first_layers, default=default))


def _is_kda(sizes: Sizes, index: int) -> bool:
    listed = sizes.section("linear_attn_config").listed("kda_layers")  # counted from 1
    return sizes.is_type(
        "layer_types", index, "linear_attention", index + 1 in listed if listed else not index or index % 4 > 0
    )
