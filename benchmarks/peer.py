"""One workload under TRL + PEFT. Writes `metrics.jsonl` with each step's seconds, loss and tokens."""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path

import torch
from adapters import lora_config
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from workloads import ALPHA, GROUP, LEARNING_RATE, RANK, WORKLOADS, Workload, reward


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def make_trainer(workload: Workload, rows: list[dict], output: Path, micro_batch_rows: int) -> Trainer:
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    tokenizer, dataset = AutoTokenizer.from_pretrained(workload.model), Dataset.from_list(rows)
    parts = {"model": model, "processing_class": tokenizer, "peft_config": lora_config(model, RANK, ALPHA)}
    sequences = workload.batch_rows * (GROUP if workload.new_tokens else 1)
    common = {
        "output_dir": str(output),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch_rows,
        "gradient_accumulation_steps": sequences // micro_batch_rows,
        "max_steps": len(rows) // workload.batch_rows,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if not workload.new_tokens:
        config = SFTConfig(padding_free=True, max_length=None, train_sampling_strategy="sequential", **common)
        return SFTTrainer(args=config, train_dataset=dataset, **parts)
    config = GRPOConfig(
        num_generations=GROUP,
        max_completion_length=workload.new_tokens,
        beta=0.0,
        loss_type="grpo",
        shuffle_dataset=False,
        **common,
    )
    return GRPOTrainer(args=config, train_dataset=dataset.select_columns("prompt"), reward_funcs=reward, **parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--micro-batch-rows", type=int)
    arguments = parser.parse_args()
    workload, timer = WORKLOADS[arguments.workload], StepTimer()
    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
    trainer = make_trainer(
        workload, rows, arguments.output, arguments.micro_batch_rows or workload.peer_micro_batch_rows
    )
    trainer.add_callback(timer)
    trainer.train()

    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    totals = [0.0, *(float(entry["num_tokens"]) for entry in steps)]
    with (arguments.output / "metrics.jsonl").open("w") as file:
        for seconds, entry, (before, after) in zip(timer.seconds, steps, pairwise(totals), strict=True):
            print(json.dumps({"seconds": seconds, "loss": float(entry["loss"]), "tokens": after - before}), file=file)


if __name__ == "__main__":
    main()
