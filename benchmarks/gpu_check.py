"""Checks graftwork on this machine's GPU, offline, and writes one report. The most telling checks come first.

1. The kernels' self-checks, as two layers of each model are loaded, trained and sampled from.
2. Those models' scores and gradients against the CPU's.
3. The tests in tests/cuda.
4. The speed of LoRA at full size, against transformers + PEFT.

The weights are random, and are loaded from safetensors files as a user's are.
"""

import argparse
import math
import multiprocessing
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import flops
import shapes
import torch
from check_runner import CheckReport, Outcome

from graftwork import Engine, Example, load_settings
from graftwork.models.invariance_cuda import cuda_gaps
from graftwork.models.registry import FAMILIES
from graftwork.models.spec import DecoderSpec

ROOT = Path(__file__).parent.parent
PEER = "transformers + PEFT"
TIMED_STEPS = 3
# Limits on the mean difference of log-probabilities, and on a gradient's error relative to its norm. In bf16 they are
# several times what is usual, since rounding also sends some tokens to other experts.
MAX_MEAN_GAP = {"cuda": 0.1, "cpu": 1e-4}
MAX_GRADIENT_ERROR = {"cuda": 0.25, "cpu": 1e-3}
# Dense bf16 FLOP/s from the data sheets. For any other device, the peak is measured with a large matmul.
PEAKS = {"H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12, "A100": 312e12}
PACKAGES = ("graftwork", "torch", "triton", "fla-core", "deep_ep", "transformers", "peft", "safetensors", "numpy")
VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class Case(NamedTuple):
    config: dict[str, Any]
    tokens: int | None  # the length of the one sequence in a timed step. None is not timed
    rank: int = 16
    recomputes: bool = False  # whether both sides checkpoint the activations of every layer
    has_peer: bool = True
    quantize: str = "auto"


CASES = {
    "Qwen2.5-7B": Case(shapes.QWEN25_7B, 4096),
    "Qwen3-30B-A3B": Case(shapes.QWEN3_30B, 4096, rank=8, recomputes=True),
    "Qwen3-30B-A3B, MXFP4": Case(shapes.QWEN3_30B, 4096, rank=8, recomputes=True, has_peer=False, quantize="mxfp4"),
    "Qwen3-8B": Case(shapes.QWEN3_8B, 4096),
    "Qwen3-8B, NF4": Case(shapes.QWEN3_8B, None, quantize="nf4"),
    "gpt-oss-20b, MXFP4": Case(shapes.GPT_OSS_20B, None, rank=8, quantize="mxfp4"),
    "K3, 4 layers": Case(shapes.K3_LAYERS, 1024, rank=2, has_peer=False, quantize="mxfp4"),
}
# On an H100: a model, its figure, and the bounds that the figure should lie within.
TARGETS = [
    ("Qwen2.5-7B", "tokens/s", 14_110, math.inf),
    ("Qwen3-30B-A3B", "times as fast", 2, math.inf),
    ("Qwen3-30B-A3B", "GB", 0, 63),
    ("Qwen3-30B-A3B, MXFP4", "GB", 0, 63),
]


# The checks. Each runs in a process of its own.


def describe_machine(device: str, is_toy: bool) -> tuple[dict[str, str], float]:
    """What a report needs to know about the machine, and the device's peak FLOP/s."""
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    name, ceiling = "CPU", flops.ceiling(device, 256 if is_toy else 0)
    facts = {"Device": name}
    if device == "cuda":
        card, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info()
        name = card.name
        facts["Device"] = f"{name}, sm_{card.major}{card.minor}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free"
        facts["GPUs"] = str(torch.cuda.device_count())
        facts["Driver"] = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        facts["CUDA"] = str(torch.version.cuda)
    peak = next((rate for part, rate in PEAKS.items() if part in name), ceiling)
    facts["TFLOP/s"] = f"{peak / 1e12:.3g} at peak, and {ceiling / 1e12:.3g} measured"
    facts["System"] = f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    facts["Commit"] = _output_of("git", "-C", str(ROOT), "describe", "--always", "--dirty")
    facts |= {package: installed.get(package.replace("_", "-"), "not installed") for package in PACKAGES}
    return facts | {variable: os.environ[variable] for variable in VARIABLES if variable in os.environ}, peak


def run_on_device(case: Case, folder: Path, device: str) -> dict[str, float]:
    """Takes the fast paths of training and sampling, each of which checks itself on its first use."""
    shapes.write_random_checkpoint(case.config, folder)
    engine = _load(case, folder, device)
    torch.save(_scores_and_gradient(engine), folder / "results.pt")
    engine.optim_step()
    return _sampling_gaps(engine)


def invariant_gaps(case: Case, folder: Path, device: str) -> dict[str, float]:
    """With `batch_invariant=true`, on the weights that `run_on_device` wrote. Empty unless CUDA covers the model."""
    if device != "cuda" or any(cuda_gaps(_spec(case), load_settings(model=folder))):
        return {}
    engine = _load(case, folder, device, batch_invariant=True)
    _scores_and_gradient(engine)
    return _sampling_gaps(engine)


def compare_with_cpu(case: Case, folder: Path) -> dict[str, float]:
    """Compares what `run_on_device` saved with fp32 on PyTorch's CPU kernels."""
    scores, gradient = torch.load(folder / "results.pt")
    cpu_scores, cpu_gradient = _scores_and_gradient(_load(case, folder, "cpu", kernels="torch"))
    gaps, error = (scores - cpu_scores).abs(), (gradient - cpu_gradient).norm() / cpu_gradient.norm()
    return {"gap": float(gaps.max()), "mean_gap": float(gaps.mean()), "gradient": float(error)}


def run_tests() -> int:
    workers = str(min(8, os.cpu_count() or 1))
    return subprocess.call([sys.executable, "-m", "pytest", "-q", "-n", workers, "--tb=short", ROOT / "tests/cuda"])


def ours(case: Case, row: list[int], device: str, folder: Path) -> dict[str, float]:
    start = time.perf_counter()
    engine = _load(case, folder, device, **{"train.micro_batch_tokens": case.tokens})
    load_seconds = flops.now(device) - start
    result = timed(lambda: (engine.forward_backward([Example(row)]), engine.optim_step()), device)
    return result | _sampling_gaps(engine) | {"load": load_seconds}


def peer(case: Case, row: list[int], device: str) -> dict[str, float]:
    from adapters import lora_config
    from peft import get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.config), dtype=dtype)
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        if case.recomputes:
            model.gradient_checkpointing_enable()
        model = get_peft_model(model, lora_config(model, case.rank, 2 * case.rank)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tokens = torch.tensor([row], device=device)
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)

    def step() -> None:
        with torch.autocast(device, enabled=device == "cuda", dtype=torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return timed(step, device)


def timed(step: Callable[[], object], device: str) -> dict[str, float]:
    for _ in range(2):  # kernels compile, and the optimizer gets its state
        step()
    start = flops.now(device)
    for _ in range(TIMED_STEPS):
        step()
    seconds = (flops.now(device) - start) / TIMED_STEPS
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "bytes": torch.cuda.max_memory_reserved() if device == "cuda" else resident}


