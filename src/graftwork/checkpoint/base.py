"""A model's weights in Hugging Face's layout: loaded into the decoder, and written back."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graftwork.checkpoint.base_export import BaseExport
from graftwork.checkpoint.pieces import Pieces
from graftwork.checkpoint.places import Placed
from graftwork.checkpoint.stored_model import StoredModel
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder
from graftwork.models.source import ModelSource
from graftwork.nn.weighted import Holding
from graftwork.ops.codecs import Codec
from graftwork.parallel.holdings import Holdings
from graftwork.parallel.shard import Index
from graftwork.targets.inventory import Inventory

_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


class Quantised(NamedTuple):
    codec: Codec
    scales: Tensor


class BaseWeights:
    """Opening one reads the shards' headers alone, and checks them against the decoder."""

    def __init__(self, source: ModelSource, inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._source, self._decoder = source, decoder
        self._model = StoredModel(source.name, inventory).decoded()
        self._pieces = Pieces(source.name, self._model.tensors, inventory, decoder)

    @property
    def skipped(self) -> Mapping[str, int]:
        """The tensors that are not loaded, counted by the part that they belong to."""
        return self._pieces.skipped_parts

    def holding(self, module: str) -> Holding | None:
        return self._pieces.holding(module)

    def load(self, weights: Holdings, quantised: Mapping[str, Quantised]) -> str:
        """Fills what this rank holds, a block at a time. Returns a fingerprint of the config and all ranks' weights.

        A weight in `quantised` has its own shard in `weights`, and its codes for a tensor.
        """
        sums: Counter[str] = Counter()
        for each in weights.world.each(lambda: self._fill(weights, quantised)):
            sums.update(each)
        config = {key: value for key, value in self._source.config.items() if key not in _UNHASHED_CONFIG}
        return hashlib.sha256(json.dumps([config, sums], sort_keys=True).encode()).hexdigest()

    def export(self, folder: Path, weights: Holdings) -> None:
        """Writes the weights with the source's towers, config and tokenizer."""
        BaseExport(self._pieces, self._decoder, weights).write(folder)
        if weights.world.rank == 0:
            self._model.write_config(folder, {"dtype": self._decoder.runtime.dtype_name}, is_decoded=True)
            self._model.copy_companions(folder)

    def _fill(self, weights: Holdings, quantised: Mapping[str, Quantised]) -> Counter[str]:
        """Returns a sum over what this rank owns of each tensor, which is cheap and adds up over any layout."""
        sums: Counter[str] = Counter()
        tied, filled = self._decoder.tied_names, set()
        for piece, stored in self._pieces.readers(weights.held):
            parameter, shard = weights.held[piece.parameter]
            for inside, held in shard.region.overlaps(piece.box(shard.region.shape)):
                index = inside[-len(stored.shape) :]
                if piece.parameter in quantised:
                    codec, scales = quantised[piece.parameter]
                    codes, factors, block = _encoded(stored, index, codec)
                    parameter.detach()[held[:-1]], scales.detach()[held[:-1]] = codes, factors
                else:
                    block, target = stored.read(index), parameter.detach()[held]
                    if not (piece.parameter in tied and piece.parameter in filled):
                        target.copy_(block)
                    elif not torch.equal(target, block.to(target)):
                        path = self._pieces.stored[piece.tensor].path
                        raise UserError(
                            f"{path}: {tied[1]} differs from the embedding, but config.json ties them. "
                            "Set tie_word_embeddings to false."
                        )
                if piece.parameter in weights.owned:  # of the file's own bytes, however they are held
                    sums[piece.tensor] += sum(map(_checksum, stored.own_blocks(index) if stored.codec else [block]))
            filled.add(piece.parameter)
        return sums


def _encoded(stored: Placed, index: Index, codec: Codec) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales of the groups that a block touches, and the block itself, unless it was not decoded."""
    *rows, columns = index
    groups = codec.groups(columns)
    if stored.codec == codec:
        return *stored.encoded(rows[0], groups), torch.empty(0)
    start = groups.start * codec.group
    values = stored.read((*rows, slice(start, min(groups.stop * codec.group, stored.shape[-1]))))
    return *codec.encode(values), values[..., columns.start - start : columns.stop - start]


def _checksum(block: Tensor) -> int:
    return int(block.contiguous().view(torch.uint8 if block.itemsize == 1 else torch.int16).numpy().sum(dtype=np.int64))
