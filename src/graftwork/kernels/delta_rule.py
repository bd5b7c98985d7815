"""The gated delta rule. For each token and head: S = decay * S; S += beta * k (v - S'k)'; output = S'q.

Shapes: T tokens, B sequences, N heads, K key size, V value size, C tokens in a chunk. A state S is fp32 [N, K, V].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.kernels.autograd import maybe_checkpoint

CHUNK_TOKENS = 64  # the tokens of a chunk are solved for together
SPAN_TOKENS = 256  # the backward pass saves one state per span, and recomputes what lies between
MIN_LOG_DECAY = -30.0  # far below fp32's rounding error, yet above the denormal numbers that slow a CPU down


class DeltaInputs(NamedTuple):
    q: Tensor  # [T, N, K], normalized and scaled
    k: Tensor  # [T, N, K], normalized
    v: Tensor  # [T, N, V]
    log_decay: Tensor  # fp32 [T, N, K], or [T, N, 1] for one decay per head
    beta: Tensor  # fp32 [T, N]

    def with_channel_decay(self) -> Self:
        return self._replace(log_decay=self.log_decay.expand_as(self.k).contiguous())

    def split(self, sizes: int | list[int]) -> list[Self]:
        return [type(self)(*parts) for parts in zip(*(tensor.split(sizes) for tensor in self), strict=True)]


def recurrent_delta_rule(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advance B sequences by one token each. Return the outputs and new states; `states` may be overwritten."""
    q, k, v, log_decay, beta = (tensor.float() for tensor in inputs)
    states = states.mul_(log_decay.exp()[..., None])
    correction = (v[:, :, None] - k[:, :, None] @ states) * beta[..., None, None]
    states = states.addcmul_(k[..., None], correction)
    return (q[:, :, None] @ states)[:, :, 0].to(inputs.v.dtype), states


def chunked_delta_rule(
    inputs: DeltaInputs, lengths: Sequence[int], states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Run packed sequences from their initial `states`. Return the output [T, N, V] and each one's final state."""
    recomputed_span = partial(maybe_checkpoint, chunked_span)  # its intermediates are 10x its inputs
    return run_in_spans(recomputed_span, inputs, lengths, states)


def run_in_spans(
    run_span: Callable[..., tuple[Tensor, Tensor]],
    inputs: DeltaInputs,
    lengths: Sequence[int],
    states: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """Like `chunked_delta_rule`, where `run_span(state, *inputs)` returns a span's output and the state after it."""
    outputs, final_states = [], []
    for sequence, state in zip(inputs.split(list(lengths)), states, strict=True):
        for span in sequence.split(SPAN_TOKENS):
            output, state = run_span(state, *span)
            outputs.append(output)
        final_states.append(state)
    return torch.cat(outputs), final_states


def chunked_span(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Within a chunk, the corrections that the tokens write to the state are the solution of one triangular system."""
    length, dtype = len(q), v.dtype
    size = min(CHUNK_TOKENS, 1 << (length - 1).bit_length())

    def to_chunks(x: Tensor) -> Tensor:
        """[T, N, width] -> [chunks, N, C, width]. Padding tokens neither decay the state nor write to it."""
        return F.pad(x.float(), (0, 0, 0, 0, 0, -length % size)).unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    q, k, v, log_decay, beta = map(to_chunks, (q, k, v, log_decay, beta[..., None]))
    (qk, kk), since_start, until_end = _decayed_scores(torch.stack([q, k]), k, log_decay)
    inverse = torch.linalg.solve_triangular(kk * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True)
    decay = _exp(since_start)
    per_chunk = q * decay, k * decay, v, inverse, qk, (k * _exp(until_end)).mT, decay[:, :, -1, :, None]
    outputs = []
    for queries, keys, values, solve, scores, write_keys, chunk_decay in zip(*per_chunk, strict=True):
        corrections = solve @ torch.baddbmm(values, keys, state, alpha=-1)
        outputs.append(torch.baddbmm(queries @ state, scores, corrections).transpose(0, 1))
        state = torch.baddbmm(state * chunk_decay, write_keys, corrections)
    return torch.cat(outputs)[:length].to(dtype), state


def _decayed_scores(rows: Tensor, k: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the dot product of row i and key j <= i, decayed from j to i, as [..., C, C]. Also return each token's
    log-decay since the start of the chunk (its own included), and its log-decay until the end of the chunk.

    Blocks double in size. The decay between the two halves of a block splits at their boundary into two factors of at
    most 1, so the scores are a matmul and nothing overflows, however fast a channel forgets.
    """
    if log_decay.shape[-1] == 1:  # each pair gets its own sum, since a difference of two cumulative sums would cancel
        between = log_decay.expand(*log_decay.shape[:-1], k.shape[-2]).tril(-1).cumsum(-2)
        return rows @ k.mT * _exp(between).tril(), log_decay.cumsum(-2), between[..., -1, :, None]
    scores = (rows * k).sum(-1)[..., None, None]  # [..., blocks, size, size]
    since, until, size = log_decay, torch.zeros_like(log_decay), 1
    while size < k.shape[-2]:
        (since_first, since_second), (until_first, until_second), (first_keys, _), (_, second_rows) = (
            tensor.unflatten(-2, (-1, 2, size)).unbind(-3) for tensor in (since, until, k, rows)
        )
        across = (second_rows * _exp(since_second)) @ (first_keys * _exp(until_first)).mT
        first, second = scores.unflatten(-3, (-1, 2)).unbind(-3)
        scores = torch.cat([F.pad(first, (0, size)), torch.cat([across, second], dim=-1)], dim=-2)
        since = torch.cat([since_first, since_second + since_first[..., -1:, :]], dim=-2).flatten(-3, -2)
        until = torch.cat([until_first + since_second[..., -1:, :], until_second], dim=-2).flatten(-3, -2)
        size *= 2
    return scores.squeeze(-3), since, until


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=MIN_LOG_DECAY).exp()
