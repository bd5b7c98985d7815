"""Base weights that an adapter trains a copy of: whole, as PEFT's `modules_to_save`, or only some tokens' rows.

The base keeps its own weight, so adapters with copies share an engine as any others do.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.errors import UserError, suggest
from graftwork.lora.projections import AdaptableModel, Shape, split_layer_index
from graftwork.lora.weights import AdapterLayer

TOKEN_ROWS = ".token_rows"  # ends the name of such a parameter
ReadBase = Callable[[Region], Tensor]  # gives a region of the base's weight


@dataclass(frozen=True)
class TrainedCopy:
    tokens: tuple[int, ...] = ()  # if there are any, it has only these rows of the embedding or the head
    is_tied: bool = False  # it is the embedding's, and the head uses it too
    values: Tensor | None = None  # its first rows, or all. The others start as the base has them
    start_as: tuple[int, ...] = ()  # for each of `tokens`, the token whose row of the base it starts as, if not itself

    def shape(self, base: Shape) -> Shape:
        return (len(self.tokens), *base[1:]) if self.tokens else base

    def parameter_name(self, weight: str) -> str:
        return weight.removesuffix(".weight") + TOKEN_ROWS if self.tokens else weight

    def users(self, weight: str, model: AdaptableModel) -> tuple[str, ...]:
        """The modules in which it stands in for the base's parameter."""
        return (model.embedding_name, model.head_name) if self.is_tied else (weight.rpartition(".")[0],)

    @property
    def sources(self) -> dict[int, int]:
        """Each token, and the one whose row it starts as."""
        return dict(zip(self.tokens, self.start_as or self.tokens, strict=True))

    @property
    def starts_as_base(self) -> bool:
        return self.values is None and self.start_as in ((), self.tokens)

    def with_tokens(self, sources: Mapping[int, int]) -> Self:
        """Adds rows after the present ones, which stay as they are."""
        joined = {**self.sources, **sources, **self.sources}
        return replace(self, tokens=tuple(joined), start_as=tuple(joined.values()))

    def local_values(self, region: Region, base_shape: Shape, read_base: ReadBase) -> Tensor:
        """The initial values of a region of the copy."""
        if self.values is not None and self.values.shape == region.shape:
            return region.extract(self.values)
        rows = tuple(range(token, token + 1) for token in self.sources.values())
        local = read_base(Region.full(base_shape).with_axis(0, base_shape[0], rows) if rows else region)
        if self.values is not None:
            for index, local_index in region.overlaps(tuple(map(range, self.values.shape))):
                local[local_index] = self.values[index]
        return local


TrainedCopies = dict[str, TrainedCopy]  # by the name of the base's parameter, such as lm_head.weight


class CopyLayer(AdapterLayer):
    """This rank's shard of a copy. Token rows are few, so every rank has all, and uses those of its own tokens."""

    values: torch.nn.Parameter
    slots: Tensor  # [this rank's tokens] each one's row in `values`, or -1
    local_rows: Tensor  # the rows of `values` whose tokens this rank has
    local_tokens: Tensor  # where those tokens are among this rank's

    def __init__(self, name: str, copy: TrainedCopy, values: Tensor, shard: ShardSpec, token_ids: range) -> None:
        """`token_ids` are the rows of the base's weight that this rank has."""
        super().__init__()
        self.add_shard("values", copy.parameter_name(name), values, shard)
        self.is_whole = not copy.tokens
        self.slot_of = {token - token_ids.start: row for row, token in enumerate(copy.tokens) if token in token_ids}
        if copy.tokens:
            tokens, rows = torch.tensor([[*self.slot_of], [*self.slot_of.values()]], dtype=torch.int64)
            slots = torch.full((len(token_ids),), -1).index_copy_(0, tokens, rows)
            self.slots, self.local_rows, self.local_tokens = (part.to(values.device) for part in (slots, rows, tokens))


def select_modules(model: AdaptableModel, entries: Iterable[str]) -> TrainedCopies:
    """As in PEFT, an entry of `lora.modules_to_save` is the end of a module's name."""
    copies: TrainedCopies = {}
    for entry in entries:
        found = [name for name in model.copyable if is_suffix(entry, name.rpartition(".")[0])]
        if not found:
            leaves = list(dict.fromkeys(name.split(".")[-2] for name in model.copyable))
            raise UserError(
                f"lora.modules_to_save: {entry} is not a module that an adapter can train in full."
                f"{suggest(entry, leaves)} In this model those are {', '.join(leaves)}. tuning=full trains any other."
            )
        copies |= dict.fromkeys(found, TrainedCopy())
    return {name: copies[name] for name in model.copyable if name in copies}


def is_suffix(entry: str, module: str) -> bool:
    return f".{module}".endswith(f".{entry}")


def copied_modules(model: AdaptableModel, copies: TrainedCopies) -> set[str]:
    return {module for name, copy in copies.items() for module in copy.users(name, model)}


def describe_copies(copies: Mapping[str, TrainedCopy]) -> list[str]:
    """A line for the whole copies, and one for each table's token rows."""

    def leaf(name: str, copy: TrainedCopy) -> str:
        module = split_layer_index(name)[1].split(".")[-2]
        return f"{module} (tied to the head)" if copy.is_tied else module

    whole = Counter(leaf(name, copy) for name, copy in copies.items() if not copy.tokens and name.endswith(".weight"))
    lines = [f"in full: {', '.join(f'{name} ({count})' for name, count in whole.items())}"] if whole else []
    rows = ((len(copy.tokens), leaf(name, copy)) for name, copy in copies.items() if copy.tokens)
    return lines + [f"rows of {count} token{'s' * (count > 1)}: {name}" for count, name in rows]
