"""`Engine`: one model in memory, with named adapters that it trains, scores and samples from.

On several ranks, every rank calls the same methods with the same arguments, and gets the same results.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from numbers import Integral
from os import PathLike
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from graftwork.batch.example import Example, LossUnit, as_batch
from graftwork.checkpoint.state import SavedState
from graftwork.config.parse import with_overrides
from graftwork.config.settings import Settings
from graftwork.data.processor import TextProcessor
from graftwork.data.readers import Row
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.adapters import BASE_ADAPTER, DEFAULT_ADAPTER, START_ADAPTER, AdapterRegistry, NamedAdapter
from graftwork.engine.background_save import BackgroundSaver, PendingSave
from graftwork.engine.batch_runner import BatchRunner
from graftwork.engine.launch import init_mesh, join_started_ranks, prepare_dispatcher
from graftwork.engine.losses import CROSS_ENTROPY, CustomLoss, Loss
from graftwork.engine.mixed_batch import ExampleResult, MixedExample, run_mixed
from graftwork.engine.model_config import ModelConfig
from graftwork.engine.passes import BatchResult
from graftwork.engine.requests import PromptLike, Seeds, check_sampling, listed, make_requests
from graftwork.engine.sampler import Sampler
from graftwork.engine.sampler_pool import SamplerPool
from graftwork.engine.sizing import Sizer
from graftwork.engine.teacher import open_teacher
from graftwork.engine.teacher_pass import without_replay
from graftwork.engine.token_rows import warn_of_untrained_tokens
from graftwork.errors import NotFiniteError, UserError
from graftwork.files import user_path
from graftwork.offload.reader import ReadTotals
from graftwork.rng import derive_key
from graftwork.sampling.detokenizer import Detokenizer
from graftwork.sampling.request import Request, Sample

Result = TypeVar("Result")
Folder = str | PathLike[str]
PolicyName = Literal["live", "start", "base"]

_FSDP_STREAM_TOKENS = 16  # that a stream decodes for each all-gather of the weights


class Engine:
    """Loads `settings.model`. The adapter "default" is fresh, or is `settings.adapter`, or is all of the weights."""

    @torch.inference_mode(False)  # under a caller's, no parameter could ever be trained
    def __init__(self, settings: Settings | ModelConfig | Sizer) -> None:
        if isinstance(settings, Settings):
            join_started_ranks(settings)
        given = ModelConfig(settings) if isinstance(settings, Settings) else settings
        self._config = given.model.config if isinstance(given, Sizer) else given
        mesh = init_mesh(self.settings)
        if isinstance(settings, Settings):
            open_teacher(self._config)
            self._config.choose_token_rows()
        check_sampling(self._config)
        sizer = given if isinstance(given, Sizer) else Sizer.for_this_machine(given)
        sizer.log_choice()
        self._world = mesh.world
        if len(set(self._world.all_gather_object(self._config.runtime.dtype_name))) > 1:
            raise UserError("dtype=auto gives float32 on some ranks and bfloat16 on others. Set dtype to one of them.")
        prepare_dispatcher(sizer, mesh)
        self._adapters = AdapterRegistry(self._config, mesh)
        self._model = self._adapters.model
        teacher = self._config.teacher
        self._teacher = self._adapters.load_teacher(teacher, init_mesh(teacher.model.settings)) if teacher else None
        self._samplers = SamplerPool(self._config, self._adapters)
        self._runner = BatchRunner(sizer, self._samplers, mesh)
        self.replicas = self._runner.replicas  # with which the trainers read only their own part of a batch
        self._saver = BackgroundSaver(self._adapters, sizer, mesh.world)
        self._encoder_for = lru_cache(maxsize=8)(self._config.row_encoder)  # by an adapter's processor
        self._unseeded_calls = 0

    @property
    def settings(self) -> Settings:
        return self._config.settings

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def steps(self) -> int:
        """The optimizer steps that the default adapter has taken, including those before a `load`."""
        return self._adapters[DEFAULT_ADAPTER].steps

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._world.rank

    @property
    def fingerprint(self) -> str:
        """A digest of the model's config and weights as they were loaded."""
        return self._model.fingerprint

    @property
    def teacher_fingerprint(self) -> str | None:
        """The same for the teacher with its adapter, or None if there is no teacher."""
        teacher = self._teacher
        return f"{teacher.model.fingerprint} {teacher.config.warm_start_fingerprint()}" if teacher else None

    @property
    def weight_reads(self) -> ReadTotals | None:
        """The `bytes` of offloaded weights that this rank has read and its `seconds_waited`, or None if it has none."""
        return self._model.streamer.reader.totals() if self._model.streamer else None

    # Adapters

    def add_adapter(self, name: str, path: Folder | AdapterConfig | None = None, **lora: Any) -> None:
        """Adds a trainable adapter on the same base: a saved one, or a fresh one. Keywords override `lora.*`."""
        self._adapters.check_new_name(name)
        if not isinstance(path, str | PathLike | AdapterConfig | None):
            raise UserError(f"The path {path!r} should be a folder. Give LoRA settings by keyword, as in rank=8.")
        self._adapters.wait_for_writer()
        config = path if isinstance(path, AdapterConfig) else self._adapters.configure(path, lora)
        self._adapters.add(name, config)

    def snapshot(self, name: str, adapter: str = DEFAULT_ADAPTER) -> None:
        """Adds a frozen copy of `adapter`, which can be scored, sampled from and exported."""
        self._adapters.check_new_name(name)
        self._adapters.snapshot(name, self._adapters[adapter])

    def remove_adapter(self, name: str) -> None:
        lora_id = self._adapters.remove(name)
        self.free_cache()
        if "sampler" in vars(self):
            self.sampler.drop_adapter(lora_id)

    def processor(self, adapter: str = DEFAULT_ADAPTER) -> TextProcessor:
        """The adapter's tokenizer, chat template and stop tokens."""
        return self._adapters[adapter].processor

    def trainable_parameters(self, adapter: str = DEFAULT_ADAPTER) -> dict[str, Tensor]:
        """This rank's shards of the live fp32 parameters: `NAME.lora_A` and `NAME.lora_B`, or every weight.

        An adapter may also have `NAME.lora_magnitude` under DoRA, `NAME.token_rows`, and copies under the base's names.
        """
        trained = self._adapters.trainable(adapter)
        trained.is_exposed = True
        return {name: shard.tensor for name, shard in trained.parameters.local.items()}

    def gradients(self, adapter: str = DEFAULT_ADAPTER) -> dict[str, Tensor]:
        """A copy of the pending gradient, unsharded and on the host. Only rank 0 gets it; the others get {}."""
        trained = self._adapters.trainable(adapter)
        trained.require_gradient()
        gathered = {name: trained.parameters.gather(name, gradient=True) for name in trained.parameters.shapes}
        return {name: gradient.clone() for name, gradient in gathered.items() if gradient is not None}

    # Training and scoring

    def encode(self, row: Mapping[str, Any], *, adapter: str = DEFAULT_ADAPTER) -> list[Example]:
        """Tokenizes a row of any format that data files take, into one example for each branch of its conversation."""
        config, processor = self._adapters[adapter].config, self.processor(adapter)
        encoder, was_for_chats = self._encoder_for(processor), processor.is_for_chats
        encoded = encoder.encode(Row(dict(row), "The row"))
        if processor.is_for_chats and not was_for_chats and config.trainable and config.specs and self.rank == 0:
            warn_of_untrained_tokens(config, processor)
        return [example for kept in encoder.rows_of(encoded) for example in kept]

    def forward_backward(
        self,
        examples: Iterable[LossUnit],
        loss: Loss | CustomLoss = CROSS_ENTROPY,
        normalizer: float | None = None,
        *,
        adapter: str = DEFAULT_ADAPTER,
    ) -> BatchResult:
        """Adds the gradient of `sum(loss of each example) / normalizer` to the adapter's pending gradient.

        A tuple of examples reaches `loss` as one. `normalizer` defaults to the number of tokens with a weight.
        After an error in the pass, the adapter has no gradient left. If the device runs out of memory, the batch is
        repeated in smaller micro-batches, so `loss` may be called again for an example.
        """
        return self._accumulate(as_batch(examples), loss, normalizer, adapter)

    def distill(
        self, examples: Iterable[Example], normalizer: float | None = None, *, adapter: str = DEFAULT_ADAPTER
    ) -> BatchResult:
        """As `forward_backward`, but each token's loss is KL(teacher, adapter) over the whole vocabulary."""
        teacher = self._teacher_for(batch := as_batch(examples))
        return self._accumulate(type(batch)(map(without_replay, batch)), CROSS_ENTROPY, normalizer, adapter, teacher)

    def teacher_kl(self, examples: Iterable[Example], *, adapter: str = DEFAULT_ADAPTER) -> list[Tensor]:
        """KL(teacher, adapter) over the whole vocabulary, at each target of each example that has a weight."""
        teacher, plain = self._teacher_for(batch := as_batch(examples)), type(batch)(map(without_replay, batch))
        return [-scores for scores in self._score(plain, self._adapters[adapter], True, teacher=teacher)]

    def _accumulate(
        self,
        units: Sequence[LossUnit],
        loss: Loss | CustomLoss,
        normalizer: float | None,
        adapter: str,
        teacher: NamedAdapter | None = None,
    ) -> BatchResult:
        trained = self._adapters.trainable(adapter)
        unit_loss, normalizer = self._runner.prepare_loss(units, loss, normalizer)
        self._forget_sequences()
        settings = trained.config.settings
        dropout_key = derive_key(settings.seed, "dropout", trained.steps) if settings.lora.dropout else None
        packing = {"dropout_key": dropout_key, "share_prefixes": self._runner.shares_prefixes}
        return self._runner.accumulate(units, [trained], unit_loss, normalizer, teacher, **packing)

    def run_mixed_batch(self, batch: Sequence[MixedExample], backward: bool) -> list[ExampleResult]:
        """Runs examples of several adapters in shared passes. With `backward`, adds the gradient of each loss.

        A result that is not finite is returned and not raised. It costs its own adapter the pending gradient, and
        harms no other.
        """
        return run_mixed(self._runner, self._adapters, batch, backward)

    def optim_step(self, lr: float | None = None, *, adapter: str = DEFAULT_ADAPTER, **optim: Any) -> float:
        """Clips, applies and clears the gradient, and returns its norm before clipping.

        `lr` defaults to `optim.lr`. Keywords override `optim.clip`, `weight_decay`, `betas` and `eps` for this step.
        """
        trained = self._adapters.trainable(adapter)
        trained.require_gradient()
        if lr is not None and not 0 <= lr < math.inf:
            raise UserError(f"lr={lr} should be a number that is not negative.")
        if unknown := optim.keys() - {"clip", "weight_decay", "betas", "eps"}:
            raise UserError(f"optim_step takes clip, weight_decay, betas and eps, but not {min(unknown)}.")
        settings = with_overrides(self.settings, {"optim": optim}) if optim else self.settings
        self._forget_sequences()
        norm = trained.optimizer.step(settings.learning_rate if lr is None else lr, settings.optim)
        trained.steps += 1
        return norm

    def zero_grad(self, adapter: str = DEFAULT_ADAPTER) -> None:
        """Discards the pending gradient."""
        self._adapters.trainable(adapter).zero_grad()

    def undo_on_error(self, adapter: str = DEFAULT_ADAPTER) -> AbstractContextManager[None]:
        """Puts back the adapter's weights and optimizer state if the block raises. It keeps a copy on the host."""
        return self._adapters.trainable(adapter).undo_on_error()

    def score(
        self,
        examples: Iterable[Example],
        *,
        policy: PolicyName | Literal["teacher"] = "live",
        weighted_only: bool = False,
        adapter: str = DEFAULT_ADAPTER,
        replay_routes: bool | None = None,
    ) -> list[Tensor]:
        """The log-probability of each target of each example, or only of the targets with a weight.

        Recorded routes are taken to be those of the policy in training, so by default a frozen adapter ignores them.
        """
        examples = as_batch(examples)
        is_teacher = policy == "teacher" and adapter == DEFAULT_ADAPTER
        scored = self._teacher_for(examples) if is_teacher else self._resolve(policy, adapter)
        replays = scored.config.trainable if replay_routes is None else replay_routes
        return self._score(examples, scored, weighted_only, replay_routes=replays)

    def _score(
        self, examples: list[Example], scored: NamedAdapter, weighted_only: bool, **options: Any
    ) -> list[Tensor]:
        self.replicas.totals(examples, self._config.check_examples)
        scores = self._runner.score(examples, [scored], score_all=not weighted_only, **options)
        if self.replicas.max(not all(logprobs.isfinite().all() for logprobs in scores.values()))[0]:
            raise NotFiniteError("The model's log-probabilities are not finite.")
        for index, example in enumerate(examples):
            if example.targets is not None:
                shaped = scores[index].view(example.targets.shape)
                scores[index] = shaped[torch.from_numpy(example.weights != 0)] if weighted_only else shaped
        return [scores.get(index, torch.empty(0)) for index in range(len(examples))]

    # Sampling

    @cached_property
    def sampler(self) -> Sampler:
        """A step-wise sampler with a KV cache of its own, for requests that join and leave a running batch."""
        return Sampler(self._config, self._model, self._adapters)

    def with_sampler(
        self, use: Callable[[Sampler], Result], adapter: str = DEFAULT_ADAPTER, keep_cache: bool = False
    ) -> Result:
        """Calls `use` with the step-wise sampler of `sample`, whose memory goes back to training afterwards."""
        source = self._adapters[adapter]
        if keep_cache or self._samplers.has_sequences:
            source.detect_edits()
        self._offload_moments(to_host=True)
        try:
            return self._samplers.run(source.model, use)
        finally:
            if not keep_cache:
                self._forget_sequences()

    def sample(
        self,
        prompts: Iterable[PromptLike],
        *,
        seed: Seeds | None = None,
        policy: PolicyName = "live",
        keep_cache: bool = False,
        adapter: str = DEFAULT_ADAPTER,
        **sampling: Any,
    ) -> list[list[Sample]]:
        """`n` samples for each prompt. Keywords override `sampling.*`.

        A sample's randomness follows from its prompt's seed and its index in the group. With `keep_cache`, a later
        call continues these sequences without computing them again, until the weights change.
        """
        batch = listed(prompts)
        if isinstance(prompts, str | Mapping) or any(isinstance(prompt, Integral) for prompt in batch):
            raise UserError("sample takes a list of prompts. Put this one in a list.")
        source = self._resolve(policy, adapter)
        requests = self._requests(batch, seed, source, sampling, final_only=True, keep_cache=keep_cache)

        def run(sampler: Sampler) -> dict[tuple[int, int], Sample]:
            for number, request in enumerate(requests):
                sampler.add_request(number, request)
            return {(out.request_id, out.sample_index): out.sample for out in sampler.drain() if out.sample}

        samples = self.with_sampler(run, source.name, keep_cache)
        return [[samples[number, index] for index in range(request.n)] for number, request in enumerate(requests)]

    def stream(
        self,
        prompt: PromptLike,
        *,
        seed: int | None = None,
        policy: PolicyName = "live",
        adapter: str = DEFAULT_ADAPTER,
        **sampling: Any,
    ) -> Iterator[str]:
        """One sample's text, piece by piece."""
        source = self._resolve(policy, adapter)
        (request,) = self._requests([prompt], seed, source, sampling | {"n": 1})
        self._samplers.drop_idle()
        sampler = Sampler(self._config, source.model, self._adapters)
        sampler.add_request(0, request)
        detokenizer = Detokenizer(source.processor.optional_tokenizer, request.stop_ids, request.sampling.stop)
        tokens, shown = [], 0
        gathers_weights = self.settings.parallel.fsdp and self._config.samples_unsharded
        while sampler.busy:
            for output in sampler.step(_FSDP_STREAM_TOKENS if gathers_weights else 1):
                tokens.append(output.token.token)
                text = output.sample.text if output.sample else detokenizer.stable_text(tokens)
                if len(text) > shown:
                    yield text[shown:]
                    shown = len(text)

    def free_cache(self) -> None:
        """Frees the KV cache that `keep_cache` kept, and the one that stays for the sake of its recorded graphs."""
        self._forget_sequences()
        self._samplers.drop_idle()

    # Saving

    def save(
        self,
        folder: Folder,
        notes: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
        files: Mapping[str, str] | None = None,
        adapter: str = DEFAULT_ADAPTER,
    ) -> None:
        """Writes the weights and optimizer state, and any JSON `notes`. Pending gradients are not saved.

        The folder appears whole or not at all, with the adapter's chat template, tokenizer and stop tokens. `files` are
        further text files to put in it, by name.
        """
        trained = self._adapters.trainable(adapter)
        with self._adapters.writing(trained, user_path(folder), overwrite, files) as scratch:
            trained.save(scratch, {"unseeded_calls": self._unseeded_calls}, notes or {})

    def start_save(
        self,
        folder: Folder,
        notes: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
        adapter: str = DEFAULT_ADAPTER,
    ) -> PendingSave:
        """As `save`, but a thread writes a copy of the state. Call the result's `wait` to learn that it succeeded."""
        trained, counters = self._adapters.trainable(adapter), {"unseeded_calls": self._unseeded_calls}
        return self._saver.start(trained, user_path(folder), counters, notes or {}, overwrite)

    def load(
        self, folder: Folder | SavedState, *, optimizer: bool = True, adapter: str = DEFAULT_ADAPTER
    ) -> dict[str, Any]:
        """Restores what `save` wrote under the same model and LoRA settings, on any layout, and returns its notes.

        With `optimizer=False` only the weights are restored, and the optimizer starts afresh.
        """
        trained = self._adapters.trainable(adapter)
        self._adapters.wait_for_writer()
        state = folder if isinstance(folder, SavedState) else SavedState.open(user_path(folder), self._world)
        self.free_cache()
        lora_id = trained.lora_id
        self._adapters.load(trained, state, optimizer)
        if lora_id and lora_id != trained.lora_id and "sampler" in vars(self):
            self.sampler.drop_adapter(lora_id)
        if adapter == DEFAULT_ADAPTER:
            self._unseeded_calls = state.engine.get("unseeded_calls", 0)
        return state.notes

    def export(
        self,
        folder: Folder,
        *,
        overwrite: bool = False,
        files: Mapping[str, str] | None = None,
        adapter: str = DEFAULT_ADAPTER,
    ) -> None:
        """Writes a PEFT adapter, or under full tuning a Hugging Face checkpoint. The rest is as in `save`."""
        exported = self._adapters[adapter]
        with self._adapters.writing(exported, user_path(folder), overwrite, files) as scratch:
            self._adapters.export(exported, scratch)

    def _teacher_for(self, examples: Sequence[Example]) -> NamedAdapter:
        if not (self._teacher and self._config.teacher):
            raise UserError("This engine has no teacher. Give distill.teacher or distill.teacher_adapter.")
        self.replicas.totals(examples, self._config.teacher.model.check_examples)
        return self._teacher

    def _resolve(self, policy: str, adapter: str) -> NamedAdapter:
        """`policy="start"` and `policy="base"` are other ways to name those two adapters."""
        if policy not in ("live", START_ADAPTER, BASE_ADAPTER):
            raise UserError(f"policy={policy!r} should be one of live, start, base.")
        if policy != "live" and adapter != DEFAULT_ADAPTER:
            raise UserError(f"policy={policy!r} and adapter={adapter!r} both say which weights to use. Give only one.")
        return self._adapters[adapter if policy == "live" else policy]

    def _forget_sequences(self) -> None:
        """Empties the KV cache. Its memory may stay for the next rollout's graphs, until training needs it."""
        self._samplers.forget_sequences()
        self._offload_moments(to_host=False)

    def _requests(
        self,
        prompts: Sequence[PromptLike],
        seed: Seeds | None,
        adapter: NamedAdapter,
        overrides: Mapping[str, Any],
        **options: bool,
    ) -> list[Request]:
        is_unseeded, encoder = seed is None, self._encoder_for(adapter.processor)
        seed = derive_key(self.settings.seed, "sample", self._unseeded_calls) if seed is None else seed
        requests = make_requests(self._config, adapter.name, encoder, prompts, seed, overrides, **options)
        self._unseeded_calls += is_unseeded
        return requests

    def _offload_moments(self, to_host: bool) -> None:
        if self.settings.rl.offload_optimizer:
            for adapter in self._adapters:
                if adapter.config.trainable:
                    adapter.optimizer.offload_moments(to_host)
