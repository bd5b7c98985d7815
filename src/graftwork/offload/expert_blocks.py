"""Computes a layer's routed experts a block at a time, for when they do not all fit on the device.

Each block is read once and applied to every micro-batch before the next one replaces it. That needs the experts' inputs
of all micro-batches at once, from the middle of a layer that runs one micro-batch at a time. A `Sweep` gets them by
rehearsal:

1. Every micro-batch but the first runs the layer, whose experts only record their input and return zeros.
2. All micro-batches run it in earnest. When the first reaches the experts, the blocks are computed for all of them.

The backward pass does the same with the gradients. So autograd sees the graph of a resident layer, and sums in its
order. With one micro-batch, as in decoding, nothing is rehearsed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork.layers.moe import ExpertInputs, Experts

# Yields ranges that cover every expert with rows, ascending. Each is on the device until the next is asked for.
LoadBlocks = Callable[[Sequence[ExpertInputs]], Iterable[range]]


class Sweep:
    """One reading of a layer's experts, in one direction, for the micro-batches that call it."""

    def __init__(self, experts: Experts, load_blocks: LoadBlocks) -> None:
        self._experts, self._load_blocks = experts, load_blocks
        self.is_rehearsal = False
        # The last micro-batch's output. To recompute one for the backward pass, the caller first puts its output back.
        self.output: Tensor | None = None
        self._rehearsed: list[tuple[ExpertInputs, Any]] = []  # each with its output's gradient, in a backward pass
        self._results: deque[Any] = deque()

    def __call__(self, inputs: ExpertInputs) -> Tensor:
        # The experts' adapters are no inputs of the function, so this makes autograd call it for their sake.
        is_trained = any(parameter.requires_grad for parameter in self._experts.parameters())
        anchor = torch.empty(0, requires_grad=is_trained or self.is_rehearsal)
        detached = inputs._replace(x=inputs.x.detach(), gates=inputs.gates.detach())
        return _SweepFunction.apply(self, detached, inputs.x, inputs.gates, anchor)

    def forward(self, inputs: ExpertInputs) -> Tensor:
        if self.output is not None:
            output, self.output = self.output, None
            return output.detach()
        if self.is_rehearsal:
            self._rehearsed.append((inputs, None))
            return torch.zeros_like(inputs.x)
        if not self._results:
            self._results.extend(self._outputs([inputs, *(others for others, _ in self._rehearsed)]))
            self._rehearsed = []
        self.output = self._results.popleft()
        return self.output.detach()

    def backward(self, inputs: ExpertInputs, d_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self.is_rehearsal:
            self._rehearsed.append((inputs, d_output))
            return None, None
        if not self._results:
            self._results.extend(self._gradients([(inputs, d_output), *self._rehearsed]))
            self._rehearsed = []
        return self._results.popleft()

    def _outputs(self, batch: Sequence[ExpertInputs]) -> list[Tensor]:
        sums = [torch.zeros_like(inputs.x, dtype=torch.float32) for inputs in batch]
        for block in self._load_blocks(batch):
            for inputs, total in zip(batch, sums, strict=True):
                self._add_output(inputs, inputs.routes.rows_of(block), total)
        return [total.to(inputs.x.dtype) for inputs, total in zip(batch, sums, strict=True)]

    @torch.enable_grad()
    def _gradients(self, batch: Sequence[tuple[ExpertInputs, Tensor]]) -> list[tuple[Tensor, Tensor | None]]:
        """Adds to the adapters' gradients, and returns those of each micro-batch's x and gates."""
        all_inputs = [inputs._replace(gates=inputs.gates.detach().requires_grad_()) for inputs, _ in batch]
        sums = [torch.zeros_like(inputs.x, dtype=torch.float32) for inputs in all_inputs]
        for block in self._load_blocks(all_inputs):
            for inputs, (_, d_output), total in zip(all_inputs, batch, sums, strict=True):
                self._add_gradients(inputs, inputs.routes.rows_of(block), d_output, total)
        return [(total.to(inputs.x.dtype), inputs.gates.grad) for inputs, total in zip(all_inputs, sums, strict=True)]

    def _add_output(self, inputs: ExpertInputs, rows: slice, total: Tensor) -> None:
        if self._experts.runs_one_at_a_time(inputs.lora):  # this kernel adds in the order of a resident layer
            self._experts.transform(_only(inputs, rows), output_sum=total)
        else:
            output = self._experts.transform(self._as_tokens(inputs, rows))
            _add_rows(total, inputs.routes.tokens[rows], output)

    def _add_gradients(self, inputs: ExpertInputs, rows: slice, d_output: Tensor, total: Tensor) -> None:
        if self._experts.runs_one_at_a_time(inputs.lora):
            self._experts.transform(_only(inputs, rows), d_input_sum=total).backward(d_output)
        else:
            own, tokens = self._as_tokens(inputs, rows), inputs.routes.tokens[rows]
            own.x.requires_grad_()
            self._experts.transform(own).backward(d_output.index_select(0, tokens))
            assert own.x.grad is not None
            _add_rows(total, tokens, own.x.grad)

    def _as_tokens(self, inputs: ExpertInputs, rows: slice) -> ExpertInputs:
        """The grouped kernels want all of a token's rows, so each of these becomes a token with a top-k of 1."""
        x, gates, routes, lora = inputs
        own_gates = gates.flatten().index_select(0, routes.order[rows])[:, None]
        own_routes = self._experts.sort(routes.experts[rows, None], self._experts.num_local)
        return ExpertInputs(x.index_select(0, routes.tokens[rows]), own_gates, own_routes, lora.select(rows))


def _only(inputs: ExpertInputs, rows: slice) -> ExpertInputs:
    return inputs._replace(routes=inputs.routes.only(rows), lora=inputs.lora.select(rows))


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """On a GPU, `index_add_` adds a token's rows in any order, and on a CPU `index_put_` does."""
    if total.is_cpu:
        total.index_add_(0, tokens, rows.float())
    else:
        total.index_put_((tokens,), rows.float(), accumulate=True)


class _SweepFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: Sweep, inputs: ExpertInputs, x: Tensor, gates: Tensor, anchor: Tensor) -> Tensor:
        ctx.sweep, ctx.inputs = sweep, inputs
        return sweep.forward(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.sweep.backward(ctx.inputs, d_output), None
