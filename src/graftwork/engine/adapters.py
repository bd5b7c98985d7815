"""The engine's named adapters. Each has its own weights, and if it is trained, its own gradient and optimizer."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from graftwork.checkpoint.gguf_export import GGUF_FILE
from graftwork.checkpoint.lora_slices import join_slices
from graftwork.checkpoint.peft_export import write_adapter
from graftwork.checkpoint.saved_lora import copies_metadata
from graftwork.checkpoint.state import RankState, SavedState
from graftwork.checkpoint.tensor_files import atomic_folder
from graftwork.config.parse import with_overrides
from graftwork.config.sections.lora import LoraSettings
from graftwork.data.modelfile import write_modelfile
from graftwork.data.processor import TextProcessor
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import ShardedStateDict, ShardedTensor
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.local_model import LocalModel
from graftwork.engine.model_config import ModelConfig, TeacherConfig
from graftwork.engine.optimizer import Optimizer
from graftwork.engine.teacher import teacher_error
from graftwork.engine.token_rows import with_named_tokens, with_untrained_tokens
from graftwork.errors import UserError, suggest
from graftwork.files import explain_write_errors
from graftwork.lora.weights import LoraWeights
from graftwork.models.invariance import check_no_dropout

DEFAULT_ADAPTER = "default"  # the one that the settings describe; under full tuning, all of the model's weights
START_ADAPTER = "start"  # the default adapter as it was when the engine was made
BASE_ADAPTER = "base"  # the model with no adapter
_TEACHER = "teacher"  # its key in the layers. It is not among the names, since it may belong to another model
_BUILT_IN = (DEFAULT_ADAPTER, START_ADAPTER, BASE_ADAPTER)


@dataclass(eq=False)
class NamedAdapter:
    name: str
    config: AdapterConfig
    model: LocalModel
    lora_id: str | None  # its key in the layers. Unlike a name it is never reused, so no cache can confuse two adapters
    parameters: ShardedStateDict
    processor: TextProcessor  # its tokenizer, chat template and stop tokens
    steps: int = 0
    is_removed: bool = False
    is_exposed: bool = False  # the caller holds its parameters, and may edit them at any time
    _checksum: int | None = None
    _edits: int = 0
    _version_of_norms: Hashable = None  # DoRA's

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.parameters, self.config.settings.optim)

    @property
    def version(self) -> Hashable:
        """Changes whenever the weights do. Edits that bypass PyTorch's counters need a call of `detect_edits`."""
        if not self.config.trainable:
            return self.lora_id
        counters = sum(shard.tensor._version for shard in self.parameters.local.values())
        return self.lora_id, self.steps, self._edits, counters

    def refresh_copies(self) -> None:
        """Call before a pass. The caller's edits cannot be seen without a wait, so exposed weights are always cast."""
        if self.lora_id:
            self.model.refresh_lora(self.lora_id, None if self.is_exposed else self.version)
        if self.lora_id and self.config.is_dora:
            is_stale = self.is_exposed or self._version_of_norms != self.version
            if self.parameters.world.all_reduce_max(is_stale):
                self.model.refresh_norms(self.lora_id)
            self._version_of_norms = self.version

    def detect_edits(self) -> None:
        """Changes `version` on every rank if the caller has edited any rank's shards, even through `.data` or NumPy."""
        checksum = None
        if self.is_exposed:  # which may hold on some ranks only, so the all-reduce must not depend on it
            checksum = sum(shard.tensor._version for shard in self.parameters.local.values())
            for shard in self.parameters.local.values():
                checksum = zlib.crc32(shard.tensor.detach().cpu().contiguous().numpy().data, checksum)
        self._edits += self.parameters.world.all_reduce_max(checksum != self._checksum)
        self._checksum = checksum

    def require_gradient(self) -> None:
        has_gradient = any(shard.tensor.grad is not None for shard in self.parameters.local.values())
        if not self.parameters.world.all_reduce_max(has_gradient):
            raise UserError("There is no gradient. Call forward_backward first.")

    def zero_grad(self) -> None:
        for shard in self.parameters.local.values():
            shard.tensor.grad = None

    @contextmanager
    def undo_on_error(self) -> Iterator[None]:
        steps, shards = self.steps, self.optimizer.state().local
        copies = {name: shard.tensor.detach().to("cpu", copy=True) for name, shard in shards.items()}
        try:
            yield
        except BaseException:
            for name, shard in self.optimizer.state().local.items():
                shard.tensor.detach().copy_(copies[name])
            self.steps, self._edits = steps, self._edits + 1  # a new version, so that no cache is used again
            self.zero_grad()
            raise

    def save(self, folder: Path, counters: Mapping[str, int], notes: Mapping[str, Any]) -> None:
        self.state(counters, notes).write(folder, self.parameters.world)

    def state(self, counters: Mapping[str, int], notes: Mapping[str, Any]) -> RankState:
        specs = self.config.specs
        metadata = {
            "model": self.model.fingerprint,
            "alphas": {target.name: spec.alpha for target, spec in specs.items()},
            "sites": [[*target, *spec] for target, spec in specs.items()],
            "steps": self.steps,
            "settings": self.config.recorded_settings,
            **copies_metadata(self.config.copies, self.config.schema),
        }
        return RankState.of(self.optimizer.state(), metadata | dict(counters), dict(notes))

    def check_loadable(self, state: SavedState) -> None:
        """`alphas` and `steps` are optional, since a server's checkpoint in format 1 may lack them."""
        if state.engine["model"] != self.model.fingerprint:
            raise UserError(
                f"{state.folder} was trained on another model: the config or weights of model= have changed."
            )
        if (size := state.engine.get("vocab_size", 0)) > self.config.schema.vocab_size:
            raise UserError(f"{state.folder} has a vocabulary that grew to {size:,}. Give its data.new_tokens too.")
        for target, spec in self.config.specs.items():
            saved = state.engine.get("alphas", {}).get(target.name, spec.alpha)
            if not math.isclose(saved, spec.alpha):
                raise UserError(
                    f"{state.folder} was saved under other settings: {target.name} has alpha {saved:g}, "
                    f"not {spec.alpha:g}."
                )

    def load(self, state: SavedState, with_optimizer: bool) -> None:
        if with_optimizer:
            tensors = self.optimizer.state()
        else:
            weights = {f"weights/{name}": shard for name, shard in self.parameters.local.items()}
            tensors = ShardedStateDict(self.parameters.world, weights)
            state = replace(state, shapes={key: shape for key, shape in state.shapes.items() if "weights/" in key})
        self._edits += 1  # a new version, even on a pipeline stage that holds none of the weights
        self.parameters.world.run_on_all(lambda: state.copy_into(tensors))
        self.zero_grad()
        self._version_of_norms = None
        self.steps = state.engine.get("steps", 0) if with_optimizer else 0
        if not with_optimizer:
            vars(self).pop("optimizer", None)  # the cached property then makes a fresh one

    def export_peft(self, folder: Path) -> None:
        """Rank 0 gathers the weights and writes them."""
        if not self.config.specs:
            raise UserError("That adapter is the base model itself, and has no weights of its own to export.")
        weights = {}
        for target, spec in self.config.specs.items():
            a, b = map(self.parameters.gather, spec.parameter_names(target))
            magnitude = self.parameters.gather(target.magnitude_name) if spec.is_dora else None
            if a is not None and b is not None:
                weights[target] = LoraWeights(a, b, spec.alpha, magnitude)
        copies = {
            name: replace(copy, values=self.parameters.gather(copy.parameter_name(name)))
            for name, copy in self.config.copies.items()
        }

        def write() -> None:
            with explain_write_errors(folder):
                schema = self.config.schema
                write_adapter(folder, schema, join_slices(schema, weights), copies, self.config.export_options)
                if self.config.export_options.with_gguf:
                    write_modelfile(folder, self.processor, GGUF_FILE)

        self.parameters.world.run_on_rank0(write)


