"""Times the chunked delta rule's forward and backward pass on one sequence, at growing lengths."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from graftwork.allocator import keep_freed_memory
from graftwork.kernels.delta_rule import DeltaInputs, chunked_delta_rule

LENGTHS = (512, 1024, 2048, 3072, 4096, 5120)
HEAD_DIM, MIN_LOG_DECAY = 128, -5  # as in Kimi K3


def seconds(tokens: int, heads: int) -> float:
    q, k, v, forget = torch.randn(4, tokens, heads, HEAD_DIM)
    log_decay, beta = MIN_LOG_DECAY * forget.sigmoid(), torch.rand(tokens, heads)
    tensors = F.normalize(q, dim=2), F.normalize(k, dim=2), v, log_decay, beta
    inputs = DeltaInputs(*(tensor.clone().requires_grad_() for tensor in tensors))
    start = time.perf_counter()
    output, _ = chunked_delta_rule(inputs, [tokens], [torch.zeros(heads, HEAD_DIM, HEAD_DIM)])
    output.backward(v)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=12, help="(default: 12, an eighth of Kimi K3's)")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each length, for the median (default: 5)")
    arguments = parser.parse_args()
    keep_freed_memory()
    seconds(LENGTHS[-1], arguments.heads)
    rounds = [[seconds(tokens, arguments.heads) for tokens in LENGTHS] for _ in range(arguments.repeats)]
    print("| Tokens | Seconds | Milliseconds per token |\n|---|---|---|")
    for tokens, taken in zip(LENGTHS, map(statistics.median, zip(*rounds, strict=True)), strict=True):
        print(f"| {tokens:,} | {taken:.2f} | {1000 * taken / tokens:.2f} |")


if __name__ == "__main__":
    main()
