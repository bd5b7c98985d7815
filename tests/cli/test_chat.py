"""`graftwork chat`, with its messages piped in. transformers says what each answer should be."""

import io
import signal
import sys

import pytest
import torch
from harness.files import edit_json
from harness.models import CHATML, with_tokenizer
from harness.oracles import load_oracle, save_peft_adapter
from harness.rows import random_examples, write_rows
from transformers import AutoTokenizer

from graftwork.data.preview import escape_unprintable

TOKENS = 8
GREEDY = {"sampling.temperature": 0, "sampling.max_new_tokens": TOKENS, "dtype": "float32"}


@pytest.fixture
def chat(command, chat_model, monkeypatch):
    def run(lines, *keys, expect=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return command("chat", GREEDY, {"model": chat_model}, *keys, expect=expect)

    return run


def oracle(folder, adapter=None):
    """Returns a function from the texts of a conversation to the greedy answer."""
    model, tokenizer = load_oracle(folder, adapter), AutoTokenizer.from_pretrained(folder)

    def answer(*texts, system=None, tokens=TOKENS):
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        turns = [{"role": "system", "content": system}] * bool(system) + turns
        text = texts[-1]
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(text)])
        written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
        return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)

    return answer


def printed(*answers):
    return "".join(escape_unprintable(answer, "utf-8") + "\n" for answer in answers)


def test_a_conversation_and_its_commands(chat, chat_model, tmp_path):
    adapter = save_peft_adapter(tmp_path, chat_model)
    tuned, base = oracle(chat_model, adapter), oracle(chat_model)
    lines = ["One", "", "Two\\", "lines", "/base", "/undo", "//etc", "/system Other", "/retry", "/clear", "/system"]
    said = chat(
        [*lines, "/set max_new_tokens=40", "Last", "/exit", "Unread"], {"adapter": adapter, "system": "Be brief"}
    )
    first, last = tuned("One", system="Be brief"), tuned("Last", tokens=40)
    assert said.out == printed(
        first,
        *(model("One", first, "Two\nlines", system="Be brief") for model in (tuned, base)),
        *(tuned("One", first, "/etc", system=system) for system in ("Be brief", "Other")),
        last,
    )
    assert "cut at 8 tokens" in said.err and "warning" not in said.err
    assert "\\x" in said.out and not any(char < " " and char not in "\t\n" for char in said.out)


def test_ctrl_c_stops_the_answer_and_not_the_program(chat, chat_model, monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            if text and not self.getvalue():
                signal.raise_signal(signal.SIGINT)
            return super().write(text)

        encoding = "utf-8"

    monkeypatch.setattr(sys, "stdout", out := Interrupting())
    handler = signal.getsignal(signal.SIGINT)
    said = chat(["One", "/clear", "Two"], {"sampling.max_new_tokens": 30})
    whole, second = (printed(oracle(chat_model)(text, tokens=30)) for text in ("One", "Two"))
    begun = out.getvalue().removesuffix(second).removesuffix("\n")
    assert out.getvalue().endswith(second) and whole.startswith(begun) and 0 < len(begun) < len(whole) / 2
    assert "Stopped" in said.err and signal.getsignal(signal.SIGINT) is handler


def test_a_full_context_loses_the_oldest_messages_and_keeps_the_system_prompt(chat, model, tmp_path):
    folder = with_tokenizer(model("llama"), tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=80)
    said = chat(["a" * 20, "b" * 20, "c" * 80], {"model": folder, "system": "S"}, expect=2)
    assert said.out == printed(*(oracle(folder)(letter * 20, system="S") for letter in "ab"))
    assert "no longer sees the first 1" in said.err and "Shorten it" in said.err


def test_reasoning_goes_to_stderr(chat, model, tmp_path):
    folder = with_tokenizer(model("llama"), tmp_path / "model", CHATML + "{{ '<think>' if add_generation_prompt }}")
    said = chat(["One"], {"model": folder})
    assert said.out == "\n" and printed(oracle(folder)("One").strip()) in said.err


def test_without_a_template_each_message_is_continued_alone(chat, model, tmp_path):
    folder = with_tokenizer(model("llama"), tmp_path / "model", None)
    said = chat(["One", "Two"], {"model": folder})
    assert said.out == printed(*map(oracle(folder), ("One", "Two"))) and "no chat template" in said.err


@pytest.mark.parametrize(
    ("line", "keys", "named"),
    [
        ("Hi", {"parallel.tp": 2}, "parallel.tp=1"),
        ("/claer", {}, "/clear"),
        ("/retry", {}, "no message yet"),
        ("/set temperature=-1", {}, "sampling.temperature"),
    ],
)
def test_a_mistake_is_named(chat, line, keys, named):
    assert named in chat([line], keys, expect=2).err


def test_every_command_takes_a_runs_folder_and_its_checkpoints(chat, command, chat_model, tmp_path):
    rows, out = write_rows(tmp_path / "rows.jsonl", random_examples()), tmp_path / "out"
    command("train", {"model": chat_model, "data.train": rows, "output": out, "train.steps": 1, "optim.lr": 0.1})

    def outputs(adapter):
        keys = {"model": chat_model, "adapter": adapter, "data.eval": rows}
        names = ("score", "eval", "generate", "data")
        return [chat(["Hi"], keys).out, *(command(name, GREEDY, keys).out for name in names)]

    assert outputs(out / "adapter") == outputs(out) == outputs(out / "checkpoints/step-0000001")
