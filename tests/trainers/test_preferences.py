"""Runs on preferences: against TRL's own trainers, and against themselves when they are split or resumed."""

import json

import pytest
from datasets import Dataset
from harness.checks import assert_close
from harness.models import with_tokenizer
from harness.oracles import load_oracle
from harness.rows import read_rows, write_rows
from harness.runs import RESUME, assert_same_run, column
from safetensors.torch import load_file
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from graftwork import Engine

BOS = "<|im_start|>"  # some of TRL's trainers add it where it is missing, and others do not
TRIPLES = [("Pick a tree.", "A quince.", "Stone"), ("2+2?", "A four.", "Five, or so"), ("Hi", "A hello.", "Hm?")]
PAIRS = [{"prompt": BOS + prompt, "chosen": good, "rejected": bad} for prompt, good, bad in TRIPLES]
LABELLED = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": True} for pair in PAIRS]
LABELLED += [{"prompt": f"{BOS}And?", "completion": "No", "label": False}]
STEPS = 3

DPO, KTO, CPO, ORPO = (
    (DPOTrainer, DPOConfig),
    (KTOTrainer, KTOConfig),
    (CPOTrainer, CPOConfig),
    (ORPOTrainer, ORPOConfig),
)
KTO_OPTIONS = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.6}
# The algorithm, its options, its rows, and the same in TRL.
CASES = [
    ("dpo", {"sft_coef": 0.4}, PAIRS, DPO, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}),
    ("ipo", {"beta": 0.6}, PAIRS, DPO, {"loss_type": ["ipo"], "beta": 0.6}),
    ("simpo", {}, PAIRS, CPO, {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1, "cpo_alpha": 0}),
    ("simpo", {"gamma": 0.5, "sft_coef": 1}, PAIRS, CPO, {"loss_type": "simpo", "beta": 2}),
    # TRL's ORPO also trains on the prompt, so here that is one token, which nothing predicts.
    ("orpo", {"beta": 0.5}, [pair | {"prompt": BOS} for pair in PAIRS], ORPO, {"beta": 0.5}),
    ("kto", KTO_OPTIONS, LABELLED, KTO, KTO_OPTIONS),
]


@pytest.fixture(scope="module")
def dense_model(model, tmp_path_factory):
    return with_tokenizer(model("llama"), tmp_path_factory.mktemp("dense") / "model")


def recipe_for(algorithm, model, rows, folder):
    data = write_rows(folder / "rows.jsonl", rows)
    return {
        "model": model,
        "algorithm": algorithm,
        "dtype": "float32",
        "output": folder / "out",
        "data.train": data,
        "data.eval": data,
        "data.template": "none",
        "data.shuffle": False,
        "train.steps": STEPS,
        "optim.name": "sgd",
        "optim.lr": 0.01,
        "optim.clip": 0,
        "optim.schedule": "constant",
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("algorithm", "options", "rows", "peer", "peer_options"), CASES, ids=[c[0] for c in CASES])
def test_losses_and_updates_are_trls(command, dense_model, tmp_path, algorithm, options, rows, peer, peer_options):
    trainer_class, config_class = peer
    shared = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    shared |= {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    config = config_class(
        tmp_path / "trl",
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        logging_steps=1,
        **shared,
        **peer_options,
    )
    reference = {"ref_model": load_oracle(dense_model)} if peer in (DPO, KTO) else {}
    tokenizer, policy = AutoTokenizer.from_pretrained(dense_model), load_oracle(dense_model)
    trainer = trainer_class(
        policy, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **reference
    )
    trainer.train()
    expected = trainer.state.log_history[:STEPS]
    final_loss = trainer.compute_loss(policy, next(iter(trainer.get_train_dataloader()))).item()
    if algorithm == "kto":  # TRL shuffles once, and the order decides which answers go with which other prompts
        rows = trainer.train_dataset.select_columns(list(rows[0])).to_list()
        rows = [row | {"completion": row["completion"].removesuffix(tokenizer.eos_token)} for row in rows]

    settings = {f"{algorithm}.{key}": value for key, value in options.items()}
    settings |= {"tuning": "full", "train.micro_batch_tokens": 3}  # which also makes validation take several windows
    command("train", recipe_for(algorithm, dense_model, rows, tmp_path), settings)
    lines = read_rows(tmp_path / "out/metrics.jsonl")
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in expected], rel=1e-3)
    assert lines[-1]["eval_loss"] == pytest.approx(final_loss, rel=1e-3)
    if algorithm == "kto":
        assert lines[-1]["kl_baseline"] == pytest.approx(expected[-1]["kl"], rel=1e-3) and expected[-1]["kl"] > 0.1
    before = load_oracle(dense_model).state_dict()
    sides = load_oracle(tmp_path / "out/model"), policy
    assert_close(*({key: value - before[key] for key, value in side.state_dict().items()} for side in sides), 2e-3)


