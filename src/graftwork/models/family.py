"""The base classes of model families.

A family is a pydantic model of config.json. It declares the fields and defaults in which it differs from its base,
returns the specs of each layer, and names the checkpoint's tensors. docs/adding-a-family.md explains how to write one.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from graftwork.kernels.activation import ACTIVATIONS, Activation
from graftwork.layers.attention import AttentionSpec
from graftwork.layers.latent_attention import LatentAttentionSpec
from graftwork.layers.mlp import MlpSpec
from graftwork.layers.moe import MoeSpec, SigmoidRoutingSpec
from graftwork.layers.rotary import RopeParameters, RopeSpec
from graftwork.models.quantization import QuantizationConfig
from graftwork.models.spec import DecoderSpec, LayerNorms, LayerSpec, MixerSpec
from graftwork.models.tensor_names import TensorNames

LayerType = Literal["full_attention", "sliding_attention"]
# Fields that have several spellings. transformers writes the first one.
ExpertCount = Annotated[
    PositiveInt, Field(validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts"))
]
GroupCount = Annotated[PositiveInt, Field(validation_alias=AliasChoices("n_group", "num_expert_group"))]
ContextLength = Annotated[
    PositiveInt, Field(validation_alias=AliasChoices("max_position_embeddings", "model_max_length"))
]
NoNoise = Annotated[float, Field(ge=0, le=0)]  # a rate of dropout or jitter, which the decoder does not have

# Fields that change the maths in ways that no family implements, each with its harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "per_layer_config": (None, {}),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
}
_UNSET_ROPE = ("rope_type", "default"), ("rope_theta", None)  # transformers ignores these beside a RoPE for each type
_MAX_EXPERTS = 2**14
_OUTER_FIELDS = ("model_type", "tie_word_embeddings", "quantization_config")  # these override the text section's


class Family(BaseModel):
    model_config = ConfigDict(frozen=True)
    text_section: ClassVar[str | None] = None  # where a multimodal config has the text model's fields
    backbone_name: ClassVar[str] = "model"
    head_name: ClassVar[str] = "lm_head"
    tensor_names: ClassVar[TensorNames] = TensorNames()
    layer_norms: ClassVar[LayerNorms] = LayerNorms()

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    attention_dropout: float | None = 0.0
    quantization_config: QuantizationConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if cls.text_section:
            if not isinstance(text := config.get(cls.text_section), dict):
                raise ValueError(f"{cls.text_section} should be an object")
            config = text | {field: config[field] for field in _OUTER_FIELDS if config.get(field) is not None}
        for field, harmless in _UNSUPPORTED.items():
            if field not in cls.model_fields and config.get(field) not in harmless:
                raise ValueError(f"{field} is set, and graftwork does not support it")
        return cls.normalize_config(config)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (moe := self.decoder_spec().moe) and moe.top_k > moe.experts:
            raise ValueError(f"num_experts_per_tok is {moe.top_k}, with only {moe.experts} experts")
        if moe and moe.experts > _MAX_EXPERTS:
            raise ValueError(f"there are {moe.experts:,} experts, and at most {_MAX_EXPERTS:,} are supported")
        return self

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> "type[Family]":
        """The class that reads this config, for a `model_type` that covers several kinds of model.

        Raise a ValueError for a kind that has no native form. Under `backend=auto`, transformers then runs it.
        """
        return cls

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the raw config before it is validated, for fields that have several forms."""
        return config

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def effective_vocab_size(self) -> int:
        """The number of token ids. Any further rows of the head are padding."""
        return self.vocab_size

    @property
    def num_mtp_layers(self) -> int:
        """The layers for multi-token prediction, which checkpoints number after the model's own layers."""
        return 0

    @property
    def unused_tensors(self) -> dict[str, str]:
        """Like `TensorNames.skipped`, for stored tensors that only this config leaves without a use."""
        return {}

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    @abstractmethod
    def mixer(self, layer: int) -> MixerSpec: ...

    @abstractmethod
    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec: ...

    def decoder_spec(self) -> DecoderSpec:
        layers = tuple(
            LayerSpec(self.mixer(index), self.feed_forward(index), norms=self.layer_norms)
            for index in range(self.num_hidden_layers)
        )
        pad_token_id = self.pad_token_id
        if pad_token_id is not None and not -self.vocab_size <= pad_token_id < self.vocab_size:
            pad_token_id = None  # the embedding has no such row
        return DecoderSpec(
            self.vocab_size,
            self.hidden_size,
            layers,
            self.rms_norm_eps,
            self.tie_word_embeddings,
            pad_token_id,
            head_padding=self.vocab_size - self.effective_vocab_size,
            backbone_name=self.backbone_name,
            head_name=self.head_name,
        )

    def layer_has_type(self, field: str, layer: int, wanted: object, otherwise: bool) -> bool:
        """Look a layer up in a per-layer list such as `layer_types`. Return `otherwise` if the config has none."""
        if (types := getattr(self, field)) is None:
            return otherwise
        if len(types) != self.num_hidden_layers:
            raise ValueError(f"{field} has {len(types)} entries for {self.num_hidden_layers} layers")
        return types[layer] == wanted


