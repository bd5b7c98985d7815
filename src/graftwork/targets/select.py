"""Resolves groups, names and globs to sites, from the model's structure alone."""

import logging
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from graftwork.errors import UserError, suggest
from graftwork.models.decoder import HEAD, Decoder
from graftwork.nn.adapter import WHOLE, Site
from graftwork.nn.moe import Router

log = logging.getLogger(__name__)

GROUPS = ("attn", "mlp", "unembed")
DEFAULT, DEFAULT_GROUPS = "all-linear", ("attn", "mlp")


class Catalogue:
    """Every site that a selection can name, in the model's order."""

    def __init__(self, decoder: Decoder) -> None:
        blocks = {HEAD: "unembed"}
        for index, layer in enumerate(decoder.spec.layers):
            blocks[f"model.layers.{index}.{layer.mixer.name}"] = "attn"
            blocks[f"model.layers.{index}.{layer.feed_forward.name}"] = "mlp"
        self._projections = {name: each for name, each in decoder.projections().items() if not isinstance(each, Router)}
        self._groups = {name: blocks[".".join(name.split(".")[:4])] for name in self._projections}
        self.sites = [Site(name, part) for name, each in self._projections.items() for part in (WHOLE, *each.parts)]

    def parts(self, site: Site) -> list[Site]:
        """The named blocks of a whole packed projection."""
        names = self._projections[site.projection].parts if site.part == WHOLE else ()
        return [Site(site.projection, part) for part in names]

    def matches(self, entry: str, site: Site) -> bool:
        if entry in GROUPS:
            return self._groups[site.projection] == entry
        return fnmatchcase(site.name if "." in entry else site.name.rpartition(".")[2], entry)

    def select(self, targets: Sequence[str], exclude: Sequence[str]) -> list[Site]:
        """A packed projection is selected whole when all its parts are."""
        if DEFAULT in targets and len(targets) > 1:
            raise UserError(
                f"lora.targets: {DEFAULT} stands alone. Write {','.join(DEFAULT_GROUPS)} beside other names."
            )
        entries = DEFAULT_GROUPS if DEFAULT in targets else targets
        matched = {site for entry in entries for site in self.find("lora.targets", entry, self.sites)}
        matched |= {site for site in self.sites if (parts := self.parts(site)) and matched.issuperset(parts)}
        selected = [
            site
            for site in self.sites
            if site in matched and (site.part == WHOLE or Site(site.projection) not in matched)
        ]

        excluded = {site for entry in exclude for site in self._excluded(entry, selected)}
        named = [entry for entry in entries if entry not in GROUPS and not set(entry) & set("*?[")]
        for site in selected:
            if site in excluded and any(self.matches(entry, site) for entry in named):
                raise UserError(f"{site.name} is both named in lora.targets and excluded. Remove it from one.")
        kept = [site for site in selected if site not in excluded]
        if not kept:
            raise UserError("lora.targets and lora.exclude leave nothing to train.")
        for site in kept:
            if any(self.matches(entry, part) for part in self.parts(site) for entry in exclude):
                log.warning("%s and its like stay trained: lora.exclude must name a packed weight whole.", site.name)
                break
        return kept

    def find(
        self, setting: str, entry: str, among: Iterable[Site], what: str = "projection of this model"
    ) -> list[Site]:
        if found := [site for site in among if self.matches(entry, site)]:
            return found
        leaves = list(dict.fromkeys(site.name.rpartition(".")[2] for site in self.sites))
        if "." in entry and any(self.matches(f"*.{entry}", site) for site in self.sites):
            hint = f" An entry with a dot is matched against the whole path: write *.{entry}"
        else:
            hint = "" if entry in (*leaves, *GROUPS) else suggest(entry, [*leaves, *GROUPS])
            hint += f" The groups are {', '.join(GROUPS)}, and the names {', '.join(leaves)}."
        raise UserError(f"{setting}: {entry} matches no {what}.{hint}")

    def _excluded(self, entry: str, selected: list[Site]) -> list[Site]:
        """An entry that names only parts of packed targets excludes nothing, and `select` says so."""
        parts = [part for site in selected for part in self.parts(site)]
        found = set(self.find("lora.exclude", entry, [*selected, *parts], "target"))
        return [site for site in selected if site in found]
