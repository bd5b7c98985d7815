"""How a rank divides its memory when frozen weights are offloaded. `engine.offload_sizing` chooses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OffloadPlan:
    """The same on every rank. The head, the norms and the biases are always resident, and so is a tied embedding."""

    streamed_layers: frozenset[int]  # those whose weights, apart from the routed experts, are read for each use
    expert_slots: int  # routed experts that the device holds at once, of any layers
    adapters_on_host: bool = False  # the routed experts' adapters, with their gradients and moments
    host_weight_bytes: float = 0  # for copies of the offloaded weights. The rest is read from disk
    device_state_bytes: float = 0  # on a GPU, for the hidden states on their way from one layer to the next
    host_state_bytes: float = 0  # for the layers' inputs, until the backward pass. The rest waits on disk
    resident_limit: float | None = None  # on a CPU, in bytes. Freed memory is given back so as to stay below it
    temporary_bytes: int = 0  # the most that one micro-batch takes in a layer or in the head
    # When a layer's experts do not fit at once, so many micro-batches share one reading of them.
    micro_batches_per_sweep: int = 1
