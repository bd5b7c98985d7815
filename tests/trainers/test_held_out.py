"""What an SFT run shows of its held-out rows: token accuracy, and answers before and after."""

import html
import re

import pytest
import torch
from harness.oracles import load_oracle
from harness.rows import random_examples, write_rows
from harness.runs import RESUME, assert_same_run, column, contents
from transformers import AutoTokenizer

PROMPT, ANSWER = "<script>1+1</script>", "<b>2</b>"


def texts_in_report(folder):
    section = (folder / "report.html").read_text().partition("<h2>Held-out answers</h2>")[2].partition("<h2>")[0]
    return [html.unescape(text) for text in re.findall("<pre[^>]*>(.*?)</pre>", section, re.DOTALL)]


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_token_accuracy_is_the_share_of_top_choices(command, model, tmp_path, backend):
    examples, folder = random_examples(), tmp_path / "out"
    rows = write_rows(tmp_path / "rows.jsonl", examples)
    recipe = {"model": model("qwen3"), "backend": backend, "data.train": rows, "data.eval": rows, "output": folder}
    command("train", recipe, {"dtype": "float32", "train.steps": 5, "optim.lr": 0.01})
    oracle, is_right = load_oracle(recipe["model"], folder / "adapter"), []
    for example in examples:
        tokens = torch.tensor(example.tokens)
        is_right += (oracle(tokens[None]).logits[0, :-1].argmax(1) == tokens[1:])[example.weights != 0].tolist()
    assert 0.1 < column(folder, "eval_token_accuracy")[-1] == sum(is_right) / len(is_right) < 0.9
    assert "The model has no tokenizer" in (folder / "report.html").read_text()


def test_answers_are_greedy_survive_a_resume_and_stay_text(command, chat_model, tmp_path):
    rows, folder = write_rows(tmp_path / "rows.jsonl", [{"prompt": PROMPT, "completion": ANSWER}]), tmp_path / "out"
    recipe = {"model": chat_model, "data.train": rows, "data.eval": rows, "output": folder, "dtype": "float32"}
    command("train", recipe, {"train.steps": 1, "optim.lr": 0.01})
    command("train", recipe, RESUME, {"train.steps": 3, "optim.lr": 0.01})
    prompt, *answers, reference = texts_in_report(folder)
    assert PROMPT in prompt and reference == f"{ANSWER}<|im_end|>"
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    for answer, adapter in zip(answers, (None, folder / "adapter"), strict=True):
        output = load_oracle(chat_model, adapter).generate(input_ids=ids, max_new_tokens=32, do_sample=False)
        assert answer == tokenizer.decode(output[0, ids.shape[1] :])
    assert not re.search("<script|<b>", (folder / "report.html").read_text())


def test_answers_change_nothing_that_the_run_makes(command, chat_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "abc " * 9}, {"text": "def " * 9}])
    recipe = {"model": chat_model, "data.train": rows, "data.holdout": 1, "train.steps": 2, "lora.dropout": 0.1}
    folders = [tmp_path / "with", tmp_path / "without"]
    for folder, count in zip(folders, (3, 0), strict=True):
        command("train", recipe, {"output": folder, "report.answers": count})
    assert [len(texts_in_report(folder)) for folder in folders] == [4, 0]
    assert_same_run(*folders)
    assert contents(folders[0] / "adapter") == contents(folders[1] / "adapter")
