"""Low-rank updates for rows that belong to different adapters, added to a base product that they share.

Ranks may differ freely, since each adapter's rows meet its own factors where those lie. Shapes: N rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.layout import Deriving, Mix
from graftwork.ops.grouped import Routes, grouped_linear
from graftwork.ops.low_rank import LowRankTerm
from graftwork.ops.runtime import GroupedKernel


@dataclass(frozen=True)
class Updates(Deriving):
    """One projection's terms, for each slot of a mix."""

    terms: Sequence[Sequence[LowRankTerm]]


def add_mixed_updates(
    y: Tensor, x: Tensor, updates: Updates, mix: Mix, routes: Routes | None, kernel: GroupedKernel
) -> Tensor:
    """With `routes`, the rows are sorted by expert. A slot with no rows still gets a gradient, of zero."""
    products: Sequence[Callable[[Tensor, Tensor], Tensor]] = [F.linear] * len(mix.slots)
    if routes is not None:
        by_slot = routes.experts[mix.order, None].split(mix.sizes)
        products = [
            partial(grouped_linear, routes=Routes.sort(each, len(routes.ends)), kernel=kernel if len(each) else "loop")
            for each in by_slot
        ]
    parts = zip(x.index_select(0, mix.order).split(mix.sizes), updates.terms, products, strict=True)
    return y.index_add(0, mix.order, torch.cat([_update(*each, y.shape[1]) for each in parts]))


def _update(x: Tensor, terms: Sequence[LowRankTerm], product: Callable[[Tensor, Tensor], Tensor], width: int) -> Tensor:
    total = None
    for term in terms:
        part = product(product(x, term.a) * term.scale, term.b)
        margins = term.columns.start, width - term.columns.stop
        part = F.pad(part, margins) if any(margins) else part
        total = part if total is None else total + part
    return x.new_zeros(len(x), width) if total is None else total
