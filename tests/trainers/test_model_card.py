"""The model card of a result, the absence of local paths, and the commands that are shown next."""

import json
import re
import shlex
import shutil

import pytest
import torch
import yaml
from harness.adapter_files import logits
from harness.files import edit_json
from harness.models import with_tokenizer
from harness.oracles import load_oracle, save_peft_adapter
from harness.rows import random_examples, read_rows, write_rows
from harness.runs import RESUME, contents
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from graftwork import Settings
from graftwork.config.parse import with_overrides
from graftwork.engine import ModelConfig
from graftwork.trainers.run_card import RunCard

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def recipe(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_examples())
    return {"model": model("llama"), "data.train": rows, "output": tmp_path / "out", "dtype": "float32"} | {
        "data.holdout": 2,
        "train.steps": 2,
        "train.save_every": 1,
        "optim.lr": 0.02,
    }


def code(folder, language):
    blocks = MarkdownIt().parse(ModelCard.load(folder / "README.md").text)
    return next(block.content for block in blocks if block.info == language)


def load_as_the_card_says(folder):
    variables = {}
    exec(code(folder, "python").replace('"PATH"', repr(str(folder))), variables)
    return variables["model"]


def test_every_result_has_a_card_that_loads_it_and_no_local_path(command, recipe, tmp_path, monkeypatch):
    private = tmp_path / "private-place"
    base, out = with_tokenizer(recipe["model"], private / "my base"), private / "it's $HOME; a run"
    edit_json(base / "config.json", _name_or_path=str(private))
    edit_json(base / "tokenizer_config.json", name_or_path=str(private))
    template = private / "own.jinja"
    template.write_text((base / "chat_template.jinja").read_text())
    rows = shutil.copy(recipe["data.train"], private / "<img src=x> `a` [b](c).jsonl")
    more = {"model": base, "data.train": rows, "output": out, "data.template": template, "lora.export": "gguf"}
    said = command("train", recipe, more).err
    merge = shlex.split(re.search(r"graftwork adapter merge .*", said)[0])
    assert shlex.split(re.search(r"hf upload .*", said)[0])[3] == str(out / "adapter")
    said = command("adapter merge", dict(word.split("=", 1) for word in merge[3:])).err
    assert shlex.split(re.search(r"python .*", said)[0])[2:] == [
        f"{out}/merged",
        "--outfile",
        f"{out}/merged/model.gguf",
    ]
    command(
        "adapter convert", {"model": base, "adapter": out / "checkpoints/step-0000001", "output": private / "early"}
    )
    command("train", recipe, more, {"tuning": "full", "lora.export": None, "output": private / "full"})

    monkeypatch.chdir(private)  # where the base's name finds it
    metrics = read_rows(out / "metrics.jsonl")
    for folder in (out / "adapter", out / "merged", private / "early", private / "full/model"):
        assert not [name for name, content in contents(folder).items() if b"private-place" in content]
        card, is_adapter = ModelCard.load(folder / "README.md"), (folder / "adapter_config.json").exists()
        assert card.data.library_name == ("peft" if is_adapter else "transformers") and not card.data.base_model
        page = MarkdownIt().render(card.text)
        assert "<img" not in page and "<a " not in page and "&lt;img src=x&gt; `a` [b](c).jsonl" in page
        settings = yaml.safe_load(code(folder, "yaml"))
        assert (settings["model"], settings["data"]["template"], settings["optim"]["lr"]) == (
            "my base",
            "own.jinja",
            0.02,
        )
    for folder in (out / "adapter", out / "merged"):
        table = f"| {metrics[0]['initial_eval_loss']:.4g} | {metrics[1]['eval_loss']:.4g} |"
        assert table in (folder / "README.md").read_text()
        expected = logits(load_oracle(base, out / "adapter"))
        torch.testing.assert_close(logits(load_as_the_card_says(folder)), expected, atol=2e-4, rtol=0)
    assert "At step 1 " in (private / "early/README.md").read_text()
    assert "graftwork chat " in said and (out / "adapter/chat_template.jinja").exists()
    assert "adapter.gguf --chat-template-file chat_template.jinja" in (out / "adapter/README.md").read_text()


