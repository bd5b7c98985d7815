"""The commands that a user is likely to want next, printed after a result has been written."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path

from graftwork.checkpoint.gguf_export import GGUF_FILE
from graftwork.checkpoint.model_card import trial_command
from graftwork.config.settings import Settings
from graftwork.data.modelfile import BASE_GGUF, MODEL_GGUF, MODELFILE
from graftwork.data.processor import TextProcessor
from graftwork.files import folders, user_path
from graftwork.hub import is_hub_id

log = logging.getLogger(__name__)

_CONVERTER = ("python", "llama.cpp/convert_hf_to_gguf.py")
_BASE_FILES = ("*.json", "*.safetensors", "*.txt", "*.model")


def graftwork_command(name: str, settings: Settings, keys: Mapping[str, object]) -> str:
    """Repeats the settings without which the model would not load, or would be another than the one that was given."""
    carried = settings.model_dump(include={"backend", "trust_remote_code"}, exclude_defaults=True)
    values = {"model": settings.model, **keys, **carried}
    words = (f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in values.items())
    return shlex.join(["graftwork", *name.split(), *words])


def after_training(settings: Settings, result: Path, processor: TextProcessor) -> None:
    if settings.tuning == "full":
        after_model(settings, result, processor)
        return
    keys = {"adapter": result, **settings.model_dump(include={"quantize"}, exclude_defaults=True)}
    merged = folders.free_name(result.with_name("merged"))
    steps = _trial(settings, keys, processor) | {
        "Merge it, for GGUF or another tool": [graftwork_command("adapter merge", settings, keys | {"output": merged})],
    }
    _show(steps | _adapter_steps(settings, result))


def after_conversion(settings: Settings, folder: Path) -> None:
    _show(_adapter_steps(settings, folder))


def after_model(settings: Settings, folder: Path, processor: TextProcessor) -> None:
    gguf = _argument(folder / MODEL_GGUF)
    steps = _trial(settings, {"model": folder}, processor) | {
        "Run it in llama.cpp": [
            shlex.join([*_CONVERTER, _argument(folder), "--outfile", gguf]),
            shlex.join(["llama-server", "-m", gguf]),
        ],
    }
    if (folder / MODELFILE).exists():
        steps["Then in Ollama"] = [shlex.join(["ollama", "create", "NAME", "-f", _argument(folder / MODELFILE)])]
    _show(steps | _upload(folder))


def _trial(settings: Settings, keys: Mapping[str, object], processor: TextProcessor) -> dict[str, list[str]]:
    if not processor.files.tokenizer_files.exists:
        return {}
    name, more = trial_command(processor.chat.names_in_use)
    return {"Try it": [graftwork_command(name, settings, {**keys, **more})]}


def _adapter_steps(settings: Settings, folder: Path) -> dict[str, list[str]]:
    if not (folder / GGUF_FILE).exists():
        return _upload(folder)
    base, template = _argument(folder / BASE_GGUF), folder / "chat_template.jinja"
    source = shlex.quote(_argument(user_path(settings.model)))
    if is_hub_id(settings.model):  # a repository may also hold the weights in several other formats
        patterns = (word for pattern in _BASE_FILES for word in ("--include", pattern))
        source = f'"$({shlex.join(["hf", "download", settings.model, "--quiet", *patterns])})"'
    serve = ["llama-server", "-m", base, "--lora", _argument(folder / GGUF_FILE)]
    serve += ["--chat-template-file", _argument(template)] if template.exists() else []
    convert = f"{shlex.join(_CONVERTER)} {source} --outfile {shlex.quote(base)}"
    return {"Run it in llama.cpp": [convert, shlex.join(serve)]} | _upload(folder, "--exclude", BASE_GGUF)


def _upload(folder: Path, *options: str) -> dict[str, list[str]]:
    return {"Upload it": [shlex.join(["hf", "upload", "OWNER/NAME", _argument(folder), ".", "--private", *options])]}


def _argument(path: Path) -> str:
    """A path that no program takes for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _show(steps: Mapping[str, list[str]]) -> None:
    lines = (line for title, commands in steps.items() for line in (f"{title}:", *(f"  {text}" for text in commands)))
    log.info("%s", "\n".join(lines))
