"""Makes an engine that offloads by a given plan, whatever the memory at hand. Ranks import this file too."""

import os
from dataclasses import replace

import torch

from graftwork import Engine, RunError, load_settings
from graftwork.engine import ModelConfig, Sizer
from harness.engines import randomized

# Two experts at a time, two micro-batches to a sweep, and every hidden state in a file.
TIGHT = {"expert_slots": 2, "micro_batches_per_sweep": 2, "host_state_bytes": 0, "device_state_bytes": 0}


def settings_of(folder, **settings):
    defaults = {"dtype": "float32", "train.micro_batch_tokens": 48, "train.recompute": "full", "lora.rank": 4}
    return load_settings(model=folder, **defaults | settings)


def engine_with(settings, plan=None):
    """`plan` has changes to that of `offload=disk`. With None, the settings decide."""
    if plan is None:
        return randomized(Engine(settings))
    config = ModelConfig(settings if settings.offload == "host" else settings.model_copy(update={"offload": "disk"}))
    sizer = Sizer.for_this_machine(config)
    config.offload = replace(config.offload, **plan)
    return randomized(Engine(sizer))


def two_steps(engine, batch):
    """All that an engine computes in two steps, the first of them accumulated over two calls."""
    found = {f"scores {index}": row for index, row in enumerate(engine.score(batch))}
    for part in (batch[:1], batch[1:]):
        result = engine.forward_backward(part, normalizer=50)
    found |= engine.gradients() | {f"load {layer}": load for layer, load in result.expert_load.items()}
    found["norm"] = torch.tensor(engine.optim_step(0.01))
    return found | {"next loss": torch.tensor(engine.forward_backward(batch).loss)}


def steps_on_ranks(settings, batch, prompts, plans):
    results = []
    for plan in plans:
        engine = engine_with(settings, plan)
        samples = engine.sample(prompts, n=1, max_new_tokens=3, seed=0)
        logprobs = [logprob for (sample,) in samples for logprob in sample.sampled_logprobs]
        results.append(two_steps(engine, batch) | {"samples": torch.tensor(logprobs)} | {"model": engine.fingerprint})
    return results


def cut_short_on_one_rank(settings, batch, folders):
    """Each rank reads a copy of the model, and the second one's is cut short. Returns every rank's error."""
    from graftwork.distributed.parallel_state import get_world_group

    world = get_world_group()
    engine = engine_with(settings.model_copy(update={"model": str(folders[world.rank])}), TIGHT)
    if world.rank == 1:
        os.truncate(folders[1] / "model.safetensors", 5000)
    try:
        engine.forward_backward(batch)
    except RunError as error:
        return world.all_gather_object(str(error))
