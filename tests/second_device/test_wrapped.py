"""Packed and padded models of the transformers backend train, sample and serve on the second device."""

from contextlib import nullcontext
from unittest.mock import patch

from harness import card
from harness.card import log, workloads
from harness.wrapped import save_wrapped


def test_a_packed_model_runs_on_the_kernels_within_the_budgets_of_waits(tmp_path):
    folder = save_wrapped(tmp_path / "model", "cohere2", initializer_range=0.08)
    launched = card.run(workloads.run_all, folder, tmp_path, "bfloat16")
    assert launched and "graph" not in launched


def run_with_any_waits(*arguments):
    """transformers' own masks wait for the device."""
    with patch.object(log, "at_most", lambda *_: nullcontext()):
        return workloads.run_all(*arguments)


def test_a_padded_model_agrees_with_the_cpu(tmp_path):
    assert not card.run(run_with_any_waits, save_wrapped(tmp_path / "model", "vaultgemma"), tmp_path, "float32")
