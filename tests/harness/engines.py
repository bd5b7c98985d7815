"""Makes an engine in this process or on a rank, and observes it through its public methods."""

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from graftwork import Engine, Example, load_settings


def make_engine(folder, **settings):
    return Engine(load_settings(model=folder, **{"dtype": "float32"} | settings))


def rank_engine(settings):
    """An engine for a rank that is told it has memory to spare.

    Ranks divide the machine's free memory among them. With a small share, each would measure its passes on the meta
    device, which takes longer than training a tiny model. Commands on several ranks still do.
    """
    return Engine(settings.model_copy(update={"memory_gib": settings.memory_gib or 16}))


def randomized(engine, seed=2):
    """Gives every LoRA B matrix random values, since B at zero hides most faults. Returns the engine."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in engine.trainable_parameters().items():
            if name.endswith("lora_B"):
                parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return engine


def loss_and_gradients(engine, batch, **options):
    result = engine.forward_backward(batch, **options)
    gradients = {name: parameter.grad for name, parameter in engine.trainable_parameters().items()}
    return {"loss": torch.tensor(result.loss)} | gradients


def all_samples(groups):
    return [sample for group in groups for sample in group]


def logprob_gap(engine, samples):
    """The largest difference between the sampler's log-probability of a token and the trainer's."""
    scored = torch.cat(engine.score([sample.example() for sample in samples], weighted_only=True))
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.sampled_logprobs])
    return float((scored - sampled).abs().max())


def decoder_of(engine):
    """Returns the outermost module that the engine runs when it scores a batch."""
    modules = []
    with register_module_forward_pre_hook(lambda module, _: modules.append(module)):
        engine.score([Example([1, 2])])
    return modules[0]
