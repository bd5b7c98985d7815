"""The weights of each kind of block, under their names within a layer."""

from collections.abc import Iterator, Mapping

from graftwork.nn.experts import GATE, UP
from graftwork.targets.sizes import Sizes
from graftwork.targets.weight import Group, Shape, Weight

Weights = Iterator[Weight]


def named(block: str, group: Group | None, shapes: Mapping[str, Shape]) -> Weights:
    return (Weight(f"{block}.{leaf}", shape, group) for leaf, shape in shapes.items())


def attention(sizes: Sizes, gated: bool = False, prefix: str = "") -> Weights:
    """A gated `q_proj` also holds the output gate. `prefix` picks another set of the config's head sizes."""
    hidden, heads = sizes.hidden, sizes(f"{prefix}num_attention_heads")
    width = sizes(f"{prefix}head_dim", default=hidden // max(heads, 1))
    keys = sizes(f"{prefix}num_key_value_heads", default=heads) * width
    shapes = {"q_proj": (heads * width * (1 + gated), hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    return named("self_attn", "attn", shapes | {"o_proj": (hidden, heads * width)})


def latent_attention(sizes: Sizes) -> Weights:
    hidden, heads, rank = sizes.hidden, sizes("num_attention_heads"), sizes("kv_lora_rank")
    plain, rotary, value = sizes("qk_nope_head_dim"), sizes("qk_rope_head_dim"), sizes("v_head_dim")
    shapes = {"q_proj": (heads * (plain + rotary), hidden)}
    if query_rank := sizes("q_lora_rank", default=0):
        shapes = {"q_a_proj": (query_rank, hidden), "q_b_proj": (heads * (plain + rotary), query_rank)}
    shapes |= {"kv_a_proj_with_mqa": (rank + rotary, hidden), "kv_b_proj": (heads * (plain + value), rank)}
    return named("self_attn", "attn", shapes | {"o_proj": (hidden, heads * value)})


def indexer(sizes: Sizes) -> Weights:
    heads, width = sizes("index_n_heads"), sizes("index_head_dim")
    shapes = {
        "wq_b": (heads * width, sizes("q_lora_rank")),
        "wk": (width, sizes.hidden),
        "weights_proj": (heads, sizes.hidden),
    }
    return (each._replace(kind="aside") for each in named("self_attn.indexer", None, shapes))


def gated_delta_net(sizes: Sizes, fused_inputs: bool) -> Weights:
    heads = sizes("linear_num_value_heads")
    keys, values = sizes("linear_num_key_heads") * sizes("linear_key_head_dim"), heads * sizes("linear_value_head_dim")
    heights = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    if fused_inputs:
        heights = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    shapes = {f"in_proj_{name}": (height, sizes.hidden) for name, height in heights.items()}
    return named("linear_attn", "attn", shapes | {"out_proj": (sizes.hidden, values)})


def delta_attention(sizes: Sizes, forget_gate: str) -> Weights:
    """Kimi's KDA. `forget_gate` is the path of that gate's two factors within the block."""
    hidden, own = sizes.hidden, sizes.section("linear_attn_config")
    heads, width = (own(name, default=0) or sizes(f"linear_{name}") for name in ("num_heads", "head_dim"))
    wide, into_head, from_head = (heads * width, hidden), (width, hidden), (heads * width, width)
    gate = {"g_proj": wide} if own.fields.get("use_full_rank_gate") else {"g_a_proj": into_head, "g_b_proj": from_head}
    shapes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), wide)
    shapes |= {f"{forget_gate}f_a_proj": into_head, f"{forget_gate}f_b_proj": from_head, "b_proj": (heads, hidden)}
    return named("self_attn", "attn", shapes | gate | {"o_proj": (hidden, heads * width)})


def mlp(sizes: Sizes, width: int, block: str = "mlp", stacked: Shape = ()) -> Weights:
    up, down = (*stacked, width, sizes.hidden), (*stacked, sizes.hidden, width)
    return named(block, "mlp", {GATE: up, UP: up, "down_proj": down} if width else {})


def experts(sizes: Sizes, count: int, width: int, block: str = "mlp", router: str = "gate", latent: int = 0) -> Weights:
    """Experts work on the hidden state, or in a `latent` space of their own."""
    inputs = latent or sizes.hidden
    yield Weight(f"{block}.{router}", (count, sizes.hidden), kind="router")
    yield Weight(f"{block}.experts.gate_up_proj", (count, 2 * width, inputs), "mlp", parts=(GATE, UP))
    yield Weight(f"{block}.experts.down_proj", (count, inputs, width), "mlp")
