"""Finds a model's or an adapter's files, in a folder or on the Hugging Face hub, for one process.

A download's folder is named after its commit, so further files are fetched at the revision of the first.
distributed/downloads.py shares this work among ranks.
"""

import errno
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from graftwork.errors import UserError
from graftwork.files import user_path

log = logging.getLogger(__name__)

# Configs, tokenizer and chat templates: everything that a model needs except its weights.
SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model")

_BAR_DELAY_SECONDS = 1  # files that are already cached are found well within this time
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CACHED_SNAPSHOT = re.compile(r".*/models--([\w.-]+)/snapshots/([0-9a-f]{40})")
_ORIGIN_KEY = re.compile(r"_?name_or_path|\w+_file")  # where transformers notes the files that it has read
_MORE_ROOM = "Free some space, or set HF_HUB_CACHE to a folder on a larger disk. Finished files are kept."

_revisions: ContextVar[dict[str, str]] = ContextVar("revisions")


@contextmanager
def pinned_revisions(earlier: Mapping[str, str] | None = None) -> Iterator[dict[str, str]]:
    """Within the block a hub id means one commit: that in `earlier`, or else the first that it resolves to.

    Yields the commits by hub id, and adds to them as ids are resolved.
    """
    token = _revisions.set(dict(earlier or {}))
    try:
        yield _revisions.get()
    finally:
        _revisions.reset(token)


def pin_revision(repo: str, snapshot: Path) -> None:
    """Inside `pinned_revisions`, makes `repo` mean the commit of this folder."""
    _revisions.get({})[repo] = snapshot.name


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID.fullmatch(source)) and not user_path(source).exists()


def resolve_folder(source: str, files: Sequence[str] = SMALL_FILES, setting: str = "model") -> Path:
    """Returns the local folder for a path or a hub id. For a hub id, it downloads the `files` patterns first."""
    if not is_hub_id(source):
        path = user_path(source)
        if path.is_dir():
            if setting == "model" and not (path / "config.json").exists():
                refuse_gguf(source, [file.name for file in path.glob("*.gguf")])
            return path
        if path.exists():
            refuse_gguf(source, [path.name], setting)
            raise UserError(f"{setting}={source} is a file. Give the folder that holds it.")
        raise UserError(f"{setting}={source}: there is no such folder.")
    revision = _revisions.get({}).get(source)
    try:
        snapshot = download(source, files, revision, setting)
    except UserError:
        if revision is None:
            raise
        # The history may have been rewritten. A resume compares fingerprints, and so still refuses other weights.
        snapshot = download(source, files, None, setting)
        log.warning("Revision %.7s of %s cannot be had, so %.7s is used.", revision, source, snapshot.name)
    if setting == "model" and not (snapshot / "config.json").exists():
        names: list[str] = []
        with suppress(UserError):  # offline, the caller reports the missing config
            names = list_files(source, snapshot)
        refuse_gguf(source, names)
    pin_revision(source, snapshot)
    return snapshot


def list_files(repo: str, snapshot: Path) -> list[str]:
    """Asks the hub for the names of a repository's files, at the commit of this folder."""
    from huggingface_hub import HfApi

    with explain_hub_errors(repo):
        return HfApi().list_repo_files(repo, revision=snapshot.name)


def refuse_gguf(source: str, names: Iterable[str], setting: str = "model") -> None:
    """`names` are the files of a source in which nothing else was found."""
    if any(name.lower().endswith(".gguf") for name in names):
        raise UserError(
            f"{setting}={source} is in GGUF, which graftwork does not read. Give the Hugging Face {setting} that it "
            "was made from, with quantize=nf4 to hold the base in 4 bits."
        )


def download(repo: str, files: Sequence[str], revision: str | None, setting: str = "model") -> Path:
    """Downloads the `files` patterns that are not cached, and returns their folder. No `revision` means the latest."""
    import huggingface_hub

    with explain_hub_errors(repo, setting):
        options: dict[str, Any] = {"revision": revision, "allow_patterns": list(files), "tqdm_class": _delayed_bar()}
        return Path(huggingface_hub.snapshot_download(repo, **options))


def require_free_space(repo: str, snapshot: Path, names: Sequence[str]) -> None:
    """Refuses to start downloading files into `snapshot` that its disk cannot hold."""
    import huggingface_hub

    with explain_hub_errors(repo):
        files = huggingface_hub.snapshot_download(
            repo, revision=snapshot.name, allow_patterns=list(names), tqdm_class=_delayed_bar(), dry_run=True
        )
    needed, free = sum(file.file_size or 0 for file in files if file.will_download), shutil.disk_usage(snapshot).free
    if needed > free:
        raise UserError(
            f"model={repo} needs {needed / 1e9:,.1f} GB more in {cache_folder()}, and that disk has "
            f"{free / 1e9:,.1f} GB free. {_MORE_ROOM}"
        )


def cache_folder() -> str:
    from huggingface_hub import constants

    return constants.HF_HUB_CACHE


@contextmanager
def explain_hub_errors(repo: str, setting: str = "model") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        # Xet's errors have the system's words, but no errno.
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            full = f"the disk of {cache_folder()} is full, or its quota is used up"
            raise UserError(f"{setting}={repo} could not be downloaded: {full}. {_MORE_ROOM}") from error
        from huggingface_hub.errors import DryRunError

        cause = (error.__cause__ or error) if isinstance(error, DryRunError) else error  # the user asked for no dry run
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise UserError(
            f"{setting}={repo} is not a folder, and the hub did not give it ({reason}). "
            "Check the name, the network and, for a gated model, `hf auth login`."
        ) from error


def canonical_model_name(model: str) -> str:
    """Returns a hub id unchanged and a folder as an absolute path, so the name works from any directory."""
    path = user_path(model)
    return str(path.resolve()) if path.is_dir() else model


class PublicName(NamedTuple):
    """What a model or an adapter is called in files that may be published. It is never a path."""

    name: str  # a hub id, or else the folder's own name
    is_on_hub: bool
    revision: str | None = None  # of a snapshot in the hub's cache that was given by its path


def public_name(source: str) -> PublicName:
    if is_hub_id(source):
        return PublicName(source, True)
    path = user_path(source).resolve()
    if cached := _CACHED_SNAPSHOT.fullmatch(path.as_posix()):
        return PublicName(cached[1].replace("--", "/"), True, cached[2])
    return PublicName(path.name, False)


def without_local_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or a tokenizer's config, less the paths from which older versions of transformers had loaded it."""

    def is_path(key: str, value: Any) -> bool:
        if not (isinstance(value, str) and _ORIGIN_KEY.fullmatch(key)):
            return False
        return "/" in value.replace("\\", "/") and (key.endswith("_file") or not is_hub_id(value))

    kept = {key: value for key, value in config.items() if not is_path(key, value)}
    return {key: without_local_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _delayed_bar() -> type:
    """The hub's progress bar, shown only once a download has taken a while."""
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": _BAR_DELAY_SECONDS})

        def display(self, *args: Any, **options: Any) -> Any:
            # The hub redraws its bars by hand, and tqdm's own delay does not hold that back.
            return time.time() - self.start_t >= _BAR_DELAY_SECONDS and super().display(*args, **options)

    return DelayedBar
