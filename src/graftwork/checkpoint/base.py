"""A model's weights in Hugging Face's layout: loaded into the decoder, and written back."""

import hashlib
import json
import math
from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.checkpoint.files import write_tensors
from graftwork.checkpoint.pieces import Piece, Pieces
from graftwork.checkpoint.regions import TYPES
from graftwork.checkpoint.stored_model import INDEX_FILE, SINGLE_FILE, StoredModel
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder
from graftwork.models.source import ModelSource
from graftwork.parallel.holdings import Holdings
from graftwork.targets.inventory import Inventory

SHARD_BYTES = 2**31  # an exported shard is held in memory once more while it is written
_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


class BaseWeights:
    """Opening one reads the shards' headers alone, and checks them against the decoder."""

    def __init__(self, source: ModelSource, inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._source, self._decoder, self._storages = source, decoder, decoder.base_storages()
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
        """Writes the weights under the source's names and shapes, with its towers, config and tokenizer.

        The first rank gathers a parameter at a time, and holds one file's tensors at most.
        """
        pieces, is_writer = self._pieces, weights.world.rank == 0
        sizes = {name: math.prod(pieces.stored[name].shape) * self._type(name).itemsize for name in pieces.by_tensor}
        sizes |= {name: math.prod(each.shape) * TYPES[each.kind].itemsize for name, each in pieces.skipped.items()}
        shards: list[list[str]] = [[]]
        used = 0
        for name, size in sizes.items():
            if used and used + size > SHARD_BYTES:
                shards.append([])
                used = 0
            shards[-1].append(name)
            used += size

        weight_map: dict[str, str] = {}
        gather = lru_cache(maxsize=1)(weights.gather)  # a parameter's pieces are neighbours
        for number, names in enumerate(shards, start=1):
            file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {name: pieces.skipped[name].read() for name in names if is_writer and name in pieces.skipped}
            for piece in filter(None, map(pieces.by_tensor.get, names)):
                if (whole := gather(piece.parameter)) is not None:
                    tensors[piece.tensor] = self._as_stored(piece, whole)
            if is_writer:
                write_tensors(folder / file, tensors)
            weight_map |= dict.fromkeys(names, file)
        if is_writer and len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
        if is_writer:
            self._model.write_config(folder, {"dtype": self._decoder.runtime.dtype_name}, is_decoded=True)
            self._model.copy_companions(folder)

    def _type(self, tensor: str) -> torch.dtype:
        """The compute type, unless both the source and the decoder keep this one in fp32."""
        is_exact = self._storages[self._pieces.by_tensor[tensor].parameter] != "plain"
        return torch.float32 if is_exact and self._pieces.stored[tensor].kind == "F32" else self._decoder.runtime.dtype

    def _as_stored(self, piece: Piece, whole: Tensor) -> Tensor:
        tensor, shape = whole[piece.index].to(self._type(piece.tensor)), self._pieces.stored[piece.tensor].shape
        return tensor if tensor.shape == shape else F.pad(tensor, (0, math.prod(shape) - len(tensor))).view(shape)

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
                block, target = stored.read(inside[-len(stored.shape) :]), parameter.detach()[held]
                if not (name in tied and piece.parameter in filled):
                    target.copy_(block)
                elif not torch.equal(target, block.to(target)):
                    raise UserError(
                        f"{stored.path}: {tied[1]} differs from the embedding, but config.json ties them. "
                        "Set tie_word_embeddings to false."
                    )
                if piece.parameter in weights.owned:
                    bits = block.view(torch.int16) if block.is_floating_point() else block
                    sums[name] += int(bits.numpy().sum(dtype=np.int64))
            filled.add(piece.parameter)
        return sums