def _load(case: Case, folder: Path, device: str, **settings: Any) -> Engine:
    settings |= {"dtype": "auto" if device == "cuda" else "float32", "quantize": case.quantize}
    settings |= {"lora.rank": case.rank, "lora.alpha": 2 * case.rank}
    settings["train.recompute"] = "full" if case.recomputes else "none"
    return Engine(load_settings(model=folder, device=device, **settings))


def _scores_and_gradient(engine: Engine) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a long row, and of two that share a prefix. The adapter's B is random, since zeros would hide most faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in sorted(engine.trainable_parameters().items()):
            if name.endswith("lora_B"):
                parameter.copy_(0.01 * torch.randn(parameter.shape, generator=generator))
    tokens = _random_row(engine.config.vocab_size, 300)
    batch = [Example(tokens[:170]), Example(tokens[170:250]), Example(tokens[170:220] + tokens[250:])]
    scores = torch.cat(engine.score(batch))
    engine.forward_backward(batch)
    return scores, torch.cat([gradient.flatten() for _, gradient in sorted(engine.gradients().items())])


def _sampling_gaps(engine: Engine) -> dict[str, float]:
    """How far the log-probabilities that the sampler gave its tokens are from those that the trainer computes."""
    (samples,) = engine.sample([_random_row(engine.config.vocab_size, 32)], n=8, max_new_tokens=16)
    scores = torch.cat(engine.score([sample.example() for sample in samples], weighted_only=True))
    gaps = (scores - torch.tensor([logprob for sample in samples for logprob in sample.logprobs])).abs()
    return {"gap": float(gaps.max()), "mean_gap": float(gaps.mean())}


