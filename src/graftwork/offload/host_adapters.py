"""Adapters that wait on the host, with their gradients and moments, and come to the device with their layer."""

from typing import Any

import torch
from torch import Tensor, nn

from graftwork.lora.weights import LoraLayer


class HostAdapters:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._visitors: dict[nn.Parameter, Tensor] = {}  # the running layer's, on the device
        self._gradients: list[tuple[nn.Parameter, Tensor]] = []  # on their way to the host

    def adopt(self, layer: LoraLayer) -> None:
        layer.on_device = self._on_device
        for parameter in (layer.a, layer.b):
            parameter.data = parameter.data.pin_memory()  # a copy from pageable memory would wait for the device

    def _on_device(self, parameter: nn.Parameter) -> Tensor:
        """A leaf that gathers the gradient of all micro-batches, until the layer is left."""
        if parameter not in self._visitors:
            visitor = parameter.detach().to(self._device, non_blocking=True)
            self._visitors[parameter] = visitor.requires_grad_(parameter.requires_grad)
        return self._visitors[parameter]

    def leave_layer(self) -> None:
        for parameter, visitor in self._visitors.items():
            if visitor.grad is not None:
                self._gradients.append((parameter, visitor.grad.to("cpu", non_blocking=True)))
        self._visitors = {}

    def end_pass(self) -> None:
        """Waits for the gradients, and adds them to the parameters'."""
        gradients, self._gradients = self._gradients, []
        if gradients:
            gpu: Any = torch.get_device_module(self._device)
            gpu.current_stream().synchronize()
        for parameter, gradient in gradients:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
