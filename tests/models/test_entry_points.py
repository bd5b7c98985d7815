"""A package outside graftwork adds a family. The package is the example in docs/adding-a-family.md."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from harness.engines import make_engine
from harness.oracles import assert_same_scores, load_oracle
from harness.runs import ONE_THREAD
from harness.sizes import SIZES
from transformers import AutoConfig, AutoModelForCausalLM

from graftwork import families

GUIDE = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text().partition("## A family in your own")[2]
SOURCE, PYPROJECT = (re.search(rf"(?s)```{language}\n(.*?)```", GUIDE)[1] for language in ("python", "toml"))
ENTRIES = tomllib.loads(PYPROJECT)["project"]["entry-points"]["graftwork.families"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a distribution into a folder on the path, as pip does."""
    site = tmp_path / "site"

    def write(name, entries, source=SOURCE):
        (metadata := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        lines = [f"{model_type} = {value}" for model_type, value in entries.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[graftwork.families]", *lines]))
        (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    yield write
    for module in site.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    torch.manual_seed(0)
    config = AutoConfig.for_model("ernie4_5", **SIZES["llama"]["training"], head_dim=12, use_bias=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_the_family_equals_transformers_once_it_is_installed(command, install, ernie):
    assert "no native family" in command("targets", {"model": ernie, "backend": "native"}, expect=2).err
    install("my_families", ENTRIES)
    engine = make_engine(ernie)
    assert type(engine.config.source.family).__module__ == "my_families"
    assert_same_scores(engine, load_oracle(ernie))


def test_the_ranks_that_the_launcher_starts_find_it(command, install, ernie):
    install("my_families", ENTRIES)
    assert "parallel.tp=2" in command("verify", {"model": ernie, "backend": "native", "parallel.tp": 2}).out


def test_it_takes_the_place_of_a_family_of_ours(install, model):
    install("my_families", {"llama": "my_families:Ernie"})
    assert type(make_engine(model("llama")).config.source.family).__name__ == "Ernie"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_dependency", "No module named 'a_missing_dependency'"),
        ("class Ernie(:", "could not be loaded"),
        ("", "has no attribute 'Ernie'"),
        ("Ernie = 3", "not a subclass of Family"),
        ("from graftwork.families import Family as Ernie", "lacks feed_forward and mixer"),
    ],
)
def test_a_broken_entry_is_named_and_harms_no_other_model(command, install, ernie, model, source, cause):
    install("broken", {"ernie4_5": "broken:Ernie"}, source)
    error = command("targets", {"model": ernie}, expect=2).err
    assert cause in error and "broken:Ernie (of the package broken)" in error
    command("targets", {"model": model("llama")})


def test_two_entries_for_one_type_are_refused(command, install, ernie):
    for name in ("first", "second"):
        install(name, {"ernie4_5": f"{name}:Ernie"})
    error = command("targets", {"model": ernie}, expect=2).err
    assert "package first" in error and "package second" in error and "Uninstall one" in error


def test_the_guide_lists_the_public_names():
    table = "".join(re.findall(r"(?m)^\| (`.*?) \|", GUIDE))
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(families.__all__)


def test_importing_graftwork_does_not_load_them():
    script = "import graftwork, json, sys; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", script], env=ONE_THREAD))
    assert {"graftwork.families", "torch"}.isdisjoint(loaded)
