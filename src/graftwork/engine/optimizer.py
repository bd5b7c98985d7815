"""PyTorch's optimizers over named fp32 parameters, with gradient clipping, and with state that is saved by name."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graftwork.config.sections.training import OptimSettings
from graftwork.distributed.sharding import Region, ShardedStateDict, ShardedTensor, ShardSpec
from graftwork.engine.gradients import gradient_norm
from graftwork.errors import NotFiniteError
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.cuda.self_check import CheckedKernels, ProbeInputs
from graftwork.lora.copies import TOKEN_ROWS

_SELF_CHECK = CheckedKernels()  # the optimizer is fused on a GPU whatever the model's kernels are


class Optimizer:
    def __init__(self, parameters: ShardedStateDict, settings: OptimSettings) -> None:
        self._parameters = parameters
        self._tensors = [shard.tensor for shard in parameters.local.values()]
        rows = {shard.tensor for name, shard in parameters.local.items() if name.endswith(TOKEN_ROWS)}
        # Weight decay applies to the first two groups: matrices and token rows, and not norms or biases.
        groups: list[dict[str, Any]] = [
            {"params": [tensor for tensor in self._tensors if tensor.ndim > 1 and tensor not in rows]},
            {"params": [tensor for tensor in self._tensors if tensor in rows]},
            {"params": [tensor for tensor in self._tensors if tensor.ndim <= 1], "weight_decay": 0.0},
        ]
        self._torch: torch.optim.Optimizer
        if settings.name == "sgd":
            self._torch = torch.optim.SGD(groups)
            return
        on_gpu = [tensor for tensor in self._tensors if not tensor.is_cpu]
        is_fused = not on_gpu or _SELF_CHECK.passes(probe_fused_adamw, on_gpu[0])
        self._torch = torch.optim.AdamW(groups, fused=is_fused)
        # The moments are made now and not at the first step, so that a checkpoint can be read straight into them.
        for tensor in self._tensors:
            self._torch.state[tensor] = {
                "step": tensor.new_zeros((), device=tensor.device if is_fused else "cpu"),
                "exp_avg": torch.zeros_like(tensor),
                "exp_avg_sq": torch.zeros_like(tensor),
            }

    def step(self, lr: float, settings: OptimSettings) -> float:
        """Clips, applies and clears the gradients. Returns their norm before clipping."""
        try:
            norm = gradient_norm(self._parameters)
            if not math.isfinite(norm):
                raise NotFiniteError(f"The gradient's norm is not finite ({float(norm)}), so the step was not taken.")
            # The norm is on the host, so a step that needs no clipping launches nothing for it.
            if settings.clip and (scale := float(settings.clip / (norm + 1e-6))) < 1:
                self._scale_gradients(scale)
            for group in self._torch.param_groups:
                group.update(lr=lr, betas=settings.betas, eps=settings.eps)
            matrices, rows, _ = self._torch.param_groups
            matrices["weight_decay"] = rows["weight_decay"] = settings.weight_decay
            rows["lr"] = lr * _token_lr_scale(settings)
            self._torch.step()
        finally:
            self._torch.zero_grad()
        return float(norm)

    def offload_moments(self, to_host: bool) -> None:
        """Moves AdamW's moments to the host, or back to their parameters' device."""
        for parameter, state in self._torch.state.items():
            for kind in state.keys() - {"step"}:
                state[kind] = state[kind].to("cpu" if to_host else parameter.device, non_blocking=not to_host)

    def state(self) -> ShardedStateDict:
        """The live parameters and moments, under the names that a checkpoint uses."""
        tensors = {}
        for name, (parameter, shard) in self._parameters.local.items():
            for kind, value in {"weights": parameter, **self._torch.state.get(parameter, {})}.items():
                spec = ShardSpec(Region.full(())) if kind == "step" else shard
                tensors[f"{kind}/{name}"] = ShardedTensor(value, spec)
        return ShardedStateDict(self._parameters.world, tensors)

    def _scale_gradients(self, scale: float) -> None:
        if gradients := [tensor.grad for tensor in self._tensors if tensor.grad is not None]:
            torch._foreach_mul_(gradients, scale)


def _token_lr_scale(settings: OptimSettings) -> float:
    """AdamW moves each element by about the rate, however far it has to go. An unlearnt token's row has far to go."""
    if settings.token_lr_scale is not None:
        return settings.token_lr_scale
    return 10.0 if settings.name == "adamw" else 1.0


def probe_fused_adamw(kernels: Kernels, inputs: ProbeInputs) -> Sequence[Tensor]:
    """Two steps on tensors of awkward sizes. The twin is PyTorch's loop over single tensors."""
    parameters = [inputs.normal(*shape) for shape in ((257, 259), (3, 5), (1,))]
    is_fused = kernels is not TORCH_KERNELS
    optimizer = torch.optim.AdamW(parameters, lr=0.1, eps=0.01, weight_decay=0.1, fused=is_fused, foreach=False)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = inputs.normal(*parameter.shape).detach()
        optimizer.step()
    moments = [optimizer.state[parameter][kind] for parameter in parameters for kind in ("exp_avg", "exp_avg_sq")]
    return [*parameters, *moments]
