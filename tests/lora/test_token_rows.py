"""Teaching a base model the tokens of a chat template: those that it never learnt, and new ones."""

import json

import pytest
import torch
from harness.engines import make_engine, randomized
from harness.files import edit_json, edit_tensors
from harness.models import CHATML, with_tokenizer
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import write_rows
from harness.runs import contents
from harness.sizes import VOCABULARY
from harness.wrapped import save_wrapped
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from graftwork import Example, UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

END, START, END_OF_TEXT = 256, 257, 0
CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
LEARN = {"train.steps": 30, "optim.lr": 0.01, "optim.schedule": "constant", "dtype": "float32", "train.save_every": 15}


def pretrained_only(source, folder, template=None, unused=True):
    """A model that stops at another token than <|im_end|>, whose row of the head is like the padding's."""
    with_tokenizer(source, folder, template)
    edit_json(folder / "tokenizer_config.json", remove=["bos_token"], eos_token="!")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=END_OF_TEXT)

    def never_trained(tensors):
        head = tensors.get("lm_head.weight", tensors.get("model.embed_tokens.weight"))
        head[END:] = head[END] + 1e-4 * torch.randn_like(head[END:])
        return tensors

    if unused:
        edit_tensors(folder / "model.safetensors", never_trained)
    return folder


@pytest.fixture
def recipe(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    return LEARN | {"data.train": rows, "data.template": "chatml", "output": tmp_path / "run"}


def trained_rows(adapter):
    return json.loads((adapter / "adapter_config.json").read_text()).get("trainable_token_indices")


def answer(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_learns_to_stop_and_a_resume_is_exact(model, command, recipe, tmp_path, tied):
    base = pretrained_only(model("llama", tie_word_embeddings=tied), tmp_path / "base")
    assert "never learnt <|im_end|>, <|im_start|>" in command("train", recipe, {"model": base}).err
    adapter = tmp_path / "run/adapter"
    tables = ["model.embed_tokens"] if tied else ["model.embed_tokens", "lm_head"]
    assert trained_rows(adapter) == {table: [END, START] for table in tables}
    assert answer(load_oracle(base, adapter), adapter) == "4<|im_end|>"

    again = {"model": base, "output": tmp_path / "again", "optim.warmup_steps": 1}
    command("train", recipe, again, {"train.steps": 15})
    command("train", recipe, again, {"resume": True})
    weights = "adapter_model.safetensors"
    assert contents(tmp_path / "again/adapter")[weights] == contents(adapter)[weights]


def test_rows_are_trained_only_where_a_template_needs_them(model, command, recipe, tmp_path):
    def train(name, base, **more):
        outcome = command("train", recipe, {"model": base, "output": tmp_path / name, "train.steps": 1}, more)
        return trained_rows(tmp_path / name / "adapter"), outcome.err

    source = model("llama", tie_word_embeddings=True)
    base, own = pretrained_only(source, tmp_path / "base", CHATML), {"data.template": "auto"}
    assert train("own template, as Qwen's bases have", base, **own)[0]
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "No chat."}])
    assert not train("plain text", base, **own, **{"data.train": texts})[0]
    assert not train("learnt", pretrained_only(source, tmp_path / "knows", unused=False))[0]
    for name, setting in {
        "off": {"lora.train_tokens": "none"},
        "taken": {"lora.modules_to_save": "embed_tokens"},
    }.items():
        rows, said = train(name, base, **setting)
        assert not rows and "may not learn to write them or to stop" in said
    assert train("listed", base, **{"lora.train_tokens": "[a, <|im_end|>]"})[0] == {"model.embed_tokens": [64, END]}
    assert train("warm start", base, adapter=tmp_path / "plain text")[0]


@pytest.mark.parametrize(("optim", "scale"), [({}, 10), ({"token_lr_scale": 3}, 3)])
def test_the_end_of_a_turn_starts_as_the_eos_and_rows_have_their_own_rate(model, tmp_path, optim, scale):
    base = pretrained_only(model("llama"), tmp_path / "base")
    engine = make_engine(base, data={"template": "chatml"}, optim=optim)
    rows, batch = engine.trainable_parameters()["lm_head.token_rows"], engine.encode({"messages": CHAT})
    before, scores = rows.detach().clone(), engine.score(batch)
    assert torch.equal(before, load_oracle(base).lm_head.weight[[END_OF_TEXT, START]])
    engine.forward_backward(batch)
    engine.optim_step(0.001)
    assert float((rows.detach() - before).abs().max()) == pytest.approx(0.001 * scale, rel=1e-3)
    assert torch.equal(engine.score(batch, adapter="start")[0], scores[0])


