"""What both sides train on."""

from dataclasses import dataclass

RANK, ALPHA, LEARNING_RATE, GROUP = 16, 32, 2e-4, 8
DENSE, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Workload:
    model: str
    batch_rows: int  # prompts in RL
    step_tokens: int  # about what those rows of GSM8K take under the model's chat template
    peer_micro_batch_rows: int
    micro_batch_tokens: int  # graftwork's
    new_tokens: int = 0  # above 0, the workload is GRPO


WORKLOADS = {
    "sft-dense": Workload(DENSE, batch_rows=8, step_tokens=1650, peer_micro_batch_rows=4, micro_batch_tokens=2048),
    "sft-moe": Workload(MOE, batch_rows=8, step_tokens=1700, peer_micro_batch_rows=2, micro_batch_tokens=2048),
    "rl-dense": Workload(
        DENSE, batch_rows=4, step_tokens=400, peer_micro_batch_rows=4, micro_batch_tokens=1024, new_tokens=48
    ),
    "rl-moe": Workload(
        MOE, batch_rows=1, step_tokens=100, peer_micro_batch_rows=2, micro_batch_tokens=2048, new_tokens=16
    ),
    "rl-long": Workload(
        DENSE, batch_rows=1, step_tokens=20, peer_micro_batch_rows=4, micro_batch_tokens=1024, new_tokens=256
    ),
}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Arbitrary, and different within every group, so that no side can skip a sample for its advantage of 0."""
    return [sum(ids) % 997 / 997 + index / 1000 for index, ids in enumerate(completion_ids)]
