"""Times the delta rule's forward and backward pass on one sequence, at growing lengths."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from graftwork.allocator import keep_freed_memory
from graftwork.kernels.base import TORCH_KERNELS, Kernels
from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.delta_rule import DeltaInputs

LENGTHS = (512, 1024, 2048, 3072, 4096, 5120)
HEAD_DIM, MIN_LOG_DECAY = 128, -5  # as in Kimi K3


def seconds(kernels: Kernels, tokens: int, heads: int) -> tuple[float, float]:
    """Of the forward pass, and of both passes."""
    q, k, v, forget = torch.randn(4, tokens, heads, HEAD_DIM)
    log_decay, beta = MIN_LOG_DECAY * forget.sigmoid(), torch.rand(tokens, heads)
    tensors = F.normalize(q, dim=2), F.normalize(k, dim=2), v, log_decay, beta
    inputs = DeltaInputs(*(tensor.clone().requires_grad_() for tensor in tensors))
    start = time.perf_counter()
    output, _ = kernels.chunked_delta_rule(inputs, [tokens], [torch.zeros(heads, HEAD_DIM, HEAD_DIM)])
    forward = time.perf_counter() - start
    output.backward(v)
    return forward, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=12, help="(default: 12, an eighth of Kimi K3's)")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each length, for the median (default: 5)")
    parser.add_argument("--kernels", choices=["compiled", "torch"], default="compiled", help="(default: compiled)")
    arguments = parser.parse_args()
    kernels = CpuKernels() if arguments.kernels == "compiled" else TORCH_KERNELS
    keep_freed_memory()
    seconds(kernels, LENGTHS[-1], arguments.heads)
    rounds = [[seconds(kernels, tokens, arguments.heads) for tokens in LENGTHS] for _ in range(arguments.repeats)]
    print("| Tokens | Forward, seconds | Both passes, seconds | Milliseconds per token |\n|---|---|---|---|")
    for tokens, *runs in zip(LENGTHS, *rounds, strict=True):
        forward, taken = map(statistics.median, zip(*runs, strict=True))
        print(f"| {tokens:,} | {forward:.3f} | {taken:.2f} | {1000 * taken / tokens:.2f} |")


if __name__ == "__main__":
    main()
