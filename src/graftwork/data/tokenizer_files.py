"""The files of a tokenizer: a model's, or an adapter's, which must fit the model."""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

from graftwork.data.tokenizer import Tokenizer
from graftwork.data.tokenizer_backends import VOCABULARY_FILES, TransformersBackend
from graftwork.errors import UserError
from graftwork.files import read_json

log = logging.getLogger(__name__)

TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP = "tokenizer_config.json", "special_tokens_map.json"
_VOCABULARY = (*VOCABULARY_FILES, "merges.txt")
_CONFIGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARY, *_CONFIGS)
# We never read these, and copy them for other tools: Kimi's tokenizer code, and Mistral's own form of the vocabulary.
_EXTRAS = ("tokenization_*.py", "encoding_*.py", "tokenizer.model.*")
_ADVICE = "To use the model's tokenizer, remove the tokenizer's files from the adapter's folder."
# Parsers of reasoning and tool calls read these in the decoded text, from which special tokens are left out.
_REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

File = Path | bytes


class TokenizerFiles:
    """The tokenizer in a model's folder. `text_eos_id` is as in `Tokenizer`."""

    def __init__(self, folder: Path, text_eos_id: int | None) -> None:
        self.folder, self.text_eos_id = folder, text_eos_id
        self.files: Mapping[str, File] = _existing(folder, TOKENIZER_FILES)
        # A tokenizer takes seconds to load and much memory to hold, so adapters with equal files share one.
        self._of_adapters = WeakValueDictionary[object, AdapterTokenizerFiles]()
        self._with_tokens: dict[tuple[str, ...], TokenizerFiles] = {}

    @property
    def exists(self) -> bool:
        return any(name in self.files for name in VOCABULARY_FILES)

    @property
    def is_loaded(self) -> bool:
        return "tokenizer" in vars(self)

    @property
    def has_own_vocabulary(self) -> bool:
        return any(isinstance(self.files.get(name), bytes) for name in _VOCABULARY)

    @property
    def eos_token(self) -> object:
        token = self.config().get("eos_token")
        return token.get("content") if isinstance(token, dict) else token

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if all(isinstance(file, Path) for file in self.files.values()):
            return Tokenizer(self.folder, self.text_eos_id)
        return self._load_from_memory(self.folder)

    def config(self, name: str = TOKENIZER_CONFIG) -> dict[str, Any]:
        file = self.files.get(name, b"{}")
        return read_json(file) if isinstance(file, Path) else json.loads(file)

    def class_entry(self) -> dict[str, str]:
        """A tokenizer_class for the config, if config.json made transformers load another class than it names."""
        if not self.is_loaded or not isinstance(backend := self.tokenizer.backend, TransformersBackend):
            return {}
        config, loaded = self.config(), type(backend.hf_tokenizer).__name__
        generic = {"TokenizersBackend": "PreTrainedTokenizerFast"}  # the name that every version of transformers knows
        named, loaded = (generic.get(name, name) for name in (config.get("tokenizer_class") or "", loaded))
        return {} if "auto_map" in config or named in (loaded, f"{loaded}Fast") else {"tokenizer_class": loaded}

    def first_difference(self, other: "TokenizerFiles", size: int) -> tuple[int, str | None, str | None] | None:
        """The first id below `size` that the two read differently, with its text in each, or None if it has none."""
        if self.files.keys() == other.files.keys() and all(
            _read(file) == _read(other.files[name]) for name, file in self.files.items()
        ):
            return None
        both = self.tokenizer, other.tokenizer
        for token in range(size):
            ours, theirs = (one.decode([token]) if one.has_token(token) else None for one in both)
            if ours is None or theirs is None:
                differs = ours != theirs
            else:  # decoding is quick, but gives one text for all parts of characters, and depends on settings
                is_in_doubt = ours != theirs or "\ufffd" in ours
                differs = is_in_doubt and both[0].token_bytes(token) != both[1].token_bytes(token)
                if differs and ours == theirs:
                    ours, theirs = (one.token_bytes(token).decode(errors="backslashreplace") for one in both)
            if differs:
                return token, ours, theirs
        return None

    def with_adapter(self, adapter: Path, text_eos_id: int | None, vocab_size: int) -> "TokenizerFiles":
        """The adapter's vocabulary and configs, or the model's where it has none.

        Files that differ from the model's are read now, since an adapter's folder may be gone when they are needed.
        """
        found, files = _existing(adapter, TOKENIZER_FILES), dict(self.files)
        for name in found.keys() & _CONFIGS:
            read_json(found[name])  # refuses a damaged one by its path
        for main_files, group in ((VOCABULARY_FILES, _VOCABULARY), ((TOKENIZER_CONFIG,), _CONFIGS)):
            if found.keys() & main_files:
                files = {name: file for name, file in files.items() if name not in group}
        for name, path in found.items():
            content = _read(path)
            files[name] = self.files[name] if name in self.files and _read(self.files[name]) == content else content
        if (files, text_eos_id) == (self.files, self.text_eos_id):
            return self
        digests = {(name, file if isinstance(file, Path) else sha256(file).digest()) for name, file in files.items()}
        new = AdapterTokenizerFiles(self, adapter, files, text_eos_id, vocab_size)
        return self._of_adapters.setdefault((frozenset(digests), text_eos_id), new)

    def with_tokens(self, texts: Sequence[str]) -> "TokenizerFiles":
        """These files with further special tokens, which take the next ids."""
        if (key := tuple(texts)) not in self._with_tokens:
            extended = self._with_tokens[key] = TokenizerFiles(self.folder, self.text_eos_id)
            extended.files = {**self.files, **self._files_with_tokens(texts)}
        return self._with_tokens[key]

    def _files_with_tokens(self, texts: Sequence[str]) -> dict[str, bytes]:
        from tokenizers import AddedToken

        if not isinstance(backend := self.tokenizer.backend, TransformersBackend):
            raise UserError(
                "data.new_tokens cannot extend a tiktoken vocabulary. Name some of its reserved tokens in the "
                "added_tokens_decoder of a copy of its tokenizer_config.json, and list them in lora.train_tokens."
            )
        if blank := [text for text in texts if not text.strip()]:
            raise UserError(f"data.new_tokens has {blank[0]!r}, which is only whitespace. Remove it.")
        core = deepcopy(backend.hf_tokenizer.backend_tokenizer)
        new = [text for text in texts if text not in self.tokenizer.added_tokens]
        core.add_tokens([AddedToken(text, normalized=False, special=text not in _REPLY_TAGS) for text in new])
        files, config = {"tokenizer.json": core.to_str().encode()}, self.config()
        if "added_tokens_decoder" in config:  # transformers then goes by this list
            entries = (
                entry for entry in json.loads(files["tokenizer.json"])["added_tokens"] if entry["content"] in new
            )
            config["added_tokens_decoder"] |= {str(entry.pop("id")): entry for entry in entries}
            files[TOKENIZER_CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
        return files

    def _load_from_memory(self, origin: Path) -> Tokenizer:
        # The model's configs go beside these files, since transformers chooses a tokenizer's class by them.
        files = {**_existing(self.folder, ("config.json", "generation_config.json")), **self.files}
        with TemporaryDirectory() as scratch:
            for name, file in files.items():
                Path(scratch, name).write_bytes(_read(file))
            try:
                return Tokenizer(Path(scratch), self.text_eos_id)
            except UserError as error:
                raise UserError(str(error).replace(scratch, str(origin))) from error

    def write(self, folder: Path, pool: Path | None) -> None:
        """With a `pool`, the vocabulary is stored there once, and `folder` gets hard links to it."""
        extras = {path.name: path for pattern in _EXTRAS for path in self.folder.glob(pattern)}
        for name, file in {**self.files, **extras}.items():
            if pool and name in _VOCABULARY:
                _link(_read(file), folder / name, pool)
            else:
                (folder / name).write_bytes(_read(file))


class AdapterTokenizerFiles(TokenizerFiles):
    def __init__(
        self, model: TokenizerFiles, adapter: Path, files: Mapping[str, File], text_eos_id: int | None, vocab_size: int
    ) -> None:
        super().__init__(model.folder, text_eos_id)
        self.files, self._model, self._adapter, self._vocab_size = files, model, adapter, vocab_size

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.exists:
            return self._model.tokenizer  # which raises, since the model has none either
        try:
            tokenizer = self._load_from_memory(self._adapter)
        except UserError as error:
            raise UserError(f"{error} {_ADVICE}") from error
        if self._model.exists and self.has_own_vocabulary:
            self._check_same_vocabulary(tokenizer, self._model.tokenizer)
        self._check_size(tokenizer)
        return tokenizer

    def _check_same_vocabulary(self, own: Tokenizer, models: Tokenizer) -> None:
        """Tools rename spare special tokens to suit a template. An ordinary token that differs means another model."""
        added, renamed = {*own.added_tokens.values(), *models.added_tokens.values()}, []
        for token in filter(models.has_token, range(self._vocab_size)):
            text, expected = own.decode([token]), models.decode([token])
            # Decoding is quick, but a setting such as add_prefix_space changes it. The bytes decide.
            if text != expected and own.token_bytes(token) != models.token_bytes(token):
                difference = f"token {token} is {text!r} there, and {expected!r} in the model's"
                if token not in added:
                    raise UserError(
                        f"The tokenizer in {self._adapter} has another vocabulary than the model's: {difference}. "
                        f"Give the model that the adapter was trained on. {_ADVICE}"
                    )
                renamed.append(difference)
        if renamed:
            log.warning("The tokenizer in %s changes %d added tokens: %s.", self._adapter, len(renamed), renamed[0])

    def _check_size(self, tokenizer: Tokenizer) -> None:
        """A token without an embedding does no harm until a text holds it, and that text is refused."""
        size, eos = self._vocab_size, tokenizer.backend.eos_id
        if eos is not None and eos >= size:
            raise UserError(
                f"The tokenizer in {self._adapter} ends a text with {tokenizer.decode([eos])!r}, token {eos}, and the "
                f"model has only {size} ids. Give the model that the adapter was trained on. {_ADVICE}"
            )
        if tokenizer.has_token(size) and not (self._model.exists and self._model.tokenizer.has_token(size)):
            log.warning(
                "The tokenizer in %s has tokens past the model's %d ids, such as %r. A text that holds one is refused.",
                *(self._adapter, size, tokenizer.decode([size])),
            )


def _existing(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).is_file()}


def _read(file: File) -> bytes:
    try:
        return file if isinstance(file, bytes) else file.read_bytes()
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _link(content: bytes, target: Path, pool: Path) -> None:
    shared = pool / sha256(content).hexdigest()
    if not (shared.is_file() and shared.stat().st_size == len(content)):  # a full disk may have cut it short
        pool.mkdir(parents=True, exist_ok=True)
        shared.write_bytes(content)
        shared.chmod(0o444)  # an edit of one link would change them all
    try:
        os.link(shared, target)
    except OSError:  # some file systems have no hard links, and others limit their number
        target.write_bytes(content)
