"""Measures what a pipeline gains from having several groups of samples in flight, and prints a Markdown table.

Each stage gets an equal share of the cores. Every sample has a prompt of its own, and runs to its full length.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from workloads import DENSE

from graftwork import Engine, Settings, launch, load_settings
from graftwork.allocator import keep_freed_memory
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.sampling.pipeline import SamplingPipeline
from graftwork.sampling.request import Request
from graftwork.sampling.sequence import Sequence

PROMPT_TOKENS = 8
CASES = {  # whether there is only one group, and the tokens of each sample in one call of `Sampler.step`
    "One group": (True, math.inf),
    "A group for each stage": (False, math.inf),
    "The same, a token at a time as the server steps": (False, 1),
}


def one_group(pipeline: SamplingPipeline, running: list[Sequence]) -> list[Sequence]:
    return [] if pipeline.in_flight else running


def seconds(engine: Engine, samples: int, tokens: int, max_steps: float) -> float:
    sampler, sampling, start = engine.sampler, SamplingSettings(max_new_tokens=tokens), time.perf_counter()
    for number in range(samples):
        sampler.add_request(number, Request([100 + number] * PROMPT_TOKENS, sampling, frozenset(), number, "default"))
    outputs = []
    while sampler.busy:
        outputs += sampler.step(max_steps)
    assert len(outputs) == samples * tokens
    return time.perf_counter() - start


def measure(settings: Settings, counts: list[int], tokens: int, repeats: int) -> dict[tuple[str, int], list[float]]:
    """Tokens per second. The first token comes from the prefill, whose time is measured alone and taken off."""
    keep_freed_memory()
    engine, rates = Engine(settings), defaultdict(list)
    for repeat in range(1 + repeats):  # the first round records the graphs
        for name, (is_one_group, max_steps) in CASES.items():
            for count in sorted(counts, reverse=True):
                with patch.object(SamplingPipeline, "next_group", one_group) if is_one_group else nullcontext():
                    whole, prefill = (seconds(engine, count, length, max_steps) for length in (1 + tokens, 1))
                if repeat:
                    rates[name, count].append(count * tokens / (whole - prefill))
    return dict(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--samples", type=int, nargs="+", default=[2, 16, 64])
    parser.add_argument("--tokens", type=int, default=16, help="that each sample decodes (default: 16)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, for the median (default: 3)")
    arguments = parser.parse_args()
    if arguments.stages < 2:
        parser.error("--stages should be at least 2")

    settings = load_settings(model=arguments.model, parallel={"pp": arguments.stages})
    counts = arguments.samples
    rates = launch(partial(measure, counts=counts, tokens=arguments.tokens, repeats=arguments.repeats), settings)
    print(f"| Samples | {' | '.join(map(str, counts))} |\n|---|{'--:|' * len(counts)}")
    for name in CASES:
        print(f"| {name} | {' | '.join(f'{statistics.median(rates[name, count]):,.0f}' for count in counts)} |")


if __name__ == "__main__":
    main()
