"""Reward models, against transformers on one sample at a time, and the weights of several rewards."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from harness.files import edit_json
from harness.rows import read_rows, write_rows
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

from graftwork import Settings
from graftwork.data.encoder import EncodedPrompt
from graftwork.errors import UserError
from graftwork.kernels.runtime import Runtime
from graftwork.models.reward_model import find_reward_models
from graftwork.trainers.rewards.classifier import ClassifierHost
from graftwork.trainers.rewards.reward_model import _as_read
from graftwork.trainers.rollouts.records import Rollout, Transcript

CPU = torch.device("cpu")
SIZES = {"vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "initializer_range": 0.3, "num_labels": 1}
# The policy's template has newlines, and this one ends on the EOS token, which is where the reward must be read.
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls or '' }}<|im_end|>{% endfor %}"
REPLIES = ["a b c", "", "c a b b a c a b c c", "b"]


@pytest.fixture
def classifier(chat_model, tmp_path):
    def save(kind="llama", template=TEMPLATE, **fields):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **SIZES | fields)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder := tmp_path / "judge")
        if kind in ("llama", "gpt2"):
            tokenizer = AutoTokenizer.from_pretrained(chat_model, pad_token=None)
            tokenizer.chat_template = template
        else:
            words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abc"]
            tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
        tokenizer.save_pretrained(folder)
        return folder

    return save


def found(spec, **settings):
    settings = Settings(model="any", rl={"reward": [str(spec)]}, **settings)
    return find_reward_models(settings, Runtime(CPU, torch.bfloat16, "loop"))[str(spec)]


def judged(source, samples):
    return ClassifierHost(source, CPU, 1).rewards(samples, ["row"] * len(samples))


def alone(folder, encode, samples):
    """[samples, labels]"""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [encode(tokenizer, sample) for sample in samples]
    with torch.no_grad():
        return torch.cat([model(**{key: torch.tensor(one[key]).view(1, -1) for key in one}).logits for one in inputs])


def chat(reply, prompt="c b"):
    return [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]


def templated(tokenizer, sample):
    return tokenizer.apply_chat_template(sample[0] + sample[1])


def paired(tokenizer, sample):
    return tokenizer([sample[0][0]["content"]], [sample[1][0]["content"]])


@pytest.mark.parametrize(
    ("kind", "fields", "encode"),
    [
        ("llama", {}, templated),
        ("llama", {"pad_token_id": 256}, templated),
        ("gpt2", {"template": None}, lambda tokenizer, sample: tokenizer("c b\n\n" + sample[1][0]["content"])),
        ("bert", {"pad_token_id": 1}, paired),
        ("convbert", {"pad_token_id": 1}, paired),  # its convolution reads the padding
    ],
)
def test_a_batch_is_scored_as_transformers_scores_each_sample(classifier, kind, fields, encode):
    folder, samples = classifier(kind, **fields), list(map(chat, REPLIES))
    expected = alone(folder, encode, samples)[:, 0].tolist()
    assert len(set(expected)) == len(samples)
    for batch_tokens in (4096, 30):
        values, is_cut = judged(replace(found(folder), batch_tokens=batch_tokens), samples)
        assert values == pytest.approx(expected, abs=1e-5) and not is_cut


@pytest.mark.parametrize(
    ("problem", "label", "squash"),
    [
        (None, "GOOD", lambda logits: logits.softmax(-1)),
        ("multi_label_classification", "good", torch.sigmoid),
        ("regression", "1", torch.clone),
    ],
)
def test_a_label_gives_its_probability_and_a_long_sample_loses_its_start(classifier, problem, label, squash):
    labels = {"num_labels": 3, "id2label": dict(enumerate(["BAD", "GOOD", "ODD"])), "problem_type": problem}
    folder = classifier("roberta", max_position_embeddings=8, pad_token_id=1, **labels)  # 6 tokens, with 2 special
    expected = squash(alone(folder, lambda tokenizer, text: tokenizer(text), ["a b c c", "b"]))[:, 1].tolist()
    assert judged(found(f"{folder}:{label}"), [REPLIES[2], "b"]) == (pytest.approx(expected, abs=1e-5), True)
    for wrong, message in [("", "3 labels: BAD, GOOD, ODD. Name"), (":GOD", "Did you mean GOOD")]:
        with pytest.raises(UserError, match=message):
            found(f"{folder}{wrong}")


def test_it_reads_an_episode_as_messages_a_prefill_as_one_turn_and_plain_text_as_it_is():
    (user,), (reply,) = chat("a")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    episode = Transcript([user], [call, {"role": "tool", "content": "1"}, reply])
    assert _as_read(Rollout(EncodedPrompt([1], "c", {}, True), transcripts=[episode])) == episode
    prefilled = Transcript([user, reply], [reply | {"content": "b"}])
    assert _as_read(Rollout(EncodedPrompt([1], [user, reply], {}, True), transcripts=[prefilled])) == chat("ab")
    assert _as_read(Rollout(EncodedPrompt([1], "Once", {}, False))) == "Once"


def test_what_is_no_reward_model_is_refused_by_name(classifier, chat_model, tmp_path):
    folder = classifier()
    for spec, message in [
        (chat_model, "is a Qwen3MoeForCausalLM, and a reward model is a sequence classifier"),
        (tmp_path, "has no config.json"),
        (tmp_path / "absent", "there is no such folder"),
        (f"{folder}:GOOD", "has one output"),
    ]:
        with pytest.raises(UserError, match=message):
            found(spec)
    edit_json(folder / "config.json", num_hidden_layers=3)
    with pytest.raises(UserError, match=r"has no weights that fit model.layers.2"):
        judged(found(folder), ["a"])
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights: neither"):
        found(folder).downloaded(spread=True)
    edit_json(folder / "config.json", model_type="bert")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="has no tokenizer"):
        found(folder)


def test_a_models_own_code_runs_only_if_it_is_trusted(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = classifier()
    plain, _ = judged(found(folder), ["a"])
    (folder / "own.py").write_text(
        "from transformers import LlamaForSequenceClassification as Base\n"
        "class Doubled(Base):\n"
        "    def forward(self, input_ids, attention_mask):\n"
        "        output = super().forward(input_ids, attention_mask)\n"
        "        output.logits *= 2\n"
        "        return output\n"
    )
    own = {"AutoModelForSequenceClassification": "own.Doubled"}
    edit_json(folder / "config.json", architectures=["Doubled"], auto_map=own)
    with pytest.raises(UserError, match="set trust_remote_code=true"):
        found(folder)
    monkeypatch.setattr(AutoModelForSequenceClassification._model_mapping, "_extra_content", {})  # where it is kept
    assert judged(found(folder, trust_remote_code=True), ["a"])[0] == pytest.approx([2 * plain[0]])


def test_a_plan_leaves_room_for_it_without_its_weights(command, rl_recipe, classifier):
    folder = classifier()
    (folder / "model.safetensors").unlink()
    assert "has no tokenizer. Put one" in command("train", rl_recipe, {"rl.reward": folder}, expect=2).err
    edit_json(folder / "config.json", vocab_size=2**27)  # 8 GiB of embeddings
    plans = [json.loads(command("plan --json --card h100", rl_recipe, one).out) for one in ({}, {"rl.reward": folder})]
    without, with_it = (plan["stages"][0]["memory_bytes"]["peak"] / 2**30 for plan in plans)
    assert 8 < with_it - without < 10
    assert (
        "remove the reward model" in command("train", rl_recipe, {"rl.reward": folder, "memory_gib": 4}, expect=2).err
    )


def test_a_run_weighs_a_model_from_the_hub_with_a_function(
    command, rl_recipe, chat_model, classifier, tmp_path, monkeypatch
):
    commit, cached = "c0ffee" + "0" * 34, tmp_path / "models--some-one--tiny-judge"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = shutil.copytree(classifier(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    (tmp_path / "light.py").write_text(
        "import sys\ndef size(completion_ids):\n"
        "    assert 'torch' not in sys.modules\n    return list(map(len, completion_ids))\n"
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}, {"prompt": [{"role": "user", "content": "Hello"}]}])
    rewards = {"rl.reward": f"some-one/tiny-judge,{tmp_path}/light.py:size", "rl.reward_weights": "2,-0.25"}
    command("train", rl_recipe, rewards, {"model": chat_model, "data.train": rows, "train.steps": 1})

    lines, (metrics,) = (read_rows(tmp_path / "out" / name) for name in ("rollouts.jsonl", "metrics.jsonl"))
    decode = AutoTokenizer.from_pretrained(chat_model).decode
    chats = [chat(line["text"], "Hello" if "Hello" in decode(line["prompt_ids"]) else "Hi") for line in lines]
    scores = alone(folder, templated, chats)[:, 0]
    sizes = torch.tensor([len(line["completion_ids"]) for line in lines]).float()
    assert [line["reward"] for line in lines] == pytest.approx((2 * scores - sizes / 4).tolist(), abs=1e-4)
    assert (metrics["rewards/tiny-judge"], metrics["rewards/size"]) == pytest.approx(
        (scores.mean().item(), sizes.mean().item()), abs=1e-4
    )
    assert f"`some-one/tiny-judge` at commit `{commit}`" in (tmp_path / "out/adapter/README.md").read_text()


def test_eval_weighs_rewards_and_names_an_overflow(command, rl_recipe, tmp_path):
    (tmp_path / "two.py").write_text(
        "def a(prompts): return [3] * len(prompts)\ndef b(prompts): return [10] * len(prompts)"
    )
    given = {"model": rl_recipe["model"], "data.eval": rl_recipe["data.train"], "sampling.max_new_tokens": 1}
    given["rl.reward"] = f"{tmp_path}/two.py:a,{tmp_path}/two.py:b"
    assert json.loads(command("eval --json", given, {"rl.reward_weights": "[-1, 0.5]"}).out)["base"]["reward"] == 2
    said = command("eval", given, {"rl.reward_weights": "-1e308,1e308"}, expect=2).err
    assert "b returned 10 at a weight of 1e+308" in said and "too large for a float" in said