def _spec(case: Case) -> DecoderSpec:
    return FAMILIES[case.config["model_type"]].model_validate(case.config).decoder_spec()


def _random_row(vocabulary: int, length: int) -> list[int]:
    return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0)).tolist()


def _output_of(*command: str) -> str:
    output = subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""
    return output.partition("\n")[0] or "unknown"


# The report


class GpuCheck:
    def __init__(self, report: CheckReport, names: list[str], device: str, is_toy: bool, scratch: Path) -> None:
        self.report, self.device, self.is_toy, self.scratch = report, device, is_toy, scratch
        self.cases = {name: CASES[name] for name in names}
        self.problems: list[str] = []

    def run(self, with_tests: bool) -> None:
        self.report.add("# graftwork GPU check")
        machine = self._run("Machine", describe_machine, self.device, self.is_toy)
        facts, peak = machine.value or ({"Device": machine.problem}, math.nan)
        self._table("Machine", "Item", "Value")
        for fact in facts.items():
            self._row(*fact)
        self._agreement(self._self_checks())
        if with_tests:
            tests = self._run("tests/cuda", run_tests)
            self._require(not tests.value, f"tests/cuda: pytest exited with code {tests.value}")
            result = tests.problem or ("failed" if tests.value else "passed")
            self.report.add("", "## Tests", "", f"tests/cuda: {result}")
        self._speed(peak)
        verdict = [f"- {problem}" for problem in self.problems] or ["Every check passed."]
        self.report.add("", "## Verdict", "", *verdict)

    def _self_checks(self) -> dict[str, tuple[Case, Path]]:
        """Returns the cut-down models that ran, with the folders of their weights and results."""
        gaps = "`logprob_gap`, largest / mean", "Largest with `batch_invariant`"
        self._table("Self-checks", "Two layers of", "Passed", "Warnings", *gaps)
        finished = {}
        for number, (name, case) in enumerate(self.cases.items()):
            config = shapes.cut_down(shapes.toy(case.config) if self.is_toy else case.config)
            small = case._replace(config=config), self.scratch / str(number)
            outcome = self._run(f"Self-checks of {name}", run_on_device, *small, self.device)
            shown = (
                self._gaps(f"Sampling from {name}", outcome),
                self._invariance(name, *small) if outcome.value else "",
            )
            self._row(name, outcome.self_checks, len(outcome.warnings), *shown)
            if (small[1] / "results.pt").exists():
                finished[name] = small
        return finished

    def _invariance(self, name: str, case: Case, folder: Path) -> str:
        outcome = self._run(title := f"Batch invariance of {name}", invariant_gaps, case, folder, self.device)
        if not outcome.value:
            return outcome.problem or "not covered"
        self._require(outcome.value["gap"] == 0, f"{title}: the sampler and the trainer differ")
        return f"{outcome.value['gap']:.1e}"

    def _agreement(self, models: dict[str, tuple[Case, Path]]) -> None:
        self._table("Agreement with the CPU", "Two layers of", "Log-probabilities, largest / mean", "Gradient")
        for name, (case, folder) in models.items():
            title = f"{name} against the CPU"
            outcome, shown = self._run(title, compare_with_cpu, case, folder), ""
            if outcome.value:
                shown = f"{outcome.value['gradient']:.1e}"
                is_close = outcome.value["gradient"] < MAX_GRADIENT_ERROR[self.device]
                self._require(is_close, f"{title}: the gradient's relative error is {shown}")
            self._row(name, self._gaps(title, outcome), shown)
            shutil.rmtree(folder)

    def _speed(self, peak: float) -> None:
        columns = "Tokens/s", "Share of peak", "Memory", "Speed", "Load", "`logprob_gap`, largest / mean"
        self._table("Speed", "Model", "Side", *columns)
        folder, written, measured = self.scratch / "whole", None, {}
        for name, case in self.cases.items():
            if not case.tokens:
                continue
            case = case._replace(config=shapes.toy(case.config), tokens=48) if self.is_toy else case
            if case.config != written:  # only one model is on the disk at a time
                shutil.rmtree(folder, ignore_errors=True)
                files = self._run(f"Writing {name}", shapes.write_random_checkpoint, case.config, folder)
                written = None if files.problem else case.config
            if written:
                measured[name] = self._time(name, case, folder, peak)
            else:
                self._row(name, "graftwork", files.problem)
        self.report.add("")
        for name, figure, low, high in TARGETS:
            value = None if self.is_toy else measured.get(name, {}).get(figure)
            verdict = "not measured" if value is None else "met" if low <= value <= high else "missed"
            bound = f"over {low:,}" if low else f"under {high}"
            self.report.add(f"- The H100 target for {name}, {bound} {figure}: {verdict}")

    def _time(self, name: str, case: Case, folder: Path, peak: float) -> dict[str, float]:
        """Adds a row for each side, and returns graftwork's figures. A failure of the peer is only shown."""
        row = _random_row(case.config.get("text_config", case.config)["vocab_size"], case.tokens + 1)
        runs = {"graftwork": self._run(f"Speed of {name}", ours, case, row, self.device, folder)}
        if case.has_peer:
            runs[PEER] = self.report.run(f"Speed of {name} in {PEER}", peer, case, row, self.device)
        theirs, found = runs.get(PEER, Outcome()).value, {}
        for side, outcome in runs.items():
            if not (run := outcome.value):
                self._row(name, side, outcome.problem)
                continue
            derived = found[side] = figures(case, run, theirs, peak)
            cells = [f"{derived['tokens/s']:,.0f}", f"{derived['share']:.0%}", f"{derived['GB']:.1f} GB"]
            cells.append(f"{derived['times as fast']:.2f}x" if theirs else "")
            if side != PEER:
                cells += f"{run['load']:.0f} s", self._gaps(f"Sampling from all of {name}", outcome)
            self._row(name, side, *cells)
        return found.get("graftwork", {})

    def _run(self, title: str, check: Callable[..., Any], *args: Any) -> Outcome:
        outcome = self.report.run(title, check, *args)
        self.problems += [f"{title}: {text}" for text in (outcome.problem, *outcome.warnings) if text]
        return outcome

    def _gaps(self, title: str, outcome: Outcome) -> str:
        if not outcome.value:
            return outcome.problem
        largest, mean = outcome.value["gap"], outcome.value["mean_gap"]
        self._require(mean < MAX_MEAN_GAP[self.device], f"{title}: log-probabilities differ by {mean:.1e} on average")
        return f"{largest:.1e} / {mean:.1e}"

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            self.problems.append(problem)

    def _table(self, heading: str, *columns: str) -> None:
        self.report.add("", f"## {heading}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|")

    def _row(self, *cells: object) -> None:
        self.report.add(f"| {' | '.join(map(str, cells))} |")


