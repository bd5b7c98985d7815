"""What the two kinds of delta attention share: a short convolution, then the delta rule.

A sequence carries the convolution's history and an fp32 state, in place of keys and values.
Shapes: T tokens, N value heads, K key width, V value width.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.nn.convolution import Taps
from graftwork.nn.recurrence import Recurrent, State
from graftwork.ops.delta_rule import DeltaInputs, delta_rule, delta_step
from graftwork.ops.runtime import DeltaKernel
from graftwork.parallel.shard import Shard


class DeltaMixer(Recurrent):
    """Its tokens are q, k and v side by side, and the logits of the decay and of the write strength."""

    def __init__(self, channels: Shard, taps: int, state_shape: tuple[int, int, int], kernel: DeltaKernel) -> None:
        super().__init__()
        self.conv1d, self.state_shape, self.kernel = Taps(channels, taps), state_shape, kernel

    @abstractmethod
    def split(self, convolved: Tensor) -> Sequence[Tensor]:
        """Into q, k and v by head. There may be fewer key heads than value heads."""

    @abstractmethod
    def log_decay(self, forget: Tensor) -> Tensor: ...

    def start(self, tokens: Sequence[Tensor]) -> State:
        return self.conv1d.start(tokens[0]), tokens[0].new_zeros(self.state_shape, dtype=torch.float32)

    def advance(
        self, tokens: Sequence[Tensor], lengths: list[int], before: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        (qkv, forget, beta), (histories, states) = tokens, zip(*before, strict=True)
        convolved, remembered = self.conv1d.advance(qkv, lengths, histories)
        mixed, last = delta_rule(self._inputs(convolved, forget, beta), lengths, states, self.kernel)
        return mixed, list(zip(remembered, last, strict=True))

    def step(self, tokens: Sequence[Tensor], before: State) -> tuple[Tensor, State]:
        (qkv, forget, beta), (histories, states) = tokens, before
        convolved, histories = self.conv1d.step(qkv, histories)
        mixed, states = delta_step(self._inputs(convolved, forget, beta), states, self.kernel)
        return mixed, (histories, states)

    def _inputs(self, convolved: Tensor, forget: Tensor, beta: Tensor) -> DeltaInputs:
        q, k, v = self.split(torch.nn.functional.silu(convolved))
        q, k = (
            (each * (torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) * scale)).to(forget.dtype)
            for each, scale in ((q, q.shape[2] ** -0.5), (k, 1))
        )
        if (repeats := v.shape[1] // k.shape[1]) > 1:
            q, k = (each.repeat_interleave(repeats, dim=1) for each in (q, k))
        return DeltaInputs(q, k, v.to(forget.dtype), self.log_decay(forget), beta.float().sigmoid())
