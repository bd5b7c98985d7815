"""Maps the decoder's parameters to a checkpoint's tensors, and checks that none is missing or left over."""

import logging
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from graftwork.checkpoint.added_rows import StoredWithAddedRows
from graftwork.checkpoint.quantized import (
    StoredQuantized,
    StoredQuantizedMatrix,
    StoredTransposed,
    StoredWeight,
    codec_of,
    log_dequantized,
)
from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor
from graftwork.distributed.sharding import Box, Index
from graftwork.errors import UserError
from graftwork.layers.base import WeightFormat
from graftwork.layers.linear import GroupedLinear
from graftwork.layers.moe import UP_PROJ
from graftwork.models.backends import AnyModel
from graftwork.models.schema import ModelSchema
from graftwork.models.tensor_names import CheckpointTensors

log = logging.getLogger(__name__)

_INV_FREQ = ".rotary_emb.inv_freq"  # older versions of transformers stored this, but it follows from the config


class MatrixLocation(NamedTuple):
    """Where a matrix lies in a checkpoint tensor: it may be one expert of many, transposed, or only some rows."""

    expert: int | None = None
    is_transposed: bool = False
    rows: slice = slice(None)

    def view(self, tensor: Tensor) -> Tensor:
        matrix = tensor if self.expert is None else tensor[self.expert]
        return (matrix.T if self.is_transposed else matrix)[self.rows]


def locate_row_blocks(stored: CheckpointTensors, name: str) -> list[tuple[str, slice]]:
    """Splits the weight `name` into equal blocks of rows, and returns the checkpoint tensor and rows that hold each."""
    if not stored.is_interleaved:
        before, after = stored.other_rows
        return [(tensor, slice(before or None, -after or None)) for tensor in stored.tensors]
    gate, up = (stored.tensors[0], slice(0, None, 2)), (stored.tensors[0], slice(1, None, 2))
    if f"gate_{UP_PROJ}" in name:
        return [gate, up]
    return [up if UP_PROJ in name else gate]


class MatrixReader:
    """Reads slices of the matrix at a `MatrixLocation`, without reading any other expert."""

    def __init__(self, stored: StoredWeight, location: MatrixLocation) -> None:
        self.codec, self._is_transposed = codec_of(stored, location.is_transposed), location.is_transposed
        if isinstance(stored, StoredTransposed):  # the codes are the transpose of the weight
            stored, self._is_transposed = stored.matrices, not location.is_transposed
        self._stored = stored if location.expert is None else stored.at(location.expert)
        height, *rest = self._stored.shape[::-1] if self._is_transposed else self._stored.shape
        self._rows = range(height)[location.rows]
        self.shape = len(self._rows), *rest
        self.num_stored_rows = len(self._rows) - (stored.num_added if isinstance(stored, StoredWithAddedRows) else 0)

    def read(self, index: Index) -> Tensor:
        span = self._stored_span(index[0]), *index[1:]
        block = self._stored.read(span[::-1]).T if self._is_transposed else self._stored.read(span)
        return block[:: self._rows.step].contiguous()

    def read_quantized(self, rows: slice, groups: range) -> tuple[Tensor, Tensor]:
        assert isinstance(self._stored, StoredQuantizedMatrix) and not self._is_transposed
        codes, scales = self._stored.read_quantized(self._stored_span(rows), groups)
        return codes[:: self._rows.step], scales[:: self._rows.step]

    def read_into(self, index: Index, target: Tensor) -> None:
        if isinstance(self._stored, StoredTensor) and not self._is_transposed and self._rows.step == 1:
            self._stored.read((self._stored_span(index[0]), *index[1:]), target)
        else:
            target.copy_(self.read(index))

    def read_quantized_into(self, rows: slice, groups: range, codes: Tensor, scales: Tensor) -> None:
        assert isinstance(self._stored, StoredQuantizedMatrix) and not self._is_transposed
        if self._rows.step == 1:
            self._stored.read_quantized_into(self._stored_span(rows), groups, codes, scales)
        else:
            for target, stored in zip((codes, scales), self.read_quantized(rows, groups), strict=True):
                target.copy_(stored)

    def read_raw(self, index: Index) -> list[Tensor]:
        assert isinstance(self._stored, StoredQuantizedMatrix)
        blocks = self._stored.read_raw((self._stored_span(index[0]), *index[1:]))
        return [block[:: self._rows.step].contiguous() for block in blocks]

    def _stored_span(self, rows: slice) -> slice:
        """The contiguous stored rows that cover `rows`. Interleaved rows are read together and then strided."""
        return slice(self._rows[rows][0], self._rows[rows][-1] + 1)


