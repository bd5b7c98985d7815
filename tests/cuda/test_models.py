"""Whole models on the CUDA kernels, and decoding with CUDA graphs."""

import pytest
import torch
from harness.checks import assert_close
from harness.engines import all_samples, decoder_of, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.internals import kept_schedulers
from harness.rows import random_examples, random_prompts
from harness.sizes import EXPERTS, TOP_K

from graftwork.batch.forward_batch import LoraContext
from graftwork.config.settings import Settings
from graftwork.kernels.cuda.backend import CudaKernels
from graftwork.kernels.cuda.graphs import CudaGraphRecorder
from graftwork.kernels.grouped_gemm import SortedRoutes
from graftwork.kernels.runtime import Runtime
from graftwork.models import base, decoder
from graftwork.models.source import ModelSource

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")
WIDE = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.05}
MODELS = {
    "mistral": WIDE | {"sliding_window": 9},
    # On a GPU every expert is chosen, so that bf16 rounding cannot change the routing.
    "qwen3_moe": WIDE | {"moe_intermediate_size": 24, "num_experts_per_tok": EXPERTS if ON_GPU else TOP_K},
}
# In bf16, PyTorch's own operations are up to 0.06 from fp32 on these gradients.
GAP, TOLERANCE = (0.1, 0.15) if ON_GPU else (1e-4, 1e-4)


def engine(model, family, dtype="bfloat16" if ON_GPU else "float32", **settings):
    grouped = {"moe": {"experts": "torch_mm"}} if "moe" in family else {}
    return randomized(make_engine(model(family, **MODELS[family]), dtype=dtype, **grouped | settings))


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("qwen3_moe", {"lora": {"rank": 2, "experts": "separate", "dropout": 0.1}, "train": {"recompute": "full"}}),
        pytest.param(
            "qwen3_moe", {"lora": {"rank": 5, "experts": "shared_outer"}, "quantize": "nf4"}, marks=pytest.mark.slow
        ),
        pytest.param("qwen3_moe", {"tuning": "full"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_model_trains_and_samples_as_on_the_cpu(model, monkeypatch, family, settings):
    reference, batch = (
        engine(model, family, "float32", device="cpu", kernels="torch", **settings),
        random_examples(prefix=20),
    )
    monkeypatch.setattr(base, "get_kernels", lambda _: CudaKernels(self_check=False))
    fast = engine(model, family, **settings)
    assert_close(on_host(loss_and_gradients(fast, batch)), loss_and_gradients(reference, batch), TOLERANCE)
    assert (
        logprob_gap(reference, all_samples(fast.sample(random_prompts((37, 5), prefix=20), n=2, max_new_tokens=4)))
        < GAP
    )


def test_an_moe_block_reads_no_value_on_the_host(model):
    """On the meta device, reading a tensor's value is an error."""
    spec = ModelSource.open(Settings(model=str(model("qwen3_moe")))).family.decoder_spec()
    block = decoder.Decoder(spec, Runtime(torch.device("cpu"), torch.bfloat16, "torch_mm")).model.layers["0"].mlp
    x = torch.empty(40, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)
    output, routing = block(x, LoraContext(), torch.empty(40, TOP_K, device="meta", dtype=torch.long), False)
    output.sum().backward()
    routes = SortedRoutes.sort(routing.topk_ids, EXPERTS)
    assert x.grad.shape == x.shape and routes.tiles.is_meta and routes.inverse_order.is_meta


@needs_gpu
def test_an_moe_block_never_synchronizes_with_the_gpu(model, caplog):
    block = decoder_of(engine(model, "qwen3_moe", kernels="compiled", lora={"rank": 2})).model.layers["0"].mlp
    x = torch.randn(200, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    try:
        for mode in ("default", "error"):  # the first pass runs the self-check, which does synchronize
            torch.cuda.set_sync_debug_mode(mode)
            block(x, LoraContext("default"), None, False)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any() and not caplog.messages


@needs_gpu
@pytest.mark.parametrize("family", MODELS)
def test_cuda_graphs_decode_what_the_trainer_scores(model, caplog, family):
    graphed = engine(model, family)
    first = graphed.sample(random_prompts((3, 250, 30)), n=4, max_new_tokens=20, seed=0, keep_cache=True)
    (scheduler,) = kept_schedulers(graphed)
    assert 2 <= len(scheduler.runner.graphs.graphs) <= 4  # the longest sequence grows past 256 tokens
    later = graphed.sample(random_prompts((250, 240, 230), seed=1), n=4, max_new_tokens=20, seed=0)  # the cache grows
    assert logprob_gap(graphed, all_samples(first + later)) < GAP
    assert not caplog.messages


@needs_gpu
def test_an_invalidated_capture_leaves_the_current_stream_as_it_was():
    stream = torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        CudaGraphRecorder().capture(lambda: [torch.cuda.synchronize()])
    assert torch.cuda.current_stream() == stream and torch.cuda.get_sync_debug_mode() == 0
