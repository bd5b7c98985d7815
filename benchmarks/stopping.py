"""Teaches a base model ChatML, and counts the answers to held-out prompts that stop by themselves.

    python benchmarks/stopping.py [key=value ...]

The keys override those below. It samples with the adapter in graftwork, and with the merged model in transformers.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEFAULTS = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data.template": "chatml",
    "data.train": Path(__file__).parent.parent / "examples/demo/orders.jsonl",
    "data.holdout": 100,
}
MAX_NEW_TOKENS = 384
BATCH = 25


def graftwork(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "graftwork", *arguments], text=True)


def stops_in_transformers(folder: str, prompts: list[list[int]], temperature: float) -> int:
    """The stop tokens are those of the merged model's own generation config."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    torch.manual_seed(0)
    stopped = 0
    for start in range(0, len(prompts), BATCH):
        batch = tokenizer.pad({"input_ids": prompts[start : start + BATCH]}, return_tensors="pt")
        answers = model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, **sampling)[:, batch["input_ids"].shape[1] :]
        stopped += int(torch.isin(answers, torch.tensor(model.generation_config.eos_token_id)).any(1).sum())
    return stopped


def main() -> None:
    with TemporaryDirectory() as folder:
        keys = [f"{key}={value}" for key, value in DEFAULTS.items()]
        adapter = graftwork("train", *keys, *sys.argv[1:], f"output={folder}/run").strip()
        trained = f"{folder}/run/recipe.yaml", f"adapter={adapter}"
        merged = graftwork("adapter", "merge", *trained, f"output={folder}/merged").strip()
        for temperature in (0, 1):
            sampling = f"sampling.temperature={temperature}", f"sampling.max_new_tokens={MAX_NEW_TOKENS}"
            lines = [json.loads(line) for line in graftwork("generate", *trained, *sampling).splitlines()]
            ours = sum(line["finish"] == "stop" for line in lines)
            theirs = stops_in_transformers(merged, [line["prompt_ids"] for line in lines], temperature)
            print(f"temperature {temperature}: of {len(lines)}, {ours} stop in graftwork and {theirs} in transformers")


if __name__ == "__main__":
    main()
