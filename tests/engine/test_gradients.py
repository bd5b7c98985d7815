import pytest
import tiny
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from graftwork import Example

KERNELS = ["streamed", "torch_mm", "loop"]


def merged_gradients(folder, live, batch, scale):
    """The oracle: transformers on W + scale * B @ A, differentiated down to copies of the factors."""
    reference = tiny.oracle(folder)
    factors = {name: each.detach().clone().requires_grad_() for name, each in live.trainable_parameters().items()}
    weights = {name: each.detach().clone() for name, each in reference.state_dict().items()}
    for name in (name.removesuffix(".lora_A") for name in factors if name.endswith(".lora_A")):
        update = scale(name) * factors[f"{name}.lora_B"] @ factors[f"{name}.lora_A"]
        block, _, leaf = name.rpartition(".")
        if update.ndim == 3 and leaf in ("gate_proj", "up_proj"):
            halves = [update, torch.zeros_like(update)]
            name, update = f"{block}.gate_up_proj", torch.cat(halves if leaf == "gate_proj" else halves[::-1], dim=1)
        weights[name if update.ndim == 3 else f"{name}.weight"] += update
    loss = tiny.mean_loss(
        lambda tokens: torch.func.functional_call(reference, weights, tokens, tie_weights=False), batch
    )
    return {"loss": loss.detach()} | dict(zip(factors, torch.autograd.grad(loss, list(factors.values())), strict=True))


@pytest.mark.parametrize(
    ("family", "tied"), [*((each, False) for each in tiny.FAMILIES), *((each, True) for each in tiny.TIEABLE)]
)
def test_lora_on_every_projection(model, family, tied):
    folder, batch = model(family, tie_word_embeddings=tied), tiny.examples(prefix=20)
    live = tiny.randomized(tiny.engine(folder, lora={"rank": 3, "alpha": 6, "targets": "*"}))
    tiny.assert_close(tiny.gradients(live, batch), merged_gradients(folder, live, batch, lambda _: 2))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("lora", "scale"),
    [
        ({"rank": 1}, lambda _: 8),
        ({"experts": "separate"}, lambda _: 2),
        ({"targets": "up_proj"}, lambda _: 2),
        ({"moe_rank_scaling": True}, lambda name: 4 if "experts" in name else 2),
        ({"rslora": True}, lambda _: 4),
        (
            {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"attn": 4}},
            lambda name: 4 if "down" in name else 1 if "attn" in name else 2,
        ),
    ],
)
def test_expert_lora_on_every_kernel(model, kernel, lora, scale):
    folder, batch = model("qwen3_moe"), tiny.examples()
    live = tiny.randomized(tiny.engine(folder, lora={"rank": 4, "alpha": 8} | lora, moe={"experts": kernel}))
    tiny.assert_close(tiny.gradients(live, batch), merged_gradients(folder, live, batch, scale))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(
    "tuning",
    [{"lora": {"dropout": 0.3, "targets": "*", "experts": "separate"}}, {"tuning": "full", "moe.aux_loss_coef": 0.5}],
    ids=["dropout", "full"],
)
def test_kernel_packing_and_recomputation_change_no_gradient(model, kernel, recompute, tuning):
    folder, batch = model("qwen3_moe", mlp_only_layers=[0], num_hidden_layers=3), tiny.examples(prefix=20)
    plain = tiny.randomized(tiny.engine(folder, **tuning, moe={"experts": "loop"}, train={"micro_batch_tokens": 1}))
    train = {"micro_batch_tokens": 4096 if recompute == "none" else 90, "recompute": recompute}
    live = tiny.randomized(tiny.engine(folder, **tuning, moe={"experts": kernel}, train=train))
    tiny.assert_close(tiny.gradients(live, batch), tiny.gradients(plain, batch))


