"""Everything about an engine that is known without loading the base weights."""

import logging
import math
from collections.abc import Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graftwork.batch.example import Example
from graftwork.batch.packing import Packer, TokenCost
from graftwork.checkpoint.adapter_folder import resolve_adapter_folder
from graftwork.checkpoint.base_weights import BaseWeights
from graftwork.checkpoint.peft_import import open_base
from graftwork.checkpoint.state import SavedState
from graftwork.config.settings import Quantize, Settings
from graftwork.data.encoder import RowEncoder
from graftwork.data.markers import warn_of_split_markers
from graftwork.data.processor import TextProcessor
from graftwork.distributed import parallel_state
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.token_rows import with_named_tokens, with_untrained_tokens
from graftwork.errors import UserError
from graftwork.kernels.runtime import Runtime, choose_runtime
from graftwork.layers.base import WeightFormat, is_trainable
from graftwork.models.backends import AnySpec, build_model, check_wrapped_settings, describe_wrapping
from graftwork.models.invariance import batch_invariant_spec
from graftwork.models.partition import check_parallel_dims
from graftwork.models.quantization import expected_projection_format
from graftwork.models.reward_model import RewardModelSource, find_reward_models
from graftwork.models.source import ModelSource
from graftwork.models.wrapped.spec import WrappedSpec
from graftwork.offload.plan import OffloadPlan
from graftwork.sampling.kv_cache import PAGE_SIZE, CacheCapacity, pages_for

log = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 4096
DEFAULT_MICRO_BATCH_TOKENS = 2048  # on a CPU with room
_NO_CACHE_LIMIT_GIB = 2.0**20


@cache
def _warn_of_short_context(tokens: int) -> None:
    log.warning(
        f"A sample whose prompt has at most {tokens:,} tokens ends at that length, since LongRoPE gives all tokens of "
        "a longer sequence other frequencies. To sample past it, set short_factor to the values of long_factor in a "
        "copy of the model's config.json."
    )


class TeacherConfig(NamedTuple):
    model: "ModelConfig"  # frozen, with `distill.teacher_adapter` as its adapter
    shares_base: bool  # whether it runs on the student's weights


