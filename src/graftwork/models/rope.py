"""Rotary frequencies from a config's RoPE parameters. They are computed in fp32, as the models were trained."""

import math
from typing import Literal

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from graftwork.nn.rotary import Rope


class RopeParameters(BaseModel):
    model_config = ConfigDict(frozen=True)

    # `dynamic` is `default` inside the model's context, which no row exceeds. `longrope` is left out: it changes
    # with the length of the whole sequence, so packed rows and cached keys would each need frequencies of their own.
    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3"] = Field(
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

    def build(self, head_dim: int, context: int) -> Rope:
        frequencies = 1 / self.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        magnitude = 1.0
        if self.rope_type == "linear":
            frequencies = frequencies / self._required("factor")
        elif self.rope_type == "llama3":
            frequencies = torch.lerp(
                frequencies / self._required("factor"), frequencies, self._llama3_kept(frequencies)
            )
        elif self.rope_type == "yarn":
            factor = self.factor or context / self.original_max_position_embeddings
            frequencies = torch.lerp(frequencies, frequencies / factor, self._yarn_slowed(head_dim))
            magnitude = self.attention_factor or self._yarn_magnitude(factor)
        return Rope(tuple(frequencies.tolist()), magnitude)

    @property
    def extended_context(self) -> int:
        """YaRN is often switched on in a config whose `max_position_embeddings` is left as it was."""
        return int(self.original_max_position_embeddings * (self.factor or 0)) if self.rope_type == "yarn" else 0

    @property
    def sharpening(self) -> float:
        """Of all of latent attention's scores, under a stretched context."""
        if self.rope_type == "default" or not self.mscale_all_dim:
            return 1.0
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self._required("factor"), 1))) ** 2

    def _required(self, field: str) -> float:
        if (value := getattr(self, field)) is None:
            raise ValueError(f"rope_type={self.rope_type} needs {field}")
        return value

    def _llama3_kept(self, frequencies: Tensor) -> Tensor:
        """How much of its speed each pair keeps, by its turns over the original context."""
        low, high = self._required("low_freq_factor"), self._required("high_freq_factor")
        turns = frequencies * (self.original_max_position_embeddings / math.tau)
        return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)

    def _yarn_slowed(self, head_dim: int) -> Tensor:
        """How far each pair is slowed: not at all above `beta_fast` turns, fully below `beta_slow`."""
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
