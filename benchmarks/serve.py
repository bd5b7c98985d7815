"""Measures a server with the official clients: many adapters against one, memory, and shared training."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import tinker
import torch
from tinker import types
from workloads import DENSE

import graftwork

CLIENTS, NEW_TOKENS, REPEATS = 32, 32, 3
RANKS = (16, 4, 8, 8, 16, 16, 32, 32)  # the single-adapter runs use the first, which is near the mean
TRAINERS, STEPS, ROW_TOKENS = 4, 5, 32
REQUESTS, KEY = 1000, "tml-local"
THINGS = ("a quince", "a glacier", "a violin", "an otter", "a comet", "a ledger", "a kiln", "a harbour")
FORMS = "Describe {}.", "Write a short story about {}.", "Where would I find {}, and why?", "List three facts about {}."
QUESTIONS = [form.format(thing) for form in FORMS for thing in THINGS]


def save_adapters(model: str, root: Path) -> None:
    """Saves adapters on attention and MLPs, experts included, whose B is random and not zero."""
    for index, rank in enumerate(RANKS):
        engine = graftwork.Engine(graftwork.load_settings(model=model, seed=index, lora={"rank": rank}))
        torch.manual_seed(index)
        for name, parameter in engine.trainable_parameters().items():
            if name.endswith("lora_B"):
                torch.nn.init.normal_(parameter, std=0.005)
        engine.export(root / f"adapter{index}")


@contextmanager
def serving(settings: Sequence[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "graftwork", "serve", "serve.port=0", f"serve.api_key={KEY}", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout.readline().strip()):
                sys.exit("The server did not start.")
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def timed(work: Callable[[int], object], count: int, at_once: int) -> tuple[float, list[object]]:
    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        results = list(pool.map(work, range(count)))
    return time.perf_counter() - start, results


def asking(client: openai.OpenAI, adapters: int, tokens: int) -> Callable[[int], str]:
    def ask(number: int) -> str:
        # Consecutive requests get different adapters, and each adapter different questions.
        messages = [{"role": "user", "content": QUESTIONS[number % len(QUESTIONS)]}]
        request = {"model": f"adapter{number % adapters}", "messages": messages, "temperature": 0, "max_tokens": tokens}
        return client.chat.completions.create(**request, extra_body={"ignore_eos": True}).choices[0].message.content

    return ask


def throughput(client: openai.OpenAI) -> None:
    one, many = (asking(client, adapters, NEW_TOKENS) for adapters in (1, len(RANKS)))
    seconds, alone = timed(many, CLIENTS, 1)
    runs = [[timed(ask, CLIENTS, CLIENTS) for ask in (one, many)] for _ in range(REPEATS)]
    single, mixed = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    same = sum(found == expected for _, (_, texts) in runs for found, expected in zip(texts, alone, strict=True))
    for label, taken in (("1 client", seconds), (f"{CLIENTS} clients, 1 adapter", single)):
        print(f"| {label} | {CLIENTS * NEW_TOKENS / taken:.0f} tokens/s |")
    rate = f"{CLIENTS * NEW_TOKENS / mixed:.0f} tokens/s, {single / mixed:.0%} of one adapter's"
    print(f"| {CLIENTS} clients, {len(RANKS)} adapters | {rate} |")
    print(f"| Their greedy answers that equal a single client's | {same} of {REPEATS * CLIENTS} |", flush=True)


def invariance(client: openai.OpenAI) -> None:
    def ask(number: int) -> list[tuple[list[int] | None, float]]:
        request = {
            "model": f"adapter{number % len(RANKS)}",
            "messages": [{"role": "user", "content": QUESTIONS[number]}],
        }
        options = {"temperature": 1, "seed": number, "max_tokens": 2 * NEW_TOKENS, "logprobs": True}
        tokens = client.chat.completions.create(**request, **options).choices[0].logprobs.content
        return [(token.bytes, token.logprob) for token in tokens]

    alone, together = (timed(ask, CLIENTS, at_once)[1] for at_once in (1, CLIENTS))
    same = sum(found == expected for found, expected in zip(together, alone, strict=True))
    print(
        f"| Clients whose tokens and logprobs at temperature 1 are what each gets alone | {same} of {CLIENTS} |",
        flush=True,
    )


def memory(client: openai.OpenAI, server: psutil.Process) -> None:
    sizes = []
    for _ in range(5):
        timed(asking(client, len(RANKS), 2), REQUESTS // 5, CLIENTS)
        sizes.append(sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 2**20)
    print(
        f"| Resident MiB after each {REQUESTS // 5} requests | {', '.join(f'{size:,.0f}' for size in sizes)} |",
        flush=True,
    )


def training(url: str, model: str) -> None:
    service = tinker.ServiceClient(base_url=url, api_key=KEY)
    trainers = [service.create_lora_training_client(model, rank=8).result() for _ in range(TRAINERS)]

    def train(number: int) -> None:
        rng = random.Random(number)
        for _ in range(STEPS):
            tokens = rng.choices(range(1000, 20_000), k=ROW_TOKENS + 1)
            inputs = {"target_tokens": tokens[1:], "weights": [1.0] * ROW_TOKENS}
            datum = types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)
            gradient = trainers[number].forward_backward([datum], "cross_entropy")
            trainers[number].optim_step(types.AdamParams()).result()
            gradient.result()

    runs = [[timed(train, TRAINERS, at_once)[0] for at_once in (1, TRAINERS)] for _ in range(REPEATS)]
    apart, together = map(statistics.median, zip(*runs, strict=True))
    print(f"| {TRAINERS} training clients, one after another and together | {apart:.1f} s and {together:.1f} s |")
    service.close("success").result()


def main() -> None:
    parts = "throughput", "invariance", "memory", "training"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value, for the server")
    parser.add_argument("--model", default=DENSE)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_adapters(arguments.model, root := Path(scratch))
        settings = [f"model={arguments.model}", f"output={root / 'state'}", f"serve.adapter_roots={root}"]
        with serving([*settings, *arguments.settings]) as (url, server):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)  # so that any error ends the run
            for folder in root.glob("adapter*"):
                client.post(
                    "/load_lora_adapter", body={"lora_name": folder.name, "lora_path": str(folder)}, cast_to=object
                )
            print(f"| | {arguments.model} |\n|---|---|", flush=True)
            if "throughput" in arguments.parts:
                throughput(client)
            if "invariance" in arguments.parts:
                invariance(client)
            if "memory" in arguments.parts:
                memory(client, server)
            if "training" in arguments.parts:
                training(url, arguments.model)


if __name__ == "__main__":
    main()
