"""Lets a CUDA kernel run only after it has matched the PyTorch reference, on this GPU and at this model's sizes.

Each kernel has a probe: a function that runs it on a small random problem, and returns its outputs and gradients.
"""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from graftwork.errors import UserError
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.grouped_gemm import GroupedKernel, SortedRoutes

log = logging.getLogger(__name__)

# The allowed error relative to a result's norm: a few times the rounding error of its dtype.
_TOLERANCES = {torch.float32: 5e-5, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}

Probe = Callable[..., Sequence[Tensor]]


class BitsDifferError(Exception):
    """Two results that a batch-invariant kernel must compute alike are not equal."""


class CheckedKernels(Kernels):
    """A backend whose methods ask `passes` before they take a fast path, and otherwise call `super()`."""

    def __init__(self, self_check: bool = True) -> None:
        """Without `self_check` nothing falls back, so that a test sees a kernel's own result."""
        self._self_check = self_check
        self._verdicts: dict[Hashable, bool] = {}

    def passes(self, probe: Probe, like: Tensor, *sizes: Hashable) -> bool:
        """Runs `probe` once for `like`'s device and dtype and for these sizes, and warns if it fails."""
        if like.is_meta or not self._self_check:
            return True
        key = probe, like.device, like.dtype, sizes
        if key in self._verdicts:
            return self._verdicts[key]
        name = probe.__name__.removeprefix("probe_").replace("_", " ")
        log.debug("Checking the %s kernel in %s, at sizes %s.", name, like.dtype, sizes)
        self._verdicts[key] = True  # the probe calls the method that is asking, which must take its fast path
        try:
            error = probe_error(self, probe, like, sizes)
            problem = None if error <= 1 else f"differs from PyTorch's result by {error:.3g} times the tolerance"
        except (torch.OutOfMemoryError, UserError):  # the second comes from the check of a kernel that this one calls
            raise
        except BitsDifferError:
            problem = "gives a row other bits in another batch"
        except Exception as failure:  # a compiler or a driver may raise anything
            problem = f"failed ({type(failure).__name__}: {str(failure).strip()[-300:]})"
        finally:
            del self._verdicts[key]
        if problem:
            self._report_failure(f"The {name} kernel {problem} on {like.device}.")
        else:
            log.debug("The %s kernel passed, at %.2g of its tolerance.", name, error)
        self._verdicts[key] = not problem
        return not problem

    def _report_failure(self, message: str) -> None:
        log.warning("%s Falling back to a slower path.", message)


def probe_error(kernels: Kernels, probe: Probe, like: Tensor, sizes: Sequence[Hashable]) -> float:
    """Return the probe's largest error against the fp32 reference, as a multiple of the tolerance."""
    if torch.is_inference_mode_enabled():  # by the caller. `enable_grad` does not undo it
        with torch.inference_mode(False):
            return probe_error(kernels, probe, like, sizes)
    inputs = ProbeInputs(like.device, like.dtype, upcast=False)
    # These hooks keep the probe's saved tensors out of any activation checkpoint that it runs inside.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        results = probe(kernels, inputs, *sizes)
        references = probe(TORCH_KERNELS, ProbeInputs(like.device, like.dtype, upcast=True), *sizes)
    if not all(torch.equal(*pair) for pair in inputs.equal_pairs):
        raise BitsDifferError
    with torch.no_grad():
        errors = [
            (result - reference).norm() / reference.norm().clamp(min=1e-30) / _TOLERANCES[result.dtype]
            for result, reference in zip(results, references, strict=True)
        ]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


class ProbeInputs:
    """Seeded random inputs, rounded to `dtype`. The reference gets the same values, `upcast` to fp32."""

    def __init__(self, device: torch.device, dtype: torch.dtype, upcast: bool) -> None:
        self.device, self._dtype, self._upcast = device, dtype, upcast
        self._generator = torch.Generator().manual_seed(0)
        self.equal_pairs: list[tuple[Tensor, Tensor]] = []  # results that must have the same bits

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.device, self._dtype)
        return (values.float() if self._upcast else values).requires_grad_()

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator).to(self.device)

    def routes(self, tokens: int, top_k: int, kernel: GroupedKernel = "loop") -> SortedRoutes:
        """Route to four experts, of which the second gets no rows and the third gets half."""
        choices = self.integers(4, tokens, top_k)
        return SortedRoutes.sort(choices.where(choices != 1, 2), experts=4, kernel=kernel)

    def in_any_batch(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Return `function(*tensors)`, and require the same rows of it from smaller batches, outside autograd."""
        output = function(*tensors)
        with torch.no_grad():
            for rows in (slice(3, None), slice(1, 2)):
                self.equal_pairs.append((output[rows], function(*(tensor[rows] for tensor in tensors))))
        return output

    def with_gradients(self, output: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return output, *torch.autograd.grad(output, inputs, self.normal(*output.shape).detach())
