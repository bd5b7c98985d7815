"""Resolves groups, names and globs to sites. Training, `targets` and the adapter tools all select through this."""

import logging
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from graftwork.errors import UserError, suggest
from graftwork.nn.adapter import WHOLE, Site
from graftwork.targets.inventory import Inventory
from graftwork.targets.megatron import leaf_names

log = logging.getLogger(__name__)

GROUPS = ("attn", "mlp", "unembed")
DEFAULT = "all-linear"
_MEGATRON_LEAF = re.compile(r"linear_\w+|output_layer|in_proj")


def _has_wildcard(text: str) -> bool:
    return any(sign in text for sign in "*?[")


class Catalogue:
    """Every site that a selection can name, in the model's order."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._weights = inventory, inventory.weights
        self.sites = [Site(name, part) for name, each in self._weights.items() for part in (WHOLE, *each.parts)]

    def parts(self, site: Site) -> list[Site]:
        """The named blocks of a whole packed projection."""
        return [Site(site.projection, part) for part in self._weights[site.projection].parts if site.part == WHOLE]

    def matches(self, entry: str, site: Site) -> bool:
        weight = self._weights[site.projection]
        if entry in GROUPS:
            return weight.group == entry
        if _MEGATRON_LEAF.fullmatch(entry):
            names = None if self.parts(site) else leaf_names(self._inventory, site)
            return names is not None and entry in (names.standard, names.canonical)
        if weight.kind != "projection" and _has_wildcard(entry.rpartition(".")[2]):
            return False
        return any(fnmatchcase(name if "." in entry else name.rpartition(".")[2], entry) for name in self._names(site))

    def select(self, targets: Sequence[str], exclude: Sequence[str]) -> list[Site]:
        """A packed projection is selected whole when all its parts are."""
        default = self._inventory.naming.default_groups
        if DEFAULT in targets and len(targets) > 1:
            raise UserError(f"lora.targets: {DEFAULT} stands alone. Write {','.join(default)} beside other names.")
        entries = default if DEFAULT in targets else targets
        matched = {site for entry in entries for site in self.find("lora.targets", entry, self.sites)}
        paired = [
            site
            for site in self.sites
            if site not in matched and (parts := self.parts(site)) and matched.issuperset(parts)
        ]
        if paired and self._inventory.naming.in_transformers:
            log.warning("Gate and up together select the packed %s and its like.", paired[0].name)
        matched.update(paired)
        selected = [
            site
            for site in self.sites
            if site in matched and (site.part == WHOLE or Site(site.projection) not in matched)
        ]
        if tower := next((site for site in selected if self._weights[site.projection].kind == "tower"), None):
            log.warning("lora.targets also names %s, in a tower. Groups stay within the text layers.", tower.name)
        return self._without(
            selected, exclude, named=[each for each in entries if each not in GROUPS and not _has_wildcard(each)]
        )

    def find(
        self, setting: str, entry: str, among: Iterable[Site], what: str = "projection of this model"
    ) -> list[Site]:
        if re.search(r"experts\.[\d?[]", entry):
            raise UserError(f"{setting}: {entry} picks among a layer's experts, which are adapted all together.")
        if found := [site for site in among if self.matches(entry, site)]:
            return found
        plain = (site for site in self.sites if self._weights[site.projection].kind == "projection")
        leaves = list(dict.fromkeys(name.rpartition(".")[2] for site in plain for name in self._names(site)))
        if "." in entry and any(self.matches(f"*.{entry}", site) for site in self.sites):
            hint = f" An entry with a dot is matched against the whole path: write *.{entry}"
        else:
            hint = "" if entry in (*leaves, *GROUPS) else suggest(entry.lower(), [*leaves, *GROUPS])
            hint += f" The groups are {', '.join(GROUPS)}, and the names {', '.join(leaves)}."
        raise UserError(f"{setting}: {entry} matches no {what}.{hint}")

    def _names(self, site: Site) -> list[str]:
        """Where a family has a module for each expert, the first stands for all."""
        weight = self._weights[site.projection]
        if self._inventory.naming.in_transformers or not weight.is_routed:
            return [site.name]
        leaves = [] if self.parts(site) else [self._inventory.expert_leaf(site)]
        return [f"{weight.block}.{index}{leaf}" for leaf in leaves for index in ("0.", "")]

    def _without(self, selected: list[Site], exclude: Sequence[str], named: Sequence[str]) -> list[Site]:
        pieces = {site: self.parts(site) or [site] for site in selected}
        among = list(dict.fromkeys([*selected, *(piece for each in pieces.values() for piece in each)]))
        excluded = {site for entry in exclude for site in self.find("lora.exclude", entry, among, "target")}
        # A half is a module of its own only outside transformers, and under Megatron's fused name.
        by_halves = {
            site for entry in filter(_MEGATRON_LEAF.fullmatch, exclude) for site in among if self.matches(entry, site)
        }
        removed = by_halves if self._inventory.naming.in_transformers else excluded
        kept, still_trained = [], []
        for site, own in pieces.items():
            left = [] if site in excluded else [piece for piece in own if piece not in removed]
            for gone in {site, *own}.difference(left) if left != own else ():
                if any(self.matches(entry, gone) for entry in named):
                    raise UserError(f"{gone.name} is both named in lora.targets and excluded. Remove it from one.")
            kept += [site] if left == own else left
            still_trained += [site] if excluded.intersection(left) else []
        if not kept:
            raise UserError("lora.targets and lora.exclude leave nothing to train.")
        if still_trained:
            log.warning(
                "%s and its like stay trained: lora.exclude must name a packed weight whole.", still_trained[0].name
            )
        return kept
