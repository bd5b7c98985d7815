"""Replaces and removes folders by one rule: a file is deleted only if graftwork wrote it, and nobody has changed it.

A folder NAME is replaced in four steps. `recover` undoes or completes them, wherever a kill has come.

1. The new files are written to `.NAME.partial`.
2. NAME is renamed to `.NAME.replaced`, and `.NAME.partial` to NAME.
3. The user's files and subfolders are moved from `.NAME.replaced` to NAME.
4. What remains is graftwork's. It is renamed to `.NAME.partial`, which may always be deleted, and is deleted.
"""

import filecmp
import json
import logging
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from graftwork.errors import UserError
from graftwork.files import explain_write_errors, fsync, read_json
from graftwork.files.manifest import (
    CARD_FILE,
    MANIFEST_FILE,
    ONE_PROCESS,
    Checksums,
    NewerFormatError,
    Ranks,
    checksums_of,
    files_in,
    read_manifest,
)

log = logging.getLogger(__name__)

_CHECKPOINT_FILE = re.compile(r"state\.json|checkpoint\.json|tensors(-\d{5})?\.safetensors")
_MODEL_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_LEFTOVER = re.compile(r"\.(.+)\.(?:partial|replaced)")


class OwnFiles(NamedTuple):
    """The files of a folder that have graftwork's names, by their paths within it."""

    unchanged: Collection[str] = ()
    doubtful: Collection[str] = ()  # the user has changed them, or may have


def own_files(folder: Path, world: Ranks = ONE_PROCESS) -> OwnFiles:
    """Every rank of `world` must call this. It reads each listed file, except a checkpoint's shards."""
    listed, present = world.run_on_rank0(lambda: (_listed_files(folder), files_in(folder)))
    if listed is None:
        return world.run_on_rank0(lambda: _recognize(folder))
    # Nobody edits a checkpoint's state. If it differs it is damaged, and there is no reason to keep it.
    state = set(filter(_CHECKPOINT_FILE.fullmatch, present)) & listed.keys() if "state.json" in listed else set()
    found = checksums_of(folder, (listed.keys() - state) & set(present), world)
    unchanged = {MANIFEST_FILE, *state, *(name for name in found if listed[name] in (found[name], None))}
    return OwnFiles(unchanged, listed.keys() - unchanged)


def own_names(folder: Path) -> set[str]:
    """The files that graftwork wrote to `folder`, whatever they hold now."""
    listed = _listed_files(folder)
    names = [name for group in _recognize(folder) for name in group] if listed is None else [MANIFEST_FILE, *listed]
    return set(names) & set(files_in(folder))


def has_users_card(folder: Path) -> bool:
    """Whether `folder` has a model card that graftwork did not write, or that has been changed since."""
    if not (folder / CARD_FILE).is_file():
        return False
    return (_listed_files(folder) or {}).get(CARD_FILE) != checksums_of(folder, [CARD_FILE])[CARD_FILE]


def check_replaceable(folder: Path) -> None:
    """Refuses a folder that graftwork's files must not be put into."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, where a folder has to be written. Move it away.")
    if Path.cwd() == folder.resolve() and any(folder.iterdir()):
        raise UserError(f"{folder} is the working directory, which cannot be replaced. Give a folder inside it.")
    has_config = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    has_weights = any(path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".gguf") for path in folder.iterdir())
    if not own_names(folder) and has_config and has_weights:
        raise UserError(
            f"{folder} holds a model or an adapter that graftwork did not write, and so does not replace. "
            "Choose another folder, or move that one away."
        )


def scratch_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def swap_in(folder: Path, old: OwnFiles) -> None:
    """Puts the complete scratch folder in the place of `folder`, whose `own_files` are `old`."""
    scratch = scratch_folder(folder)
    with explain_write_errors(folder):
        for entry in (*scratch.rglob("*"), scratch):
            fsync(entry)
        if is_replacing := folder.exists():
            shutil.copymode(folder, scratch)
            folder.rename(_replaced_folder(folder))
        scratch.rename(folder)
        fsync(folder.parent)
        if is_replacing:
            _clear_replaced(folder, old)


def recover(folder: Path) -> None:
    """Undoes or completes a replacement that was cut short."""
    replaced = _replaced_folder(folder)
    with explain_write_errors(folder):
        shutil.rmtree(scratch_folder(folder), ignore_errors=True)
        if not replaced.is_dir():
            return
        if not folder.exists():
            replaced.rename(folder)
        elif own_names(folder):
            _clear_replaced(folder, own_files(replaced))
        else:  # the user has made a folder of that name since
            keep_aside(replaced, folder)


def recover_all(parent: Path, names: str) -> None:
    """Recovers each folder in `parent` whose name matches the regular expression `names`."""
    leftovers = (_LEFTOVER.fullmatch(path.name) for path in parent.glob(".*"))
    for name in {found[1] for found in leftovers if found and re.fullmatch(names, found[1])}:
        recover(parent / name)


def remove_folder(folder: Path) -> None:
    """Deletes graftwork's unchanged files, and the folder if nothing else is in it. A link is left alone."""
    if not folder.is_symlink():
        trash = scratch_folder(folder)
        move_out(folder, own_files(folder).unchanged, trash)
        shutil.rmtree(trash, ignore_errors=True)