@dataclass(frozen=True)
class ParameterSlice:
    """A slice of one of the decoder's parameters, and where the checkpoint stores it."""

    tensor: str
    tensor_shape: tuple[int, ...]  # as config.json implies it
    parameter: str
    index: tuple[int | slice, ...] = ()  # into the parameter; a leading integer selects one expert
    location: MatrixLocation = field(default_factory=MatrixLocation)

    def box(self, shape: Sequence[int]) -> Box:
        """`index` as one range per axis of a parameter with this shape."""
        parts = zip(shape, (*self.index, *[slice(None)] * len(shape)), strict=False)
        return tuple(range(part, part + 1) if isinstance(part, int) else range(size)[part] for size, part in parts)


class WeightMapping:
    def __init__(self, model: str, tensors: Mapping[str, StoredWeight], schema: ModelSchema, decoder: AnyModel) -> None:
        """`decoder` must be the unsharded model. Only its parameters' names and shapes are used."""
        self._model, self._schema, self.tied_names = model, schema, decoder.tied_names()
        self._stacked = {name for name, module in decoder.projections().items() if isinstance(module, GroupedLinear)}
        # Tensors outside the text model, such as a vision tower's, are skipped.
        own = decoder.base_parameters()  # never skipped: in a toy of `verify`, other layers reuse keys and values
        parts = {name: None if name in own else schema.skipped_part(name, decoder.spec.num_layers) for name in tensors}
        self.skipped = {name: tensors[name] for name, part in parts.items() if part}
        self.skipped_parts = Counter(filter(None, parts.values()))
        self.stored = {name: tensors[name] for name, part in parts.items() if not (part or name.endswith(_INV_FREQ))}
        self._shapes = {name: tuple(parameter.shape) for name, parameter in own.items()}
        self._integers = {name for name, weight in own.items() if not weight.is_floating_point()}
        self._by_parameter = {name: self._find_slices(name, shape) for name, shape in self._shapes.items()}
        self.by_tensor: dict[str, list[ParameterSlice]] = {}
        for piece in chain.from_iterable(self._by_parameter.values()):
            self.by_tensor.setdefault(piece.tensor, []).append(piece)
        self._validated = {name: self._validate(name, stored) for name, stored in self.stored.items()}
        quantized = (name for name, stored in self.stored.items() if isinstance(stored, StoredQuantized))
        modules = dict.fromkeys(self.by_tensor[name][0].parameter.removesuffix(".weight") for name in quantized)
        log_dequantized([module for module in modules if not self.stored_format(module)])
        if schema.quantization and schema.quantization.rounds_activations:
            log.info("Only the weights are quantized here. Activations and the KV cache stay in the compute dtype.")

    def readers(self, parameters: Container[str]) -> Iterator[tuple[ParameterSlice, MatrixReader]]:
        """Yields each slice of these parameters with its reader, in the order of the files."""
        for name, stored in self._validated.items():
            for piece in self.by_tensor[name]:
                if piece.parameter in parameters:
                    yield piece, MatrixReader(stored, piece.location)

    def readers_of(self, parameter: str, expert: int | None) -> Iterator[tuple[ParameterSlice, MatrixReader]]:
        """Yields the slices of one parameter, or of one expert of a stack, each with its reader."""
        pieces = self._by_parameter[parameter]
        if expert is not None:  # `_slices` lists all experts for each block of rows
            pieces = pieces[expert :: self._shapes[parameter][0]]
        for piece in pieces:
            yield piece, MatrixReader(self._validated[piece.tensor], piece.location)

    def stored_format(self, module: str) -> WeightFormat | None:
        """The quantized format, or bf16, that all tensors of a module's weight share. Otherwise None."""
        formats: set[WeightFormat | None] = set()
        for piece in self._by_parameter.get(f"{module}.weight", ()):
            if isinstance(stored := self.stored[piece.tensor], StoredQuantized):
                formats.add(codec_of(stored, piece.location.is_transposed))
            else:
                formats.add("bfloat16" if stored.dtype_name == "BF16" else None)
        return formats.pop() if len(formats) == 1 else None

    def _validate(self, name: str, stored: StoredWeight) -> StoredWeight:
        """Returns the tensor in its expected shape. A vector may be stored with axes of size 1, or zero-padded."""
        if name not in self.by_tensor:
            raise UserError(f"{stored.path} holds {name}, which the model in config.json does not have.")
        if stored.dtype_name not in FLOAT_DTYPES and self.by_tensor[name][0].parameter not in self._integers:
            raise UserError(f"{stored.path}: {name} is {stored.dtype_name}, a quantized format that is not supported.")
        expected = self.by_tensor[name][0].tensor_shape
        if stored.shape == expected:
            return stored
        length = math.prod(stored.shape)
        if isinstance(stored, StoredTensor) and len(expected) == 1 and length in (*stored.shape, 1):
            multiple = self._schema.names.padded.get(name.rpartition(".")[2], 1)
            if length in (expected[0], math.ceil(expected[0] / multiple) * multiple):
                return stored._replace(shape=expected)
        raise UserError(f"{stored.path}: {name} has shape {stored.shape}, but config.json gives {expected}.")

    def _find_slices(self, parameter: str, shape: tuple[int, ...]) -> list[ParameterSlice]:
        """A family's checkpoints may store a parameter in several ways. Finds the one that this checkpoint uses."""
        module, _, leaf = parameter.rpartition(".")
        ways_to_store = self._schema.checkpoint_tensors
        if parameter in self.tied_names:  # the checkpoint has the embedding, the head, or both
            owners = ((name.removesuffix(".weight"), leaf != "weight") for name in self.tied_names[parameter])
            names = [way.tensors[0] for owner in owners for way in ways_to_store(*owner)]
            present = [name for name in names if name in self.stored]
            candidates = [[ParameterSlice(name, shape, parameter) for name in present or names[:1]]]
        elif leaf == "weight":
            is_stacked = module in self._stacked
            candidates = [list(_slices(way, parameter, shape, is_stacked)) for way in ways_to_store(module, is_stacked)]
        else:  # the only interleaved tensors that are not weights are the biases of stacked experts
            ways = ways_to_store(parameter, True)
            candidates = [list(_slices(way, parameter, shape, way.is_interleaved)) for way in ways]
        used = (pieces for pieces in candidates if any(piece.tensor in self.stored for piece in pieces))
        pieces = next(used, candidates[0])
        for piece in pieces:
            if piece.tensor not in self.stored:
                raise UserError(f"The weights of {self._model} lack {piece.tensor}, which config.json calls for.")
        return pieces


def _slices(
    stored: CheckpointTensors, parameter: str, shape: tuple[int, ...], is_stacked: bool
) -> Iterator[ParameterSlice]:
    """Yields one slice for each block of a parameter's rows and, if it is stacked, for each expert."""
    blocks = locate_row_blocks(stored, parameter)
    num_rows, *columns = shape[1:] if is_stacked else shape
    height = num_rows // len(blocks)
    matrix_shape = (2 * height if stored.is_interleaved else height + sum(stored.other_rows), *columns)
    if stored.is_transposed:
        matrix_shape = matrix_shape[::-1]
    for block, (template, stored_rows) in enumerate(blocks):
        rows = slice(block * height, (block + 1) * height)
        has_expert_axis = is_stacked and "{expert}" not in template
        tensor_shape = (shape[0], *matrix_shape) if has_expert_axis else matrix_shape
        for expert in range(shape[0]) if is_stacked else [None]:
            index = (rows,) if expert is None else (expert, rows)
            location = MatrixLocation(expert if has_expert_axis else None, stored.is_transposed, stored_rows)
            yield ParameterSlice(template.format(expert=expert), tensor_shape, parameter, index, location)
