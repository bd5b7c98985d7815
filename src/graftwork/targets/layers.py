"""A model's weights that an adapter can act on, read off the decoder's own layers."""

from collections.abc import Collection, Iterator

import torch

from graftwork.models.layer import Layer
from graftwork.models.spec import DecoderSpec, LayerSpec
from graftwork.nn.linear import Projection, Steering
from graftwork.nn.router import Router
from graftwork.ops.runtime import Runtime
from graftwork.parallel.mesh import Mesh
from graftwork.targets.weight import Weight

_ANY_RUNTIME = Runtime(torch.device("cpu"), torch.float32, "loop")


def text_weights(spec: DecoderSpec, ungrouped: Collection[str]) -> Iterator[Weight]:
    """`ungrouped` are the ends of names that no group reaches. Alike layers are built once, with no memory."""
    kinds: dict[LayerSpec, list[Weight]] = {}
    for index, layer in enumerate(spec.layers):
        if layer not in kinds:
            kinds[layer] = list(_layer_weights(spec, index, tuple(ungrouped)))
        yield from (each._replace(name=f"{spec.trunk_name}.layers.{index}.{each.name}") for each in kinds[layer])
    yield Weight(spec.head_name, (spec.vocabulary, spec.hidden), "unembed")


def _layer_weights(spec: DecoderSpec, index: int, ungrouped: tuple[str, ...]) -> Iterator[Weight]:
    with torch.device("meta"):
        layer = Layer(index, spec, _ANY_RUNTIME, Mesh())
    for name, module in layer.named_modules():
        if isinstance(module, Steering):
            yield Weight(name, module.shard.region.shape, kind="router" if isinstance(module, Router) else "aside")
        elif isinstance(module, Projection):
            weight = Weight(name, module.shard.region.shape, parts=module.parts)
            is_attention = name.startswith(f"{layer.spec.mixer.name}.")
            yield weight if name.endswith(ungrouped) else weight._replace(group="attn" if is_attention else "mlp")
