"""Functions for tests to pass to `graftwork.launch`. Every rank imports this file, so it avoids slow imports."""

import os
import signal
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graftwork import RunError, UserError
from graftwork.checkpoint import base_export
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.distributed.parallel_state import get_world_group
from graftwork.sampling.request import Request
from harness.engines import rank_engine
from harness.internals import base_tensors, trainable_shards
from harness.rows import random_prompts


def steps(_, cases):
    """For every (settings, batch, folder): scores, a gradient accumulated over two calls, two steps and an export."""
    results = []
    for settings, batch, folder in cases:
        engine = rank_engine(settings)
        found = {f"scores {index}": row for index, row in enumerate(engine.score(batch))}
        # One example shares no prefix, so its tokens are counted alike however a layout packs them.
        load = engine.forward_backward(batch[:1], normalizer=50).expert_load
        found |= {f"expert load {layer}": counts.float() for layer, counts in load.items()}
        result = engine.forward_backward(batch[1:], normalizer=50)
        if engine.config.teacher:  # the last example has explicit targets
            result = engine.distill(batch[:-1])
            found["KL"] = torch.cat(engine.teacher_kl(batch[:-1]))
            found["teacher's scores"] = torch.cat(engine.score(batch[:2], policy="teacher"))
        found |= engine.gradients() | {"loss": torch.tensor(result.loss + (result.aux_loss or 0))}
        found["norm"] = torch.tensor(engine.optim_step())
        engine.score(batch)  # under FSDP, this must not leave stale weights gathered
        engine.forward_backward(batch)
        found["second norm"] = torch.tensor(engine.optim_step())
        found |= {f"later scores {index}": row for index, row in enumerate(engine.score(batch))}
        engine.export(folder)
        _assert_replicas_are_identical(engine)
        results.append(found)
    return results


def _assert_replicas_are_identical(engine):
    shards = trainable_shards(engine)
    local = {(name, shard.region): tensor.detach().clone() for name, (tensor, shard) in shards.items()}
    for other in get_world_group().all_gather_object(local):
        assert all(torch.equal(local[key], other[key]) for key in local.keys() & other.keys())


def scores(settings, batch):
    return rank_engine(settings).score(batch)


def gradients(settings, batch):
    engine = rank_engine(settings)
    engine.forward_backward(batch)
    return engine.gradients()


def bytes_read(settings):
    """Every rank's bytes read while it loads the model, and the bytes of the weights that it stores."""

    def read_so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    rank_engine(settings)  # the first one also reads the modules that it imports
    before = read_so_far()
    engine = rank_engine(settings)
    stored = sum(tensor.nbytes for tensor in base_tensors(engine).values())
    return get_world_group().all_gather_object((read_so_far() - before, stored))


def rollouts(settings, prompts):
    """Samples and trains twice. Returns both rollouts, with the largest gap between sampler and trainer logprobs."""
    engine, found = rank_engine(settings), []
    base = {name: tensor.detach().clone() for name, tensor in base_tensors(engine).items()}
    for _ in range(2):
        groups = engine.sample(prompts, seed=0, n=3, max_new_tokens=12, top_k=40)
        samples = [sample for group in groups for sample in group]
        batch = [sample.example() for sample in samples]
        pairs = zip(engine.score(batch, weighted_only=True), samples, strict=True)
        gap = max(float((scored - torch.tensor(sample.logprobs)).abs().max()) for scored, sample in pairs)
        found.append((samples, gap))
        engine.forward_backward(batch, lambda logprobs, _, index: (index % 3 - 1) * logprobs.mean())
        engine.optim_step()
    is_unchanged = all(torch.equal(tensor, base[name]) for name, tensor in base_tensors(engine).items())
    assert is_unchanged == (settings.tuning == "lora")
    _check_next_turns_find_their_replica(engine)
    return found


def _check_next_turns_find_their_replica(engine):
    prompts, sampling = random_prompts([40, 41]), SamplingSettings(max_new_tokens=1)
    for _ in range(2):
        for number, prompt in enumerate(prompts):
            engine.sampler.add_request(number, Request(prompt, sampling, frozenset(), 0, "default", keep_cache=True))
        outputs = engine.sampler.drain()
        prompts = [[*prompt, 5, 6] for prompt in reversed(prompts)]  # taken in order, each would change its replica
    assert [output.num_cached_tokens >= 32 for output in outputs] == [True, True]


def fail_on_rank1(settings, how, pids):
    engine = rank_engine(settings)
    (pids / str(os.getpid())).touch()
    get_world_group().all_reduce_max(0)
    if engine.rank == 1:
        _fail(how)
    get_world_group().all_reduce_max(0)


def _fail(how):
    if how == "raises":
        {}["the missing key"]
    elif how == "refuses":
        raise UserError("Only this rank minds.")
    elif how == "stalls":
        time.sleep(600)
    os.kill(os.getpid(), {"dies": signal.SIGKILL, "freezes": signal.SIGSTOP}[how])


def die_during_a_long_step(_, marker):
    """Rank 1 touches `marker` and dies, while rank 0 is busy and, like the trainer, does not exit on SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    get_world_group().all_reduce_max(0)
    if get_world_group().rank == 1:
        marker.touch()
        _fail("dies")
    time.sleep(600)


def errors_that_every_rank_catches(settings, batch):
    """Both errors arise on one replica only: the one with the first example, then the one with the only prompt."""
    engine, caught = rank_engine(settings), []

    def fail_on_first_example(logprobs, _, index):
        return logprobs.sum() / index if index else {}["first"]

    for attempt in (lambda: engine.forward_backward(batch, fail_on_first_example), lambda: engine.sample([[3, 4]])):
        try:
            attempt()
        except (KeyError, RunError) as error:
            caught.append(str(error))
        for parameter in engine.trainable_parameters().values():
            parameter.detach().fill_(torch.nan)
    return get_world_group().all_gather_object(caught)


def export_in_small_shards(settings, folder):
    base_export.SHARD_BYTES = 2**16
    rank_engine(settings).export(folder)


def bytes_sent(settings, batch):
    """The bytes that every rank sends in one `forward_backward`, assuming ring algorithms for the collectives."""
    engine, sent = rank_engine(settings), []

    class CountBytes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "c10d":
                name, first, second = function.__name__.partition(".")[0], *arguments[:2]
                group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
                ranks = torch.distributed.ProcessGroup.unbox(group).size()
                if name in ("allreduce_", "send"):
                    sent.append(first[0].nbytes * (1 if name == "send" else 2 * (ranks - 1) / ranks))
                elif name in ("_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"):
                    sent.append(max(first.nbytes, second.nbytes) * (ranks - 1) / ranks)
            return function(*arguments, **keywords or {})

    with CountBytes():
        engine.forward_backward(batch)
    return get_world_group().all_gather_object(sum(sent))


def fingerprints_and_gradients(_, cases, batch):
    return [(rank_engine(settings).fingerprint, gradients(settings, batch)) for settings in cases]


def samples_and_exports(_, cases, prompts, folder):
    base_export.SHARD_BYTES = 2**14
    found = []
    for index, settings in enumerate(cases):
        engine = rank_engine(settings)
        engine.export(folder / str(index))
        if engine.rank == 0:  # as a script does to print them, which must not put the ranks out of step
            engine.trainable_parameters()
        groups = engine.sample(prompts, seed=0, n=2, max_new_tokens=6, keep_cache=True)
        found.append([sample for group in groups for sample in group])
    return found
