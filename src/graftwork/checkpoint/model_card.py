"""The model card of a result: a README.md with Hugging Face's metadata, which holds no local path.

One marked part of a card says what the folder holds and how to load it. `adapter convert` and `adapter merge` write
that part anew, and carry over the rest from their input's card, with whatever the user has added.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from graftwork.checkpoint.adapter_folder import is_checkpoint
from graftwork.checkpoint.gguf_export import GGUF_FILE
from graftwork.checkpoint.peft_export import ExportOptions
from graftwork.config.settings import Settings
from graftwork.files import read_json
from graftwork.files.manifest import CARD_FILE
from graftwork.hub import public_name
from graftwork.models.schema import ModelSchema

_BEGIN = "<!-- graftwork: adapter convert and adapter merge write the text from here to the next comment anew. -->"
_END = "<!-- graftwork: they keep what follows. -->"
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---(?:\n|$)", re.DOTALL)
_FORM_TAGS = ("lora", "gguf")  # they describe the files, and not the model
_FOREIGN_KEYS = ("license", "license_name", "license_link", "language")  # taken from the card of another tool


class Contents(NamedTuple):
    """What a result's folder holds."""

    settings: Settings
    schema: ModelSchema
    export: ExportOptions | None  # None for a whole model
    has_tokenizer: bool
    templates: Sequence[str]  # the names of the chat templates in use
    is_merged: bool = False


@dataclass(frozen=True)
class ModelCard:
    """The parts of a card that do not depend on the form of the weights."""

    metadata: Mapping[str, Any]
    above: str = ""  # Markdown. If it is empty, the card gets a title
    below: str = ""

    @classmethod
    def of_adapter(cls, folder: Path) -> Self:
        """Another tool's text is left out, since it describes that tool's files and often has local paths."""
        text = ""
        with suppress(OSError, UnicodeDecodeError):
            text = (folder / CARD_FILE).read_text(encoding="utf-8-sig")
        if not text and is_checkpoint(folder):  # a run's has the card of its step among its notes
            text = str(read_json(folder / "state.json")["notes"].get("card", ""))
        metadata: Any = {}
        if front := _FRONT_MATTER.match(text):
            text = text[front.end() :]
            with suppress(yaml.YAMLError):
                metadata = yaml.safe_load(front[1])
        metadata = metadata if isinstance(metadata, dict) else {}
        above, _, rest = f"\n{text}\n".partition(f"\n{_BEGIN}\n")
        _, is_ours, below = rest.partition(f"\n{_END}\n")
        if not is_ours:
            return cls({key: metadata[key] for key in _FOREIGN_KEYS if key in metadata})
        return cls(metadata, above.strip(), below.strip())

    def render(self, contents: Contents) -> str:
        base, export = public_name(contents.settings.model), contents.export
        tags = self.metadata.get("tags")
        kept = [tag for tag in tags if tag not in _FORM_TAGS] if isinstance(tags, list) else ["graftwork"]
        metadata = {"pipeline_tag": "text-generation", **self.metadata}
        metadata["library_name"] = "peft" if export else "transformers"
        metadata["tags"] = kept + (["lora", "gguf"] if export and export.with_gguf else ["lora"] if export else [])
        if base.is_on_hub:  # the hub refuses a card whose base_model is anything else
            metadata["base_model"] = base.name
        if "base_model" in metadata:
            metadata["base_model_relation"] = "adapter" if export else "finetune"
        front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
        title = self.above or f"# A fine-tune of {code_span(base.name)}"
        parts = [f"---\n{front}---", title, _BEGIN, _describe(contents), *_usage(contents), _END, self.below]
        return "\n\n".join(filter(None, parts)) + "\n"

    def write(self, folder: Path, contents: Contents) -> None:
        (folder / CARD_FILE).write_text(self.render(contents), encoding="utf-8")


def trial_command(templates: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The command with which to try a result, and its settings besides the model. Without a template it cannot chat."""
    return ("chat", {}) if templates else ("generate", {"prompt": "TEXT"})


def code_span(text: str) -> str:
    """Markdown that shows `text` as it is, on one line."""
    ticks, text = _backticks(text, 1), _printable(text)
    return f"{ticks}{text}{ticks}" if "`" not in text else f"{ticks} {text} {ticks}"


def code_block(language: str, text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _describe(contents: Contents) -> str:
    base = public_name(contents.settings.model)
    named = f"[{code_span(base.name)}](https://huggingface.co/{base.name})"
    named = named if base.is_on_hub else f"a local model, {code_span(base.name)}"
    if contents.export:
        return f"This is a LoRA adapter for {named}."
    how = "with a LoRA adapter merged into its weights" if contents.is_merged else "with all of its weights tuned"
    return f"This is {named}{'' if base.is_on_hub else ','} {how}."


def _usage(contents: Contents) -> list[str]:
    settings, schema, export = contents.settings, contents.schema, contents.export
    base = _printable(public_name(settings.model).name)
    words = [f"model={base}", "adapter=PATH"] if export else ["model=PATH"]
    words += [f"quantize={export.quantize}"] if export and export.quantize else []
    words += ["trust_remote_code=true"] if settings.trust_remote_code else []
    parts = ["## Use", "`PATH` stands for this folder, or for its id on the hub."]
    if contents.has_tokenizer:
        name, more = trial_command(contents.templates)
        parts.append(code_block("sh", shlex.join(["graftwork", name, *words, *map("=".join, more.items())])))

    has_experts = any(weight.is_stacked for weight in schema.projections.values())
    if export and has_experts and export.layout not in ("fused", schema.names.default_layout):
        parts.append(f"Experts are in the layout `{export.layout}`, which PEFT does not load for this model.")
    elif schema.names.in_transformers:
        parts.append(code_block("python", _python_usage(contents)))
    if export and export.with_gguf:
        command = f"llama-server -m base.gguf --lora {GGUF_FILE}"
        if list(contents.templates) == ["default"]:  # the base's GGUF may have another. Several have no such file
            command += " --chat-template-file chat_template.jinja"
        parts += ["In llama.cpp, with the base model converted to `base.gguf`:", code_block("sh", command)]
    return parts


def _python_usage(contents: Contents) -> str:
    auto = "AutoModelForMultimodalLM" if contents.schema.is_multimodal else "AutoModelForCausalLM"
    trust = ", trust_remote_code=True" if contents.settings.trust_remote_code else ""
    lines = [f"from transformers import {auto}{', AutoTokenizer' if contents.has_tokenizer else ''}", ""]
    if contents.has_tokenizer:
        lines.append(f'tokenizer = AutoTokenizer.from_pretrained("PATH"{trust})')
    if not contents.export:
        return "\n".join([*lines, f'model = {auto}.from_pretrained("PATH"{trust})'])
    base = public_name(contents.settings.model)
    revision = f', revision="{base.revision}"' if base.revision else ""
    lines.append(f"base = {auto}.from_pretrained({json.dumps(base.name)}{revision}{trust})")
    if contents.schema.added_rows:
        lines.append(f"base.resize_token_embeddings({contents.schema.vocab_size})  # the adapter has new tokens")
    return "\n".join(["from peft import PeftModel", *lines, 'model = PeftModel.from_pretrained(base, "PATH")'])
