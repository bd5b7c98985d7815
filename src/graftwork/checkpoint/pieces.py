"""Matches a checkpoint's tensors with a decoder's parameters, and proves that they fill it with nothing left over."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from graftwork.checkpoint.packed import Decoded, Readable
from graftwork.checkpoint.places import Place, Placed
from graftwork.checkpoint.regions import FLOAT_TYPES, StoredTensor
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder
from graftwork.nn.experts import UP
from graftwork.nn.linear import GroupedLinear
from graftwork.nn.weighted import Holding
from graftwork.parallel.shard import Box
from graftwork.targets.families import Stored
from graftwork.targets.inventory import Inventory

_DERIVED = ".rotary_emb.inv_freq"  # stored by older versions of transformers, and a function of the config


@dataclass(frozen=True)
class Piece:
    """A block of a parameter, and where it is stored."""

    tensor: str
    tensor_shape: tuple[int, ...]  # that the config implies
    parameter: str
    index: tuple[int | slice, ...] = ()  # into the parameter; an integer first, for one expert
    place: Place = field(default_factory=Place)

    def box(self, shape: Sequence[int]) -> Box:
        parts = zip(shape, (*self.index, *[slice(None)] * len(shape)), strict=False)
        return tuple(range(part, part + 1) if isinstance(part, int) else range(size)[part] for size, part in parts)


class Pieces:
    def __init__(self, model: str, tensors: Mapping[str, Readable], inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._model, self._inventory, self._decoder = model, inventory, decoder
        self._stacks = {name for name, each in decoder.projections().items() if isinstance(each, GroupedLinear)}
        parts = {name: inventory.skipped_part(name, len(decoder.spec.layers)) for name in tensors}
        self.skipped = {name: tensors[name] for name, part in parts.items() if part}
        self.skipped_parts = Counter(filter(None, parts.values()))
        self.stored = {name: each for name, each in tensors.items() if not (parts[name] or name.endswith(_DERIVED))}
        shapes = {name: tuple(each.shape) for name, each in decoder.base_parameters().items()}
        self._by_parameter = {name: self._find(name, shape) for name, shape in shapes.items()}
        self.by_tensor: dict[str, list[Piece]] = {}
        for piece in chain.from_iterable(self._by_parameter.values()):
            self.by_tensor.setdefault(piece.tensor, []).append(piece)
        self._shaped_tensors: dict[str, Readable] = {}
        for name, stored in self.stored.items():
            if name not in self.by_tensor:
                raise UserError(f"{stored.path} holds {name}, for which config.json describes no place.")
            if stored.kind not in FLOAT_TYPES:
                raise UserError(f"{stored.path}: {name} is {stored.kind}; weights quantised so are not supported.")
            self._shaped_tensors[name] = self._shaped(name, stored, self.by_tensor[name][0].tensor_shape)

    def readers(self, parameters: Container[str]) -> Iterator[tuple[Piece, Placed]]:
        """In the order of the files."""
        for name, stored in self._shaped_tensors.items():
            for piece in self.by_tensor[name]:
                if piece.parameter in parameters:
                    yield piece, Placed(stored, piece.place)

    def holding(self, module: str) -> Holding | None:
        """That which all the tensors of its weight are stored in."""
        stored = (self.stored[piece.tensor] for piece in self._by_parameter.get(f"{module}.weight", ()))
        found: set[Holding | None] = {
            each.codec if isinstance(each, Decoded) else "bfloat16" if each.kind == "BF16" else None for each in stored
        }
        return found.pop() if len(found) == 1 else None

    def _shaped(self, name: str, stored: Readable, wanted: tuple[int, ...]) -> Readable:
        """A vector may be stored with more axes of size 1, or with zeros after it."""
        if stored.shape == wanted:
            return stored
        multiple = self._inventory.naming.padded.get(name.rpartition(".")[2], 1)
        is_vector = len(wanted) == 1 and (length := math.prod(stored.shape)) in stored.shape
        if (
            is_vector
            and isinstance(stored, StoredTensor)
            and length in (wanted[0], -(-wanted[0] // multiple) * multiple)
        ):
            return stored._replace(shape=wanted)
        raise UserError(f"{stored.path}: {name} has shape {stored.shape}, but config.json gives {wanted}.")

    def _find(self, parameter: str, shape: tuple[int, ...]) -> list[Piece]:
        """The pieces of a parameter, under whichever of its spellings the checkpoint uses."""
        module, _, leaf = parameter.rpartition(".")
        is_stack, tied, stored = module in self._stacks, self._decoder.tied_names, self.stored
        if parameter in tied:  # either is stored, or both
            rows = (row for name in tied for row in self._inventory.spellings(name.removesuffix(".weight"), False))
            names = [row.tensors[0] for row in rows]
            spellings = [
                [Piece(name, shape, parameter) for name in [each for each in names if each in stored] or names[:1]]
            ]
        elif leaf == "weight":
            spellings = [
                list(_split(row, parameter, shape, is_stack)) for row in self._inventory.spellings(module, is_stack)
            ]
        else:  # of these, only the biases of a stack are interleaved
            table = self._inventory.spellings(parameter, is_bare=True)
            spellings = [list(_split(row, parameter, shape, row.is_interleaved)) for row in table]
        pieces = next((each for each in spellings if any(p.tensor in stored for p in each)), spellings[0])
        for piece in pieces:
            if piece.tensor not in stored:
                raise UserError(f"The weights of {self._model} lack {piece.tensor}, which config.json calls for.")
        return pieces


def _split(row: Stored, parameter: str, shape: tuple[int, ...], is_stack: bool) -> Iterator[Piece]:
    blocks = [(name, slice(None)) for name in row.tensors]
    if row.is_interleaved:
        parities = (0, 1) if f"gate_{UP}" in parameter else (int(UP in parameter),)
        blocks = [(row.tensors[0], slice(parity, None, 2)) for parity in parities]
    height = shape[is_stack] // len(blocks)
    matrix = height * (1 + row.is_interleaved), *shape[is_stack + 1 :]
    for block, (name, taken) in enumerate(blocks):
        rows, holds_all = slice(block * height, (block + 1) * height), is_stack and "{expert}" not in name
        whole = *shape[:holds_all], *(matrix[::-1] if row.is_transposed else matrix)
        for expert in range(shape[0]) if is_stack else [None]:
            place = Place(expert if holds_all else None, row.is_transposed, taken)
            yield Piece(
                name.format(expert=expert), whole, parameter, (rows,) if expert is None else (expert, rows), place
            )
