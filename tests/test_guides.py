"""Runs the `bash` blocks of docs/guides/ on a tiny model. `sh` blocks need programs that are not ours."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness.models import with_tokenizer

ROOT = Path(__file__).parent.parent
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
# A random model learns nothing, so its runs and answers are cut short.
SHORT = {
    "train": ["train.steps=2", "data.max_rows=40"],
    "eval": ["data.max_rows=40"],
    "chat": ["sampling.max_new_tokens=4"],
}


def commands_of(guide):
    for block in re.findall(r"^```bash\n(.*?)^```$", guide.read_text(), re.MULTILINE | re.DOTALL):
        yield from filter(None, (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()))


@pytest.fixture(scope="module")
def stand_ins(model, tmp_path_factory):
    folder, source = (
        tmp_path_factory.mktemp("guides"),
        model("llama", tie_word_embeddings=True, max_position_embeddings=2048),
    )
    return {
        "model=HuggingFaceTB/SmolLM2-135M-Instruct": f"model={with_tokenizer(source, folder / 'instruct')}",
        "model=HuggingFaceTB/SmolLM2-135M": f"model={with_tokenizer(source, folder / 'base', template=None)}",
    }


def test_every_job_has_its_guide():
    jobs = {"base-to-chat", "tool-calling", "continued-pretraining", "sft-dpo-rl", "shipping"}
    assert {guide.stem for guide in GUIDES} >= jobs


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guides_commands_work(command, stand_ins, tmp_path, monkeypatch, guide):
    for name in ("docs", "examples", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    outputs = []
    for words in commands_of(guide):
        if words[0] == "python":
            *arguments, arrow, target = words[1:]
            assert arrow == ">"
            Path(target).write_bytes(subprocess.check_output([sys.executable, *arguments]))
            continue
        if words[0] == "echo":
            _, text, _, *words = words
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".encode())))
        program, *arguments = (stand_ins.get(word, word) for word in words)
        assert program == "graftwork"
        outcome = command([*arguments, *SHORT.get(arguments[0], ())])
        assert outcome.out and "does not read" not in outcome.err
        outputs += [Path(word.removeprefix("output=")) for word in arguments if word.startswith("output=")]
    assert outputs and all(any(folder.iterdir()) for folder in outputs)