def test_a_checkpoint_keeps_its_own_choice_of_rows(model, command, recipe, tmp_path):
    base = pretrained_only(model("llama"), tmp_path / "base")
    engines = {
        rows: make_engine(base, data={"template": "chatml"}, lora={"train_tokens": rows}) for rows in ("auto", "none")
    }
    batch = engines["auto"].encode({"messages": CHAT})
    for rows, engine in engines.items():
        engine.forward_backward(batch)
        engine.optim_step(0.01)
        engine.save(tmp_path / rows)
    scores = {rows: engine.score(batch)[0] for rows, engine in engines.items()}
    for rows, other in (("auto", "none"), ("none", "auto")):
        engines[rows].load(tmp_path / other)
        assert torch.equal(engines[rows].score(batch)[0], scores[other])
        engines[rows].forward_backward(batch)
        assert any("token_rows" in name for name in engines[rows].gradients()) == (other == "auto")


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {"vocab_size": 258}, {}),
        ("llama", {"vocab_size": 258, "tie_word_embeddings": True}, {"offload": "disk"}),
        ("llama", {"vocab_size": 259}, {"lora.modules_to_save": "embed_tokens,lm_head"}),
        ("llama", {}, {}),
        ("phi", {"vocab_size": 258}, {}),
        ("llama", {"vocab_size": 258, "tie_word_embeddings": True}, {"tuning": "full", "optim.lr": 0.01}),
    ],
    ids=["untied", "tied and offloaded", "copies", "room in the padding", "wrapped, with a bias", "full tuning"],
)
def test_new_tokens_are_learnt_and_load_in_peft_and_transformers(
    model, command, recipe, tmp_path, family, config, settings
):
    source = save_wrapped(tmp_path / "source", family, **config) if family == "phi" else model(family, **config)
    base, template = pretrained_only(source, tmp_path / "base", unused=False), tmp_path / "template.jinja"
    template.write_text(CHATML.replace("<|im_end|>", "<|eot|>"))
    new = {"model": base, "data.template": template, "data.new_tokens": "[<think>, <|eot|>]"}
    said = command("train", recipe, new, settings)
    result, merged = said.out.strip(), tmp_path / "merged"
    assert "splits" not in said.err
    if "tuning" not in settings:
        edit_json(tmp_path / "run/adapter/adapter_config.json", base_model_name_or_path=str(base))
        engine, batch = (
            make_engine(base, adapter=tmp_path / "run/checkpoints/step-0000030"),
            [Example([5, 259, 258, 7, 259])],
        )
        assert_same_scores(engine, AutoPeftModelForCausalLM.from_pretrained(result), batch, atol=5e-4)
        command("adapter merge", {"model": base, "adapter": result, "output": merged})
        assert_same_scores(engine, load_oracle(merged), batch, atol=5e-4)
        result = merged
    tuned, tokenizer = load_oracle(result), AutoTokenizer.from_pretrained(result)
    assert tuned.config.vocab_size == (260 if config else VOCABULARY)
    assert answer(tuned, result) == "4<|eot|>" and 259 in tuned.generation_config.eos_token_id
    assert tokenizer.decode([258, 259], skip_special_tokens=True) == "<think>"


def test_a_grown_model_is_the_same_base_to_other_adapters(model, tmp_path):
    base = pretrained_only(model("llama", vocab_size=258), tmp_path / "base", unused=False)
    plain = randomized(make_engine(base, lora={"targets": "q_proj,lm_head"}))
    plain.save(tmp_path / "plain")
    make_engine(base).save(tmp_path / "layers")
    grown = make_engine(base, adapter=tmp_path / "layers", data={"new_tokens": "<|eot|>"})
    assert grown.fingerprint == plain.fingerprint and grown.config.vocab_size == 259
    grown.save(tmp_path / "grown")
    with pytest.raises(UserError, match="grew to 259"):
        plain.load(tmp_path / "grown")

    engine = make_engine(base, adapter=tmp_path / "grown")
    engine.add_adapter("fresh")
    assert "lm_head.token_rows" in engine.trainable_parameters("fresh")
    engine.add_adapter("with LoRA on the head", tmp_path / "plain")
    engine.export(tmp_path / "exported", adapter="with LoRA on the head")
    assert_same_scores(plain, load_oracle(base, tmp_path / "exported"), [Example([5, 257, 7])])
    engine.add_adapter("again", tmp_path / "exported")


def test_an_engine_warns_when_it_first_meets_a_chat_that_needs_rows(model, tmp_path, caplog):
    engine = make_engine(pretrained_only(model("llama"), tmp_path / "base", CHATML))
    for _ in range(2):
        engine.encode({"messages": CHAT})
    assert caplog.text.count("List them in lora.train_tokens") == 1


def test_a_marker_that_the_tokenizer_splits_is_pointed_out(model, command, recipe, tmp_path):
    base = pretrained_only(model("llama"), tmp_path / "base", unused=False)
    said = command("train", recipe, {"model": base, "data.template": "llama3", "train.steps": 1}).err
    assert "data.new_tokens='[" in said and '"<|eot_id|>"' in said


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"data.new_tokens": "<|a|>", "lora.targets": "attn,unembed"}, "data.new_tokens needs trained rows"),
        ({"lora.train_tokens": "two"}, "'two' is not one of the model's tokens"),
        ({"data.new_tokens": " "}, "only whitespace"),
    ],
)
def test_tokens_that_cannot_be_trained_are_refused(model, tmp_path, settings, named):
    base = with_tokenizer(model("llama", vocab_size=258, tie_word_embeddings=True), tmp_path / "base")
    with pytest.raises(UserError, match=named):
        make_engine(base, **settings)
