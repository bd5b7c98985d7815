"""The weights that a call may run: those being trained, those that training started from, or the base alone."""

from functools import cached_property
from typing import Literal, NamedTuple, get_args

from graftwork.checkpoint.base import BaseWeights
from graftwork.engine.blueprint import SLOT, Blueprint
from graftwork.errors import UserError
from graftwork.models.decoder import Decoder

PolicyName = Literal["live", "start", "base"]

_START_SLOT = "start"


class Policy(NamedTuple):
    decoder: Decoder
    slot: str | None


class Policies:
    """Under LoRA all three share one base. Only full tuning loads a second, and only when it is asked for."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint

    def __getitem__(self, name: PolicyName) -> Policy:
        if name not in get_args(PolicyName):
            raise UserError(f"policy={name!r} should be one of {', '.join(get_args(PolicyName))}.")
        if name == "live":
            return Policy(self._blueprint.decoder, SLOT)
        return self._warm_start if name == "start" and self._blueprint.settings.adapter else self._base

    @cached_property
    def _base(self) -> Policy:
        blueprint = self._blueprint
        if not blueprint.tunes_base:
            return Policy(blueprint.decoder, None)
        copy = Decoder(blueprint.decoder.spec, blueprint.runtime)
        BaseWeights(blueprint.source, copy).load(blueprint.runtime.dtype)
        return Policy(copy, None)

    @cached_property
    def _warm_start(self) -> Policy:
        decoder = self._blueprint.decoder
        decoder.attach(_START_SLOT, self._blueprint.read_adapter())
        for factors in decoder.adapter(_START_SLOT).values():
            factors.a.requires_grad_(False)
            factors.b.requires_grad_(False)
        return Policy(decoder, _START_SLOT)
