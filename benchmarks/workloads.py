"""What both sides train on."""

from dataclasses import dataclass

RANK, ALPHA, BATCH_ROWS, LEARNING_RATE = 16, 32, 8, 2e-4


@dataclass(frozen=True)
class Workload:
    model: str
    step_tokens: int  # about what eight GSM8K rows take under the model's chat template
    peer_micro_batch_rows: int


WORKLOADS = {
    "sft-dense": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", step_tokens=1650, peer_micro_batch_rows=4),
    "sft-moe": Workload("ibm-granite/granite-3.1-1b-a400m-instruct", step_tokens=1700, peer_micro_batch_rows=2),
}
