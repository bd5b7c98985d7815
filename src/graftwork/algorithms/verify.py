"""Checks a recipe's layout against one process, on a toy with the same kinds of layers and of parallelism."""

import logging
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graftwork.batch.example import Example
from graftwork.checkpoint.files import write_tensors
from graftwork.checkpoint.stored_model import SINGLE_FILE
from graftwork.config.parse import updated
from graftwork.config.settings import Settings
from graftwork.engine.blueprint import Blueprint
from graftwork.engine.engine import Engine
from graftwork.models.decoder import Decoder
from graftwork.models.source import ModelSource
from graftwork.models.spec import DecoderSpec, LayerSpec
from graftwork.nn.adapter import Adapter, Factors, Site
from graftwork.parallel.degrees import Degrees
from graftwork.parallel.launch import run_on_ranks
from graftwork.targets.inventory import within_layer
from graftwork.targets.plan import Size, sizes_of

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
_MOST_RANKS = 8
_HIDDEN, _VOCABULARY, _RANK = 24, 101, 3  # odd sizes, so that shards are uneven
_LENGTHS = (5, 41, 2, 23, 70, 12, 9)


@dataclass(frozen=True)
class Verdict:
    toy: str  # what was run
    errors: dict[str, float]  # the largest relative error, for each kind of parameter


def verify(settings: Settings) -> Verdict:
    real = Blueprint(updated(settings, {"moe.dispatcher": "auto"}))
    if settings.moe.dispatcher == "hybridep":
        log.warning("hybridep is not checked: verify runs in fp32, and so through all_to_all.")
    degrees = _shrunk_degrees(real.degrees)
    spec = _shrunk_spec(real.decoder.spec, real.degrees, degrees)
    device = real.runtime.device.type if torch.cuda.device_count() >= degrees.world else "cpu"
    with tempfile.TemporaryDirectory(prefix="graftwork-") as folder:
        shutil.copyfile(real.source.folder / "config.json", Path(folder, "config.json"))
        write_tensors(Path(folder, SINGLE_FILE), dict(_random_weights(Decoder(spec, real.runtime))))
        alone = _toy_settings(real, folder, device)
        parallel = settings.parallel.model_dump() | degrees._asdict()
        spread = updated(
            alone, {"parallel": parallel, "train": {"recompute": settings.train.recompute, "micro_batch_tokens": 48}}
        )
        expected, found = (
            run_on_ranks(partial(_measure, real=real.degrees, degrees=degrees, plan=real.plan), each)
            for each in (alone, spread)
        )

    errors: dict[str, float] = {}
    for name, tensor in expected.items():
        kind, error = within_layer(name)[1], float((found[name] - tensor).norm() / tensor.norm().clamp(min=1e-12))
        errors[kind] = max(errors.get(kind, 0.0), math.inf if math.isnan(error) else error)
    toy = f"{len(spec.layers)} layers in fp32 on {device}, under {degrees}{', FSDP' * settings.parallel.fsdp}"
    return Verdict(toy, errors)


def _shrunk_degrees(real: Degrees) -> Degrees:
    """The fewest ranks with the same axes, and as far as they can, the same kinds of sharding along them."""

    def kinds(degrees: Degrees) -> list[bool]:
        across_tp = degrees.ep // degrees.dispatch
        experts = [size > 1 for size in (degrees.dispatch, across_tp, degrees.expert_copies, degrees.expert_slices)]
        # With three stages one is in the middle. With four tensor ranks, key heads can be both split and copied.
        return [*experts * (real.ep > 1), degrees.pp > 2, degrees.tp > 2]

    candidates = (Degrees(*sizes) for sizes in product(*((2, 3, 4) if size > 1 else (1,) for size in real)))
    fitting = [
        each for each in candidates if each.world <= _MOST_RANKS and each.dp * each.tp % each.ep == 0 and each.tp != 3
    ]
    return min(fitting, key=lambda each: (sum(map(bool.__ne__, kinds(each), kinds(real))), each.world))


def _shrunk_spec(spec: DecoderSpec, real: Degrees, degrees: Degrees) -> DecoderSpec:
    """Each kind of layer at least twice, so that it also feeds another."""
    kinds = (
        LayerSpec(each.mixer.shrunk(real, degrees), each.feed_forward.shrunk(real, degrees)) for each in spec.layers
    )
    padding = None if spec.padding_token is None else 1
    return replace(
        spec,
        vocabulary=_VOCABULARY,
        hidden=_HIDDEN,
        layers=tuple(dict.fromkeys(kinds)) * max(2, degrees.pp),
        padding_token=padding,
        residual_block=spec.residual_block and 2,
    )


def _random_weights(decoder: Decoder) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, parameter in decoder.base_parameters().items():
        # Blocks that add less than the embedding do not magnify one another's rounding.
        scale = 1 if "embed_tokens" in name else 0.5 * parameter.shape[-1] ** -0.5
        values = torch.randn(parameter.shape, generator=generator) * scale
        yield name.removesuffix(".weight") if ".experts." in name else name, values + (values.ndim == 1)


def _toy_settings(real: Blueprint, folder: str, device: str) -> Settings:
    settings = real.settings
    toy: dict[str, object] = {"dtype": "float32", "device": device, "tuning": settings.tuning, "optim.name": "sgd"}
    toy |= {f"moe.{key}": getattr(settings.moe, key) for key in ("experts", "aux_loss_coef")}
    toy |= {"lora.dropout": settings.lora.dropout, "quantize": real.quantize}
    if real.quantize == "auto" and real.source.family.quantization_config:
        toy["quantize"] = "mxfp4"  # the toy's weights are plain, and this holds them as quantised ones are held
    return updated(Settings(model=folder), toy)


def _random_adapter(decoder: Decoder, plan: Mapping[Site, Size]) -> Adapter:
    """In every layer, each kind of site that the recipe adapts. B is random, since at zero A has no gradient."""
    kinds = {(within_layer(site.projection)[1], site.part): size.is_shared for site, size in plan.items()}
    generator, adapter = torch.Generator().manual_seed(1), {}
    for name, projection in decoder.projections().items():
        for (kind, part), is_shared in kinds.items():
            if kind == within_layer(name)[1]:
                shards = projection.factor_shards(part, _RANK, is_shared)
                a, b = (0.15 * torch.randn(each.region.shape, generator=generator) for each in shards)
                adapter[Site(name, part)] = Factors(a, b, _RANK)
    return adapter


def _measure(settings: Settings, real: Degrees, degrees: Degrees, plan: Mapping[Site, Size]) -> dict[str, Tensor]:
    spec = _shrunk_spec(ModelSource.open(settings.model).family.decoder(), real, degrees)
    blueprint = Blueprint(settings, spec=spec)
    blueprint.warm_start = _random_adapter(blueprint.decoder, plan)
    blueprint.plan = sizes_of(blueprint.warm_start)
    engine, rng = Engine(blueprint), np.random.default_rng(0)
    common = rng.integers(_VOCABULARY, size=20)
    rows = [np.append(common[: 20 * (length % 2)], rng.integers(_VOCABULARY, size=length)) for length in _LENGTHS]
    result = engine.forward_backward(Example(row, np.arange(len(row) - 1) >= len(row) // 3) for row in rows)
    gradients = engine.gradients()
    return gradients | {"loss": torch.tensor(result.loss), "gradient norm": torch.tensor(engine.optim_step())}
