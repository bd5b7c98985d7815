"""What a user does with a model, on the card and within the budgets of waits, compared with fp32 on the CPU."""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from unittest.mock import patch

import httpx
import numpy as np
import torch

from graftwork import Example, load_settings
from graftwork.batch.example import Replay
from graftwork.sampling import graphs
from harness.card import log
from harness.checks import assert_identical
from harness.engines import all_samples, logprob_gap, make_engine, randomized
from harness.rows import random_examples, random_prompts
from harness.sizes import EXPERTS

# The largest error of a log-probability, and that of the whole gradient relative to its norm.
LOGPROB_TOLERANCE = {"float32": 2e-4, "bfloat16": 0.1}
GRADIENT_TOLERANCE = {"float32": 2e-4, "bfloat16": 0.06}
_NEW_TOKENS = 4
# Triton's interpreter takes as long for a row that pads a graph as for a real one.
_small_graphs = patch.object(graphs, "_MIN_GPU_BATCH_SIZE", 1)


def engines(folder, dtype, **settings):
    """An engine on the card, and one on the CPU with the same adapter."""
    settings = {"train.micro_batch_tokens": 46, **({} if "tuning" in settings else {"lora.rank": 4}), **settings}
    on_card = make_engine(folder, dtype=dtype, device="cuda", **settings)
    assert on_card.config.runtime.device.type == "card" and on_card.config.runtime.compiled == (dtype == "bfloat16")
    on_cpu = make_engine(folder, device="cpu", kernels="torch", **settings | {"batch_invariant": False})
    return randomized(on_card), randomized(on_cpu)


def run_all(folder, scratch, dtype, gradient_tolerance=None, **settings):
    """Returns the Triton kernels and graphs that were launched."""
    log.launches.clear()
    on_card, on_cpu = engines(folder, dtype, **settings)
    train(on_card, on_cpu, gradient_tolerance)
    save(on_card, on_cpu, scratch)
    sample(on_card, on_cpu)
    if settings.get("tuning") != "full":
        serve(folder, scratch, on_cpu, dtype=dtype, quantize=on_cpu.settings.quantize)
    return set(log.launches)


def train(on_card, on_cpu, tolerance=None):
    """One optimizer step over several micro-batches, one of which has a shared prefix."""
    batch = random_examples((7, 3), prefix=17) + random_examples((12,), seed=1)
    dtype = on_card.config.runtime.dtype_name
    if dtype == "bfloat16":
        batch = _with_routes(on_cpu, batch)
    with log.at_most(1, "forward_backward"):
        result = on_card.forward_backward(batch)
    expected = on_cpu.forward_backward(batch)
    assert abs(result.loss - expected.loss) < LOGPROB_TOLERANCE[dtype], (result.loss, expected.loss)
    norm = assert_same_gradient(on_card, on_cpu, tolerance=tolerance)
    with log.at_most(1, "optim_step"):
        assert abs(on_card.optim_step(1e-3) / norm - 1) < (tolerance or GRADIENT_TOLERANCE[dtype])
    on_cpu.zero_grad()


def assert_same_gradient(on_card, on_cpu, adapter="default", tolerance=None):
    """Returns its norm on the CPU."""
    found, expected = (torch.cat([g.flatten() for g in e.gradients(adapter).values()]) for e in (on_card, on_cpu))
    error = float((found - expected).norm() / expected.norm())
    tolerance = tolerance or GRADIENT_TOLERANCE[on_card.config.runtime.dtype_name]
    assert error < tolerance, f"The gradient is off by {error:.2g}."
    return float(expected.norm())


def save(on_card, on_cpu, scratch):
    """Leaves the CPU's engine with the card's weights, and an export in `scratch / "adapter"`."""
    on_card.save(scratch / "state")
    on_card.export(scratch / "adapter")
    saved = weights(on_card)
    for engine in (on_cpu, on_card):
        engine.load(scratch / "state")
        assert_identical(weights(engine), saved)


@_small_graphs
def sample(on_card, on_cpu, **sampling):
    prompts = random_prompts((9, 3))
    with log.at_most(_NEW_TOKENS, f"sampling {_NEW_TOKENS} tokens"):
        samples = all_samples(on_card.sample(prompts, n=1, max_new_tokens=_NEW_TOKENS, seed=0, **sampling))
    assert max(len(sample.completion_ids) for sample in samples) == _NEW_TOKENS
    gap = logprob_gap(on_cpu, samples)
    assert gap < LOGPROB_TOLERANCE[on_card.config.runtime.dtype_name], f"The log-probabilities are off by {gap:.2g}."
    return samples


@_small_graphs
def serve(folder, scratch, on_cpu, **settings):
    """Starts the server on loopback in this process, and has it complete a prompt with the exported adapter."""
    from graftwork.server.main import run_server

    prompt, printed = random_prompts((6,))[0], io.StringIO()

    def ask():
        while not printed.getvalue().endswith("\n"):
            time.sleep(0.01)
        if not (url := printed.getvalue().strip()):  # it did not start
            return None
        body = {"model": "adapter", "prompt": prompt, "max_tokens": 2, "echo": True, "logprobs": 0, "seed": 0}
        try:
            return httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    settings |= {"adapter": scratch / "adapter", "output": scratch / "server", "serve.port": 0}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with ThreadPoolExecutor(1) as client, redirect_stdout(printed):
        answer = client.submit(ask)
        try:
            run_server(load_settings(model=folder, device="cuda", **settings))
        finally:
            print()
            for number, handler in handlers.items():
                signal.signal(number, handler)
    assert answer.result().is_success, answer.result().text
    found = torch.tensor(answer.result().json()["choices"][0]["logprobs"]["token_logprobs"][1:])
    (expected,) = on_cpu.score([Example(prompt)])
    assert len(found) > len(expected)
    torch.testing.assert_close(found[: len(expected)], expected, atol=LOGPROB_TOLERANCE[settings["dtype"]], rtol=0)


def _with_routes(engine, batch):
    """Fixes each token's experts, since rounding to bf16 would change a few of the router's choices."""
    ((sample,),) = engine.sample([[1]], n=1, max_new_tokens=1, seed=0)
    if sample.replay.routes is None:
        return batch
    _, layers, top_k = sample.replay.routes.shape
    routes = (np.indices((len(example.weights), layers, top_k)).sum(0) % max(EXPERTS, top_k) for example in batch)
    replays = (Replay(routes=choices.astype(np.int16)) for choices in routes)
    return [Example(example.tokens, example.weights, replay) for example, replay in zip(batch, replays, strict=True)]


def weights(engine):
    return {name: tensor.detach().cpu() for name, tensor in engine.trainable_parameters().items()}
