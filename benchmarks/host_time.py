"""A rank's host time for a training step: one rank with 16 rows, against rank 0 of 256 with 16 rows each.

`graftwork train` runs on a tiny MoE, and the clock is the main thread's CPU time from one optimizer step to the next.
It stops for the model's passes, the reduction of gradients, the optimizer, RL's rollout, and the transfer within a
collective. Issuing a collective counts, and so does all encoding and decoding of what it carries.

The 256 ranks are PyTorch's fake process group. With the clock stopped, this process computes what the other ranks would
send, so it decodes and balances a real batch of 4,096 rows. Rank 0 has the most to do, since it also writes the logs.
It appends the rollouts of all ranks to their log on another thread, whose CPU time is printed apart.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from graftwork import load_settings
from graftwork.allocator import keep_freed_memory
from graftwork.cli import commands
from graftwork.distributed import collectives, shared_work
from graftwork.engine import Engine, Replay, Sample, batch_runner, gradients, optimizer, passes
from graftwork.trainers.json_log import JsonLog
from graftwork.trainers.rollouts.collector import RolloutCollector
from graftwork.trainers.rollouts.pipeline import GroupPipeline
from graftwork.trainers.rollouts.records import Rollout, RolloutGroup

ROWS_PER_RANK, GROUP_SIZE, DATA_ROWS, WARM_UP_STEPS = 16, 8, 4096, 2
SYSTEM_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS = 40, 300, 500  # the last two are the medians of log-normal lengths
WORDS = [f"w{number}" for number in range(256)]
ALGORITHMS = "sft", "dpo", "grpo"


def random_ids(random: np.random.Generator, typical: int) -> list[int]:
    return random.integers(1, len(WORDS), int(np.clip(random.lognormal(np.log(typical), 0.6), 20, 2000))).tolist()


def write_inputs(folder: Path) -> None:
    """The model, with a tokenizer of one token a word, and rows of 300 to 4,000 tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 32, "head_dim": 16, "moe_intermediate_size": 16, "num_hidden_layers": 1, "num_experts": 8}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 1, "vocab_size": len(WORDS)}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes)).save_pretrained(folder / "model")
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=WORDS[0]).save_pretrained(folder / "model")
    random = np.random.default_rng(0)

    def text(typical: int) -> str:
        return "".join(f" {WORDS[token]}" for token in random_ids(random, typical))

    system = " ".join(WORDS[1 : SYSTEM_TOKENS + 1])
    rows = [(system + text(PROMPT_TOKENS), text(ANSWER_TOKENS), text(ANSWER_TOKENS)) for _ in range(DATA_ROWS)]
    columns = {"sft": ("prompt", "completion"), "dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt",)}
    for algorithm, names in columns.items():
        lines = (json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)
        (folder / f"{algorithm}.jsonl").write_text("".join(lines))


class HostClock:
    def __init__(self) -> None:
        self._stopped_seconds, self._depth = 0.0, 0

    def now(self) -> float:
        return time.thread_time() - self._stopped_seconds

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start, self._depth = time.thread_time(), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            self._stopped_seconds += 0 if self._depth else time.thread_time() - start

    def exclude(self, owner: Any, *names: str) -> None:
        for name in names:
            setattr(owner, name, self.stopped()(getattr(owner, name)))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function, and then its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def simulate_ranks(ranks: int, clock: HostClock) -> None:
    """Other ranks send their own stretch of a table. Of anything else, they send what this rank does."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    wrap(dist, "new_group", lambda original, **_: original(backend="fake"))
    wrap(dist, "new_subgroups_by_enumeration", lambda original, groups, *_: original(groups, backend="fake"))
    describers: list[Callable[[int], np.ndarray]] = []
    tables: list[np.ndarray] = []

    def gather_table(original: Callable[..., Any], group: Any, count: int, describe: Callable[..., Any]) -> Any:
        describers.append(lambda rank: describe(group.shard_range(count, rank)))
        return original(group, count, describe)

    @clock.stopped()
    def receive(output: torch.Tensor, sent: torch.Tensor) -> None:
        received = output.view(ranks, -1).numpy()
        if describers:  # a table's first collective carries its lengths, and the second its rows
            tables.extend(map(describers.pop(), range(ranks)))
            received.view(np.int64)[:, 0] = list(map(len, tables))
        elif tables:
            for row, table in zip(received, tables, strict=True):
                row[: table.nbytes] = table.reshape(-1).view(np.uint8)
            tables.clear()
        else:
            received[:] = sent.numpy()

    @clock.stopped()
    def receive_copies(outputs: Callable[[], Any], sent: torch.Tensor) -> None:
        for output in outputs():
            output.copy_(sent)

    def collective(transfer: Callable[..., None]) -> Callable[..., None]:
        token = torch.zeros(1)

        def issue(output: Any, sent: torch.Tensor, *_: Any, **__: Any) -> None:
            dist.all_reduce(token)  # it moves nothing, and costs what issuing any collective does
            transfer(output, sent)

        return issue

    collectives.all_gather_single = collective(receive)
    dist.all_to_all_single = collective(lambda output, sent: receive_copies(lambda: output.view(ranks, -1), sent))
    dist.distributed_c10d.all_gather = collective(lambda outputs, sent: receive_copies(lambda: outputs, sent))
    original = shared_work.gather_table
    for name, module in list(sys.modules.items()):
        if name.startswith("graftwork.") and getattr(module, "gather_table", None) is original:
            wrap(module, "gather_table", gather_table)


def simulate_rollouts() -> None:
    random, held = np.random.default_rng(1), {}

    def rollout(prompt: Any) -> Rollout:
        ids = random_ids(random, ANSWER_TOKENS)
        logprobs, text = (-5.5 - random.random(len(ids)) / 10).tolist(), " ".join(WORDS[token] for token in ids)
        sample = Sample(prompt.ids, ids, logprobs, text, "stop", 5.0, [True] * len(ids), Replay())
        return Rollout(prompt, [sample], rewards={"reward": random.random()})

    def advance(_: Any, __: Engine, prompts: dict[int, Any], n: int, *___: Any) -> Any:
        held.clear()  # freeing the last rollout is part of making the next
        held.update({seed: RolloutGroup(one, [rollout(one) for _ in range(n)]) for seed, one in prompts.items()})
        return dict(held), {"reward_failures": 0, "sampling_seconds": 0, "waiting_seconds": 0, "scoring_seconds": 0}

    RolloutCollector.__init__, RolloutCollector.advance = lambda *_: None, advance


def measure(folder: Path, algorithm: str, ranks: int, steps: int) -> None:
    """Prints the median seconds of a step, and those of the thread that appends its rollouts, and ends the process."""
    clock, ends, writes = HostClock(), [], []
    clock.exclude(passes, "run_forward", "run_forward_and_backward")
    clock.exclude(gradients, "_all_reduce_grads")
    clock.exclude(optimizer.Optimizer, "step")
    clock.exclude(GroupPipeline, "take")
    clock.exclude(batch_runner.NamedAdapter, "refresh_copies")

    def write(original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        if threading.current_thread() is not threading.main_thread():
            writes.append(time.thread_time())  # each write has a new thread

    def optim_step(original: Callable[..., float], *arguments: Any) -> float:
        ends.append(clock.now())
        if len(ends) == WARM_UP_STEPS + steps:
            print(json.dumps([median(np.diff(ends)[-steps:]), median(writes or [0])]), flush=True)
            os._exit(0)
        return original(*arguments)

    wrap(JsonLog, "_write", write)
    wrap(Engine, "optim_step", optim_step)
    settings = {"model": folder / "model", "output": tempfile.mkdtemp(dir=folder), "algorithm": algorithm}
    settings |= {"data.train": folder / f"{algorithm}.jsonl", "data.max_length": 4096, "device": "cpu"}
    settings |= {"parallel.dp": ranks, "train.steps": 10**6, "train.save_every": 0, "train.micro_batch_tokens": 8192}
    # As many rows as make whole batches, since an epoch would end with a short one.
    batch = ranks * ROWS_PER_RANK // (GROUP_SIZE if algorithm == "grpo" else 1)
    settings |= {"train.batch_size": batch, "data.max_rows": max(batch, ROWS_PER_RANK * (WARM_UP_STEPS + steps))}
    if algorithm == "grpo":
        settings |= {"rl.reward": "exact_match", "sampling.n": GROUP_SIZE}
        simulate_rollouts()
    if ranks > 1:
        simulate_ranks(ranks, clock)
    keep_freed_memory()  # as the command does
    commands.train(load_settings(**settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10, help="of a run, for their median (default: 10)")
    parser.add_argument("--runs", type=int, default=3, help="of each side in turn; the fastest counts (default: 3)")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)  # in a process of its own, on these inputs
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.algorithms[0], arguments.ranks, arguments.steps)
    print(f"| Step | One rank | Rank 0 of {arguments.ranks} | Ratio | Its log's thread |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for algorithm in arguments.algorithms:
            command = [sys.executable, __file__, "--measure", scratch, "--algorithms", algorithm]
            command += [f"--steps={arguments.steps}"]
            runs = [
                [json.loads(subprocess.check_output([*command, f"--ranks={ranks}"])) for ranks in (1, arguments.ranks)]
                for _ in range(arguments.runs)
            ]
            (one, _), (many, writing) = map(min, zip(*runs, strict=True))
            times = f"{1000 * one:.1f} ms | {1000 * many:.1f} ms | {many / one:.2f} | {1000 * writing:.0f} ms"
            print(f"| {algorithm} | {times} |", flush=True)


if __name__ == "__main__":
    main()
