"""Kimi K3's text model: Kimi Linear with attention residuals, gated MLA, SiTU, and MXFP4 experts in a latent space."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from graftwork.models.families.kimi_linear import KimiLinear
from graftwork.models.spec import DecoderSpec
from graftwork.nn.delta_attention import DeltaAttentionSpec
from graftwork.nn.latent_attention import LatentAttentionSpec
from graftwork.nn.moe import MoeSpec
from graftwork.ops import mxfp4
from graftwork.ops.activation import Situ


class Quantization(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: Literal["mxfp4-pack-quantized"]


class KimiK3(KimiLinear):
    text_section: ClassVar[str | None] = "text_config"

    hidden_act: Literal["situ"]  # type: ignore[assignment]
    activation_situ_beta: PositiveFloat
    activation_situ_linear_beta: PositiveFloat
    attn_res_block_size: PositiveInt
    mla_use_output_gate: bool = False
    routed_expert_hidden_size: PositiveInt
    latent_moe_use_norm: bool = False
    routed_scaling_factor: float = 1.0
    quantization_config: Quantization | None = None

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        for field in ("routed_expert_hidden_size", "moe_intermediate_size"):
            if self.quantization_config and getattr(self, field) % mxfp4.GROUP:
                raise ValueError(f"MXFP4 experts need a {field} that is a multiple of {mxfp4.GROUP}")
        return self

    @property
    def activation(self) -> Situ:
        return Situ(self.activation_situ_beta, self.activation_situ_linear_beta)

    def delta_attention(self) -> DeltaAttentionSpec:
        return replace(super().delta_attention(), forget_gate_name=None)

    def latent_attention(self) -> LatentAttentionSpec:
        return replace(super().latent_attention(), gated=self.mla_use_output_gate)

    def experts(self) -> MoeSpec:
        return replace(
            super().experts(),
            name="block_sparse_moe",
            latent=self.routed_expert_hidden_size,
            latent_norm_eps=self.rms_norm_eps if self.latent_moe_use_norm else None,
            packed=self.quantization_config is not None,
        )

    def decoder(self) -> DecoderSpec:
        return replace(
            super().decoder(),
            residual_block=self.attn_res_block_size,
            trunk_name="language_model.model",
            head_name="language_model.lm_head",
        )
