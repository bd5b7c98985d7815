"""Finds the folder that `adapter=` means: a PEFT adapter or a checkpoint, which may be inside a run's folder."""

import re
from pathlib import Path

from graftwork.checkpoint.peft_files import AUTOMODEL_FILE, CONFIG_FILE, WEIGHTS_FILE
from graftwork.distributed.downloads import resolve_on_all_ranks
from graftwork.errors import UserError
from graftwork.files.manifest import CARD_FILE, MANIFEST_FILE

_STATE_FILE = "state.json"
# Patterns for the files that an adapter's weights and settings are read from.
ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE, AUTOMODEL_FILE, MANIFEST_FILE, _STATE_FILE, "tensors*.safetensors")
# The tokenizer, chat templates, stop tokens and model card that an adapter may carry.
_TEXT_FILES = (
    *("tokenizer*", "tiktoken.model", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("*chat_template*.jinja", "generation_config.json", "graftwork_text.json", CARD_FILE),
)
# Where the adapter is in a graftwork run, and in a checkpoint of verl, NeMo Automodel or NeMo RL.
_SUBFOLDERS = ("adapter", "lora_adapter", "actor/lora_adapter", "model", "policy/weights/model")


def resolve_adapter_folder(source: str) -> Path:
    """For a hub id, every rank must call this."""
    folder = resolve_on_all_ranks(source, (*ADAPTER_FILES, *_TEXT_FILES), setting="adapter")
    if not (found := _adapter_in(folder)):
        raise UserError(f"adapter={source} {_describe_contents(folder)}")
    if not (found / WEIGHTS_FILE).exists() and (found / "adapter_model.bin").exists():
        raise UserError(f"adapter={source} holds a pickle, adapter_model.bin. Load it in PEFT and save it again.")
    return found


def is_checkpoint(folder: Path) -> bool:
    """Whether `Engine.save` wrote this folder."""
    return (folder / _STATE_FILE).is_file() and not (folder / CONFIG_FILE).exists()


def _adapter_in(folder: Path) -> Path | None:
    if is_checkpoint(folder):
        return folder
    return next((folder / name for name in ("", *_SUBFOLDERS) if (folder / name / CONFIG_FILE).is_file()), None)


def _describe_contents(folder: Path) -> str:
    """Says what a folder without an adapter is, and what to give instead. Choosing among checkpoints is the user's."""
    for model in (folder, folder / "model"):
        if (model / "config.json").is_file():
            return f"holds a whole model, and no adapter. Give model={model}."
    candidates = (*folder.glob("[!.]*/"), *folder.glob("checkpoints/[!.]*/"))
    saves = [path for path in candidates if not path.name.startswith("diverged-") and _adapter_in(path)]
    if not saves:
        return f"has no {CONFIG_FILE} and is not a checkpoint. Give the folder of a PEFT adapter or of a checkpoint."
    latest = max(saves, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])
    return f"has no adapter of its own. Give one of those that are saved in it, such as adapter={latest}."
