"""The files of a Hugging Face model checkpoint: its shards, their index, and the configs."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from graftwork import hub
from graftwork.checkpoint.added_rows import StoredWithAddedRows
from graftwork.checkpoint.bitsandbytes_nf4 import StoredNf4
from graftwork.checkpoint.quantized import StoredTransposed, StoredWeight, stored_parts
from graftwork.checkpoint.quantized_formats import pair_codes_with_scales
from graftwork.checkpoint.tensor_files import FLOAT_DTYPES, StoredTensor, read_header
from graftwork.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE, find_weight_files
from graftwork.distributed import parallel_state
from graftwork.distributed.collectives import SINGLE_RANK
from graftwork.distributed.downloads import download_on_each_node, node_leaders
from graftwork.errors import UserError
from graftwork.lora.projections import strip_prefixes
from graftwork.models.quantization import WAY_ON
from graftwork.models.schema import ModelSchema
from graftwork.models.tensor_names import CheckpointTensors

_HEADER_THREADS = 8

Header = dict[str, StoredTensor]


class HfCheckpoint:
    """Its first use downloads a hub model's shards, and reads only their headers.

    With `on_all_ranks`, every rank must make the same calls, and one rank of each node downloads. A job on several
    nodes then starts with the headers alone, and `download` brings each node the shards that it reads. That needs
    safetensors whose headers give every shape. Of any other checkpoint, each node downloads all shards.
    """

    def __init__(self, model: str, schema: ModelSchema, on_all_ranks: bool = False) -> None:
        self._model, self._schema = model, schema
        self.folder = schema.path.parent
        self._is_on_hub = hub.is_hub_id(model)
        self._world = parallel_state.get_untimed_group() if on_all_ranks and self._is_on_hub else SINGLE_RANK
        self._files = self._world.run_on_rank0(lambda: find_weight_files(model, self.folder))
        self._shards = self._files.shards
        has_headers = self._files.is_safetensors and (
            not schema.quantization or schema.quantization.has_shapes_in_headers
        )
        self._is_partial = has_headers and self._world.size > 1 and any(node_leaders(self._world))

    @cached_property
    def tensors(self) -> Mapping[str, StoredWeight]:
        return self._raw

    @cached_property
    def schema(self) -> ModelSchema:
        """That of the model, for the names that this checkpoint uses."""
        return self._schema.for_checkpoint({name: stored.shape for name, stored in self.tensors.items()})

    @property
    def is_downloaded(self) -> bool:
        return all((self.folder / name).exists() for name in self._shards)

    def dequantized(self) -> Self:
        """A view of this checkpoint in which each pair of codes and scales reads as one floating-point weight."""
        if not self._schema.quantization_config and (self.folder / "hf_quant_config.json").exists():
            raise UserError(f"{self._model} is quantized by ModelOpt, which graftwork does not read. {WAY_ON}.")
        view = self._with_tensors(pair_codes_with_scales(self._raw, self._schema.quantization))
        transposed = dict(view._transposed_by_bitsandbytes())
        return view._with_tensors({**view.tensors, **transposed}) if transposed else view

    def with_added_rows(self) -> Self:
        """A view in which the embedding and the head have rows for the tokens that were added to the model."""
        schema, tensors = self._schema, dict(self.tensors)
        if not schema.added_rows:
            return self
        for table in schema.table_names:
            for found in filter(None, (self.find(table, False), self.find(f"{table}.bias", True))):
                stored = self.tensors[name := found.tensors[0]]
                if not isinstance(stored, StoredTensor) or stored.dtype_name not in FLOAT_DTYPES:
                    raise UserError(f"{name} is quantized, so no token can be added. Use unquantized weights.")
                tensors[name] = StoredWithAddedRows(stored, schema.added_rows)
        return self._with_tensors(tensors)

    def safetensors_name(self, shard: Path) -> str:
        return self._files.safetensors_name(shard.relative_to(self.folder).as_posix())

    def download(self, names: Iterable[str]) -> None:
        """Makes these tensors readable on this rank. `names` is not iterated if the node has every shard anyway."""
        if not self._is_partial:
            return
        paths = {part.path for name in names for part in stored_parts(self.tensors[name])}
        shards = [name for name in self._shards if self.folder / name in paths]
        download_on_each_node(self._model, self.folder, shards, self._world)
        self._world.run_on_all(lambda: self._check_headers(shards))

    def find(self, name: str, is_stacked: bool) -> CheckpointTensors | None:
        """Finds the tensors of a weight, under the names and the prefix that this checkpoint uses."""
        for stored in self.schema.checkpoint_tensors(name, is_stacked):
            first = strip_prefixes(stored.tensors[0].format(expert=0))
            if first in self._full_names:
                prefix = self._full_names[first].removesuffix(first)
                return stored._replace(tensors=tuple(prefix + strip_prefixes(tensor) for tensor in stored.tensors))
        return None

    def stored_embedding(self, name: str) -> StoredTensor:
        """Finds the input embedding or the LM head. If the two are tied, the checkpoint may store either."""
        tied = (self._schema.embedding_name, self._schema.head_name) if self._schema.is_tied else ()
        checkpoint = self._restricted_to((name, *tied)) if self._is_on_hub else self
        for candidate in (name, *tied):
            if stored := checkpoint.find(candidate, is_stacked=False):
                return checkpoint._raw[stored.tensors[0]]
        raise UserError(f"The weights of {self._model} lack {name}.")

    def write_config(self, folder: Path, changes: Mapping[str, Any], is_dequantized: bool) -> None:
        """Writes config.json with `changes`, which also apply to a multimodal model's `text_config`."""

        def changed(section: Mapping[str, Any]) -> dict[str, Any]:
            section = {**section, **changes}
            if is_dequantized:
                section.pop("quantization_config", None)
            if "torch_dtype" in section and "dtype" in changes:  # the key that older versions of transformers read
                section["torch_dtype"] = changes["dtype"]
            return section

        config = changed(hub.without_local_paths(self._schema.config))
        if self._schema.is_multimodal:
            config["text_config"] = changed(config["text_config"])
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    def copy_auxiliary_files(self, folder: Path) -> None:
        """Copies the configs of image and audio processors, and code that the config names."""
        code = ["*.py"] if "auto_map" in self._schema.config else []
        if code and self._is_on_hub:
            hub.download(self._model, code, self.folder.name)
        for pattern in ("*processor_config.json", *code):
            for path in filter(Path.is_file, self.folder.glob(pattern)):
                shutil.copyfile(path, folder / path.name)

    @cached_property
    def _raw(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for header in self._gather_headers() if self._is_partial else self._read_headers():
            for name, stored in header.items():
                if name in tensors:
                    raise UserError(f"{name} is in both {tensors[name].path} and {stored.path.name}.")
                tensors[name] = stored
        head = f"{self._schema.head_name}.weight"
        if self._schema.is_tied and sum(stored == tensors.get(head) for stored in tensors.values()) > 1:
            del tensors[head]  # a .bin file lists a tied weight under both names, and safetensors under one
        return tensors

    @cached_property
    def _full_names(self) -> dict[str, str]:
        return {strip_prefixes(name): name for name in self.tensors}

    def _with_tensors(self, tensors: Mapping[str, StoredWeight]) -> Self:
        view = copy(self)
        view.tensors, view._full_names = tensors, {strip_prefixes(name): name for name in tensors}
        vars(view).pop("schema", None)
        return view

    def _transposed_by_bitsandbytes(self) -> Iterator[tuple[str, StoredTransposed]]:
        """It quantizes a matrix as [out, in], even where the model has it as [in, out], as GPT-2 does."""
        if not any(isinstance(stored, StoredNf4) for stored in self.tensors.values()):
            return
        for name, projection in self._schema.projections.items():
            if len(projection.shape) == 2 and (found := self.find(name, is_stacked=False)) and found.is_transposed:
                for tensor in found.tensors:
                    if isinstance(stored := self.tensors.get(tensor), StoredNf4):
                        yield tensor, StoredTransposed(stored)

    def _restricted_to(self, modules: Sequence[str]) -> "HfCheckpoint":
        """A view of only the shards that the index lists for these modules' weights, so that no other is downloaded."""
        ways = (stored for module in modules for stored in self._schema.checkpoint_tensors(module, False))
        wanted = {strip_prefixes(stored.tensors[0]) for stored in ways}
        shards = {shard for name, shard in self._files.weight_map.items() if strip_prefixes(name) in wanted}
        view = HfCheckpoint(self._model, self._schema)
        view._shards = sorted(shards) or view._shards
        return view

    def _read_headers(self) -> list[Header]:
        if self._is_on_hub:
            download_on_each_node(self._model, self.folder, self._shards, self._world)
        for name in self._shards:
            if not (self.folder / name).exists():
                raise self._missing(name)
        return [self._files.read_header(self.folder / name) for name in self._shards]

    def _gather_headers(self) -> list[Header]:
        """A shard's header comes from the first rank that has the file. If none has, rank 0 asks the hub for it."""
        cached = self._world.all_gather_object({name for name in self._shards if (self.folder / name).exists()})
        reader = {name: next((rank for rank, has in enumerate(cached) if name in has), 0) for name in self._shards}

        def read(name: str) -> Header:
            return read_header(self.folder / name) if name in cached[self._world.rank] else self._remote_header(name)

        def read_own() -> dict[str, Header]:
            own = [name for name in self._shards if reader[name] == self._world.rank]
            with ThreadPoolExecutor(_HEADER_THREADS) as pool:
                return dict(zip(own, pool.map(read, own), strict=True))

        by_rank, headers = self._world.run_on_all(read_own), []
        for name in self._shards:
            path = self.folder / name  # another node's cache may be in another folder
            headers.append({key: stored._replace(path=path) for key, stored in by_rank[reader[name]][name].items()})
        return headers

    def _remote_header(self, name: str) -> Header:
        """What `read_header` will return for a shard once it is downloaded."""
        from huggingface_hub import HfApi, errors, hf_hub_download

        repo, revision = self._model, self.folder.name
        with hub.explain_hub_errors(repo), suppress(errors.RemoteEntryNotFoundError):
            listed = HfApi().parse_safetensors_file_metadata(repo, name, revision=revision).tensors
            file_size = hf_hub_download(repo, name, revision=revision, dry_run=True).file_size or 0
            data_start = file_size - max((info.data_offsets[1] for info in listed.values()), default=0)
            return {
                key: StoredTensor(self.folder / name, info.dtype, tuple(info.shape), data_start + info.data_offsets[0])
                for key, info in sorted(listed.items(), key=lambda entry: entry[1].data_offsets)
            }
        raise self._missing(name)

    def _check_headers(self, shards: Sequence[str]) -> None:
        """Reading a header validates its file. It must also be the header that the weights were planned with."""
        for path in (self.folder / name for name in shards):
            if any(self._raw.get(name) != stored for name, stored in read_header(path).items()):
                raise UserError(f"{path} differs from that file on the hub or on another node. Download it again.")

    def _missing(self, name: str) -> UserError:
        hint = "Copy or download it again" if self._files.weight_map else "There is no pytorch_model.bin either"
        return UserError(f"{self.folder / name} is missing. {hint}.")


def write_index(folder: Path, weight_map: Mapping[str, str], total_size: int) -> None:
    """Writes the index from tensor names to shard files, unless the checkpoint is a single file."""
    if set(weight_map.values()) != {SINGLE_FILE}:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