def move_out(folder: Path, names: Collection[str], trash: Path) -> None:
    """Moves the files `names` to `trash`, and removes the folders that this leaves empty."""
    with explain_write_errors(folder):
        trash.mkdir(parents=True, exist_ok=True)
        # The manifest goes last, so that whatever a kill leaves behind is still known to be graftwork's.
        for number, name in enumerate(sorted(names, key=lambda name: (name == MANIFEST_FILE, name))):
            (folder / name).rename(trash / str(number))
            for parent in Path(name).parents:
                with suppress(OSError):
                    (folder / parent).rmdir()


def keep_aside(path: Path, place: Path) -> None:
    """Renames the user's `path` to PLACE.kept, since graftwork needs the name `place`."""
    kept = free_name(place.with_name(f"{place.name}.kept"))
    path.rename(kept)
    log.warning("%s is written anew. The earlier one may hold your own work, and is kept as %s.", place, kept.name)


def free_name(path: Path) -> Path:
    """The first of PATH, PATH-2, PATH-3, ... that does not exist."""
    candidates = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _replaced_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _clear_replaced(folder: Path, old: OwnFiles) -> None:
    replaced = _replaced_folder(folder)
    own_folders = {parent for name in (*old.unchanged, *old.doubtful) for parent in Path(name).parents}

    def carry_over(subfolder: Path) -> None:
        for path in sorted((replaced / subfolder).iterdir()):
            name = path.relative_to(replaced)
            place = folder / name
            if path.is_dir() and not path.is_symlink() and (name in own_folders or place.is_dir()):
                carry_over(name)
            elif name.as_posix() not in old.unchanged and not _is_copy(path, place):
                place.parent.mkdir(parents=True, exist_ok=True)
                if (name.as_posix() in old.doubtful and name != Path(CARD_FILE)) or os.path.lexists(place):
                    keep_aside(path, place)  # under its own name, an old shard could pass for one of the new model
                else:
                    path.rename(place)

    carry_over(Path())
    fsync(folder)
    shutil.rmtree(replaced.rename(scratch_folder(folder)), ignore_errors=True)


def _is_copy(path: Path, other: Path) -> bool:
    return not path.is_symlink() and path.is_file() and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _listed_files(folder: Path) -> Checksums | None:
    """None if the folder has no manifest that can be read."""
    try:
        return read_manifest(folder)
    except NewerFormatError:
        raise
    except UserError:
        return None


def _recognize(folder: Path) -> OwnFiles:
    """Tells graftwork's files by their form, in a folder that version 0.1.0 wrote or whose manifest is lost."""
    names = set(files_in(folder))
    records = names & {MANIFEST_FILE, "checkpoint.json"}
    with suppress(UserError):
        if {"format_version", "ranks", "shapes"} <= read_json(folder / "state.json").keys():
            return OwnFiles({*records, *filter(_CHECKPOINT_FILE.fullmatch, names)})
    with suppress(UserError):  # PEFT sorts these keys
        if list(read_json(folder / "adapter_config.json"))[:3] == ["peft_type", "task_type", "base_model_name_or_path"]:
            return OwnFiles(records | (names & {"adapter_model.safetensors"}), {"adapter_config.json"})
    with suppress(UserError, OSError):  # transformers ends its config with a newline
        config, weights = folder / "config.json", set(filter(_MODEL_FILE.fullmatch, names))
        if weights and config.read_bytes() == json.dumps(read_json(config), indent=2).encode():
            run_files = (folder.with_name(name) for name in ("recipe.yaml", "metrics.jsonl"))
            if folder.name in ("model", ".model.replaced") and all(map(Path.exists, run_files)):
                return OwnFiles(records | weights, {"config.json"})
            if not names & {"README.md", "LICENSE", ".gitattributes"}:  # which a downloaded model has
                return OwnFiles(records, {"config.json", *weights})  # outside a run's folder, this is no proof
    return OwnFiles(names & {MANIFEST_FILE})
