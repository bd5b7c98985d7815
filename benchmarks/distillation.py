"""Distills SmolLM2-360M into 135M in both modes, beside SFT on the same prompts. Run it from the repository's root."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPE = "recipes/distill.yaml"
STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT = "data.max_rows=100", "sampling.n=1"


def graftwork(*arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", "graftwork", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def write_teachers_samples(path: Path, *settings: str) -> None:
    samples = map(json.loads, graftwork("generate", RECIPE, f"model={TEACHER}", *settings).splitlines())
    with path.open("w") as file:
        for sample in samples:
            prompt, completion = sample["prompt_ids"], sample["completion_ids"]
            print(
                json.dumps({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}), file=file
            )


def main(folder: Path) -> None:
    write_teachers_samples(train := folder / "train.jsonl", "data.eval=examples/ages/train.jsonl")
    write_teachers_samples(held_out := folder / "held_out.jsonl", *HELD_OUT)
    on_data = f"distill.teacher={TEACHER}", "distill.on_policy=false"
    like_recipe = f"model={STUDENT}", f"data.train={train}", "train.steps=16", "train.batch_size=8", "optim.lr=3e-4"
    runs = {
        "Distilled on its own samples": (RECIPE, "data.eval=null"),
        "Distilled on the teacher's samples": (*like_recipe, "data.shuffle=false", "algorithm=distill", *on_data),
        "SFT on the teacher's samples": (*like_recipe, "data.shuffle=false"),
    }
    for number, (label, settings) in enumerate(runs.items()):
        adapter = "adapter=" + graftwork("train", *settings, f"output={folder / str(number)}").strip()
        measures = (RECIPE, *HELD_OUT), (f"model={STUDENT}", f"data.eval={held_out}", *on_data)
        results = [json.loads(graftwork("eval", "--json", *measure, adapter)) for measure in measures]
        for name, model in {**({} if number else {"Before training": "base"}), label: "adapter"}.items():
            print(f"| {name} |", *(f"{result[model]['teacher_kl']:.3f} |" for result in results), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