def test_chat_is_suggested_only_with_a_template_and_a_sources_name_stays_text(command, recipe, chat_model, tmp_path):
    card, name = tmp_path / "out/adapter/README.md", "a|<img src=x>"
    sources = json.dumps([{"path": str(recipe["data.train"]), "name": name}])
    said = command("train", recipe, {"data.train": sources}).err + card.read_text()
    assert not re.search("graftwork (chat|generate)|AutoTokenizer", said)  # this model has no tokenizer
    assert "<code>eval_loss/a|&lt;img src=x&gt;</code>" in MarkdownIt().enable("table").render(card.read_text())

    plain = {"model": chat_model, "data.template": "none", "output": tmp_path / "plain"}
    said = command("train", recipe, plain).err
    assert "graftwork generate " in code(tmp_path / "plain/adapter", "sh") and "graftwork chat" not in said
    command(shlex.split(re.search("graftwork (generate .*)", said)[1]), {"sampling.max_new_tokens": 1})


def test_a_card_has_no_secret_and_no_path_of_a_reward(command, rl_recipe, chat_model, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ api_key }}{{ site }}" + (chat_model / "chat_template.jinja").read_text())
    args = {"data.template_args.api_key": "hunter2", "data.template_args.site": "https://me:hunter2@intranet/"}
    more = {"model": chat_model, "data.template": template, "train.steps": 1, "sampling.stop": "/>\n```\n# a"}
    command("train", rl_recipe, more, args)
    card = (adapter := tmp_path / "out/adapter").joinpath("README.md").read_text()
    settings = yaml.safe_load(code(adapter, "yaml"))
    assert "hunter2" not in card and str(tmp_path) not in card and "| `reward` |" in card
    assert (settings["rl"]["reward"], settings["sampling"]["stop"]) == (["thirds.py:reward"], ["/>\n```\n# a"])


@pytest.mark.parametrize(
    ("given", "data"),
    [
        ({"rl.agent": "/private/agent.py:play"}, "The tasks that `agent.py:play` brings"),
        ({"rl.environment": "openenv:private:8000"}, "The tasks that `openenv:(not shown)` brings"),
        ({"rl.environment": "reasoning-gym:chain_sum"}, "The tasks that `reasoning-gym:chain_sum` brings"),
        ({"rl.environment": "reasoning-gym", "data.train": "reasoning-gym:gcd"}, "9 rows of `reasoning-gym:gcd`"),
    ],
)
def test_a_card_says_who_brought_the_tasks_and_not_from_where(chat_model, given, data):
    settings = with_overrides(Settings(model=str(chat_model), algorithm="grpo"), given)
    card = RunCard(settings, ModelConfig(settings), None, {}).text([], 1, (9, 0))
    assert f"**Data:** {data}" in card and "private" not in card and not ModelCard(card).data.datasets


def test_a_snapshot_in_the_hubs_cache_goes_by_its_id(command, recipe, tmp_path):
    snapshot = shutil.copytree(recipe["model"], tmp_path / "models--some-one--tiny/snapshots" / COMMIT)
    command("train", recipe, {"model": snapshot, "train.steps": 1})
    config = json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some-one/tiny", COMMIT)
    data = ModelCard.load(tmp_path / "out/adapter/README.md").data
    assert (data.base_model, data["base_model_relation"]) == ("some-one/tiny", "adapter")
    keys = {"model": snapshot, "adapter": tmp_path / "out"}
    assert "warning" not in command("adapter inspect", keys).err
    assert "was made for some-one/tiny" in command("adapter inspect", keys, {"model": recipe["model"]}).err


def test_an_edited_card_stays_and_is_carried_into_a_merge(command, recipe, tmp_path):
    card = tmp_path / "out/adapter/README.md"
    command("train", recipe, {"train.steps": 1})
    command("train", recipe, RESUME)
    assert "At step 2 " in card.read_text()
    card.write_text(mine := card.read_text().replace("tags:", "license: mit\ntags:") + "\nMy own words.\n")
    for steps in (3, 4):
        command("train", recipe, RESUME, {"train.steps": steps})
        assert card.read_text() == mine and not list(card.parent.glob("*.kept*"))
    command("adapter merge", {"model": recipe["model"], "adapter": card.parent, "output": tmp_path / "merged"})
    merged = ModelCard.load(tmp_path / "merged/README.md")
    assert merged.data.license == "mit" and "My own words." in merged.text and "PeftModel" not in merged.text


def test_the_paths_in_another_tools_card_are_not_carried_over(command, model, tmp_path):
    adapter = save_peft_adapter(tmp_path / "theirs", model("llama"))
    assert str(model("llama")) in (adapter / "README.md").read_text()
    command("adapter convert", {"model": model("llama"), "adapter": adapter, "output": tmp_path / "out"})
    assert not any(str(model("llama")).encode() in content for content in contents(tmp_path / "out").values())
