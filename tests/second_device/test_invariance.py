"""`batch_invariant=true` on the second device: in bf16, with the first-use checks, CUDA graphs and budgets of waits."""

from harness import card
from harness.card import log, workloads
from harness.engines import logprob_gap


def train_and_sample(folder):
    from harness.ordered_dot import ordered_dot

    log.launches.clear()
    with ordered_dot():
        on_card, on_cpu = workloads.engines(folder, "bfloat16", batch_invariant=True)
        workloads.train(on_card, on_cpu)
        assert logprob_gap(on_card, workloads.sample(on_card, on_cpu, top_k=50, top_p=0.9)) == 0
    return set(log.launches)


def test_an_moe_samples_what_it_trains_on_the_card(model):
    launched = card.run(train_and_sample, model("qwen3_moe", initializer_range=0.08, num_hidden_layers=1))
    assert {"graph", "_invariant_attention_kernel"} <= launched and "_decode_kernel" not in launched
