"""Loads a Hugging Face checkpoint into the decoder. Each rank reads only the slices that it needs."""

import hashlib
import json
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graftwork.checkpoint.base_export import BaseWeightsWriter
from graftwork.checkpoint.hf_checkpoint import HfCheckpoint
from graftwork.checkpoint.weight_mapping import WeightMapping
from graftwork.checkpoint.weight_slices import checksum, load_quantized, local_blocks
from graftwork.checkpoint.weight_source import WeightSource
from graftwork.distributed.sharding import Region, ShardedStateDict
from graftwork.errors import UserError
from graftwork.kernels.quantization import QuantCodec
from graftwork.layers.base import QuantizableModule, WeightFormat
from graftwork.models.backends import AnyModel
from graftwork.models.schema import ModelSchema
from graftwork.models.source import ModelSource

_UNHASHED_CONFIG = ("transformers_version", "_name_or_path")


class QuantState(NamedTuple):
    """The format and scales of a quantized parameter, whose own tensor holds the packed values (the codes)."""

    codec: QuantCodec
    scales: Tensor


class BaseWeights:
    """Constructing one reads only the shards' headers, and checks them against the unsharded `decoder`."""

    def __init__(self, source: ModelSource, schema: ModelSchema, decoder: AnyModel) -> None:
        self._source, self._decoder = source, decoder
        self._checkpoint = HfCheckpoint(source.name, schema, on_all_ranks=True).dequantized().with_added_rows()
        self._mapping = WeightMapping(source.name, self._checkpoint.tensors, self._checkpoint.schema, decoder)
        # How many tensors of each part, such as the vision tower, are not loaded.
        self.skipped: Mapping[str, int] = self._mapping.skipped_parts

    def stored_format(self, module: str) -> WeightFormat | None:
        return self._mapping.stored_format(module)

    def load(
        self, weights: ShardedStateDict, quantized: Mapping[str, QuantState], offloaded: Mapping[str, QuantizableModule]
    ) -> tuple[str, WeightSource]:
        """Fills this rank's shards, except those of the `offloaded` modules, for which it returns a source.

        It also returns a fingerprint of the config and of the weights of all ranks, offloaded or not.
        For a name in `quantized`, the tensor in `weights` holds codes, but its shard describes the dequantized weight.
        """
        self._checkpoint.download(self._tensors_to_read(weights))
        source = WeightSource(self._mapping, offloaded)
        resident = weights.local.keys() - {f"{name}.weight" for name in offloaded}

        def load_local() -> list[Counter[str]]:
            return [self._load_local(weights, quantized, resident), source.checksums(weights.owned)]

        checksums: Counter[str] = Counter()
        for part in chain.from_iterable(weights.world.run_on_all(load_local)):
            checksums.update(part)
        return self._digest(checksums), source

    def read(self, parameter: str, region: Region) -> Tensor:
        """A region of a parameter, as the checkpoint has it, in fp32 on the host."""
        tied = (first for first, names in self._mapping.tied_names.items() if parameter in names)
        values = torch.empty(region.local_shape)
        for piece, reader in self._mapping.readers_of(next(tied, parameter), None):
            for index, local_index in local_blocks(piece, reader, region):
                values[local_index] = reader.read(index)
        return values

    def fingerprint(self) -> str:
        """That of `load`, with only one tensor in memory at a time."""
        self._checkpoint.download(self._mapping.stored)
        checksums: Counter[str] = Counter()
        for piece, reader in self._mapping.readers(self._decoder.base_parameters()):
            checksums[piece.tensor] += checksum(reader, tuple(slice(0, size) for size in reader.shape))
        return self._digest(checksums)

    def _digest(self, checksums: Counter[str]) -> str:
        config = {key: value for key, value in self._source.stored_config.items() if key not in _UNHASHED_CONFIG}
        return hashlib.sha256(json.dumps([config, checksums], sort_keys=True).encode()).hexdigest()

    def export(self, folder: Path, weights: ShardedStateDict) -> None:
        """Writes `weights` as a checkpoint, together with the source's skipped tensors, config and tokenizer."""
        BaseWeightsWriter(self._mapping, self._decoder, weights).write(folder)
        if weights.world.rank == 0:
            dtype = str(self._decoder.runtime.export_dtype).removeprefix("torch.")
            self._checkpoint.write_config(folder, {"dtype": dtype}, is_dequantized=True)
            self._checkpoint.copy_auxiliary_files(folder)

    def _tensors_to_read(self, weights: ShardedStateDict) -> Iterator[str]:
        """The checkpoint's tensors that this rank has a part of. Rank 0 also copies the skipped ones into an export."""
        for piece, _ in self._mapping.readers(weights.local):
            region = weights.local[piece.parameter].shard.region
            if any(region.overlaps(piece.box(region.shape))):
                yield piece.tensor
        if weights.world.rank == 0:
            yield from self._mapping.skipped

    def _load_local(
        self, weights: ShardedStateDict, quantized: Mapping[str, QuantState], names: Container[str]
    ) -> Counter[str]:
        """Returns checksums of the stored bytes that this rank owns. Any sharding gives the same sum over ranks."""
        checksums: Counter[str] = Counter()
        tied, loaded = self._mapping.tied_names, set()
        for piece, reader in self._mapping.readers(names):
            parameter, shard = weights.local[piece.parameter]
            for index, local_index in local_blocks(piece, reader, shard.region):
                if piece.parameter in quantized:
                    state, rows = quantized[piece.parameter], local_index[:-1]
                    codes, scales = (part.detach()[rows].view(-1, part.shape[-1]) for part in (parameter, state.scales))
                    block = load_quantized(reader, index, state.codec, codes, scales)
                else:
                    block, target = reader.read(index), parameter.detach()[local_index]
                    if not (piece.parameter in tied and piece.parameter in loaded):
                        target.copy_(block)
                    elif not torch.equal(target, block.to(target)):
                        path = self._mapping.stored[piece.tensor].path
                        raise UserError(
                            f"{path}: {tied[piece.parameter][-1]} differs from the embedding, but config.json ties "
                            "them. Set tie_word_embeddings to false."
                        )
                if piece.parameter in weights.owned:
                    checksums[piece.tensor] += checksum(reader, index, block)
            loaded.add(piece.parameter)
        return checksums
