"""Reads and writes the files in which a model or an adapter keeps its tokenizer, chat templates and stop tokens.

They are Hugging Face's own files, and one versioned record of what those have no place for.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from graftwork.config.parse import describe_error
from graftwork.data.tokenizer import configured_eos_ids, token_ids
from graftwork.data.tokenizer_files import SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, TOKENIZER_FILES, TokenizerFiles
from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.hub import without_local_paths

FORMAT_VERSION = 1
_RECORD, _GENERATION_CONFIG = "graftwork_text.json", "generation_config.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"  # an older copy of the template, which multimodal processors prefer


class ChatFormat(NamedTuple):
    templates: dict[str, str]  # Jinja text by name; empty if there is none, or if the format is built in
    args: dict[str, Any]
    is_off: bool = False  # text prompts are not rendered, as after training with data.template=none

    @property
    def names_in_use(self) -> tuple[str, ...]:
        return () if self.is_off else tuple(self.templates)


class _TextRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    template: Literal["auto", "none"] = "auto"
    template_args: dict[str, Any] = Field(default_factory=dict)
    text_eos_id: int | None = None  # what ends a plain text, once eos_token has been changed to the end of a turn


class TextFiles:
    """What a model's folder says about text. Making one loads no tokenizer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model: TextFiles = self
        self.adapter: Path | None = None
        self.has_record = self.is_from_another_tool = False  # these two describe the adapter's folder
        record = _read_record(folder) or _TextRecord()
        self.chat = _chat_format(_read_templates(folder), record)
        self.tokenizer_files = TokenizerFiles(folder, record.text_eos_id)
        self.eos_ids = configured_eos_ids(folder)
        self._generation_config = _read_optional(folder / _GENERATION_CONFIG)

    def with_adapter(self, folder: Path, vocab_size: int) -> "TextFiles":
        """Whatever the adapter's folder holds takes the place of the model's. Stop tokens are those of both."""
        model, files = self.model, copy(self.model)
        record, templates = _read_record(folder), _read_templates(folder)
        files.adapter, files.has_record = folder, record is not None
        files.is_from_another_tool = record is None and bool(text_files_in(folder))
        if record:
            files.chat = _chat_format(templates or model.chat.templates, record)
        elif templates and templates != model.chat.templates:
            files.chat = ChatFormat(templates, {})
        text_eos_id = record.text_eos_id if record else model.tokenizer_files.text_eos_id
        files.tokenizer_files = model.tokenizer_files.with_adapter(folder, text_eos_id, vocab_size)
        generation_config = _read_optional(folder / _GENERATION_CONFIG)
        files._generation_config = model._generation_config | generation_config
        own_ids = [token for token in token_ids(generation_config.get("eos_token_id")) if token not in model.eos_ids]
        if max(own_ids, default=0) >= vocab_size:
            raise UserError(
                f"{folder / _GENERATION_CONFIG} has the eos_token_id {max(own_ids)}, and the model has only "
                f"{vocab_size} ids. Give the model that the adapter was trained on, or remove that id."
            )
        files.eos_ids = model.eos_ids + own_ids
        return files

    def write(
        self, folder: Path, chat: ChatFormat, stop_ids: Collection[int], turn_end: int | None, pool: Path | None
    ) -> None:
        """Writes these files into a new result, with `chat` and `stop_ids`. A `turn_end` becomes the eos_token.

        A file whose content is right already is copied unchanged. `pool` is as in `TokenizerFiles.write`.
        """
        tokenizer_files = self.tokenizer_files
        tokenizer_files.write(folder, pool)
        if tokenizer_files.is_loaded:  # its EOS has ended plain texts, whether or not the configs name it
            stop_ids = {*stop_ids, *tokenizer_files.tokenizer.eos_ids}
        record = _TextRecord(
            template="none" if chat.is_off else "auto", template_args=chat.args, text_eos_id=tokenizer_files.text_eos_id
        )
        config = without_local_paths(self._write_templates(folder, chat.templates))
        if not (folder / "config.json").exists():
            config |= tokenizer_files.class_entry()
        if turn_end is not None:
            tokenizer = tokenizer_files.tokenizer
            record.text_eos_id = next(iter(tokenizer.eos_ids), None)
            eos = {"eos_token": tokenizer.decode([turn_end])}
            config |= eos
            if special_tokens := tokenizer_files.config(SPECIAL_TOKENS_MAP):
                _write_json(folder / SPECIAL_TOKENS_MAP, special_tokens | eos)
        if config != tokenizer_files.config():
            _write_json(folder / TOKENIZER_CONFIG, config)
        self._write_generation_config(folder / _GENERATION_CONFIG, stop_ids)
        _write_json(folder / _RECORD, record.model_dump())

    def _write_templates(self, folder: Path, templates: Mapping[str, str]) -> dict[str, Any]:
        """Returns the tokenizer's config. llama.cpp prefers a template there to the file, so no stale one may stay."""
        config = self.tokenizer_files.config()
        if templates.keys() == {"default"}:
            (folder / _TEMPLATE).write_text(templates["default"], encoding="utf-8")
        if config.get("chat_template") != templates.get("default"):
            config.pop("chat_template", None)
        if templates.keys() - {"default"}:  # in the config and not in a subfolder, so that a result is a flat folder
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        if templates == self.model.chat.templates and (self.folder / _PROCESSOR_TEMPLATE).is_file():
            shutil.copyfile(self.folder / _PROCESSOR_TEMPLATE, folder / _PROCESSOR_TEMPLATE)
        return config

    def _write_generation_config(self, path: Path, stop_ids: Collection[int]) -> None:
        config = dict(self._generation_config)
        if not config:  # transformers takes these from config.json only for as long as there is no such file
            model_config = _read_optional(self.folder / "config.json")
            config = {key: model_config[key] for key in ("bos_token_id", "pad_token_id") if key in model_config}
        ids = list(dict.fromkeys([*self.eos_ids, *sorted(stop_ids)]))
        if set(ids) != set(token_ids(config.get("eos_token_id"))):
            config["eos_token_id"] = ids
            config.pop("_from_model_config", None)  # which allows transformers to derive it from config.json again
        if config and config == self.model._generation_config:
            shutil.copyfile(self.folder / _GENERATION_CONFIG, path)
        else:
            _write_json(path, config)


