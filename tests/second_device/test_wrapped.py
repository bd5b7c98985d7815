"""Packed and padded models of the transformers backend train, sample and serve on the second device."""

import pytest
from harness import card
from harness.card import workloads
from harness.wrapped import save_wrapped


@pytest.mark.parametrize(("kind", "dtype"), [("cohere2", "bfloat16"), ("vaultgemma", "float32")])
def test_a_wrapped_model_agrees_with_the_cpu(tmp_path, kind, dtype):
    folder = save_wrapped(tmp_path / "model", kind, initializer_range=0.08)
    launched = card.run(workloads.run_all, folder, tmp_path, dtype)
    assert "graph" not in launched and bool(launched) == (dtype == "bfloat16")
