"""PyTorch's optimizers over named fp32 parameters, with clipping, and state that can be saved by name."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graftwork.config.settings import OptimSettings
from graftwork.errors import NotFiniteError


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimSettings) -> None:
        self.parameters, self._settings = dict(parameters), settings
        groups = [
            {"params": [each for each in parameters.values() if (each.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self._torch: torch.optim.Optimizer
        if settings.name == "sgd":
            self._torch = torch.optim.SGD(groups)
            return
        self._torch = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        # Made now and not at the first step, so that a checkpoint can be read straight into it.
        for parameter in parameters.values():
            self._torch.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def step(self, lr: float) -> float:
        """Applies and clears the gradients. Returns their norm before clipping."""
        parameters = list(self.parameters.values())
        try:
            norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
            if not math.isfinite(norm):
                raise NotFiniteError(f"The gradient's norm is not finite ({float(norm)}), so the step was not taken.")
            if self._settings.clip:
                nn.utils.clip_grads_with_norm_(parameters, self._settings.clip, norm)
            for group in self._torch.param_groups:
                group["lr"] = lr
            self._torch.step()
        finally:
            self.clear_gradients()
        return float(norm)

    def clear_gradients(self) -> None:
        self._torch.zero_grad()

    def place_moments(self, on_host: bool) -> None:
        """Moves AdamW's moments to the host, or back beside their parameters."""
        for parameter, state in self._torch.state.items():
            for kind in state.keys() - {"step"}:
                state[kind] = state[kind].to("cpu" if on_host else parameter.device)

    def state(self) -> dict[str, Tensor]:
        """The live parameters and moments, by name."""
        tensors: dict[str, Tensor] = {f"weights/{name}": each for name, each in self.parameters.items()}
        for name, parameter in self.parameters.items():
            tensors |= {f"{kind}/{name}": value for kind, value in self._torch.state.get(parameter, {}).items()}
        return tensors
