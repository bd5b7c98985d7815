"""Puts graftwork's projections, which take adapters and quantized weights, into a transformers model.

Each goes into a child named `graft`. That part of a path is dropped from every name that a user or a file sees.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.distributed.mesh import Mesh
from graftwork.kernels.activation import ACTIVATIONS, SWIGLU, Activation
from graftwork.kernels.grouped_gemm import GroupedKernel
from graftwork.kernels.runtime import Runtime
from graftwork.layers.linear import GroupedLinear, Linear
from graftwork.layers.moe import GATE_PROJ, UP_PROJ, Experts, MoeSpec, lora_for_sorted_rows
from graftwork.models.wrapped.attention import IMPLEMENTATION
from graftwork.models.wrapped.context import current_call

GRAFT = "graft"


class GraftedLinear(nn.Module):
    """Takes the place of `nn.Linear`, or of GPT-2's `Conv1D`, whose weight is transposed."""

    def __init__(self, original: Any, is_transposed: bool, dtype: torch.dtype, mesh: Mesh) -> None:
        super().__init__()
        self.is_transposed, self._dtype = is_transposed, dtype
        self.out_features, self.in_features = original.weight.shape[:: -1 if is_transposed else 1]
        self.graft = Linear(self.in_features, self.out_features, mesh, bias=original.bias is not None)
        # The same parameters, so that any ties between modules hold.
        if not is_transposed:
            self.graft.weight = original.weight
        if original.bias is not None:
            self.graft.bias = original.bias

    @property
    def weight(self) -> Tensor:
        """For a model that reads it itself. As under PEFT, it then does not get the adapter's update."""
        weight = self.graft.dense_weight(self._dtype)
        return weight.T if self.is_transposed else weight

    @property
    def bias(self) -> Tensor | None:
        return self.graft.bias.to(self._dtype) if "bias" in self.graft.shards else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if not len(rows):  # an expert that no token chose
            return x.new_zeros(*x.shape[:-1], self.out_features)
        return self.graft(rows, current_call().lora_for(len(rows))).view(*x.shape[:-1], self.out_features)


class GeneralExperts(nn.Module):
    """The weights of stacked experts that the native kernels do not cover, for their bias, activation or row order."""

    def __init__(self, original: Any, spec: MoeSpec, hidden_size: int, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.first_name = spec, "gate_up_proj" if original.has_gate else UP_PROJ
        self.kernel: GroupedKernel = "torch_mm" if runtime.experts == "torch_mm" else "loop"
        parts = (GATE_PROJ, UP_PROJ) if original.has_gate and original.is_concatenated else ()
        first_shape = spec.experts, spec.width * (1 + original.has_gate), hidden_size
        first = self.first_name, GroupedLinear(first_shape, "column", mesh, parts)
        down = "down_proj", GroupedLinear((spec.experts, hidden_size, spec.width), "row", mesh)
        for name, projection in sorted((first, down), key=lambda pair: list(original._parameters).index(pair[0])):
            self.add_module(name, projection)  # in the original's order, by which PEFT nests its keys

    def forward(self, original: Any, x: Tensor, topk_ids: Tensor, gates: Tensor) -> Tensor:
        call = current_call()
        routes = call.kernels.sort_routes(topk_ids, self.spec.experts, self.kernel)
        lora = lora_for_sorted_rows(call.lora_for(len(x)), routes, 0)

        def project(name: str, rows: Tensor) -> Tensor:
            output = self.get_submodule(name)(rows, routes, lora)
            return output + getattr(original, f"{name}_bias")[routes.experts] if original.has_bias else output

        activate = original._apply_gate if original.has_gate else original.act_fn
        rows = project("down_proj", activate(project(self.first_name, call.kernels.permute(x, routes))))
        if getattr(original, "has_post_expert_norm", False):
            rows = original._apply_post_expert_norm(rows, routes.experts)
        return call.kernels.unpermute(rows, gates, routes)


def graft_projections(model: nn.Module, kept: Container[nn.Module], runtime: Runtime, mesh: Mesh) -> None:
    """Replaces every linear module and every stack of experts, except the modules in `kept`."""
    from transformers.pytorch_utils import Conv1D

    replacements: dict[nn.Module, nn.Module] = {}
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is None or child in kept or not (type(child) is Conv1D or _is_plain_linear(child)):
                continue
            if child not in replacements:
                with torch.device("meta"):
                    replacements[child] = GraftedLinear(child, type(child) is Conv1D, runtime.dtype, mesh)
            parent._modules[name] = replacements[child]
        # transformers sets these two on the modules that go through its experts interface.
        if hasattr(parent, "is_concatenated") and hasattr(parent, "has_gate"):
            _graft_experts(parent, runtime, mesh)


def _is_plain_linear(module: nn.Module) -> bool:
    """A subclass, such as Falcon's, counts if it holds nothing else and computes the same."""
    if type(module) is nn.Linear:
        return True
    own_tensors = module._parameters.keys() | module._buffers.keys() | module._modules.keys()
    if not isinstance(module, nn.Linear) or own_tensors != {"weight", "bias"}:
        return False
    x, weight, bias = (torch.arange(float(size)).cos() for size in (6, 12, 4))
    x, weight, bias = x.view(2, 3), weight.view(4, 3), None if module.bias is None else bias
    try:
        output = torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)
        return torch.allclose(output, F.linear(x, weight, bias), atol=1e-6)
    except Exception:  # it needs its own shapes, or returns something else
        return False


def _graft_experts(original: Any, runtime: Runtime, mesh: Mesh) -> None:
    from transformers.integrations.moe import ExpertsInterface

    experts, hidden_size, width = (original.down_proj.mT if original.is_transposed else original.down_proj).shape
    is_plain = original.has_gate and original.is_concatenated and not original.has_bias
    is_plain &= not getattr(original, "has_post_expert_norm", False)
    activation = _known_activation(original._apply_gate) if is_plain else None
    spec = MoeSpec(experts, 0, width, activation or SWIGLU, renormalize=False)  # the model's own router chooses
    with torch.device("meta"):
        if activation:
            original.graft = Experts(spec, hidden_size, runtime.experts, mesh)
        else:
            original.graft = GeneralExperts(original, spec, hidden_size, runtime, mesh)
    for name, _ in original.graft.named_children():
        delattr(original, name)
    ExpertsInterface.register(IMPLEMENTATION, _run_experts)
    original.config._experts_implementation = IMPLEMENTATION


def _known_activation(apply_gate: Callable[[Tensor], Tensor]) -> Activation | None:
    """The values reach far enough to show any clamp."""
    magnitudes = torch.logspace(-2, 4, 24)
    gate = torch.cat([magnitudes, -magnitudes])[None]
    try:
        found = apply_gate(torch.cat([gate, gate.roll(7)], dim=1))
        return next(
            (known for known in ACTIVATIONS.values() if found.allclose(known(gate, gate.roll(7)), 1e-5, 1e-5)), None
        )
    except Exception:  # it has weights of its own, or needs its own width
        return None


def _run_experts(original: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """hidden_states [T, H], and each token's experts and their gates [T, K] -> [T, H]"""
    experts, gates = original.graft, top_k_weights.float().contiguous()
    if isinstance(experts, GeneralExperts):
        return experts(original, hidden_states, top_k_index, gates)
    routes = experts.sort(top_k_index.contiguous(), experts.spec.experts)
    return experts(hidden_states, gates, routes, current_call().lora_for(len(hidden_states)), False)