def figures(case: Case, run: dict[str, float], theirs: dict[str, float] | None, peak: float) -> dict[str, float]:
    return {
        "tokens/s": case.tokens / run["seconds"],
        "share": flops.training(_spec(case), case.tokens, case.tokens) / run["seconds"] / peak,
        "GB": run["bytes"] / 1e9,
        **({"times as fast": theirs["seconds"] / run["seconds"]} if theirs else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {'; '.join(CASES)}. All by default")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    parser.add_argument("--no-tests", action="store_true", help="leave out tests/cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"), help="the report (default: %(default)s)")
    parser.add_argument("--scratch", type=Path, help="a folder for up to 61 GB of weights (default: the temporary one)")
    parser.add_argument("--minutes", type=float, default=40, help="when to stop (default: %(default)s)")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"unknown model {min(unknown)}")
    if device == "cpu" and not arguments.toy:
        parser.error("PyTorch sees no CUDA device. --toy runs the same script on the CPU.")
    for folder in filter(None, (arguments.output.parent, arguments.scratch)):
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            parser.error(f"{folder} is not a folder that can be written to")

    os.environ |= {"HF_HUB_OFFLINE": "1"}
    multiprocessing.set_forkserver_preload(["graftwork.engine.engine", "torch._dynamo"])
    report = CheckReport(arguments.output, 60 * arguments.minutes)
    with tempfile.TemporaryDirectory(prefix="graftwork-", dir=arguments.scratch) as scratch:
        check = GpuCheck(report, arguments.models or list(CASES), device, arguments.toy, Path(scratch))
        try:
            check.run(with_tests=not arguments.no_tests)
        finally:
            print(f"\nThe report, with the output of every check, is in {report.path}.")
    sys.exit(bool(check.problems))


if __name__ == "__main__":
    main()
