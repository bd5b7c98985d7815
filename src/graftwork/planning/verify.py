"""Checks a recipe's layout against one process, on a toy with the same kinds of layers and of parallelism."""

import logging
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graftwork.batch.example import Example
from graftwork.checkpoint.tensor_files import write_tensors
from graftwork.checkpoint.weight_files import SINGLE_FILE
from graftwork.config.parse import with_overrides
from graftwork.config.settings import Settings
from graftwork.distributed.launch import run_on_ranks
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.engine import Engine
from graftwork.engine.model_config import ModelConfig
from graftwork.layers.adaptable import LoraModule
from graftwork.layers.linear import GroupedLinear
from graftwork.lora.copies import TrainedCopies
from graftwork.lora.projections import split_layer_index
from graftwork.lora.spec import LoraSpec, lora_specs_of
from graftwork.lora.weights import AdapterWeights, LoraTarget, LoraWeights
from graftwork.models.backends import AnyModel, AnySpec
from graftwork.models.decoder import Decoder
from graftwork.models.schema import ModelSchema
from graftwork.models.source import ModelSource
from graftwork.models.spec import DecoderSpec
from graftwork.planning.toy_model import ToyModel

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
_MAX_RANKS = 8
_HIDDEN, _VOCAB_SIZE, _PADDING, _RANK = 24, 101, 4, 3  # odd sizes, so that shards are uneven
_LENGTHS = (5, 41, 2, 23, 70, 12, 9)
_PROMPT_TOKENS, _SAMPLED_TOKENS = 24, 6


@dataclass(frozen=True)
class VerifyResult:
    toy: str  # what was run
    errors: dict[str, float]  # the largest relative error, for each kind of parameter


class _Toy(NamedTuple):
    """A tiny random model with the recipe's kinds of layers, and the settings for its two runs."""

    single: Settings  # for one process
    parallel: Settings
    real_dims: ParallelDims
    real_lora: Mapping[LoraTarget, LoraSpec]
    real_copies: TrainedCopies
    samples: bool  # whether the sampler is checked too

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims.from_settings(self.parallel.parallel)

    @property
    def spec(self) -> AnySpec:
        """Each rank derives this itself, since an activation function cannot be pickled."""
        spec = ModelSource.open(self.single).family.decoder_spec()
        return _scaled_down_spec(spec, self.real_dims, self.dims) if isinstance(spec, DecoderSpec) else spec


def verify(*recipes: Settings) -> list[VerifyResult]:
    """The recipes must have the same parallel layout, so that its ranks are started only once.

    Raises `NoToyError` if a model runs through transformers, and its config cannot be shrunk.
    """
    with tempfile.TemporaryDirectory(prefix="graftwork-") as folder:
        toys = [_toy(recipe, Path(folder, str(number))) for number, recipe in enumerate(recipes)]
        expected = [_measure(toy, toy.single) for toy in toys]
        found = run_on_ranks(partial(_measure_in_parallel, toys), toys[0].parallel)
        return list(map(_compare, toys, expected, found))


