"""Runs the code blocks of docs/getting-started.md on a tiny model, and checks the settings that the guides name."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness.models import with_tokenizer

from graftwork.config.parse import parse_arguments
from graftwork.config.settings import SETTINGS
from graftwork.config.training import for_training

DOCS = Path(__file__).parent.parent / "docs"
TUTORIAL = (DOCS / "getting-started.md").read_text()
COMING_FROM = (DOCS / "coming-from.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORT = "8000"


def code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in blocks if language in languages]


def process_options(folder):
    """Puts this environment's `graftwork` and `python` first on the PATH, as activating it would."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1", "NO_PROXY": "127.0.0.1"}
    return {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "encoding": "utf-8"}


@contextmanager
def running_server(command, folder):
    """Yields the port that the server chose. The shell becomes the server, so that the signal reaches it."""
    with subprocess.Popen(["sh", "-c", f"exec {command.replace(PORT, '0')}"], **process_options(folder)) as server:
        try:
            address = re.fullmatch(r"http://127\.0\.0\.1:(\d+)\n", server.stdout.readline())
            assert address, "The server did not start."
            yield address[1]
        finally:
            server.terminate()
    assert server.returncode == 0


def follow_tutorial(model, folder):
    """Runs every block but the installation, in order. Returns what each printed, but for the server's block."""
    (_, install), *blocks = code_blocks(TUTORIAL, "sh", "python")
    assert "pip install" in install
    outputs = []
    port = None
    with ExitStack() as stack:
        for language, code in blocks:
            if port:
                code = code.replace(PORT, port)
            if code.startswith("graftwork serve"):
                port = stack.enter_context(running_server(code.replace(MODEL, str(model)), folder))
                continue
            interpreter = ["sh", "-e"] if language == "sh" else ["python"]
            argv = [*interpreter, "-c", code.replace(MODEL, str(model))]
            outputs.append(subprocess.run(argv, check=True, timeout=600, **process_options(folder)).stdout)
    return outputs


@pytest.mark.slow
def test_the_tutorial_goes_from_a_file_to_a_served_adapter(model, tmp_path):
    chat_model = with_tokenizer(model("llama"), tmp_path / "model")  # the family of the tutorial's model
    _, _, preview, trained, evaluation, generated, from_peft, served = follow_tutorial(chat_model, tmp_path)

    rows = (tmp_path / "orders.jsonl").read_text().splitlines()
    assert len(rows) == 240 and rows[0] in TUTORIAL
    assert f"⟦{json.loads(rows[0])['completion']}<|im_end|>⟧" in preview

    run = tmp_path / "runs/orders"
    assert trained == "runs/orders/adapter\n"
    listed = re.findall(r"^\| `(\S+?)/?` \|", TUTORIAL, re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in run.glob("[!.]*"))

    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    validated = [line["step"] for line in metrics if "eval_loss" in line]
    assert validated == [int(step) for step in re.findall(r"after step (\d+)", TUTORIAL)]
    before, after = metrics[0]["initial_eval_loss"], metrics[-1]["eval_loss"]
    assert after < before - 0.5

    losses = {line.split()[0]: float(line.split()[1]) for line in evaluation.splitlines()[1:]}
    assert losses == pytest.approx({"base": before, "adapter": after}, abs=1e-3)

    from_base, from_adapter = served.removeprefix(f"{chat_model}: ").split("\nadapter: ")
    assert generated.strip() and generated == from_peft == from_adapter
    assert from_base.strip() != from_adapter.strip()


@pytest.mark.parametrize("page", [TUTORIAL, COMING_FROM], ids=["getting-started", "coming-from"])
def test_every_setting_that_a_guide_names_exists(page):
    sections = "|".join({key.split(".")[0] for key in SETTINGS if "." in key})
    dotted = re.findall(rf"(?<![\w./])(?:{sections})\.(?!md\b|html\b|png\b)\w+", page)
    # Python arguments of other libraries have quoted, capitalized or numeric values, and do not match.
    assignments = re.findall(r"`(?!key=value)(\w+)=[a-z][^`]*`", page)
    assert dotted and assignments
    assert {*dotted, *assignments} - SETTINGS.keys() == set()


def test_the_tables_map_to_real_settings_and_values():
    tables = re.findall(r"^\| \w+ \| graftwork \|.*\n.*\n((?:\|.*\n)+)", COMING_FROM, re.MULTILINE)
    assert len(tables) == COMING_FROM.count("| graftwork |") > 0
    for row in "".join(tables).splitlines():
        entries = [entry for entry in re.findall(r"`(.+?)`", row.split("|")[2]) if not entry.startswith("graftwork ")]
        assert {entry.partition("=")[0] for entry in entries} <= SETTINGS.keys(), row
        parse_arguments([f"model={MODEL}", *(entry for entry in entries if "=" in entry)])


@pytest.mark.parametrize("command", [code for _, code in code_blocks(COMING_FROM, "sh")], ids=["sft", "grpo"])
def test_the_commands_for_trl_users_have_valid_settings(command):
    for_training(parse_arguments(shlex.split(command.replace("\\\n", ""))[2:]))
