"""Matches a checkpoint's tensors with a decoder's parameters, and proves that they fill it with nothing left over."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graftwork.checkpoint.packed import DecodedTensor, Readable
from graftwork.checkpoint.regions import FLOAT_TYPES, StoredTensor
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder
from graftwork.nn.linear import GroupedLinear
from graftwork.nn.weighted import Holding
from graftwork.parallel.shard import Box
from graftwork.targets.families import Stored
from graftwork.targets.inventory import Inventory

_DERIVED = ".rotary_emb.inv_freq"  # stored by older versions of transformers, and a function of the config


@dataclass(frozen=True)
class Piece:
    """A stored tensor, and where in a parameter it lies."""

    tensor: str
    parameter: str
    index: tuple[int | slice, ...] = ()  # an integer first, for a tensor of one expert

    def box(self, shape: Sequence[int]) -> Box:
        parts = zip(shape, (*self.index, *[slice(None)] * len(shape)), strict=False)
        return tuple(range(part, part + 1) if isinstance(part, int) else range(size)[part] for size, part in parts)

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(len, self.box(whole)))[sum(isinstance(part, int) for part in self.index) :]


class Pieces:
    def __init__(self, model: str, tensors: Mapping[str, Readable], inventory: Inventory, decoder: Decoder) -> None:
        """`decoder` is the whole model's."""
        self._model, self._inventory, self._decoder = model, inventory, decoder
        self._stacks = {name for name, each in decoder.projections().items() if isinstance(each, GroupedLinear)}
        self.skipped = {name: each for name, each in tensors.items() if name.startswith(inventory.naming.skipped)}
        self.stored = {
            name: each for name, each in tensors.items() if name not in self.skipped and not name.endswith(_DERIVED)
        }
        shapes = {name: tuple(each.shape) for name, each in decoder.base_parameters().items()}
        self._by_parameter = {name: self._find(name, shape) for name, shape in shapes.items()}
        self.by_tensor = {piece.tensor: piece for pieces in self._by_parameter.values() for piece in pieces}
        self.readable: dict[str, Readable] = {}  # as `stored`, in the shapes of the pieces
        for name, stored in self.stored.items():
            if (piece := self.by_tensor.get(name)) is None:
                raise UserError(f"{stored.path} holds {name}, for which config.json describes no place.")
            if stored.kind not in FLOAT_TYPES:
                raise UserError(f"{stored.path}: {name} is {stored.kind}; weights quantised so are not supported.")
            self.readable[name] = self._shaped(name, stored, piece.shape(shapes[piece.parameter]))

    def holding(self, module: str) -> Holding | None:
        """That which all the tensors of its weight are stored in."""
        stored = (self.stored[piece.tensor] for piece in self._by_parameter.get(f"{module}.weight", ()))
        found: set[Holding | None] = {
            each.codec if isinstance(each, DecodedTensor) else "bfloat16" if each.kind == "BF16" else None
            for each in stored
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
            spellings = [[Piece(name, parameter) for name in tied if name in stored] or [Piece(parameter, parameter)]]
        elif leaf == "weight":
            table = self._inventory.spellings(module, is_stack)
            spellings = [list(_split(row, parameter, shape, is_stack)) for row in table]
        else:
            spellings = [
                [Piece(row.tensors[0], parameter)] for row in self._inventory.spellings(parameter, is_bare=True)
            ]
        pieces = next((each for each in spellings if any(p.tensor in stored for p in each)), spellings[0])
        for piece in pieces:
            if piece.tensor not in stored:
                raise UserError(f"The weights of {self._model} lack {piece.tensor}, which config.json calls for.")
        return pieces


def _split(row: Stored, parameter: str, shape: tuple[int, ...], is_stack: bool) -> Iterator[Piece]:
    height = shape[is_stack] // len(row.tensors)
    for block, name in enumerate(row.tensors):
        rows = slice(block * height, (block + 1) * height)
        if "{expert}" in name:
            for expert in range(shape[0]):
                yield Piece(name.format(expert=expert), parameter, (expert, rows))
        else:
            yield Piece(name, parameter, (*[slice(None)] * is_stack, rows))
