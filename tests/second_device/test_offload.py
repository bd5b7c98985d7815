"""Offloaded weights on the second device: their copies, the order of those, and the waits."""

import math
import os
from unittest.mock import patch

import pytest
import torch
from harness import card
from harness.card import log, stream, workloads
from harness.checks import assert_close, assert_identical
from harness.engines import all_samples
from harness.offloading import TIGHT, engine_with, settings_of
from harness.rows import random_examples, random_prompts

from graftwork import Example, Loss, RunError
from graftwork.checkpoint import weight_source
from graftwork.engine import MixedExample

LAYERS, MICRO_BATCHES = 3, 2
BATCH = random_examples((30, 25))
ANY_WAITS = math.inf, math.inf


def most_waits(layers=LAYERS):
    """A micro-batch waits for its token ids, and in each direction for each layer's routes.

    A step then waits for the adapters' gradients, the timers and the result. A decode step waits for its token ids, the
    routes and the draw.
    """
    return MICRO_BATCHES * (1 + 2 * layers) + 3, 2 * (2 + layers) + 1


def on_card(folder, plan, **settings):
    return engine_with(settings_of(folder, device="cuda", **settings), plan)


def step_and_sample(engine, waits=ANY_WAITS):
    with log.at_most(waits[0], "forward_backward"):
        found = {"loss": torch.tensor(engine.forward_backward(BATCH).loss)}
    found |= engine.gradients()
    engine.optim_step(0.01, clip=0)
    with log.at_most(waits[1], "sampling two tokens"):
        samples = all_samples(engine.sample(random_prompts((5,)), n=1, max_new_tokens=2, seed=0))
    return found | {"samples": torch.tensor(samples[0].sampled_logprobs)}


def compare_with_resident(folder, plan, is_exact, waits, scratch=None, **settings):
    """Returns the names of the parameters on the host, the number of reads from files in the step, and the launches."""
    with patch.object(stream, "tracks_uses", settings.get("dtype") != "bfloat16"):
        with patch.object(weight_source, "cache_folder", lambda: scratch):
            offloaded = on_card(folder, plan, **settings)
        log.launches.clear()
        with patch("os.preadv", wraps=os.preadv) as preadv:
            found = step_and_sample(offloaded, waits)
    launches = set(log.launches)
    with workloads._small_graphs:
        expected = step_and_sample(on_card(folder, None, **settings | {"offload": "none"}))
    if is_exact:  # the samples follow an optimizer step, which the host may round otherwise
        assert_identical(found | {"samples": expected["samples"]}, expected)
    assert_close(found, expected, 0.03 if settings.get("dtype") == "bfloat16" else 1e-4)
    on_host = [name for name, parameter in offloaded.trainable_parameters().items() if parameter.is_cpu]
    return on_host, preadv.call_count, launches


@pytest.fixture
def folder(model):
    return model("qwen3_moe", num_hidden_layers=LAYERS, initializer_range=0.08, moe_intermediate_size=32)


def test_from_disk_a_layer_at_a_time(folder):
    on_host, file_reads, launches = card.run(compare_with_resident, folder, {}, True, most_waits())
    assert not on_host and file_reads and launches == {"upload"}


def test_from_the_host_with_the_experts_adapters_there(folder):
    plan = {"adapters_on_host": True, "device_state_bytes": 0}
    on_host, file_reads, _ = card.run(compare_with_resident, folder, plan, True, most_waits(), offload="host")
    assert on_host and all(".experts." in name for name in on_host) and not file_reads


def test_in_blocks_with_the_hidden_states_on_disk(folder):
    card.run(compare_with_resident, folder, TIGHT | {"adapters_on_host": True}, False, ANY_WAITS)


@pytest.mark.parametrize(
    ("quantize", "plan", "waits"),
    [
        pytest.param("none", {"adapters_on_host": True}, most_waits(2), marks=pytest.mark.slow),
        ("mxfp4", TIGHT, ANY_WAITS),
    ],
)
def test_the_triton_kernels_read_experts_in_their_slots(model, tmp_path, quantize, plan, waits):
    folder = model("qwen3_moe", num_hidden_layers=2, initializer_range=0.08, moe_intermediate_size=32)
    settings = {"dtype": "bfloat16", "quantize": quantize}
    *_, launches = card.run(compare_with_resident, folder, plan, False, waits, tmp_path, **settings)
    assert "_matmul_kernel" in launches and "graph" not in launches


def with_several_adapters(folder, plan, scratch):
    engine = on_card(folder, plan)
    engine.snapshot("old")
    engine.add_adapter("other", rank=2)
    rows = [Example(example.tokens[:-1], targets=example.tokens[1:]) for example in BATCH]
    batch = [
        MixedExample(row, Loss("cross_entropy"), name) for row, name in zip(rows, ("default", "other"), strict=True)
    ]
    for _ in range(2):
        engine.run_mixed_batch(batch, backward=True)
    found = engine.gradients() | {"norm": torch.tensor(engine.optim_step(0.01, clip=1e-3))}
    engine.save(scratch)
    engine.remove_adapter("other")
    engine.load(scratch)
    with log.at_most(MICRO_BATCHES * (1 + LAYERS) + 2, "scoring"):
        found["old"] = torch.cat(engine.score(BATCH, adapter="old"))
    return found | {"new": torch.cat(engine.score(BATCH))}


def test_adapters_on_the_host_can_be_copied_mixed_clipped_and_saved(folder, tmp_path):
    found = card.run(with_several_adapters, folder, {"adapters_on_host": True}, tmp_path / "host")
    assert_close(found, card.run(with_several_adapters, folder, None, tmp_path / "card"), 1e-4)


def without_a_wait(folder, which):
    """Returns what goes wrong if one of the reader's three waits is left out."""

    def wait_event(self, event, wait=stream.Stream.wait_event):
        if (self is stream.current_stream() and self is not stream._COMPUTE) != (which == "the copy stream's"):
            wait(self, event)

    if which == "the staging buffer's":
        fault = patch.object(stream.Stream, "release_sources", lambda *_: None)
    else:
        fault = patch.object(stream.Stream, "wait_event", wait_event)
    with patch.object(stream, "tracks_uses", True), fault:
        try:
            on_card(folder, {"expert_slots": 4}).score(BATCH)
        except RunError as error:
            log.faults.append(str(error))
    faults, log.faults[:] = " ".join(log.faults), []
    return faults


@pytest.mark.parametrize(
    ("which", "fault"),
    [
        ("the copy stream's", "may overwrite memory"),
        ("the staging buffer's", "pinned memory was used again"),
        ("the compute stream's", "not finite"),
    ],
)
def test_the_card_notices_a_missing_wait(folder, which, fault):
    assert fault in card.run(without_a_wait, folder, which)