def test_kto_gives_the_same_run_resumed_and_on_several_ranks(command, chat_model, tmp_path):
    """An epoch ends in a batch of one row, which has no other prompt and leaves a replica idle."""
    recipe = recipe_for("kto", chat_model, [*LABELLED[:3], PAIRS[0], LABELLED[3]], tmp_path)
    recipe |= {"train.batch_size": 4, "kto.sft_coef": 0.5, "optim.lr": 0.1, "train.eval_every": 2}
    whole, resumed, split = (tmp_path / name for name in ("out", "resumed", "split"))
    assert "4 desirable and 2 undesirable" in command("train", recipe).err
    assert column(whole, "kl_baseline")[1] == 0 < column(whole, "kl_baseline")[2]

    command("train", recipe, {"output": resumed, "train.steps": 2})
    command("train", recipe, RESUME, {"output": resumed})
    assert_same_run(whole, resumed)

    command("train", recipe, {"output": split, "parallel.dp": 2, "parallel.ep": 2, "train.micro_batch_tokens": 9})
    for key in ("loss", "grad_norm", "kl_baseline"):
        assert column(split, key) == pytest.approx(column(whole, key), rel=1e-3)
    assert column(split, "eval_loss")[-1] == pytest.approx(column(whole, "eval_loss")[-1], rel=1e-3)
    assert_close(*(load_file(run / "adapter/adapter_model.safetensors") for run in (split, whole)), tolerance=1e-3)

    evaluated = json.loads(command("eval --json", recipe, {"adapter": whole}).out)
    assert evaluated["adapter"]["loss"] == pytest.approx(column(whole, "eval_loss")[-1], rel=1e-4)
    assert evaluated["base"]["loss"] == pytest.approx(0.5 + 0.5 * evaluated["base"]["chosen_loss"])
    assert command("data --rows 5", recipe, {"data.eval": None}).out.count(", undesirable:") == 2


def test_kto_takes_its_baseline_only_from_answers_to_other_prompts(command, dense_model, tmp_path):
    """A prompt's own answers would make the baseline rise with the very rewards that are compared with it."""
    rows = [PAIRS[0] | {"rejected": "A quince!"}]
    rows += [{"prompt": rows[0]["prompt"], "completion": "A quince.", "label": True}] * 3
    stderr = command("train", recipe_for("kto", dense_model, rows, tmp_path), {"optim.lr": 0.1}).err
    assert column(tmp_path / "out", "kl_baseline") == [0] * STEPS and column(tmp_path / "out", "margin")[-1] > 0.1
    assert "set kto.undesirable_weight=4." in stderr


@pytest.mark.parametrize("algorithm", ["simpo", "orpo"])
def test_an_algorithm_without_a_reference_never_scores_one(command, dense_model, tmp_path, monkeypatch, algorithm):
    scored, score = set(), Engine.score
    monkeypatch.setattr(Engine, "score", lambda *a, **options: scored.add(options["adapter"]) or score(*a, **options))
    command("train", recipe_for(algorithm, dense_model, PAIRS, tmp_path), {"train.steps": 1})
    assert scored == {"default"}
