"""The binding of residual_mix.cpp."""

from typing import Any

from torch import Tensor

from graftwork.kernels.cpu.program import call, values
from graftwork.kernels.rowwise import ResidualMixFunction


class CpuResidualMix(ResidualMixFunction):
    """The backward pass is PyTorch's."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *entries: Tensor) -> Tensor:
        rows, width = shape = entries[0].shape
        assert query.shape == (width,) and all(entry.shape == shape for entry in entries)
        query = query.float().contiguous()
        mixed, (inverse_rms, scores) = entries[0].new_empty(shape), query.new_empty(2, len(entries), rows)
        inputs = [field for entry in entries for field in values(entry.contiguous())]
        call("residual_mix", *values(mixed), query, inverse_rms, scores, float(eps), len(entries), *shape, *inputs)
        ctx.save_for_backward(query, inverse_rms, scores, *entries)
        return mixed
