"""One workload under TRL + PEFT. Writes `metrics.jsonl` with each step's seconds and loss."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer
from workloads import ALPHA, BATCH_ROWS, LEARNING_RATE, RANK, WORKLOADS

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--micro-batch-rows", type=int)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    micro_batch_rows = arguments.micro_batch_rows or workload.peer_micro_batch_rows
    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]

    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    modules = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    experts = [name for name in EXPERTS if any(key.endswith(name) for key in model.state_dict())]
    timer = StepTimer()
    trainer = SFTTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(workload.model),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(
            r=RANK,
            lora_alpha=ALPHA,
            target_modules=[name for name in PROJECTIONS if name in modules],
            target_parameters=experts or None,
            task_type="CAUSAL_LM",
        ),
        args=SFTConfig(
            output_dir=str(arguments.output),
            use_cpu=True,
            bf16=False,
            padding_free=True,
            max_length=None,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch_rows,
            gradient_accumulation_steps=BATCH_ROWS // micro_batch_rows,
            max_steps=len(rows) // BATCH_ROWS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        callbacks=[timer],
    )
    trainer.train()

    trainable = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    with (arguments.output / "metrics.jsonl").open("w") as file:
        for seconds, loss in zip(timer.seconds, losses, strict=True):
            print(json.dumps({"seconds": seconds, "loss": float(loss), "trainable": trainable}), file=file)


if __name__ == "__main__":
    main()