def text_files_in(folder: Path) -> list[Path]:
    """The files of an adapter's folder that `TextFiles` reads."""
    names = (*TOKENIZER_FILES, _TEMPLATE, _GENERATION_CONFIG, _RECORD)
    return list(filter(Path.is_file, [*(folder / name for name in names), *folder.glob(_NAMED_TEMPLATES)]))


def _chat_format(templates: dict[str, str], record: _TextRecord) -> ChatFormat:
    return ChatFormat(templates, record.template_args, is_off=record.template == "none")


def _read_record(folder: Path) -> _TextRecord | None:
    if not (path := folder / _RECORD).is_file():
        return None
    fields = read_json(path)
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{path} is in format {version}, which this graftwork does not read. Upgrade it.")
    try:
        return _TextRecord.model_validate(fields)
    except ValidationError as error:
        raise UserError(f"{path}: {describe_error(error)}") from None


def _read_templates(folder: Path) -> dict[str, str]:
    """Finds the templates as transformers does: Jinja files take precedence over the config's entry."""
    files = {"default": folder / _TEMPLATE} | {path.stem: path for path in sorted(folder.glob(_NAMED_TEMPLATES))}
    try:
        found = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.is_file()}
        entry = found or _read_optional(folder / TOKENIZER_CONFIG).get("chat_template") or {}
        if isinstance(entry, str):
            entry = {"default": entry}
        elif not isinstance(entry, dict):
            entry = {named["name"]: named["template"] for named in entry}
    except (OSError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(
            f"the chat template in {folder} cannot be read ({error!r:.100}). Copy or download it again."
        ) from error
    return {name: str(text) for name, text in entry.items() if text}


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
