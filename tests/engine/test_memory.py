"""What a pass on the meta device counts, against a real pass on the CPU."""

from itertools import accumulate, cycle

import pytest
import torch
from harness.sizes import CORE_FAMILIES, DISTINCT_FAMILIES, FRONTIER_FAMILIES
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import register_module_forward_hook

from graftwork import Engine, Example, load_settings
from graftwork.engine.memory import MetaModel
from graftwork.engine.model_config import ModelConfig
from graftwork.layers.indexed_attention import GroupIndexer
from graftwork.layers.latent_attention import Indexer

TOKENS = 100
ROW = Example(range(TOKENS + 1))
LOSS_BYTES = 8 * TOKENS  # the most that the loss saves, which the count leaves out
VARIANTS = [
    {"lora.targets": "*", "dtype": "bfloat16"},
    {"lora.targets": "mlp", "lora.dropout": 0.1},
    {"tuning": "full"},
    {"tuning": "full", "dtype": "bfloat16"},
    {"train.recompute": "selective"},
    {"train.recompute": "full"},
    {"kernels": "torch", "quantize": "nf4"},
]
FAMILIES = [*CORE_FAMILIES, "kimi_k3", *(family for family in FRONTIER_FAMILIES if family in DISTINCT_FAMILIES)]
CASES = [
    *((family, {}) for family in FAMILIES),
    *zip(FAMILIES, cycle(VARIANTS)),
    *(("kimi_k3", variant | {"moe.experts": "torch_mm"}) for variant in VARIANTS[::2]),
    ("qwen3_moe", {"moe.experts": "loop"}),
]


def saved_bytes(function):
    """The bytes of the distinct storages that autograd saves and that indexers select, without the weights."""
    storages = set()

    def save(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages.add(tensor.untyped_storage())
        return tensor

    def keep_selection(module, _, selected):
        if isinstance(module, Indexer | GroupIndexer) and selected is not None:
            save(selected)

    with saved_tensors_hooks(save, lambda tensor: tensor), register_module_forward_hook(keep_selection):
        function()
    return sum(storage.nbytes() for storage in storages)


def measured(settings):
    mode = settings.train.recompute
    return MetaModel(ModelConfig(settings)).measure(TOKENS, TOKENS, "none" if mode == "auto" else mode)


def assert_saved_bytes_agree(settings):
    engine = Engine(settings)
    real = saved_bytes(lambda: engine.forward_backward([ROW]))
    assert 0 <= real - sum(cost.saved for cost in measured(settings)) <= LOSS_BYTES


@pytest.mark.parametrize(("family", "variant"), CASES, ids=str)
def test_saved_bytes_are_those_of_a_real_pass(model, family, variant):
    assert_saved_bytes_agree(load_settings(model=model(family), **{"dtype": "float32"} | variant))


@pytest.mark.parametrize("variant", [{}, {"lora.targets": "model.layers.4.*"}, {"kernels": "torch"}], ids=str)
def test_a_few_layers_stand_for_a_deep_model(model, variant):
    """With PyTorch's kernels, the layers share one mask for their sliding window."""
    folder = model("mistral", num_hidden_layers=12, sliding_window=20)
    settings = load_settings(model=folder, dtype="float32", **variant)
    assert len(MetaModel(ModelConfig(settings)).layers) <= 6
    assert_saved_bytes_agree(settings)


def test_a_rank_keeps_only_its_own_tokens_selected_keys_under_full_recomputation(model):
    settings = load_settings(model=model("deepseek_v32"), dtype="float32", parallel={"cp": 2})
    config = ModelConfig(settings)
    spec, second_layer = config.decoder.spec, MetaModel(config).measure(TOKENS, 2 * TOKENS, "full")[2]
    assert second_layer.saved == 4 * TOKENS * (spec.hidden_size + spec.layers[1].mixer.indexer.top_k)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", {"train.recompute": "full"}),
        ("qwen3_moe", {"tuning": "full"}),
        ("kimi_linear", {"train.recompute": "selective"}),
    ],
    ids=str,
)
def test_the_peak_is_within_a_tenth_of_what_the_allocator_hands_out(model, family, variant):
    settings = load_settings(model=model(family), dtype="float32", **variant)
    engine = Engine(settings)
    engine.forward_backward([ROW])  # allocates the gradients
    with torch.profiler.profile(profile_memory=True) as profile:
        engine.forward_backward([ROW])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    real = max(accumulate(event.nbytes() for event in events))
    costs = measured(settings)
    saved = accumulate(cost.saved for cost in costs)
    assert max(so_far + cost.transient for so_far, cost in zip(saved, costs, strict=True)) == pytest.approx(
        real, rel=0.1
    )
