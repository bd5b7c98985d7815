"""Losses, mixed batches, the optimizer and the choice of dtype on the second device."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from harness import card
from harness.card import log, workloads
from harness.checks import assert_close
from harness.engines import make_engine
from harness.rows import random_examples
from harness.sizes import EXPERTS

from graftwork import Example, Loss, UserError
from graftwork.engine import LOSSES, MixedExample, batch_runner, optimizer
from graftwork.kernels.cuda.self_check import CheckedKernels


def with_inputs(example, names, sign=1, explicit_targets=False):
    rng = np.random.default_rng(len(example.tokens))
    inputs = {name: rng.normal(0 if name == "advantages" else -6, 0.5, example.weights.shape) for name in names}
    tokens, targets = (example.tokens[:-1], example.tokens[1:]) if explicit_targets else (example.tokens, None)
    return Example(tokens, sign * example.weights, targets=targets, loss_inputs=inputs)


def train_with_each_loss(folder):
    on_card, on_cpu = workloads.engines(folder, "float32", **{"train.micro_batch_tokens": 400})
    examples = [*random_examples((7, 20, 3)), Example(np.arange(300) % 200)]  # the long one gets a block of its own
    for name, spec in LOSSES.items():
        has_kl = name in ("grpo", "cispo")
        names = [*spec.required_inputs, *["reference_logprobs"] * has_kl]
        batch = [with_inputs(example, names) for example in examples]
        if spec.takes_pairs:
            batch = [(batch[index], with_inputs(examples[index + 1], names, -1)) for index in (0, 2)]
        elif spec.takes_labels:
            batch[1] = with_inputs(examples[1], names, -1)
        options = {"kl_coef": 0.1} if has_kl else {"kl_baseline": 2, "sft_coef": 0.5} if spec.takes_labels else {}
        with log.at_most(1, name):
            found = on_card.forward_backward(batch, loss := Loss(name, **options))
        expected = on_cpu.forward_backward(batch, loss)
        assert found.loss == pytest.approx(expected.loss, rel=1e-3), name
        torch.testing.assert_close(found.notes, expected.notes, atol=1e-3, rtol=1e-3)
        workloads.assert_same_gradient(on_card, on_cpu)
        on_card.zero_grad()
        on_cpu.zero_grad()
    with log.at_most(1, "score"):
        on_card.score(examples + random_examples((200,)))


def test_every_loss_gives_in_blocks_what_it_gives_one_example_at_a_time(model):
    card.run(train_with_each_loss, model("llama"))


def train_a_mixed_batch(folder):
    engines, (first, second, third) = workloads.engines(folder, "bfloat16"), random_examples((5, 6, 3))
    overflows = {"logprobs": [-1e30] * 2, "advantages": [1.0] * 2}
    ratio = Loss("importance_sampling")
    batch = [
        MixedExample(with_inputs(first, (), explicit_targets=True), Loss("cross_entropy"), "default"),
        MixedExample(with_inputs(second, ("logprobs", "advantages"), explicit_targets=True), ratio, "other"),
        MixedExample(Example([1, 2], targets=[2, 3], loss_inputs=overflows), ratio, "broken"),
        MixedExample(with_inputs(third, ("logprobs", "advantages"), explicit_targets=True), Loss("ppo"), "other"),
    ]
    results = []
    for engine in engines:
        engine.add_adapter("other", rank=2)
        engine.add_adapter("broken")
        # With small blocks, the adapters share a micro-batch and have fillers between them.
        with log.at_most(1, "a mixed batch"), patch.object(batch_runner, "BLOCK", 4):
            results.append(engine.run_mixed_batch(batch, backward=True))
    assert [result.is_finite for result in results[0]] == [True, True, False, True]
    torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
    for adapter in ("default", "other"):
        workloads.assert_same_gradient(*engines, adapter)


def test_a_mixed_batch_waits_once_and_keeps_an_overflow_to_its_adapter(model):
    # Every expert is chosen, so that rounding to bf16 cannot change the routing.
    card.run(train_a_mixed_batch, model("qwen3_moe", initializer_range=0.08, num_experts_per_tok=EXPERTS))


def step_adamw(folder, is_faulty):
    """Returns the warnings."""
    fused = torch._fused_adamw_

    def on_this_card(parameters, *args, lr, **options):
        fused(parameters, *args, lr=2 * lr if is_faulty and not parameters[0].is_cpu else lr, **options)

    engines = workloads.engines(folder, "float32")
    with patch.object(torch, "_fused_adamw_", on_this_card), patch.object(optimizer, "_SELF_CHECK", CheckedKernels()):
        for engine in engines:
            with log.at_most(2, "an optimizer step"):
                engine.forward_backward(random_examples((9,)))
                assert engine.optim_step(0.1, clip=0.01, eps=1e-3) > 0.01
    assert_close(*map(workloads.weights, engines))
    warnings, log.faults[:] = log.faults[:], []
    return warnings


@pytest.mark.parametrize("is_faulty", [False, True])
def test_adamw_clips_and_steps_as_on_the_cpu_even_if_the_fused_kernel_is_wrong(model, is_faulty):
    warnings = card.run(step_adamw, model("llama"), is_faulty)
    assert ["fused adamw kernel differs" in warning for warning in warnings] == [True] * is_faulty


def start_on_an_old_card(folder, **settings):
    from harness.card.device import properties

    with patch.object(properties, "major", 7):
        engine = make_engine(folder, **settings)
        assert engine.forward_backward(random_examples((9,))).loss > 0
    warnings = [fault for fault in log.faults if "has no bfloat16" in fault]
    log.faults[:] = [fault for fault in log.faults if fault not in warnings]
    return engine.config.runtime.dtype_name, engine.config.runtime.compiled, len(warnings)


def test_a_card_without_bfloat16_gets_float32_or_a_clear_word(model):
    folder = model("qwen3_moe")
    assert card.run(start_on_an_old_card, folder, dtype="auto") == ("float32", False, 1)
    assert card.run(start_on_an_old_card, folder, dtype="float32") == ("float32", False, 0)
    assert card.run(start_on_an_old_card, folder, dtype="bfloat16") == ("bfloat16", False, 1)
    with pytest.raises(UserError, match="needs a GPU with bfloat16"):
        card.run(start_on_an_old_card, folder, dtype="bfloat16", kernels="compiled")
