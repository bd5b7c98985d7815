"""The embedding, and what an adapter does to it: LoRA, a trained copy of the table, or trained rows of some tokens.

Shapes: T tokens, H hidden size.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.forward_batch import LoraContext
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.layers.adaptable import LoraModule
from graftwork.layers.base import QuantizableModule
from graftwork.layers.norm import RMSNorm
from graftwork.lora.weights import WHOLE


class AdaptedEmbedding(LoraModule):
    """To LoRA, the table is a row-parallel projection of one-hot rows: A is [rank, tokens], and B is [H, rank]."""

    tp: RankGroup
    padding_row: int | None  # as in PEFT, looking it up gives no gradient

    def lora_shards(self, part: str, rank: int, shared: bool = False) -> tuple[ShardSpec, ShardSpec]:
        table, dp_group = self.shard.region, self.shard.dp_group
        a = Region((rank, table.shape[0]), ((range(rank),), table.spans[0]))
        return ShardSpec(a, dp_group=dp_group), ShardSpec(Region.full([table.shape[1], rank]), self.tp, dp_group)

    def adapt_rows(self, rows: Tensor, indices: Tensor, lora: LoraContext) -> Tensor:
        """`rows` [T, H] are the base's for `indices` [T], which count from this rank's first token."""
        return self.for_each_adapter(lora, rows, indices, self._adapt)

    def needs_own_code(self, adapter: str | None) -> bool:
        return adapter in self._layers

    def _adapt(self, adapter: str | None, rows: Tensor, indices: Tensor) -> Tensor:
        if layer := self.lora_layers(adapter).get(WHOLE):
            low_rank = F.embedding(indices, layer.a.T, self.padding_row) * layer.scale
            return rows + self.linear(low_rank.to(rows.dtype), layer.b)
        copy = self.copy_layers(adapter)["weight"]
        if copy.is_whole:
            return F.embedding(indices, copy.values, self.padding_row).to(rows.dtype)
        slots = copy.slots.index_select(0, indices)
        padding_slot = None if self.padding_row is None else copy.slot_of.get(self.padding_row)
        trained = F.embedding(slots.clamp(min=0), copy.values, padding_slot)
        return torch.where((slots >= 0)[:, None], trained.to(rows.dtype), rows)


class VocabParallelEmbedding(QuantizableModule, AdaptedEmbedding):
    """TP splits the vocabulary. Each rank gives zeros for the other ranks' tokens, and an all-reduce sums them."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        mesh: Mesh,
        *,
        scale: float,
        pad_token_id: int | None,
        norm_eps: float | None,
        is_tied: bool = False,
        is_short: bool = False,
    ) -> None:
        """With `is_short`, the model has tokens past the end of this table, which get zeros too."""
        region = Region.full([vocab_size, width]).split(0, mesh.tp.rank, mesh.tp.size)
        pp_group = mesh.tied_embedding if is_tied else SINGLE_RANK
        super().__init__(ShardSpec(region, dp_group=mesh.dp_cp, pp_group=pp_group))
        self.tp, self.scale = mesh.tp, scale
        self.local_ids = mesh.tp.shard_range(vocab_size)
        self.has_every_token = mesh.tp.size == 1 and not is_short
        self.embed_norm = nn.Identity() if norm_eps is None else RMSNorm(width, norm_eps, mesh)
        pad_id = None if pad_token_id is None else pad_token_id % vocab_size
        self.padding_row = self.local_ids.index(pad_id) if pad_id is not None and pad_id in self.local_ids else None
        self.read_rows: Callable[[Tensor], Tensor] | None = None  # looks up rows, if the table is offloaded

    def forward(self, tokens: Tensor, dtype: torch.dtype, lora: LoraContext) -> Tensor:
        offsets = rows = tokens
        if not self.has_every_token:
            offsets = tokens - self.local_ids.start
            rows = offsets.clamp(0, len(self.local_ids) - 1)
        if self.read_rows:
            local = self.read_rows(rows)
        else:  # in the stored dtype, so that only the selected rows are cast
            local = F.embedding(rows, self.dense_weight(self.weight.dtype), self.padding_row)
        local = self.adapt_rows(local.to(torch.promote_types(local.dtype, dtype)), rows, lora)
        local = local if self.has_every_token else local * (rows == offsets)[:, None]
        embedded = self.tp.reduce_from_tp(local, lora.is_sharded)
        return self.embed_norm((embedded if self.scale == 1 else embedded * self.scale).to(dtype))
