"""Rotary position embeddings (RoPE), and their frequencies for each `rope_type` of config.json."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch
from graftwork.kernels.rowwise import NormOperands
from graftwork.layers.base import ShardedModule


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians per position, for each pair of rotated columns
    magnitude: float = 1.0
    interleaved: bool = False  # a pair is two adjacent columns, instead of one column from each half
    # LongRoPE: all tokens of a sequence that is longer than `short_context` take `long_frequencies`.
    long_frequencies: tuple[float, ...] = ()
    short_context: int | None = None

    def scaled_down(self, pairs: int) -> Self:
        short, long = ((values * pairs)[:pairs] for values in (self.frequencies, self.long_frequencies))
        return replace(self, frequencies=short, long_frequencies=long, short_context=self.short_context and 32)


class RotaryEmbedding(ShardedModule):
    def __init__(self, rope: RopeSpec) -> None:
        super().__init__()
        self.rope, self.width = rope, 2 * len(rope.frequencies)
        # As a buffer it is copied to the device only once. Checkpoints do not have it.
        self.frequencies = nn.Buffer(torch.tensor(rope.frequencies, device="cpu"), persistent=False)
        if rope.short_context:
            self.long_frequencies = nn.Buffer(torch.tensor(rope.long_frequencies, device="cpu"), persistent=False)

    def forward(self, x: Tensor, batch: ForwardBatch, norm: NormOperands | None = None) -> Tensor:
        """Rotate the first columns of x [tokens, heads, width], after applying any `norm` to each head.

        Interleaved pairs come out as two halves. That changes no score, since queries and keys are reordered alike.
        """
        cos, sin = batch.memoize((self.rope, x.dtype), lambda: self._cos_sin(batch, x.dtype))
        return self.kernels.rotate_heads(x, cos, sin, self.rope.interleaved, norm)

    def _cos_sin(self, batch: ForwardBatch, dtype: torch.dtype) -> list[Tensor]:
        positions = batch.positions[:, None, None]
        angles = positions * self.frequencies
        if self.rope.short_context:
            lengths = positions + 1 if batch.sequence_lengths is None else batch.sequence_lengths[:, None, None]
            angles = angles.where(lengths <= self.rope.short_context, positions * self.long_frequencies)
        return self.kernels.cos_and_sin(angles, self.rope.magnitude, dtype)


class RopeParameters(BaseModel):
    """The RoPE fields of config.json. Frequencies are computed in fp32, as they were when the models were trained."""

    model_config = ConfigDict(frozen=True)

    # `dynamic` equals `default` within the context length, which no sequence exceeds.
    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(gt=1)
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float | None = Field(None, gt=0, le=1)
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    llama_4_scaling_beta: float | None = None

    def build(self, head_dim: int, context: int) -> RopeSpec:
        periods = self.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        if self.rope_type == "longrope":
            return self._longrope(periods, context)
        frequencies, magnitude = 1 / periods, 1.0
        if self.rope_type == "proportional":  # the pairs span the whole head, and the slower ones stand still
            frequencies[int((self.partial_rotary_factor or 1) * head_dim // 2) :] = 0
            frequencies = frequencies / (self.factor or 1)
        elif self.rope_type == "linear":
            frequencies = frequencies / self._required("factor")
        elif self.rope_type == "llama3":
            scaled = frequencies / self._required("factor")
            frequencies = torch.lerp(scaled, frequencies, self._llama3_ramp(frequencies))
        elif self.rope_type == "yarn":
            factor = self.factor or context / self.original_max_position_embeddings
            frequencies = torch.lerp(frequencies, frequencies / factor, self._yarn_ramp(head_dim))
            magnitude = self.attention_factor or self._yarn_magnitude(factor)
        return RopeSpec(tuple(frequencies.tolist()), magnitude)

    @property
    def extended_context(self) -> int:
        """The context length that YaRN gives. Configs often enable it without raising `max_position_embeddings`."""
        return int(self.original_max_position_embeddings * (self.factor or 0)) if self.rope_type == "yarn" else 0

    @property
    def scale_multiplier(self) -> float:
        """The factor on latent attention's softmax scale when the context is extended."""
        if self.rope_type == "default" or not self.mscale_all_dim:
            return 1.0
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self._required("factor"), 1))) ** 2

    def _required(self, field: str) -> float:
        if (value := getattr(self, field)) is None:
            raise ValueError(f"rope_type={self.rope_type} needs {field}")
        return value

    def _longrope(self, periods: Tensor, context: int) -> RopeSpec:
        factors, original = (self.short_factor, self.long_factor), self.original_max_position_embeddings
        if any(len(values) != len(periods) for values in factors):
            raise ValueError(f"rope_type=longrope needs a short_factor and a long_factor of {len(periods)} numbers")
        short, long = (tuple((1 / (torch.tensor(values) * periods)).tolist()) for values in factors)
        growth = math.log(max(self.factor or context / original, 1), max(original, 2))
        rope = RopeSpec(short, self.attention_factor or math.sqrt(1 + growth))
        return rope if short == long else replace(rope, long_frequencies=long, short_context=original)

    def _llama3_ramp(self, frequencies: Tensor) -> Tensor:
        """The weight of the unscaled frequency, which grows with a pair's turns over the original context."""
        low, high = self._required("low_freq_factor"), self._required("high_freq_factor")
        turns = frequencies * (self.original_max_position_embeddings / math.tau)
        return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)

    def _yarn_ramp(self, head_dim: int) -> Tensor:
        """The weight of the scaled frequency: 0 above `beta_fast` turns over the context, and 1 below `beta_slow`."""
        first, last = (
            head_dim / 2 * math.log(self.original_max_position_embeddings / (math.tau * turns), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return ((torch.arange((head_dim + 1) // 2) - first) / (last - first or 1e-3)).clamp(0, 1)

    def _yarn_magnitude(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth
