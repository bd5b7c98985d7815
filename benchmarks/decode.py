"""Measures decoding beside llama.cpp's `llama-batched-bench`, and prints a Markdown table of tokens per second.

Each case is one prompt, whose samples all run to their full length. Our time includes the draw, and theirs has none.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from workloads import ALPHA, DENSE, RANK

from graftwork import Engine, load_settings
from graftwork.allocator import keep_freed_memory
from graftwork.data.processor import TextProcessor

PROMPT, NEW_TOKENS = list(range(100, 132)), 128


def our_rate(engine: Engine, policy: str, samples: int) -> float:
    """The first token comes from the prefill, whose time is measured alone and taken off."""

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        (group,) = engine.sample([PROMPT], seed=0, n=samples, policy=policy, max_new_tokens=tokens)
        assert all(len(sample.completion_ids) == tokens for sample in group)
        return time.perf_counter() - start

    return samples * NEW_TOKENS / (seconds(1 + NEW_TOKENS) - seconds(1))


def llama_rates(program: Path, gguf: Path, counts: list[int]) -> dict[int, float]:
    options = {"-m": gguf, "-t": torch.get_num_threads(), "-c": len(PROMPT) + max(counts) * NEW_TOKENS}
    options |= {"-npp": len(PROMPT), "-ntg": NEW_TOKENS, "-npl": ",".join(map(str, counts)), "--output-format": "jsonl"}
    command = [program, "-pps", "-kvu", *(str(part) for option in options.items() for part in option)]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or len(rows) != len(counts):
        sys.exit(f"{program} failed:\n{done.stderr[-3000:]}")
    return {row["pl"]: row["speed_tg"] for row in rows}


def load_engine(model: str, variant: str) -> Engine:
    overrides = dict(pair.split("=", 1) for pair in variant.split())
    settings = {"device": "cpu", "lora.rank": RANK, "lora.alpha": ALPHA} | overrides
    return Engine(load_settings(model=model, **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["dtype=auto"], help="such as 'dtype=float32 quantize=nf4'")
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--llama", type=Path, help="llama-batched-bench, built for this processor")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, converted for llama.cpp")
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, for the median (default: 3)")
    arguments = parser.parse_args()
    if bool(arguments.llama) != bool(arguments.gguf):
        parser.error("--llama and --gguf go together")

    keep_freed_memory()
    engines = {variant: load_engine(arguments.model, variant) for variant in arguments.variants}
    rates: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for engine in engines.values():  # llama.cpp too allocates its KV cache and warms up before it times anything
        our_rate(engine, "base", max(arguments.samples))
        for count, policy in product(arguments.samples, ("base", "live")):
            engine.sample([PROMPT], seed=0, n=count, policy=policy, max_new_tokens=2)
    for _ in range(arguments.repeats):  # in turns, so that a slow spell of the machine falls on every side
        for gguf in arguments.gguf:
            for count, rate in llama_rates(arguments.llama, gguf, arguments.samples).items():
                rates[f"llama.cpp, {gguf.name}"][count].append(rate)
        for variant, engine in engines.items():
            for count in arguments.samples:
                for policy, adapter in (("base", "no adapter"), ("live", f"rank {RANK}")):
                    name = f"graftwork, `{variant}` ({engine.config.runtime.dtype_name}), {adapter}"
                    rates[name][count].append(our_rate(engine, policy, count))

    print(f"| Samples | {' | '.join(map(str, arguments.samples))} |\n|---|{'--:|' * len(arguments.samples)}")
    for name, by_count in rates.items():
        print(f"| {name} | {' | '.join(f'{statistics.median(runs):,.0f}' for runs in by_count.values())} |")


if __name__ == "__main__":
    with patch.object(TextProcessor, "stop_ids", frozenset()):
        main()
