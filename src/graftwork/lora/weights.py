"""LoRA's A and B matrices: as whole tensors between files and models, and as sharded parameters in a projection."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from graftwork.distributed.sharding import ShardedTensor, ShardSpec
from graftwork.kernels.cast_copy import use_copy
from graftwork.kernels.lora import KeyedDropout, LoraTerm
from graftwork.rng import derive_key, random_bits

WHOLE = "whole"


class LoraTarget(NamedTuple):
    """A projection by its Hugging Face name, or one part of a packed projection such as `gate_up_proj`."""

    projection: str
    part: str = WHOLE

    @property
    def name(self) -> str:
        """For example `...experts.gate_up_proj` for the whole projection, and `...experts.gate_proj` for a part."""
        return self.projection if self.part == WHOLE else f"{self.projection.rpartition('.')[0]}.{self.part}"

    @property
    def parameter_names(self) -> tuple[str, str]:
        return f"{self.name}.lora_A", f"{self.name}.lora_B"


@dataclass(frozen=True)
class LoraWeights:
    """The update `alpha / rank * b @ a` of one target."""

    a: Tensor  # [rank, in] or [experts, rank, in]
    b: Tensor  # [out, rank] or [experts, out, rank]
    alpha: float

    @property
    def is_shared(self) -> bool:
        """Whether all experts share one of the matrices, whose experts axis then has length 1."""
        return self.a.shape[:-2] != self.b.shape[:-2]

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


AdapterWeights = dict[LoraTarget, LoraWeights]


class LoraLayer(nn.Module):
    """This rank's shards of one target's A and B. They are fp32. Without `copies`, each use casts them."""

    def __init__(
        self,
        target: LoraTarget,
        weights: LoraWeights,
        shards: tuple[ShardSpec, ShardSpec],
        dropout: float,
        device: torch.device,
    ) -> None:
        super().__init__()
        a_shard, b_shard = shards
        self.a = nn.Parameter(a_shard.region.extract(weights.a).to(device, torch.float32).contiguous())
        self.b = nn.Parameter(b_shard.region.extract(weights.b).to(device, torch.float32).contiguous())
        self.sharded_tensors = ShardedTensor(self.a, a_shard), ShardedTensor(self.b, b_shard)
        self.scale, self.dropout = weights.scale, dropout
        self._dropout_key = derive_key(target.name)
        self._first_column = a_shard.region.spans[-1][0].start
        # `LoraCopies` fills these in. The first layer of joined projections also holds the one term of them all.
        self.copies: LoraTerm | None = None
        self.joined_term: LoraTerm | None = None
        # If A and B wait on the host, this gives either one's counterpart on the device.
        self.on_device: Callable[[nn.Parameter], Tensor] | None = None

    @property
    def copy_bytes(self) -> int:
        """The joined A is not counted, because each layer's copy of A is a part of it."""
        own = self.copies.a.nbytes + self.copies.b.nbytes if self.copies else 0
        return own + (self.joined_term.b.nbytes if self.joined_term else 0)

    def snapshot(self) -> Self:
        """Return a frozen copy."""
        frozen = copy(self)
        frozen._parameters = {}  # a shallow copy shares this dict with the original
        frozen.copies = frozen.joined_term = None
        frozen.a = nn.Parameter(self.a.detach().clone(), requires_grad=False)
        frozen.b = nn.Parameter(self.b.detach().clone(), requires_grad=False)
        a, b = self.sharded_tensors
        frozen.sharded_tensors = ShardedTensor(frozen.a, a.shard), ShardedTensor(frozen.b, b.shard)
        return frozen

    def term(self, columns: slice, dtype: torch.dtype, dropout_keys: Tensor | None) -> LoraTerm:
        """The operands that a kernel needs to add this update to `columns` of the projection's output."""
        dropout = None
        if dropout_keys is not None and self.dropout:
            dropout = KeyedDropout(self.dropout, random_bits(dropout_keys, self._dropout_key), self._first_column)
        copies = self.copies
        if copies is None or copies.a.dtype != dtype:
            a, b = map(self.on_device, (self.a, self.b)) if self.on_device else (self.a, self.b)
            return LoraTerm(a.to(dtype), b.to(dtype), self.scale, columns, dropout)
        a, b = use_copy(self.a, copies.a), use_copy(self.b, copies.b, self.scale / copies.scale)
        return LoraTerm(a, b, copies.scale, columns, dropout)
