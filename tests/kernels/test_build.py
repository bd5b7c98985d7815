"""Building and loading the C++ library, and what happens where that is not possible."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness.engines import make_engine
from harness.rows import random_examples, write_rows
from harness.runs import as_arguments

from graftwork.kernels.cpu.library import library


def test_the_loaded_build_has_the_instruction_set_that_was_asked_for():
    """`make test-avx2` relies on this test to prove that it runs the AVX2 code of both PyTorch and graftwork."""
    capability = torch.backends.cpu.get_cpu_capability()
    assert capability == os.environ.get("ATEN_CPU_CAPABILITY", capability).upper()
    assert library().vector_lanes() == {"AVX512": 16, "AVX2": 8}.get(capability, 4)


def test_either_dtype_runs_compiled_and_auto_needs_bfloat16_arithmetic_to_pick_it(model):
    runtimes = {
        dtype: make_engine(model("llama"), dtype=dtype, device="cpu").config.runtime for dtype in ("auto", "bfloat16")
    }
    assert all(runtime.compiled for runtime in runtimes.values()) and runtimes["bfloat16"].dtype == torch.bfloat16
    if not torch.cpu._is_avx512_bf16_supported() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        assert runtimes["auto"].dtype == torch.float32


@pytest.mark.parametrize(
    ("compiler", "kernels", "exit_code", "words"),
    [
        ("no-such-compiler", "auto", 0, "no C++ compiler"),
        ("false", "compiled", 2, "false failed"),
        ("c++ '", "compiled", 2, "CXX cannot be read"),
    ],
)
def test_training_without_a_compiler_falls_back_or_names_the_cause(
    model, tmp_path, compiler, kernels, exit_code, words
):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    settings = {"model": model("llama"), "data.train": rows, "output": tmp_path / "out", "kernels": kernels}
    done = subprocess.run(
        [sys.executable, "-m", "graftwork", "train", "dtype=float32", "device=cpu", *as_arguments(settings)],
        env=os.environ | {"CXX": compiler, "XDG_CACHE_HOME": str(rows), "COLUMNS": "500"},  # `rows` is not a folder
        capture_output=True,
        text=True,
    )
    assert done.returncode == exit_code and words in done.stderr
    assert (tmp_path / "out/adapter").exists() == (exit_code == 0)


@pytest.mark.slow
def test_a_truncated_library_is_rebuilt(tmp_path):
    built = Path(library()._name)
    truncated = tmp_path / "graftwork" / built.name
    truncated.parent.mkdir()
    truncated.write_bytes(built.read_bytes()[:20_000])
    load = "from graftwork.kernels.cpu.library import library; library()"
    subprocess.run([sys.executable, "-c", load], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert truncated.stat().st_size == built.stat().st_size
