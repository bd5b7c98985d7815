from pathlib import Path

import pytest

from graftwork import UserError, load_settings
from graftwork.config.parse import flatten, parse_arguments, to_recipe

RECIPE = "model: café\ntrain:\n  epochs: 2\noptim:\n  lr: 1e-4\nlora:\n  targets: [attn, lm_head]\n  rank: 010\nmoe:\n"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("lora.targets=*", ["*"]),
        ("lora.targets=[*.experts.down_proj, 'q_proj']", ["*.experts.down_proj", "q_proj"]),
        ("lora.exclude=[]", []),
        ("output=007", "007"),
        ("output=a=b: #1", "a=b: #1"),
        ("data.train=[ab]*.jsonl", "[ab]*.jsonl"),
        ("data.prompt=no", "no"),
        ("data.eval=", None),
        ("optim.lr=3e-4", 3e-4),
        ("optim.betas=[0.8,0.95]", [0.8, 0.95]),
        ("data.shuffle=False", False),
        ("train.steps=1_000", 1000),
        ("lora.rank_pattern={q_proj: 2}", {"q_proj": 2}),
    ],
)
def test_a_value_is_parsed_by_the_type_of_its_setting(argument, expected):
    assert flatten(parse_arguments(["model=m", argument]))[argument.partition("=")[0]] == expected


def test_a_mapping_takes_entries_by_dotted_key():
    settings = parse_arguments(["model=m", "lora.rank_pattern={v_proj: 1}", "lora.rank_pattern.*.experts.*=2"])
    assert settings.lora.rank_pattern == {"v_proj": 1, "*.experts.*": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_win_over_a_recipe(tmp_path, encoding):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE, encoding, newline="\r\n")
    settings = parse_arguments([str(path), "train.steps=5", "lora.alpha=4"])
    assert (settings.model, settings.train.steps, settings.train.epochs, settings.optim.lr) == ("café", 5, None, 1e-4)
    assert (settings.lora.targets, settings.lora.rank, settings.lora.alpha) == (("attn", "lm_head"), 10, 4)


def test_a_recipe_copied_from_a_web_page_loads(tmp_path):
    (tmp_path / "r.yaml").write_text("```yaml\nmodel:\xa0a\xa0b\nlora:\n\xa0\xa0rank:\xa02\n```\n")
    assert load_settings(tmp_path / "r.yaml") == load_settings(model="a\xa0b", lora={"rank": 2})


def test_a_written_recipe_reads_back(tmp_path):
    settings = load_settings(model=Path("007"), lora={"targets": "*", "alpha_pattern": {"z": 1, "*.a": 2.5}})
    (tmp_path / "recipe.yaml").write_text(to_recipe(flatten(settings)))
    again = load_settings(tmp_path / "recipe.yaml")
    assert flatten(again) == flatten(settings) and list(again.lora.alpha_pattern) == ["z", "*.a"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("lora.rnak=4", "lora.rnak is not a setting. Did you mean lora.rank?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("learning_rate=1", "Did you mean optim.lr?"),
        ("lora.rank_pattern={mlp:4}", "space after the colon"),
        ("lora=4", "lora is a section"),
        ("lora.rank=0", "lora.rank=0: should be greater than 0"),
        ("lora.rank=true", "lora.rank=True"),
        ("lora.rank=2.5", "lora.rank=2.5"),
        ("optim.lr=nan", "optim.lr"),
        ("optim.lr=[1", "optim.lr=[1 is not a YAML value"),
        ("dtype=float16", "'float32' or 'bfloat16'"),
        ("algorithm=ppo", "critic"),
        ("train.steps=1 train.epochs=1", "not both"),
        ("tuning=full lora.rank=4", "lora.rank has no effect"),
        ("tuning=full adapter=a", "adapter"),
        ("moe.aux_loss_coef=0.1", "tuning=full"),
        ("optim.name=sgd optim.eps=0.1", "optim.eps"),
        ("steps", "not key=value"),
    ],
)
def test_mistakes_on_the_command_line_are_named(arguments, named):
    with pytest.raises(UserError) as refusal:
        parse_arguments(["model=m", *arguments.split()])
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"model: m\nlora:\n  rnak: 2\n", "r.yaml: lora.rnak is not a setting. Did you mean lora.rank?"),
        (b"model: m\nseed: 1\nseed: 2\n", "r.yaml, line 3: seed is given twice"),
        (b"model: m\nlora.rank: 1\nlora:\n  rank: 2\n", "lora.rank is given twice"),
        (b"model: m\nlora:\n  targets: *\n", "Put quotes"),
        (b"model: m\nlora:\n\trank: 2\n", "Indent with spaces"),
        (b"model: m\nlora:\n  rank:\n", "lora.rank has no value"),
        (b"seed: 1\nmodel: caf\xe9\n", "line 2: this is not UTF-8"),
        (b"model=m\n", "key: value"),
        (b"", "model is not set"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_mistakes_in_a_recipe_are_named(tmp_path, content, named):
    (tmp_path / "r.yaml").write_bytes(content)
    with pytest.raises(UserError) as refusal:
        load_settings(tmp_path / "r.yaml")
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": {"fsdp": True}}, "raise parallel.dp"),
        ({"parallel": {"dp": 2, "reshard_after_forward": False}}, "needs parallel.fsdp"),
        ({"parallel": {"dp": 2, "reshard_when_sampling": False}}, "needs parallel.fsdp"),
    ],
)
def test_contradictory_parallel_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_settings(model="m", **settings)
