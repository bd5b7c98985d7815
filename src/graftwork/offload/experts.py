"""Decides which of a layer's routed experts to read, and when."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from graftwork.layers.moe import ExpertInputs, Experts
from graftwork.offload.expert_blocks import Sweep
from graftwork.offload.expert_cache import ExpertCache, ExpertIds


class OffloadedExperts:
    """One layer's experts, which are number `layer` among those of `cache`.

    A visit is the time that a pass spends in the layer, with one micro-batch or with all of them.
    """

    def __init__(self, experts: Experts, cache: ExpertCache, layer: int) -> None:
        self._experts, self._cache, self._layer = experts, cache, layer
        self._needed = np.zeros(cache.num_experts, bool)  # in this visit
        self._last_needed = self._needed.copy()
        self._following: OffloadedExperts | None = None
        self._is_backward = False
        self.sweep: Sweep | None = None  # set while several micro-batches share one
        experts.offloaded = self._compute

    @property
    def runs_in_blocks(self) -> bool:
        return not self._cache.holds_a_layer

    def new_sweep(self) -> Sweep:
        return Sweep(self._experts, self._load_blocks)

    def enter(self, following: "OffloadedExperts | None", is_backward: bool) -> None:
        """`following` is the layer to read ahead for."""
        self._following = following if following and following._cache is self._cache else None
        self._is_backward = is_backward

    def leave(self) -> None:
        self._cache.count_visit(self._layer, self._needed)
        self._last_needed, self._needed = self._needed, np.zeros_like(self._needed)
        self._following = self.sweep = None

    def _compute(self, inputs: ExpertInputs) -> Tensor:
        if self.runs_in_blocks:
            return (self.sweep or self.new_sweep())(inputs)
        cache, wanted = self._cache, self._experts_with_rows([inputs])
        cache.request(self._layer, wanted, keep=(self._layer, np.arange(cache.num_experts)))
        self._read_ahead(cache.num_slots - cache.num_experts, keep=np.arange(cache.num_experts))
        cache.wait(self._layer, wanted)
        return self._experts.transform(inputs)

    def _load_blocks(self, batch: Sequence[ExpertInputs]) -> Iterator[range]:
        """Half of the slots hold the block that computes, while the next is read into the other half."""
        cache, layer, wanted = self._cache, self._layer, self._experts_with_rows(batch)
        size = cache.num_slots // 2
        # Without any rows, one empty block still gives the adapters their gradient of zero.
        blocks = [wanted[start : start + size] for start in range(0, max(len(wanted), 1), size)]
        for number, block in enumerate(blocks):
            cache.request(layer, block, keep=(layer, block))
            if number + 1 < len(blocks):
                cache.request(layer, blocks[number + 1], keep=(layer, block))
            else:
                self._read_ahead(size, keep=block)
            cache.wait(layer, block)
            yield range(block[0], block[-1] + 1) if len(block) else range(0)

    def _experts_with_rows(self, batch: Sequence[ExpertInputs]) -> ExpertIds:
        """On a GPU, this is the layer's one wait for the device."""
        has_rows = np.array([inputs.routes.sizes for inputs in batch]).any(0)
        self._needed |= has_rows
        return np.flatnonzero(has_rows)

    def _read_ahead(self, count: int, keep: ExpertIds) -> None:
        """The next layer has not routed yet, so this reads the experts that it needed in its last visit.

        In a backward pass those are exactly the ones. In a forward pass they are a good guess only if the batch is so
        large that it reaches most experts. A guess stays within the first two blocks, or it might be evicted unused.
        """
        following = self._following
        if following and (self._is_backward or self._needed.mean() > 0.5):
            self._following = None
            expected = np.flatnonzero(following._last_needed[: None if self._is_backward else 2 * count])[:count]
            self._cache.request(following._layer, expected, keep=(self._layer, keep))
