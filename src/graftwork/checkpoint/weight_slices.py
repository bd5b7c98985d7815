"""Reads the parts of a checkpoint's matrices that lie in one rank's shard, and converts them to their format."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from graftwork.checkpoint.weight_mapping import MatrixReader, ParameterSlice
from graftwork.distributed.sharding import Index, Region
from graftwork.kernels.quantization import QuantCodec, rows_to_quantize_at_once

_BLOCK_ELEMENTS = 2**23  # read at once, which bounds the memory that loading takes beside the weights


def local_blocks(piece: ParameterSlice, reader: MatrixReader, region: Region) -> Iterator[tuple[Index, Index]]:
    """Yields (index for the reader, index into the local tensor) of each block of rows that `region` has."""
    axes = len(reader.shape)
    for piece_index, local_index in region.overlaps(piece.box(region.shape)):
        rows, *columns = piece_index[-axes:]
        height = max(1, _BLOCK_ELEMENTS // math.prod(span.stop - span.start for span in columns))
        shift = local_index[-axes].start - rows.start
        for start in range(rows.start, rows.stop, height):
            stop = min(start + height, rows.stop)
            local_rows = slice(start + shift, stop + shift)
            yield (slice(start, stop), *columns), (*local_index[:-axes], local_rows, *local_index[-axes:][1:])


def load_quantized(
    reader: MatrixReader, index: Index, codec: QuantCodec, codes: Tensor, scales: Tensor
) -> Tensor | None:
    """Fills `codes` and `scales` with the groups that cover a slice. Returns the slice, if it is stored unquantized.

    The rounding runs on their device, which holds only a block of the stored rows at a time.
    """
    rows, columns = index
    groups = codec.groups_covering(columns)
    if reader.codec == codec:
        reader.read_quantized_into(rows, groups, codes, scales)
        return None
    covered = slice(groups.start * codec.group_size, min(groups.stop * codec.group_size, reader.shape[-1]))
    width = covered.stop - covered.start
    if reader.codec:
        source = list(reader.read_quantized(rows, reader.codec.groups_covering(covered)))
    else:
        source = [reader.read((rows, covered))]
    height = rows_to_quantize_at_once(width, codes.device)
    for start in range(0, len(codes), height):
        block = slice(start, start + height)
        values, *stored_scales = (tensor[block].to(codes.device, non_blocking=True) for tensor in source)
        if reader.codec:
            first = covered.start % reader.codec.group_size
            values = reader.codec.dequantize(values, stored_scales[0], torch.float32)[:, first : first + width]
        codes[block], scales[block] = codec.quantize(values)
    own_columns = slice(columns.start - covered.start, columns.stop - covered.start)
    return None if reader.codec else source[0][:, own_columns]


def checksum(reader: MatrixReader, index: Index, values: Tensor | None = None) -> int:
    """A sum over a slice's stored bytes, so that those of disjoint slices add up. `values` saves reading it again."""
    if reader.codec:
        blocks = reader.read_raw(index)
    else:  # without the rows of added tokens, which do not make it another model
        blocks = [(reader.read(index) if values is None else values)[: max(0, reader.num_stored_rows - index[0].start)]]
    words = (block.contiguous().view(torch.uint8 if block.itemsize == 1 else torch.int16) for block in blocks)
    return sum(int(block.numpy().sum(dtype=np.int64)) for block in words)