def _toy(settings: Settings, folder: Path) -> _Toy:
    real = ModelConfig(with_overrides(settings, {"moe.dispatcher": "auto"}))
    if settings.moe.dispatcher == "hybridep":
        log.warning("hybridep is not checked: verify runs in fp32, and so through all_to_all.")
    dims = _scaled_down_dims(real.parallel_dims)
    if isinstance(real.decoder.spec, DecoderSpec):
        spec = _scaled_down_spec(real.decoder.spec, real.parallel_dims, dims)
        folder.mkdir()
        shutil.copyfile(real.source.folder / "config.json", folder / "config.json")
        write_tensors(folder / SINGLE_FILE, dict(_random_weights(Decoder(spec, real.runtime), real.schema)))
    else:  # a wrapped model has no specs to scale down, so its toy comes from a shrunken config.json
        ToyModel(real.source, folder)
    device = real.runtime.device.type if torch.cuda.device_count() >= dims.world_size else "cpu"
    single = _toy_settings(real, str(folder), device)
    train = {"recompute": settings.train.recompute, "micro_batch_tokens": 48 // dims.cp}
    parallel = with_overrides(single, {"parallel": settings.parallel.model_dump() | dims._asdict(), "train": train})
    return _Toy(
        with_overrides(single, {"offload": "none"}),
        parallel,
        real.parallel_dims,
        real.adapter.specs,
        real.adapter.without_weights().copies,
        samples=settings.is_rl or dims.pp > 1,
    )


def _compare(toy: _Toy, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> VerifyResult:
    kinds = {name: split_layer_index(name)[1] for name in expected}
    errors: dict[str, float] = {}
    for name, tensor in expected.items():
        kind, size = kinds[name], tensor.norm()
        if tensor.numel() == 1:  # a scalar gradient may cancel to almost zero, so take the largest of its kind
            size = torch.stack([expected[other].norm() for other in expected if kinds[other] == kind]).max()
        error = float((found[name] - tensor).norm() / size.clamp(min=1e-12))
        errors[kind] = max(errors.get(kind, 0.0), math.inf if math.isnan(error) else error)
    switches = {"sequence parallelism": toy.parallel.parallel.sequence, "FSDP": toy.parallel.parallel.fsdp}
    layout = ", ".join([str(toy.dims), *(name for name, is_on in switches.items() if is_on)])
    return VerifyResult(f"{toy.spec.num_layers} layers in fp32 on {toy.parallel.device}, under {layout}", errors)


def _scaled_down_dims(real: ParallelDims) -> ParallelDims:
    """The smallest layout with the same axes and, as far as possible, the same kinds of sharding along them."""

    def features(dims: ParallelDims) -> list[bool]:
        expert_axes = dims.dispatch_size, dims.ep // dims.dispatch_size, dims.expert_dp, dims.expert_tp
        # With three stages, one is in the middle. With four tensor ranks, KV heads can be both split and replicated.
        return [*(size > 1 and real.ep > 1 for size in expert_axes), dims.pp > 2, dims.tp > 2]

    def is_valid(dims: ParallelDims) -> bool:
        return dims.world_size <= _MAX_RANKS and dims.dp_cp * dims.tp % dims.ep == 0 and dims.tp != 3

    def distance(dims: ParallelDims) -> tuple[int, int]:
        return sum(ours != theirs for ours, theirs in zip(features(dims), features(real), strict=True)), dims.world_size

    # Four axes would need 16 ranks. cp then stands for dp, since gradients, FSDP and experts treat the two as one axis.
    axes = real._replace(dp=1) if min(real.dp, real.cp, real.tp, real.pp) > 1 else real
    candidates = (ParallelDims(*sizes) for sizes in product(*((2, 3, 4) if size > 1 else (1,) for size in axes)))
    return min(filter(is_valid, candidates), key=distance)


def _scaled_down_spec(spec: DecoderSpec, real: ParallelDims, dims: ParallelDims) -> DecoderSpec:
    """A tiny model that has each kind of layer at least twice, so that each kind also feeds another layer."""
    kinds = (
        replace(
            layer, mixer=layer.mixer.scaled_down(real, dims), feed_forward=layer.feed_forward.scaled_down(real, dims)
        )
        for layer in spec.layers
    )
    padding = None if spec.pad_token_id is None else 1
    toy = replace(
        spec,
        vocab_size=_VOCAB_SIZE,
        hidden_size=_HIDDEN,
        pad_token_id=padding,
        head_padding=min(spec.head_padding, _PADDING),
        residual_block_size=spec.residual_block_size and 2,
    )
    return toy.with_toy_layers(tuple(dict.fromkeys(kinds)) * max(2, dims.pp))


def _random_weights(decoder: Decoder, schema: ModelSchema) -> Iterator[tuple[str, Tensor]]:
    generator, projections = torch.Generator().manual_seed(0), decoder.projections()
    for name, parameter in decoder.base_parameters().items():
        # Blocks that add less than the embedding do not magnify one another's rounding.
        scale = 1 if "embed_tokens" in name else 0.5 * parameter.shape[-1] ** -0.5
        values = torch.randn(parameter.shape, generator=generator) * scale
        if isinstance(projections.get(module := name.removesuffix(".weight")), GroupedLinear):
            yield module, values.mT if schema.checkpoint_tensors(module, is_bare=True)[-1].is_transposed else values
        else:
            yield name, values + (values.ndim == 1)


def _toy_settings(real: ModelConfig, folder: str, device: str) -> Settings:
    settings = real.settings
    toy: dict[str, object] = {"dtype": "float32", "device": device, "tuning": settings.tuning, "optim.name": "sgd"}
    toy |= {f"moe.{key}": getattr(settings.moe, key) for key in ("experts", "aux_loss_coef")}
    toy |= {"lora.dropout": real.adapter.settings.lora.dropout, "quantize": real.quantize}
    toy |= {key: getattr(settings, key) for key in ("offload", "backend", "trust_remote_code")}
    toy["sampling.cache_gib"] = 0.25  # ample for a few samples, and no rank need measure what room there is
    if real.quantize == "auto" and real.source.family.quantization_config:
        toy["quantize"] = "mxfp4"  # the toy's checkpoint is not quantized, so quantize it while loading
    return with_overrides(Settings(model=folder), toy)


def _random_adapter(decoder: AnyModel, lora_specs: Mapping[LoraTarget, LoraSpec]) -> AdapterWeights:
    """In every layer, each kind of target that the recipe adapts. B is random, since at zero A has no gradient."""
    kinds = {(split_layer_index(target.projection)[1], target.part): spec for target, spec in lora_specs.items()}
    generator, adapter = torch.Generator().manual_seed(1), {}
    for name, module in decoder.adaptable_modules().items():
        for (kind, part), spec in kinds.items():
            if kind == split_layer_index(name)[1] and isinstance(module, LoraModule):
                shards = module.lora_shards(part, _RANK, spec.is_shared)
                a, b = (0.15 * torch.randn(shard.region.shape, generator=generator) for shard in shards)
                magnitude = 0.4 + 0.2 * torch.rand(len(b), generator=generator) if spec.is_dora else None
                adapter[LoraTarget(name, part)] = LoraWeights(a, b, _RANK, magnitude)
    return adapter


def _toy_copies(decoder: AnyModel, copies: TrainedCopies) -> TrainedCopies:
    """In every layer, each kind of copy that the recipe trains. Token rows are every third of the toy's."""
    kinds = {split_layer_index(name)[1]: copy for name, copy in copies.items()}
    rows = tuple(range(0, decoder.spec.vocab_size, 3))
    return {
        name: replace(copy, tokens=copy.tokens and rows, start_as=())
        for name in decoder.base_shards()
        if (copy := kinds.get(split_layer_index(name)[1]))
    }


def _measure_in_parallel(toys: Sequence[_Toy], _: Settings) -> list[dict[str, Tensor]]:
    return [_measure(toy, toy.parallel) for toy in toys]


def _measure(toy: _Toy, settings: Settings) -> dict[str, Tensor]:
    config = ModelConfig(settings, spec=toy.spec)
    weights = _random_adapter(config.decoder, toy.real_lora)
    config.adapter = replace(
        config.adapter,
        specs=lora_specs_of(weights),
        warm_start=weights,
        copies=_toy_copies(config.decoder, toy.real_copies),
    )
    if weights:  # the toy's layers are not those of the config.json that parameters are otherwise counted by
        config.trainable_parameters = config.parameters
    engine, rng = Engine(config), np.random.default_rng(0)
    spec = config.decoder.spec
    tokens = spec.vocab_size - (spec.head_padding if isinstance(spec, DecoderSpec) else 0)
    common = rng.integers(tokens, size=20)
    rows = [np.append(common[: 20 * (length % 2)], rng.integers(tokens, size=length)) for length in _LENGTHS]
    rows = [row[: config.context_length] for row in rows]
    sampled = _sample(engine, rows) if toy.samples else {}
    result = engine.forward_backward(Example(row, np.arange(len(row) - 1) >= len(row) // 3) for row in rows)
    found = engine.gradients() | sampled
    return found | {"loss": torch.tensor(result.loss), "gradient norm": torch.tensor(engine.optim_step())}


def _sample(engine: Engine, rows: Sequence[NDArray[np.int64]]) -> dict[str, Tensor]:
    """Draws are keyed, so every layout should sample the same tokens. Scoring them replays the sampler's routes."""
    prompts = [row[:_PROMPT_TOKENS].tolist() for row in rows[:3]]
    groups = engine.sample(prompts, seed=0, n=2, max_new_tokens=_SAMPLED_TOKENS)
    samples = [sample for group in groups for sample in group]
    scores = engine.score([sample.example() for sample in samples], weighted_only=True)
    by_kind = {
        "sampled log-probabilities": [torch.tensor(sample.logprobs) for sample in samples],
        "their scores": scores,
    }
    return {kind: pad_sequence([*values, torch.zeros(_SAMPLED_TOKENS)]) for kind, values in by_kind.items()}
