"""Pipeline parallelism: runs micro-batches through the stages.

Every stage packs the same micro-batches, so only activations and their gradients are sent: the hidden states, joined
with any attention residuals. PyTorch's own 1F1B is not used, since it takes one fixed shape and allocates a buffer for
every micro-batch of the batch at once. For long rows those buffers outgrow the activations.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from graftwork.models.protocol import CausalLM


class StageOutput(NamedTuple):
    hidden: Tensor  # [tokens, width]
    loss: Tensor  # a scalar: this stage's auxiliary loss, and on the last stage the examples' loss too


# (index of the micro-batch, hidden states from the previous stage) -> output of this stage
StageStep = Callable[[int, Tensor | None], StageOutput]


def run_forward(model: CausalLM, lengths: Sequence[int], step: Callable[[int, Tensor | None], Tensor]) -> None:
    """Inference needs no schedule: a stage sends on each micro-batch's hidden states as soon as it has them."""
    mesh, stages = model.mesh, model.mesh.pp
    for index, length in enumerate(lengths):
        hidden = None
        if not mesh.is_first_stage:
            hidden = _boundary(model, length, model.stage.start)
            dist.recv(hidden, group=stages.process_group, group_src=stages.rank - 1)
        hidden = step(index, hidden)
        if not mesh.is_last_stage:
            dist.send(hidden.contiguous(), group=stages.process_group, group_dst=stages.rank + 1)


def run_forward_and_backward(model: CausalLM, lengths: Sequence[int], step: StageStep) -> None:
    """Runs the 1F1B schedule: a stage is as many forward passes ahead of its backward passes as stages follow it.

    `lengths` are the rows of each micro-batch's hidden states.
    """
    mesh, stages = model.mesh, model.mesh.pp
    if stages.size == 1:
        for index in range(len(lengths)):
            step(index, None).loss.backward()
        return

    def exchange(neighbour: int, index: int, sent: Tensor | None = None) -> Tensor | None:
        """Sends any tensor to a neighbouring stage, and gets from it that of micro-batch `index`, if there is one.

        In the steady state both stages send and receive at once, which would deadlock as two blocking calls.
        """
        if not 0 <= neighbour < stages.size:
            return None
        layer = model.stage.start if neighbour < stages.rank else model.stage.stop
        received = _boundary(model, lengths[index], layer) if 0 <= index < len(lengths) else None
        messages = [(dist.isend, None if sent is None else sent.detach().contiguous()), (dist.irecv, received)]
        operations = [
            dist.P2POp(operation, tensor, group=stages.process_group, group_peer=neighbour)
            for operation, tensor in messages
            if tensor is not None
        ]
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()
        return received

    stages.all_reduce(torch.zeros(1, device=model.runtime.device))  # NCCL's batched messages need all ranks connected
    ahead = stages.size - 1 - stages.rank
    in_flight: deque[tuple[Tensor | None, StageOutput]] = deque()
    input_gradient = None
    for index in range(len(lengths) + ahead):
        hidden = exchange(stages.rank - 1, index, input_gradient)
        if is_forward := index < len(lengths):
            in_flight.append((hidden, step(index, None if hidden is None else hidden.requires_grad_())))
        gradient = exchange(stages.rank + 1, index - ahead, in_flight[-1][1].hidden if is_forward else None)
        input_gradient = _backward(*in_flight.popleft(), gradient) if index >= ahead else None
    if not mesh.is_first_stage:
        exchange(stages.rank - 1, len(lengths), input_gradient)


def _backward(received: Tensor | None, output: StageOutput, gradient: Tensor | None) -> Tensor | None:
    """Returns the gradient of what the stage received. The first stage may have nothing to train."""
    roots = [(output.loss, torch.ones_like(output.loss))] + ([] if gradient is None else [(output.hidden, gradient)])
    if roots := [(tensor, root_gradient) for tensor, root_gradient in roots if tensor.requires_grad]:
        tensors, gradients = zip(*roots, strict=True)
        torch.autograd.backward(tensors, gradients)
    return None if received is None else received.grad


def _boundary(model: CausalLM, length: int, layer: int) -> Tensor:
    """Room for the hidden states that enter a layer."""
    width, runtime = model.spec.stage_input_width(layer), model.runtime
    return torch.empty(length, width, dtype=runtime.dtype, device=runtime.device)
