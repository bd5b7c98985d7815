"""Model folders that hold only a tokenizer and configs, under real chat templates read from the trl package."""

import importlib.util
import json
import tempfile
from functools import cache
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from graftwork.config.sections.data import DataSettings
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import RowEncoder
from graftwork.data.processor import TextProcessor
from graftwork.data.readers import Row

TEMPLATES = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"
ORIGIN = "rows.jsonl, line 7"
VOCAB = 400
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# Behaves as Kimi K2-Thinking's: the chat's last answer and all before it get an empty think block.
REASONS_ONLY_IN_CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set turns = messages[loop.index0:] | selectattr('role', 'eq', 'assistant') %}"
    "{% set answers = turns | rejectattr('tool_calls') | list %}"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content if not answers }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)

_THINK = "<think> </think> <tool_call> </tool_call>"
_QWEN = {"special": "<|im_start|>", "plain": _THINK, "eos": "<|im_end|> <|endoftext|>"}
_LLAMA = {"special": "<|start_header_id|> <|end_header_id|> <|python_tag|>", "bos": "<|begin_of_text|>"}
_GLM = {
    "special": "[gMASK] <sop> <|system|> <|assistant|>",
    "plain": _THINK,
    "eos": "<|endoftext|> <|user|> <|observation|>",
}
_GEMMA = {"special": "<|turn> <|channel> <channel|>", "bos": "<bos>", "eos": "<turn|> <|tool_response>"}
FAMILIES = {
    "qwen3": _QWEN,
    "qwen3_8": _QWEN,
    "smollm2": _QWEN,
    "nemotron_3_nano": _QWEN,
    "llama3": _LLAMA | {"eos": "<|end_of_text|> <|eot_id|>"},
    "llama3_1": _LLAMA | {"eos": "<|eot_id|> <|end_of_text|> <|eom_id|>"},
    "glm4moe": _GLM,
    "glm4_7": _GLM,
    "glm5": _GLM,
    "qwen3_5_think": _QWEN,
    "deepseekv3": {"special": "<｜User｜> <｜Assistant｜>", "bos": "<s>", "eos": "<｜end▁of▁sentence｜>"},
    "inkling": {
        "special": "<|message_user|> <|message_model|> <|message_system|> "
        "<|content_text|> <|content_thinking|> <|end_message|> <|content_invoke_tool_json|>",
        "eos": "<|content_model_end_sampling|>",
    },
    "gptoss": {"special": "<|start|> <|end|> <|message|> <|channel|>", "eos": "<|return|> <|endoftext|> <|call|>"},
    "deepseek_r1_distill": {
        "special": "<｜User｜> <｜Assistant｜>",
        "plain": _THINK,
        "bos": "<s>",
        "eos": "<｜end▁of▁sentence｜>",
    },
    "deepseekv3_v5": {"special": "<｜User｜> <｜Assistant｜>", "bos": "<s>", "eos": "<｜end▁of▁sentence｜>"},
    "gemma4": _GEMMA,
    "gemma4_v5": _GEMMA,
    "phi3": {"special": "<|system|> <|user|> <|assistant|> <|end|>", "eos": "<|endoftext|>"},
}

_ROOT = tempfile.TemporaryDirectory()


def save(core, template, eos, bos=None):
    """Save a model folder. The first of `eos` is the tokenizer's EOS and pad token; the generation config lists all."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    first = eos[0] if eos else None
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=first, pad_token=first, bos_token=bos)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [core.token_to_id(text) for text in eos]})
    )
    return folder


def byte_model(template=CHATML, *, special="<|im_start|>", plain="", eos="<|im_end|>", bos=None):
    """Save a byte-level tokenizer. Its two merges can span the end of a prompt: two newlines, and a space before 4."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "Ġ4"]
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("Ċ", "Ċ"), ("Ġ", "4")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(f"{special} {eos} {bos or ''}".split())
    core.add_tokens(plain.split())
    return save(core, template, eos.split(), bos)


def sentencepiece_model(template, scheme="first"):
    """Save a tokenizer like Llama 2's and Mistral's, which writes a space as ▁ and puts one before the text."""
    pieces = ["▁", "\n", *map(chr, range(33, 127)), "▁Y", ":Y"]
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("▁", "Y"), (":", "Y")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<s>", "</s>"])
    return save(core, template, ["</s>"], "<s>")


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def family(name):
    """Return a model folder with the named real template, or with plain ChatML."""
    return byte_model() if name == "chatml" else byte_model(real_template(name), **FAMILIES[name])


@cache
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)


def encoder(folder, max_length=10_000, vocab_size=VOCAB, now=None, **settings):
    data = DataSettings(**settings)
    return RowEncoder(TextProcessor(folder, data, now), data, vocab_size=vocab_size, max_length=max_length)


def encode(folder, fields, **options):
    return encoder(folder, **options).encode(Row(fields, ORIGIN)).examples


def prompt_dataset(path):
    return PromptDataset.build(str(path), encoder(family("chatml")), None, max_length=None, check=lambda *_: None)


def turns(examples):
    """Return (context, trained tokens) for each run of trained tokens."""
    found = []
    for example in examples:
        tokens, start = example.tokens.tolist(), 1
        for weight, run in groupby(example.weights.tolist()):
            end = start + len(list(run))
            if weight:
                found.append((tokens[:start], tokens[start:end]))
            start = end
    return found


def trained_texts(folder, examples):
    return [oracle(folder).decode(tokens) for _, tokens in turns(examples)]


def inference_contexts(folder, messages, tools=None, **variables):
    """Return the tokens that transformers gives the model before each assistant turn."""
    render = oracle(folder).apply_chat_template
    return [
        render(messages[:index], tools=tools, add_generation_prompt=True, **variables)["input_ids"]
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content):
    return {"role": "tool", "content": content}


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