class AdapterRegistry:
    """Loads the model, and holds the adapters on it. "start" and "base" are made when they are first asked for."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        # Waits for the last save in the background, so that no folder is read or replaced while it is written.
        self.wait_for_writer: Callable[[], None] = lambda: None
        processor = config.processor
        if config.adapter.trainable:
            processor.check_saving()
        self.model = LocalModel.loaded(config, mesh, config.tunes_base)
        config.adapter.check_base(self.model.fingerprint)
        self._lora_ids = (f"lora{number}" for number in count())
        lora = self.model.add_lora(DEFAULT_ADAPTER, config.adapter)
        trained = {name: shard for name, shard in self.model.weights.items() if shard.tensor.requires_grad}
        self._adapters: dict[str, NamedAdapter] = {}
        self._register(DEFAULT_ADAPTER, config.adapter, DEFAULT_ADAPTER, trained | lora, processor)

    def __iter__(self) -> Iterator[NamedAdapter]:
        return iter(self._adapters.values())

    def __getitem__(self, name: str) -> NamedAdapter:
        if name == START_ADAPTER:
            return self._start
        if name == BASE_ADAPTER:
            return self._base
        if name not in self._adapters:
            known = [*self._adapters, START_ADAPTER, BASE_ADAPTER]
            raise UserError(f"There is no adapter named {name!r}.{suggest(str(name), known)}")
        return self._adapters[name]

    def trainable(self, name: str) -> NamedAdapter:
        if name in (START_ADAPTER, BASE_ADAPTER) or not self[name].config.trainable:
            raise UserError(f"The adapter {name!r} is frozen, and has no gradient or optimizer.")
        return self[name]

    def check_new_name(self, name: str) -> None:
        if self._config.tunes_base:
            raise UserError("Further adapters and snapshots need a frozen base, and tuning=full trains it.")
        if not isinstance(name, str) or not name:
            raise UserError(f"An adapter's name should be a text, not {name!r}.")
        if name in _BUILT_IN or name in self._adapters:
            raise UserError(f"An adapter is already named {name!r}. Choose another name.")

    def configure(self, path: str | PathLike[str] | None, lora: dict[str, Any]) -> AdapterConfig:
        """The config of a further adapter: the one saved at `path`, or a fresh one. `lora` overrides `lora.*`."""
        # A PEFT folder brings its own shape, and the engine's `lora.*` describe only fresh adapters.
        inherited = {"dropout", "export", "uniform_rank"} if path else LoraSettings.model_fields.keys()
        given = self._config.settings.lora.model_dump(exclude_unset=True, include=set(inherited) - {"fused_columns"})
        settings = self._config.settings.model_copy(update={"lora": LoraSettings()})
        settings = with_overrides(settings, {"adapter": path and fspath(path), "lora": given | lora})
        config = AdapterConfig.from_settings(settings, self._config.schema)
        if not config.folder:  # it shares the default adapter's tokenizer and template, and so needs the same rows
            config = with_untrained_tokens(with_named_tokens(config, self._config.processor), self._config.processor)
        elif settings.data.new_tokens or settings.lora.listed_tokens:
            config = with_named_tokens(config, self._config.processor_for(config.folder))
        return config

    def add(self, name: str, config: AdapterConfig) -> None:
        if config.settings.lora.dropout and self._config.runtime.dispatcher == "hybridep":
            raise UserError("hybridep cannot run LoRA dropout. Pass dropout=0, or set moe.dispatcher=all_to_all.")
        if self._config.runtime.batch_invariant:
            check_no_dropout(config.settings, "Pass dropout=0")
        config.check_base(self.model.fingerprint)
        processor = self._config.processor_for(config.folder) if config.folder else self._config.processor
        if config.folder:
            processor.log_differences()
            if config.trainable:
                processor.check_saving()
        lora_id = next(self._lora_ids)
        try:
            parameters = self.model.add_lora(lora_id, config)
        except BaseException:
            self.model.remove_lora(lora_id)
            raise
        self._register(name, config.without_weights(), lora_id, parameters, processor)

    def snapshot(self, name: str, source: NamedAdapter) -> None:
        source.parameters.require_finite()  # or it could never be exported
        lora_id = next(self._lora_ids)
        parameters = self.model.copy_lora(source.lora_id, lora_id) if source.lora_id else {}
        frozen = replace(source.config.without_weights(), trainable=False)
        self._register(name, frozen, lora_id, parameters, source.processor)

    def remove(self, name: str) -> str:
        """Returns the adapter's id."""
        if name in _BUILT_IN:
            raise UserError(f"The adapter {name!r} is the engine's own, and cannot be removed.")
        adapter = self[name]
        assert adapter.lora_id
        self.model.remove_lora(adapter.lora_id)
        adapter.is_removed = True
        del self._adapters[name]
        return adapter.lora_id

    @contextmanager
    def writing(
        self, adapter: NamedAdapter, folder: Path, overwrite: bool, files: Mapping[str, str] | None
    ) -> Iterator[Path]:
        """Yields a scratch folder for the weights. The text files join them, and then it becomes `folder`."""
        if paths := [name for name in files or {} if Path(name).name != name]:
            raise UserError(f"files has the path {paths[0]!r}. Give plain file names, such as README.md.")
        with self.new_folder(adapter, folder, overwrite, self._mesh.world) as scratch:
            yield scratch
            self._mesh.world.run_on_rank0(lambda: self.write_text_files(adapter, scratch, folder, files))

    def new_folder(
        self, adapter: NamedAdapter, folder: Path, overwrite: bool, group: RankGroup
    ) -> AbstractContextManager[Path]:
        """The `atomic_folder` for an adapter that may be written. All ranks are in `group`, and publish through it."""
        self.wait_for_writer()
        if self._config.source.folder.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{folder} holds the base model, which is never written over. Choose another folder.")
        adapter.parameters.require_finite()
        if self.model.streamer:
            self.model.streamer.make_room()
        return atomic_folder(folder, overwrite, group)

    def write_text_files(
        self, adapter: NamedAdapter, scratch: Path, folder: Path, files: Mapping[str, str] | None = None
    ) -> None:
        with explain_write_errors(folder):
            weight_files = set(scratch.iterdir())
            adapter.processor.save(scratch, self._config.file_pool)
            for name, text in (files or {}).items():
                if scratch / name not in weight_files:  # the caller's generation config, say, replaces ours
                    (scratch / name).unlink(missing_ok=True)
                with (scratch / name).open("x", encoding="utf-8") as file:
                    file.write(text)

    def export(self, adapter: NamedAdapter, folder: Path) -> None:
        if self._config.tunes_base and adapter.name == DEFAULT_ADAPTER:
            self._config.base.export(folder, self.model.base)
        else:
            adapter.export_peft(folder)

    def load(self, adapter: NamedAdapter, state: SavedState, with_optimizer: bool) -> None:
        """The adapter also takes the checkpoint's template, tokenizer and stop tokens, if it has them."""
        adapter.check_loadable(state)
        processor = adapter.processor
        if processor.files.adapter != state.folder:
            processor = processor.for_adapter(state.folder, self._config.vocab_size)
            processor.log_differences()
        if (config := adapter.config.with_saved_token_rows(state)) is adapter.config:
            adapter.load(state, with_optimizer)
        else:
            self._load_reshaped(adapter, config, state, with_optimizer)
        if processor.files.has_record:
            adapter.processor = processor

    def _load_reshaped(
        self, adapter: NamedAdapter, config: AdapterConfig, state: SavedState, with_optimizer: bool
    ) -> None:
        """Loads into new layers, which take the place of the old ones only if that succeeds."""
        assert adapter.lora_id
        lora_id = next(self._lora_ids)
        try:
            parameters = ShardedStateDict(self._mesh.world, self.model.add_lora(lora_id, config))
            loaded = NamedAdapter(adapter.name, config, self.model, lora_id, parameters, adapter.processor)
            loaded.load(state, with_optimizer)
        except BaseException:
            self.model.remove_lora(lora_id)
            raise
        self.model.remove_lora(adapter.lora_id)
        vars(adapter).clear()
        vars(adapter).update(vars(loaded))

    def load_teacher(self, teacher: TeacherConfig, mesh: Mesh) -> NamedAdapter:
        """`mesh` is the teacher's, which differs from the student's only in how experts are spread."""
        config = teacher.model
        model = self.model if teacher.shares_base else LocalModel.loaded(config, mesh, tunes_base=False)
        try:
            config.adapter.check_base(model.fingerprint)
        except UserError as error:
            raise teacher_error(config.source.name, error) from None
        parameters = ShardedStateDict(mesh.world, model.add_lora(_TEACHER, config.adapter))
        return NamedAdapter(_TEACHER, config.adapter, model, _TEACHER, parameters, config.processor)

    @cached_property
    def _base(self) -> NamedAdapter:
        """Under LoRA it shares the engine's one model. Full tuning changes that model, so it loads a second."""
        config, world = self._config, self._mesh.world
        model = LocalModel.loaded(config, self._mesh, tunes_base=False) if config.tunes_base else self.model
        empty = AdapterConfig(config.settings, config.schema, trainable=False)
        return NamedAdapter(BASE_ADAPTER, empty, model, None, ShardedStateDict(world, {}), config.processor)

    @cached_property
    def _start(self) -> NamedAdapter:
        if self._config.adapter.starts_as_base:
            return self._base
        frozen = replace(self._config.adapter, trainable=False)
        parameters = ShardedStateDict(self._mesh.world, self.model.add_lora(START_ADAPTER, frozen))
        return NamedAdapter(START_ADAPTER, frozen, self.model, START_ADAPTER, parameters, self._config.processor)

    def _register(
        self, name: str, config: AdapterConfig, lora_id: str, shards: dict[str, ShardedTensor], processor: TextProcessor
    ) -> None:
        sharded = ShardedStateDict(self._mesh.world, shards)
        self._adapters[name] = NamedAdapter(name, config, self.model, lora_id, sharded, processor)
