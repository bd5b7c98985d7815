"""The passes of a model with offloaded weights: the whole batch goes through one layer before any of it goes on.

So a layer's weights are read once for the forward pass and once for the backward pass, whatever the number of
micro-batches. Only each layer's input is kept, and the backward pass computes the layer again. Each micro-batch runs
the same operations as under `train.recompute=full`, and gradients are added in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor, nn

from graftwork.batch.packing import MicroBatch
from graftwork.layers.moe import RoutingInfo
from graftwork.models.protocol import LayerState, LayerwiseLM
from graftwork.offload.expert_blocks import Sweep
from graftwork.offload.parking import Parked, Parking
from graftwork.offload.streamer import WeightStreamer

# (index of the micro-batch, the model's output, the routing of its MoE layers) -> its loss, or None when scoring
Finish = Callable[[int, Tensor, dict[int, RoutingInfo]], Tensor | None]

_ParkedState = list[Parked]
_ParkedGradients = list[Parked | None]  # for each tensor of a state


def run_layerwise(model: LayerwiseLM, streamer: WeightStreamer, batches: Sequence[MicroBatch], finish: Finish) -> None:
    """Runs the backward pass too, if gradients are enabled."""
    with closing(Parking(streamer.plan, model.runtime.device)) as parking:
        _LayerwisePass(model, streamer, batches, parking).run(finish)


class _LayerwisePass:
    def __init__(
        self, model: LayerwiseLM, streamer: WeightStreamer, batches: Sequence[MicroBatch], parking: Parking
    ) -> None:
        self._model, self._streamer, self._batches, self._parking = model, streamer, batches, parking
        self._trains = torch.is_grad_enabled()
        # By micro-batch: what is on its way to the next layer, forward and backward.
        self._states = [list(map(parking.park, self._embed(batch))) for batch in batches]
        self._gradients: list[_ParkedGradients] = [[] for _ in batches]
        self._routings: list[dict[int, RoutingInfo]] = [{} for _ in batches]
        # By layer and micro-batch: what the backward pass needs.
        self._inputs: dict[tuple[int, int], _ParkedState] = {}
        self._expert_outputs: dict[tuple[int, int], Parked] = {}

    def run(self, finish: Finish) -> None:
        for layer in self._model.stage:
            for numbers, sweep in self._visit(layer, is_backward=False):
                for number in numbers[1:] if sweep else ():
                    with _rehearsal(sweep):
                        self._call(layer, number, _fetch(self._states[number]))
                for number in numbers:
                    self._forward(layer, number, sweep)
        for number in range(len(self._batches)):
            self._head(number, finish)
        for layer in reversed(self._model.stage):
            if not any(self._gradients[0]):  # nothing from here down is trained
                break
            for numbers, sweep in self._visit(layer, is_backward=True):
                for number in numbers[1:] if sweep else ():
                    with _rehearsal(sweep), _frozen(self._model.layer_parameters(layer)):
                        self._backward(layer, number, sweep, [x.detach() for x in _fetch(self._inputs[layer, number])])
                for number in numbers:
                    state = _fetch(self._inputs.pop((layer, number)))
                    self._backward(layer, number, sweep, state)
                    self._gradients[number] = self._park_gradients(state)
                    self._expert_outputs.pop((layer, number), None)
        for batch, gradients in zip(self._batches, self._gradients, strict=True):
            if any(gradients):  # the adapter trains the embedding
                _backward_from(self._embed(batch), gradients)

    def _embed(self, batch: MicroBatch) -> LayerState:
        return self._model.embed(batch.tokens, batch.forward_batch.lora)

    def _visit(self, layer: int, is_backward: bool) -> Iterator[tuple[range, Sweep | None]]:
        """Yields all micro-batches, or, if the layer's experts run in blocks, those that share each sweep."""
        streamer, numbers = self._streamer, range(len(self._batches))
        streamer.enter(layer, is_backward, has_whole_batch=True)
        experts, size = streamer.experts.get(layer), streamer.plan.micro_batches_per_sweep
        if experts and experts.runs_in_blocks:
            for start in numbers[::size]:
                experts.sweep = experts.new_sweep()
                yield numbers[start : start + size], experts.sweep
        else:
            yield numbers, None
        streamer.leave()

    def _call(self, layer: int, number: int, state: Sequence[Tensor]) -> tuple[LayerState, RoutingInfo | None]:
        batch = self._batches[number]
        self._streamer.make_room()
        return self._model.run_layer(layer, tuple(state), batch.forward_batch, batch.outputs)

    def _forward(self, layer: int, number: int, sweep: Sweep | None) -> None:
        """Autograd records this although its graph is dropped, since some kernels round otherwise without it."""
        parking, inputs = self._parking, self._states[number]
        state = _fetch(inputs)
        outputs, routing = self._call(layer, number, state)
        if self._trains:
            inputs = self._inputs[layer, number] = list(map(parking.for_later, inputs))
        handed_on = dict(zip(state, inputs, strict=True))
        self._states[number] = [handed_on.get(tensor) or parking.park(tensor) for tensor in outputs]
        if routing and self._trains:  # only the counts are used, and the choices would grow with the batch
            self._routings[number][layer] = RoutingInfo(routing.topk_ids[:0].clone(), routing.tokens_per_expert, None)
        if sweep and sweep.output is not None:
            if self._trains:
                self._expert_outputs[layer, number] = parking.park(sweep.output, is_needed_soon=False)
            sweep.output = None

    def _head(self, number: int, finish: Finish) -> None:
        batch, state = self._batches[number], _fetch(self._states[number])
        self._states[number] = []
        self._streamer.make_room(times=2)  # a chunk of logits may miss the place of the one before
        output = self._model.finish(tuple(state), batch.forward_batch, batch.outputs, batch.targets)
        if (loss := finish(number, output, self._routings[number])) is not None:
            loss.backward()
            self._gradients[number] = self._park_gradients(state)

    def _backward(self, layer: int, number: int, sweep: Sweep | None, state: Sequence[Tensor]) -> None:
        """A tensor that is handed on gets its gradient so far as a root, which autograd adds the layer's own to."""
        if sweep:
            sweep.output = self._expert_outputs[layer, number].fetch()
        _backward_from(self._call(layer, number, state)[0], self._gradients[number])

    def _park_gradients(self, state: Sequence[Tensor]) -> _ParkedGradients:
        return [None if tensor.grad is None else self._parking.park(tensor.grad) for tensor in state]


def _backward_from(outputs: LayerState, gradients: _ParkedGradients) -> None:
    pairs = zip(outputs, gradients, strict=True)
    roots = [(output, gradient.fetch()) for output, gradient in pairs if gradient and output.requires_grad]
    torch.autograd.backward([output for output, _ in roots], [gradient for _, gradient in roots])


def _fetch(state: _ParkedState) -> list[Tensor]:
    return [parked.fetch() for parked in state]


@contextmanager
def _rehearsal(sweep: Sweep | None) -> Iterator[None]:
    assert sweep
    sweep.is_rehearsal = True
    yield
    sweep.is_rehearsal = False


@contextmanager
def _frozen(parameters: Iterator[nn.Parameter]) -> Iterator[None]:
    """A rehearsed backward pass then stops at the experts' output, and adds to no gradient."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
