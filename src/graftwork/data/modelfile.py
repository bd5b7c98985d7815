"""Writes an Ollama Modelfile, with the chat template restated in Go's template language.

Jinja cannot be translated in general. But most templates only put fixed text around each message, and that text is
found by rendering short chats. A template that is restated this way must give the same tokens on further chats.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graftwork.data.messages import Conversation, Message
from graftwork.data.processor import TextProcessor
from graftwork.errors import UserError

MODELFILE = "Modelfile"
BASE_GGUF, MODEL_GGUF = "base.gguf", "model.gguf"  # the user makes them with llama.cpp's converter

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_MARK = "Probe{}text"


class _Separators(NamedTuple):
    """The text around the messages of a chat: perhaps a system prompt, and then the user and the model in turn."""

    before_first_user: str  # without a system prompt. It holds the template's default one, if there is any
    before_system: str | None  # None if the template takes no system prompt
    after_system: str
    after_user: str
    after_assistant: str
    after_last_user: str  # up to where the model begins to write

    def join(self, roles: str) -> str:
        after = {"s": self.after_system, "u": self.after_user, "a": self.after_assistant}
        ends = [*(after[role] for role in roles[:-1]), self.after_last_user]
        start = (self.before_system or "") if roles[0] == "s" else self.before_first_user
        return start + "".join(_MARK.format(index) + end for index, end in enumerate(ends))


def write_modelfile(folder: Path, processor: TextProcessor, adapter: str | None = None) -> None:
    """For the GGUF of the model in `folder`, or if `adapter` names a file there, for that on the GGUF of its base."""
    lines = [f"FROM ./{BASE_GGUF}", f"ADAPTER ./{adapter}"] if adapter else [f"FROM ./{MODEL_GGUF}"]
    template = ["# There is no TEMPLATE, since the chat template could not be restated in Go. Write one here."]
    stops = []
    with suppress(UserError):  # a Modelfile is an extra, and no reason for an export to fail
        tokenizer = processor.tokenizer
        stops = [tokenizer.decode([token]) for token in sorted(processor.stop_ids) if tokenizer.has_token(token)]
        if not processor.has_template:
            template = ["# The model continues plain text.", 'TEMPLATE "{{ .Prompt }}"']
        elif separators := _find_separators(processor):
            template = ["# This covers system, user and assistant messages, but not tools.", _go_template(separators)]
    # A parameter has no way to escape a quote or a newline.
    parameters = [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    (folder / MODELFILE).write_text("\n".join([*lines, *template, *parameters]) + "\n", encoding="utf-8")


def _find_separators(processor: TextProcessor) -> _Separators | None:
    tokenizer = processor.tokenizer

    def render(roles: str) -> list[int]:
        """Leaves out the tokens that the tokenizer puts in front of any text, since Ollama adds those itself."""
        messages = tuple(Message(_ROLES[role], _MARK.format(index)) for index, role in enumerate(roles))
        ids = processor.renderer(with_tools=False).render_prompt(Conversation(messages))
        return ids if processor.missing_bos(ids) else ids[len(tokenizer.bos_ids) :]

    def between(roles: str) -> list[str]:
        return re.split(_MARK.format(r"\d"), tokenizer.decode(render(roles)))

    try:
        around_system = between("su")
    except UserError:
        around_system = []
    if len(turns := between("uau")) != 4:
        return None
    has_system = len(around_system) == 3
    system = (around_system[0], around_system[1]) if has_system else (None, "")
    found = _Separators(turns[0], *system, *turns[1:])
    chats = ["u", "uauau", *(["su", "suau"] if has_system else [])]
    return found if all(tokenizer.encode(found.join(roles)) == render(roles) for roles in chats) else None


def _go_template(separators: _Separators) -> str:
    def literal(text: str) -> str:
        """A Go string without any quote inside, so that nothing in it ends the Modelfile's own quoting."""
        escaped = (
            char if char.isprintable() and char not in '"\\' else "\\n" if char == "\n" else f"\\U{ord(char):08x}"
            for char in text
        )
        return '{{ "' + "".join(escaped) + '" }}'

    first_user, system, after_system, after_user, after_assistant, after_last = separators
    if system is None:  # the system prompt then opens the first message
        system, after_system = first_user, "\n\n"
    lines = [
        "{{- range $index, $message := .Messages }}",
        "{{- if eq $index 0 }}",
        '{{- if eq .Role "system" }}' + literal(system),
        "{{- else }}" + literal(first_user),
        "{{- end }}",
        "{{- end }}",
        "{{- .Content }}",
        '{{- if eq .Role "system" }}' + literal(after_system),
        '{{- else if eq .Role "assistant" }}' + literal(after_assistant),
        "{{- else if eq (len (slice $.Messages $index)) 1 }}" + literal(after_last),
        "{{- else }}" + literal(after_user),
        "{{- end }}",
        "{{- end }}",
    ]
    return 'TEMPLATE """' + "\n".join(lines) + '"""'