@pytest.mark.parametrize("budget", [1, 4096])
def test_accumulation_is_one_large_batch(model, budget):
    tokens = [each.tokens for each in tiny.examples((25, 25, 25, 25))]
    batch = [Example(ids, [at >= 24 - n for at in range(24)]) for ids, n in zip(tokens, (1, 3, 20, 0), strict=True)]
    folder = model("granitemoe")
    live = tiny.randomized(tiny.engine(folder, train={"micro_batch_tokens": budget}))
    expected = merged_gradients(folder, live, batch, lambda _: 2)
    tiny.assert_close(tiny.gradients(live, batch), expected)

    live.optim_step(lr=0)
    first = live.forward_backward(batch[:2], normalizer=24).loss
    accumulated = tiny.gradients(live, batch[2:], normalizer=24)
    tiny.assert_close(accumulated | {"loss": accumulated["loss"] + first}, expected)


@pytest.mark.parametrize("targets", ["q_proj", "*.experts.gate_up_proj", "*.experts.down_proj", "unembed"])
def test_dropout_acts_in_training_alone_and_changes_each_step(model, targets):
    live = tiny.randomized(tiny.engine(model("granitemoe"), lora={"dropout": 0.5, "targets": targets}))
    batch = tiny.examples()
    clean = -torch.cat(live.score(batch, weighted_only=True)).sum().item()
    first, again = (live.forward_backward(batch, normalizer=1).loss for _ in range(2))
    live.optim_step(lr=0)
    second = live.forward_backward(batch, normalizer=1).loss
    assert first == again
    assert min(abs(first - clean), abs(second - clean), abs(first - second)) > 1e-3
    assert -torch.cat(live.score(batch, weighted_only=True)).sum().item() == clean


def test_the_auxiliary_loss_balances_the_whole_batch(model):
    folder, batch = model("qwen3_moe"), [Example(each.tokens) for each in tiny.examples(prefix=20)]
    live = tiny.engine(folder, tuning="full", moe={"aux_loss_coef": 0.7}, train={"micro_batch_tokens": 70})
    reference = tiny.oracle(folder)
    logits = [
        reference(torch.tensor(each.tokens[None, :-1]), output_router_logits=True).router_logits for each in batch
    ]
    layers = [
        load_balancing_loss_func((torch.cat(each),), tiny.EXPERTS, tiny.TOP_K) for each in zip(*logits, strict=True)
    ]
    balance = torch.stack(layers).mean()
    (tiny.mean_loss(reference, batch) + 0.7 * balance).backward()

    assert live.forward_backward(batch).aux_loss == pytest.approx(balance.item(), rel=1e-5)
    expected = {name + ".weight" * (each.ndim == 3): each.grad for name, each in reference.named_parameters()}
    tiny.assert_close({name: each.grad for name, each in live.trainable_parameters().items()}, expected)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_bfloat16_computes_near_fp32_and_trains_fp32_state(model, kernel, tuning):
    # Every expert is chosen, since rounding may flip a choice.
    folder, batch = model("granitemoe", num_experts_per_tok=tiny.EXPERTS), tiny.examples()
    exact, rough = (
        tiny.gradients(tiny.randomized(tiny.engine(folder, tuning=tuning, dtype=dtype, moe={"experts": kernel})), batch)
        for dtype in ("float32", "bfloat16")
    )
    assert all(each.dtype == torch.float32 for each in rough.values())
    assert rough["loss"] != exact["loss"]
    tiny.assert_close(rough, exact, tolerance=0.08)


def test_recomputation_keeps_less_for_the_backward_pass(model):
    def kept_bytes(recompute, budget=600):
        train = {"recompute": recompute, "micro_batch_tokens": budget}
        live, storages = tiny.engine(model("granitemoe"), train=train), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        def loss(logprobs, weights, index):
            totals.append(sum(storage.nbytes() for storage in storages.values()))
            return logprobs.sum()

        totals = []
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            live.forward_backward(tiny.examples((600, 600)), loss)
        return totals[0]

    none, selective, full = map(kept_bytes, ("none", "selective", "full"))
    assert full < 0.3 * none and full < selective < 0.85 * none
    assert [kept_bytes("auto", budget) for budget in (150, 149)] == [none, selective]
