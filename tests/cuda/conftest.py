"""With a card, these tests run on it in bf16. Without one, Triton's interpreter runs them, and its bf16 is wrong."""

import flash_stand_in  # noqa: F401
import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["bfloat16"] if torch.cuda.is_available() else ["float32", "float16"])
def like(request):
    return torch.empty(0, dtype=getattr(torch, request.param), device="cuda" if torch.cuda.is_available() else "cpu")
