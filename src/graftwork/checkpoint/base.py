"""A model's weights in Hugging Face's layout: loaded into the decoder, and written back."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graftwork.checkpoint.base_export import BaseExport
from graftwork.checkpoint.packed import DecodedTensor, Readable
from graftwork.checkpoint.pieces import Pieces
from graftwork.checkpoint.stored_model import StoredModel
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder
from graftwork.models.source import ModelSource
from graftwork.parallel.holdings import Holdings
from graftwork.parallel.shard import Index
from graftwork.targets.inventory import Inventory

_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


class BaseWeights:
    """Opening one reads the shards' headers alone, and checks them against the decoder."""

    def __init__(self, source: ModelSource, inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._source, self._decoder = source, decoder
        self._model = StoredModel(source.name, inventory)
        self._pieces = Pieces(source.name, self._model.tensors, inventory, decoder)

    @property
    def skipped(self) -> list[str]:
        """Tensors of the model's towers, which are not loaded."""
        return list(self._pieces.skipped)

    def load(self, weights: Holdings) -> str:
        """Fills what this rank holds, a block at a time. Returns a fingerprint of the config and all ranks' weights."""
        sums: Counter[str] = Counter()
        for each in weights.world.each(lambda: self._fill(weights)):
            sums.update(each)
        config = {key: value for key, value in self._source.config.items() if key not in _UNHASHED_CONFIG}
        return hashlib.sha256(json.dumps([config, sums], sort_keys=True).encode()).hexdigest()

    def export(self, folder: Path, weights: Holdings) -> None:
        """Writes the weights with the source's towers, config and tokenizer."""
        BaseExport(self._pieces, self._decoder, weights).write(folder)
        if weights.world.rank == 0:
            self._model.write_config(folder, {"dtype": self._decoder.runtime.dtype_name}, is_decoded=True)
            self._model.copy_companions(folder)

    def _fill(self, weights: Holdings) -> Counter[str]:
        """Returns a sum over what this rank owns of each tensor, which is cheap and adds up over any layout."""
        sums: Counter[str] = Counter()
        tied, filled = self._decoder.tied_names, set()
        for name, stored in self._pieces.readable.items():
            piece = self._pieces.by_tensor[name]
            if piece.parameter not in weights.held:
                continue
            parameter, shard = weights.held[piece.parameter]
            for inside, held in shard.region.overlaps(piece.box(shard.region.shape)):
                index = inside[-len(stored.shape) :]
                block, target = stored.read(index), parameter.detach()[held]
                if not (name in tied and piece.parameter in filled):
                    target.copy_(block)
                elif not torch.equal(target, block.to(target)):
                    raise UserError(
                        f"{stored.path}: {tied[1]} differs from the embedding, but config.json ties them. "
                        "Set tie_word_embeddings to false."
                    )
                if piece.parameter in weights.owned:
                    sums.update(_checksums(name, stored, index, block))
            filled.add(piece.parameter)
        return sums


def _checksums(name: str, stored: Readable, index: Index, block: Tensor) -> dict[str, int]:
    """Of the bytes in the file, whether or not they were decoded."""
    if isinstance(stored, DecodedTensor):
        bits = {name.removesuffix("weight") + leaf: each for leaf, each in stored.own_bytes(index).items()}
    else:
        bits = {name: block.view(torch.int16) if block.is_floating_point() else block}
    return {key: int(each.numpy().sum(dtype=np.int64)) for key, each in bits.items()}