class Multimodal:
    """List this before a text family, to read that model from a checkpoint that also has vision or audio towers."""

    text_section: ClassVar[str | None] = "text_config"
    backbone_name: ClassVar[str] = "model.language_model"


class RotaryFamily(Family):
    """Grouped-query attention with rotary positions, and a gated MLP."""

    default_theta: ClassVar[float] = 10_000.0
    default_scaling: ClassVar[dict[str, Any]] = {}
    default_rotary_factor: ClassVar[float | None] = None  # None if the family has no partial_rotary_factor

    head_dim: PositiveInt | None = None
    rope_parameters: RopeParameters

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        given = config.get("rope_scaling") or config.get("rope_parameters") or cls.default_scaling
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise ValueError("rope_parameters (rope_scaling) should be one flat object for all layers")
        context = config.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        rope = {"rope_theta": cls.default_theta, "original_max_position_embeddings": context}
        rope |= {field: config[field] for field in ("rope_theta", "partial_rotary_factor") if field in config} | given
        if original := config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = original
        return config | {"rope_parameters": rope}

    @field_validator("hidden_act")
    @classmethod
    def _check_activation(cls, name: str) -> str:
        if name not in ACTIVATIONS:
            raise ValueError(f"should be one of {', '.join(ACTIVATIONS)}")
        return name

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.extended_context)

    @property
    def rotary_dim(self) -> int:
        return self._rotary_dim(self.rope_parameters, self._head_dim)

    def _rotary_dim(self, rope: RopeParameters, head_dim: int) -> int:
        if rope.rope_type == "proportional":
            return head_dim
        factor = rope.partial_rotary_factor or self.default_rotary_factor or 1
        if self.default_rotary_factor is None and factor != 1:
            raise ValueError(f"partial_rotary_factor is set, and {self.model_type} does not support it")
        return int(head_dim * factor)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @cached_property
    def rope(self) -> RopeSpec:
        # Partial RoPE may have an odd width, and then rotates one more column.
        is_whole = self.default_rotary_factor is None or self.rotary_dim == self._head_dim
        if not self.rotary_dim or (self.rotary_dim % 2 and is_whole):
            raise ValueError(f"rotary positions need an even share of head_dim, not {self.rotary_dim}")
        return self.rope_parameters.build(self.rotary_dim, self.max_position_embeddings)

    def attention(self) -> AttentionSpec:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_attention_heads % kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        return AttentionSpec(self.num_attention_heads, kv_heads, self._head_dim, self._head_dim**-0.5, self.rope)

    def mixer(self, layer: int) -> MixerSpec:
        return self.attention()

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        return MlpSpec(self.intermediate_size, self.activation)


