"""Builds the first rank of every pipeline stage of a recipe on the meta device, in a full-size fake process group.

Usage: meta_ranks.py RECIPE MODEL.
Prints [number of layers, bytes of parameters and of their bf16 copies] for every stage, as JSON.
"""

import importlib
import json
import sys
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from graftwork import load_settings
from graftwork.distributed import mesh
from graftwork.distributed.collectives import RankGroup
from graftwork.engine.local_model import LocalModel
from graftwork.engine.model_config import ModelConfig
from graftwork.kernels.runtime import choose_runtime
from graftwork.lora.weights import LoraLayer

settings = load_settings(sys.argv[1], model=sys.argv[2])
config = ModelConfig(settings, runtime=replace(choose_runtime(settings, assume_gpu=True), device=torch.device("meta")))
dims, stages = config.parallel_dims, []
for rank in range(0, dims.world_size, dims.world_size // dims.pp):
    dist.init_process_group("fake", rank=rank, world_size=dims.world_size, store=FakeStore())
    importlib.reload(mesh)  # it caches process groups, and those of the previous stage are destroyed
    stage_mesh = mesh.build_mesh(dims, RankGroup(dist.group.WORLD, rank, dims.world_size), "fake", 60, False)
    model = LocalModel(config, stage_mesh, config.tunes_base, config.expected_format)
    with torch.device("meta"):
        model.add_lora("default", config.adapter)
        model.decoder.refresh_lora("default", None)
    local = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in model.decoder.parameters()]
    assert all(tensor.is_meta for tensor in local)
    copies = sum(module.copy_bytes for module in model.decoder.modules() if isinstance(module, LoraLayer))
    stages.append([len(model.decoder.model.layers), sum(tensor.nbytes for tensor in local) + copies])
    dist.destroy_process_group()
print(json.dumps(stages))