class ModelConfig:
    """The settings, resolved against the model's config.json. It describes the whole model, alike on every rank.

    Making one finds most mistakes in seconds, whatever the model's size. `spec` replaces the model's architecture (for
    `verify`), and `runtime` this machine's device and kernels (for `plan`). `source` is the model with the tokens of an
    adapter that is added later (for `serve`).
    """

    def __init__(
        self,
        settings: Settings,
        trainable: bool = True,
        spec: AnySpec | None = None,
        runtime: Runtime | None = None,
        source: ModelSource | None = None,
    ) -> None:
        self.settings, self.trainable = settings, trainable
        self.teacher: TeacherConfig | None = None  # until `open_teacher` is called
        self.tunes_base = trainable and settings.tuning == "full"
        self.source = source or open_base(settings)
        if settings.data.new_tokens:
            self._add_new_tokens()
        self.parallel_dims = ParallelDims.from_settings(settings.parallel)
        spec = spec or self.source.family.decoder_spec()
        if isinstance(spec, WrappedSpec):
            check_wrapped_settings(settings, self.source.family.model_type)
            log.info("%s", describe_wrapping(spec, self.source.family.model_type))
        check_parallel_dims(spec, self.parallel_dims, parallel_state.launched_world_size())
        self.schema = self.source.schema
        self.adapter = AdapterConfig.from_settings(settings, self.schema, trainable)  # the engine's default adapter
        if trainable and settings.tuning == "lora" and (settings.data.new_tokens or settings.lora.listed_tokens):
            self.adapter = with_named_tokens(self.adapter, self.processor)
        self.runtime = runtime or choose_runtime(self.adapter.settings)  # a warm start's dropout rules out HybridEP
        if settings.batch_invariant:
            spec = batch_invariant_spec(spec, self.adapter.settings, self.runtime)
        self.decoder = build_model(spec, self.runtime)  # unsharded, and on the meta device
        if trainable:
            self._check_trainable()
        # Where the settings leave these two open, `Sizer` replaces them by what suits the memory.
        self.micro_batch_tokens = settings.train.micro_batch_tokens or self.default_micro_batch_tokens
        self.cache_gib = settings.sampling.cache_limit or _NO_CACHE_LIMIT_GIB
        self.offload: OffloadPlan | None = None  # `Sizer` sets this too, if weights are offloaded
        self.max_adapter_parameters = math.inf  # and this, if a server cannot train an adapter of `serve.max_rank`
        # Under FSDP, whether a rollout keeps all of a stage's weights gathered. `Sizer` turns it on where they fit.
        self.samples_unsharded = bool(settings.parallel.samples_unsharded)
        dims = self.parallel_dims
        self._capacity_of = cache(partial(CacheCapacity.of, spec, self.runtime, tp=dims.tp, pp=dims.pp))
        self.file_pool: Path | None = None  # if set, saved adapters share one copy of a vocabulary, which is kept here
        self.reward_models: dict[str, RewardModelSource] = {}  # by entry of rl.reward, after `find_reward_models`

    def find_reward_models(self) -> None:
        """For a command that runs them. Every rank must call this before sizing, which leaves room for them."""
        self.reward_models = find_reward_models(self.settings, self.runtime)

    def choose_token_rows(self, resumed: SavedState | None = None) -> None:
        """Looks at the chat template's tokens, if the rows that have been read use it. Every rank must call this."""
        warn_of_split_markers(self.processor)
        if self.adapter.trainable and self.adapter.specs:
            adapter = self.adapter
            self.adapter = (
                adapter.with_saved_token_rows(resumed) if resumed else with_untrained_tokens(adapter, self.processor)
            )
            vars(self).pop("trainable_parameters", None)
        has_rows = any(copy.tokens for copy in self.adapter.copies.values())
        if self.settings.optim.token_lr_scale is not None and not has_rows:
            log.warning("optim.token_lr_scale has no effect, since no token rows are trained.")

    @cached_property
    def base(self) -> BaseWeights:
        """The checkpoint's files. They are opened on first use, since for a hub model that is the long download."""
        base = BaseWeights(self.source, self.schema, self.decoder)
        if base.skipped:
            parts = ", ".join(f"{part} ({count:,} tensors)" for part, count in base.skipped.items())
            log.info("Not loaded, but kept in a full export or merge: %s.", parts)
        return base

    @property
    def vocab_size(self) -> int:
        return self.source.family.effective_vocab_size

    @property
    def context_length(self) -> int:
        """A teacher must read all that the student does, so the shorter of their contexts counts."""
        own = self.source.family.context_length
        return min(own, self.teacher.model.context_length) if self.teacher else own

    @property
    def max_length(self) -> int:
        """`data.max_length`, or its default."""
        asked, context = self.settings.data.max_length, self.context_length
        if asked is not None and asked > context:
            raise UserError(f"data.max_length={asked} is past the model's context. Set it to {context} or less.")
        return asked or (context if self.settings.is_rl else min(context, DEFAULT_MAX_LENGTH))

    @property
    def default_micro_batch_tokens(self) -> int:
        """It is halved for a dense model on a CPU, where that saves much memory and costs little speed."""
        dense_on_cpu = self.runtime.device.type == "cpu" and self.decoder.spec.moe is None
        return DEFAULT_MICRO_BATCH_TOKENS // (2 if dense_on_cpu else 1)

    @property
    def quantize(self) -> Quantize:
        return "none" if self.tunes_base else self.settings.quantize

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.decoder.base_parameters().values())

    @cached_property
    def trainable_parameters(self) -> int:
        if not self.tunes_base:
            return self.adapter.num_parameters
        kinds = self.decoder.base_storage_kinds()
        return sum(
            weight.numel() for name, weight in self.decoder.base_parameters().items() if is_trainable(kinds[name])
        )

    @property
    def cache_capacity(self) -> CacheCapacity:
        return self._capacity_of(self.cache_gib)

    def expected_format(self, module: str) -> WeightFormat | None:
        """The format that config.json implies for a module's weight. Loading goes by the stored tensors instead."""
        quantization, config = self.source.family.quantization_config, self.source.config
        sections = config, config.get("text_config") or {}
        dtypes = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
        plain: WeightFormat | None = "bfloat16" if next(filter(None, dtypes), None) == "bfloat16" else None
        if quantization and module.startswith(self.schema.layer_prefix) and module in self.schema.projections:
            return expected_projection_format(quantization, self.schema.projections[module], config, plain)
        return plain

    @cached_property
    def clock(self) -> datetime:
        """The time that chat templates see, on which all ranks must agree."""
        return parallel_state.get_world_group().run_on_rank0(datetime.now)

    @cached_property
    def processor(self) -> TextProcessor:
        """The tokenizer, chat template and stop tokens of `adapter=`, or else of the model."""
        if not self.adapter.folder:
            return self._model_processor.with_new_tokens()
        processor = self.processor_for(self.adapter.folder)
        processor.log_differences()
        return processor

    def processor_for(self, adapter: Path) -> TextProcessor:
        return self._model_processor.for_adapter(adapter, self.vocab_size).with_new_tokens()

    def row_encoder(self, processor: TextProcessor | None = None) -> RowEncoder:
        processor = processor or self.processor
        processor.check_settings()
        vocab_size = min(self.vocab_size, self.teacher.model.vocab_size) if self.teacher else self.vocab_size
        return RowEncoder(processor, self.settings.data, vocab_size=vocab_size, max_length=self.max_length)

    def check_examples(self, examples: Sequence[Example]) -> None:
        vocab_size, context = self.vocab_size, self.context_length
        for index, example in enumerate(examples):
            if not isinstance(example, Example):
                raise UserError(f"Example {index} is a {type(example).__name__}. Make it with Example or encode.")
            ids = example.tokens if example.targets is None else np.append(example.tokens, example.targets)
            if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
                raise UserError(f"Example {index} has token {outside[0]}; the vocabulary has {vocab_size} ids.")
            if len(example.tokens) > context:
                raise UserError(f"Example {index} has {len(example.tokens)} tokens; the context is {context}.")

    def token_costs(self, examples: Sequence[Example]) -> list[TokenCost]:
        """The tokens that each example would add to a micro-batch, if they were packed in this order."""
        return Packer(self.micro_batch_tokens, self.runtime.device, pads_rows=self.decoder.spec.pads_rows).costs(
            examples
        )

    def cache_room(self, prompt_tokens: int) -> int:
        """The longest completion that fits in the KV cache beside a prompt. Its last token takes no slot."""
        return (self.cache_capacity.for_one_sample - pages_for(prompt_tokens)) * PAGE_SIZE + 1

    def completion_limit(self, prompt_tokens: int, max_new_tokens: int, origin: str) -> int:
        """`max_new_tokens`, or fewer if the context ends first. Refuses a prompt that does not fit."""
        if prompt_tokens >= self.context_length:
            raise UserError(
                f"{origin}: the prompt has {prompt_tokens:,} tokens, and the model's context of "
                f"{self.context_length:,} must also hold an answer. Shorten it, or set a lower data.max_length to "
                "leave such rows out."
            )
        limit, capacity = min(max_new_tokens, self.context_length - prompt_tokens), self.cache_capacity
        if (short := self.decoder.spec.short_context) and prompt_tokens <= short < prompt_tokens + limit:
            limit = max(1, short - prompt_tokens)
            _warn_of_short_context(short)
        if limit > self.cache_room(prompt_tokens):
            state_gib = capacity.state_pages * capacity.page_bytes / 2**30
            beside = f", beside two recurrent states of {state_gib:.2g} GiB" if state_gib else ""
            raise UserError(
                f"{origin}: the prompt's {prompt_tokens:,} tokens and {limit:,} new ones do not fit in the KV cache of "
                f"{capacity.for_one_sample * PAGE_SIZE:,}{beside}. Raise sampling.cache_gib from "
                f"{self.cache_gib:.3g}, or lower sampling.max_new_tokens."
            )
        return limit

    def longest_prompt(self) -> int:
        """A length up to which `completion_limit` refuses no prompt."""
        pages = self.cache_capacity.for_one_sample - pages_for(self.settings.sampling.max_new_tokens - 1)
        return min(self.context_length - 1, pages * PAGE_SIZE)

    @cached_property
    def _model_processor(self) -> TextProcessor:
        """Its settings are not checked, since they may be meant for an adapter's template."""
        return TextProcessor(self.source.folder, self.settings.data, self.clock, check=False)

    def _add_new_tokens(self) -> None:
        """They take the ids after the tokenizer's last. Only a vocabulary with too little padding has to grow."""
        processor, adapter = self._model_processor, self.settings.adapter
        if adapter:
            processor = processor.for_adapter(resolve_adapter_folder(adapter), self.vocab_size)
        ids = processor.with_new_tokens().tokenizer.added_tokens
        last = max(ids[text] for text in self.settings.data.new_tokens)
        self.source = self.source.with_vocab_size(last + 1, "data.new_tokens")

    def _check_trainable(self) -> None:
        if dropout := self.source.family.attention_dropout:
            raise UserError(
                f"{self.source.folder / 'config.json'}: attention_dropout={dropout} is not supported in training. "
                "Set it to 0 in a copy of the model's folder, or set backend=transformers to train without it."
            )
        if self.decoder.spec.moe is None and (given := self.settings.moe.model_dump(exclude_defaults=True)):
            raise UserError(f"moe.{next(iter(given))} is for routed experts, and this model has none. Remove it.")