class SlidingRopeFamily(RotaryFamily):
    """Sliding and full attention take turns, and each has its own RoPE. `rope_parameters` is that of full attention."""

    default_sliding_theta: ClassVar[float] = 10_000.0

    sliding_rope_parameters: RopeParameters
    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Older configs give `rope_theta` and `rope_scaling` for full attention, and `rope_local_base_freq`."""
        by_type, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
        if isinstance(by_type, dict):
            by_type = {key: value for key, value in by_type.items() if (key, value) not in _UNSET_ROPE}
        parts = (by_type, scaling, *by_type.values()) if isinstance(by_type, dict) else (by_type,)
        if not all(isinstance(part, dict) for part in parts) or set(by_type) - set(get_args(LayerType)):
            raise ValueError("rope_parameters should have one object for each of full_attention and sliding_attention")
        full = config | {"rope_scaling": by_type.get("full_attention", {}) | scaling, "rope_parameters": None}
        theta = config.get("rope_local_base_freq", cls.default_sliding_theta)
        sliding = full | {"rope_scaling": {"rope_theta": theta} | by_type.get("sliding_attention", {})}
        sliding_rope = super().normalize_config(sliding)["rope_parameters"]
        return super().normalize_config(full) | {"sliding_rope_parameters": sliding_rope}

    @abstractmethod
    def is_sliding(self, layer: int) -> bool: ...

    def layer_attention(self, layer: int, head_dim: int | None = None) -> AttentionSpec:
        head_dim, is_sliding = head_dim or self._head_dim, self.is_sliding(layer)
        parameters = self.sliding_rope_parameters if is_sliding else self.rope_parameters
        if self._rotary_dim(parameters, head_dim) % 2:
            raise ValueError(f"rotary positions need an even head_dim, not {head_dim}")
        rope = parameters.build(head_dim, self.max_position_embeddings)
        window = self.sliding_window if is_sliding else None
        return replace(self.attention(), head_dim=head_dim, scale=head_dim**-0.5, rope=rope, window=window)


class LatentAttentionFields(Family):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: NonNegativeInt = 64
    v_head_dim: PositiveInt = 128
    attention_bias: bool = False

    def latent_attention(self) -> LatentAttentionSpec:
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("num_key_value_heads should equal num_attention_heads in latent attention")
        sizes = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return LatentAttentionSpec(self.num_attention_heads, self.q_lora_rank, *sizes, bias=self.attention_bias)


class SigmoidMoeFields(Family):
    """DeepSeek-V3's MoE: a few dense layers, and then layers of grouped routed experts and shared experts."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: NonNegativeInt = 1
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt = 2048
    num_experts: ExpertCount = 256
    num_experts_per_tok: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts_per_tok", "num_experts_per_token")
    )
    n_shared_experts: NonNegativeInt = Field(1, validation_alias=AliasChoices("n_shared_experts", "num_shared_experts"))
    norm_topk_prob: bool = Field(True, validation_alias=AliasChoices("norm_topk_prob", "moe_renormalize"))
    scoring_func: Literal["sigmoid"] = Field(
        "sigmoid", validation_alias=AliasChoices("scoring_func", "moe_router_activation_func")
    )
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: GroupCount = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, remainder = divmod(self.num_experts, self.n_group)
        if self.n_group > 1 and (remainder or size < 2 or size * self.topk_group < self.num_experts_per_tok):
            raise ValueError(
                "n_group (num_expert_group) should give equal groups of 2 or more, and topk_group enough to choose from"
            )
        return self

    @property
    def num_mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    def feed_forward(self, layer: int) -> MlpSpec | MoeSpec:
        is_dense = self.layer_has_type("mlp_layer_types", layer, "dense", otherwise=layer < self.first_k_dense_replace)
        return MlpSpec(self.intermediate_size, self.activation) if is_dense else self.experts()

    def experts(self) -> MoeSpec:
        shared = self.n_shared_experts * self.moe_intermediate_size
        return MoeSpec(
            self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            self.activation,
            self.norm_topk_prob,
            sigmoid=SigmoidRoutingSpec(self.routed_scaling_factor, self.n_group, self.topk_group),
            shared=MlpSpec(shared, self.activation, name="shared_experts") if shared else None,
        )
