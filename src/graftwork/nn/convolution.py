"""A short causal convolution of each channel with itself. A sequence carries its last inputs, its history.

Shapes: T tokens, B sequences, C channels, W taps.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graftwork.batch.layout import Layout
from graftwork.nn.recurrence import Recurrent, State
from graftwork.nn.weighted import Weighted
from graftwork.parallel.shard import Region, Shard


class Taps(Weighted):
    """Its outputs are fp32."""

    def __init__(self, channels: Shard, taps: int) -> None:
        """The first axis of `channels` gives those that this rank holds."""
        super().__init__()
        region = Region.whole([1, 1, taps]).with_axis(0, channels.region.shape[0], channels.region.spans[0])
        self.declare("weight", replace(channels, region=region), "exact")
        self.remembered = taps - 1

    def start(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.remembered, x.shape[1])

    def advance(self, x: Tensor, lengths: list[int], histories: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        windows = [torch.cat(pair) for pair in zip(histories, x.split(lengths), strict=True)]
        after = [window[length:] for window, length in zip(windows, lengths, strict=True)]
        return torch.cat([self._convolve(each) for each in windows]), after

    def step(self, x: Tensor, histories: Tensor) -> tuple[Tensor, Tensor]:
        windows = torch.cat([histories, x[:, None]], dim=1)  # [B, W, C]
        return self._convolve(windows)[:, 0], windows[:, 1:]

    def _convolve(self, window: Tensor) -> Tensor:
        """[..., W - 1 + T, C] -> [..., T, C]"""
        taps, length = self.weight[:, 0].T.contiguous(), window.shape[-2] - self.remembered
        total = window[..., :length, :] * taps[0]
        for shift in range(1, len(taps)):
            total.addcmul_(window[..., shift : shift + length, :], taps[shift])
        return total


class ShortConvolution(Recurrent):
    """Added to its input."""

    def __init__(self, channels: Shard, taps: int) -> None:
        super().__init__()
        self.conv1d = Taps(channels, taps)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return (self.scan([x], layout.context) + x).to(x.dtype)

    def start(self, tokens: Sequence[Tensor]) -> State:
        return (self.conv1d.start(tokens[0]),)

    def advance(
        self, tokens: Sequence[Tensor], lengths: list[int], before: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        output, after = self.conv1d.advance(tokens[0], lengths, [history for (history,) in before])
        return output, [(history,) for history in after]

    def step(self, tokens: Sequence[Tensor], before: State) -> tuple[Tensor, State]:
        output, histories = self.conv1d.step(tokens[0], before[0])
        return output, (histories,)
