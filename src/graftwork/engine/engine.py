"""One model in memory, and the verbs that training loops are written in."""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.batch.example import Example
from graftwork.batch.noise import key_of
from graftwork.batch.packing import Packer, Unit, members
from graftwork.checkpoint.files import atomic_folder
from graftwork.checkpoint.peft_export import write_adapter
from graftwork.checkpoint.state import SavedState, write_state
from graftwork.config.parse import updated
from graftwork.config.settings import Settings
from graftwork.data.encoder import RowEncoder
from graftwork.data.readers import Row
from graftwork.engine import passes
from graftwork.engine.blueprint import SLOT, Blueprint, row_encoder
from graftwork.engine.passes import BatchResult
from graftwork.engine.policies import Policies, PolicyName
from graftwork.errors import NotFiniteError, UserError
from graftwork.paths import user_path
from graftwork.rollout.requests import Generation, Request
from graftwork.rollout.sample import Sample
from graftwork.rollout.scheduler import Scheduler
from graftwork.rollout.text import TextRules
from graftwork.train.losses import Loss, cross_entropy
from graftwork.train.optimizer import Optimizer

Folder = str | PathLike[str]
# Token ids, a text, or a row of any shape that holds a prompt.
PromptLike = Sequence[int] | str | Mapping[str, Any]


class Engine:
    """Loads `settings.model` with a fresh adapter, with `settings.adapter`, or for full tuning."""

    def __init__(self, settings: Settings | Blueprint) -> None:
        self._blueprint = blueprint = settings if isinstance(settings, Blueprint) else Blueprint(settings)
        self._decoder, self._settings, self._policies = blueprint.decoder, blueprint.settings, Policies(blueprint)
        self._fingerprint = blueprint.base.load(torch.float32 if blueprint.tunes_base else blueprint.runtime.dtype)
        self._parameters = blueprint.trainable_parameters()
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        self._steps = self._unseeded_calls = 0
        self._schedulers: dict[PolicyName, Scheduler] = {}

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def steps(self) -> int:
        """Optimizer steps taken, those before a `load` too."""
        return self._steps

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """The live fp32 parameters: `NAME.lora_A` and `NAME.lora_B` for each target, or every weight."""
        return dict(self._parameters)

    def encode(self, row: Mapping[str, Any]) -> list[Example]:
        """A row of any shape that data files take, as one example for each branch of its conversation."""
        return self._encoder.encode(Row(dict(row), "The row")).branches

    def forward_backward(
        self, examples: Iterable[Unit], loss: Loss = cross_entropy, normalizer: float | None = None
    ) -> BatchResult:
        """Adds the gradient of `sum(loss of each example) / normalizer` to that of earlier calls.

        A tuple of examples reaches `loss` as one. `normalizer` defaults to the number of tokens with a weight.
        After an error no gradient is left.
        """
        examples = list(examples)
        self._check([example for unit in examples for example in members(unit)])
        trained_tokens = sum(example.trained_tokens for unit in examples for example in members(unit))
        if not trained_tokens:
            raise UserError("These examples have nothing to train: no token has a weight.")
        if normalizer is not None and not 0 < normalizer < math.inf:
            raise UserError(f"normalizer={normalizer} should be a positive number.")
        self.free_cache()
        settings, aux_coef = self._settings, self._settings.moe.aux_loss_coef
        dropout_key = key_of(settings.seed, "dropout", self._steps) if settings.lora.dropout else None
        # The load-balancing loss counts every token of every example, so under it none is shared.
        batches = list(self._packer(SLOT, dropout_key=dropout_key, share_prefixes=not aux_coef).pack(examples))
        try:
            return passes.accumulate(
                self._decoder, batches, loss, normalizer or trained_tokens, settings.train.recompute, aux_coef
            )
        except BaseException:
            self._optimizer.clear_gradients()
            raise

    def optim_step(self, lr: float | None = None) -> float:
        """Clips, applies and clears the gradient, at `lr` or at `optim.lr`. Returns its norm before clipping."""
        if all(parameter.grad is None for parameter in self._parameters.values()):
            raise UserError("There is no gradient to apply. Call forward_backward first.")
        if lr is not None and not 0 <= lr < math.inf:
            raise UserError(f"lr={lr} should be a number that is not negative.")
        self.free_cache()
        norm = self._optimizer.step(self._settings.learning_rate if lr is None else lr)
        self._steps += 1
        return norm

    @torch.no_grad()
    def score(
        self, examples: Iterable[Example], *, policy: PolicyName = "live", weighted_only: bool = False
    ) -> list[Tensor]:
        """The log-probability of each token after an example's first, or of those with a weight alone."""
        self._check(examples := list(examples))
        decoder, slot = self._policies[policy]
        scores = [torch.empty(0) for _ in examples]
        # Recorded routes are the live policy's. Another policy makes its own choices.
        for batch in self._packer(slot, score_all=not weighted_only, replay_routes=policy == "live").pack(examples):
            logprobs = passes.forward(decoder, batch)[0].cpu()
            if not logprobs.isfinite().all():
                raise NotFiniteError("The model's log-probabilities are not finite.")
            for index, values in zip(batch.units, logprobs.split(batch.counts), strict=True):
                scores[index] = values
        return scores

    def sample(
        self,
        prompts: Sequence[PromptLike],
        *,
        seed: int | Sequence[int] | None = None,
        policy: PolicyName = "live",
        keep_cache: bool = False,
        **sampling: Any,
    ) -> list[list[Sample]]:
        """`n` samples for each prompt. Keywords override `sampling.*`.

        A sample's randomness follows from its prompt's seed and its place in the group. With `keep_cache`, a later
        call continues these sequences without computing them again, until the weights change.
        """
        if isinstance(prompts, str | Mapping) or any(isinstance(each, Integral) for each in prompts):
            raise UserError("sample takes a list of prompts. Put this one in a list.")
        with self._generating(prompts, seed, policy, keep_cache, sampling) as (scheduler, groups):
            while scheduler.busy:
                scheduler.step()
        return [[each.sample for each in group if each.sample] for group in groups]

    def stream(
        self, prompt: PromptLike, *, seed: int | None = None, policy: PolicyName = "live", **sampling: Any
    ) -> Iterator[str]:
        """One sample's text, piece by piece."""
        with self._generating([prompt], seed, policy, False, sampling | {"n": 1}) as (scheduler, ((generation,),)):
            shown, version = 0, self._version
            self._schedulers.pop(policy)  # its own, so that no other call runs it to its end
            while scheduler.busy:
                if self._version != version:
                    raise UserError("The weights changed while a stream was being read. Finish it before an update.")
                scheduler.step()
                if generation.tokens:
                    rules, sample = generation.request.rules, generation.sample
                    text = sample.text if sample else rules.settled_text(generation.tokens)
                    if piece := text[shown:]:
                        shown = len(text)
                        yield piece

    def free_cache(self) -> None:
        """Frees what `keep_cache` kept. Every update does this by itself."""
        if self._schedulers and self._offloads:
            self._optimizer.place_moments(on_host=False)
        self._schedulers = {}

    def save(self, folder: Folder, notes: Mapping[str, Any] | None = None, *, overwrite: bool = False) -> None:
        """Writes what `load` needs to go on bit for bit, with any JSON `notes`. Pending gradients are not saved."""
        self._check_finite()
        counters = {"steps": self._steps, "unseeded_calls": self._unseeded_calls}
        with atomic_folder(user_path(folder), overwrite) as scratch:
            write_state(scratch, self._optimizer.state(), self._identity | counters, dict(notes or {}))

    def load(self, folder: Folder) -> dict[str, Any]:
        """Restores what `save` wrote under the same model and adapter settings. Returns its notes."""
        state = SavedState.open(user_path(folder))
        if state.engine["model"] != self._fingerprint:
            raise UserError(f"{folder} was trained on another model: the config or weights of model= have changed.")
        for name, alpha in self._identity["alphas"].items():
            if not math.isclose(saved := state.engine["alphas"].get(name, alpha), alpha):
                raise UserError(f"{folder} was saved under other settings: {name} has alpha {saved:g}, not {alpha:g}.")
        self.free_cache()
        state.copy_into(self._optimizer.state())
        self._optimizer.clear_gradients()
        self._steps, self._unseeded_calls = state.engine["steps"], state.engine["unseeded_calls"]
        return state.notes

    def export(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Writes a PEFT adapter, or under full tuning a Hugging Face checkpoint."""
        self._check_finite()
        blueprint, settings = self._blueprint, self._settings
        with atomic_folder(user_path(folder), overwrite) as scratch:
            if not blueprint.tunes_base:
                adapter, layout = self._decoder.adapter(SLOT), blueprint.expert_layout
                write_adapter(scratch, self._decoder, adapter, layout, blueprint.base_name, settings.lora.dropout)
                return
            blueprint.base.export(scratch)
            if settings.data.template not in ("auto", "none"):
                shutil.copyfile(user_path(settings.data.template), scratch / "chat_template.jinja")

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self._parameters, self._settings.optim)

    @cached_property
    def _encoder(self) -> RowEncoder:
        return row_encoder(self._blueprint.source, self._settings)

    @property
    def _identity(self) -> dict[str, Any]:
        alphas = {site.name: factors.alpha for site, factors in self._decoder.adapter(SLOT).items()}
        return {"model": self._fingerprint, "alphas": alphas}

    @property
    def _version(self) -> tuple[int, int]:
        """Changes with the live weights, also when a caller edits them in place."""
        return self._steps, sum(parameter._version for parameter in self._parameters.values())

    @property
    def _offloads(self) -> bool:
        return self._blueprint.trainable and self._settings.rl.offload_optimizer

    def _packer(self, slot: str | None, **options: Any) -> Packer:
        return Packer(self._blueprint.micro_batch_tokens, self._blueprint.runtime.device, slot, **options)

    @contextmanager
    def _generating(
        self,
        prompts: Sequence[PromptLike],
        seed: int | Sequence[int] | None,
        policy: PolicyName,
        keep_cache: bool,
        overrides: Mapping[str, Any],
    ) -> Iterator[tuple[Scheduler, list[list[Generation]]]]:
        settings, blueprint, encoder = self._settings, self._blueprint, self._encoder
        sampling = updated(settings, {f"sampling.{key}": value for key, value in overrides.items()}).sampling
        for key in overrides.keys() & {"max_batch", "cache_gib"}:
            raise UserError(f"sampling.{key} is fixed for an engine. Give it to load_settings.")
        rules, version = TextRules(encoder.optional_tokenizer, encoder.stop_ids, sampling.stop), self._version
        requests = []
        for index, prompt in enumerate(prompts):
            ids = encoder.encode_prompt(_prompt_row(prompt, f"Prompt {index}"), named=isinstance(prompt, Mapping)).ids
            limit = blueprint.completion_limit(len(ids), sampling.max_new_tokens, f"Prompt {index}")
            requests.append(Request(ids, sampling, rules, limit, version, keep_cache, blueprint.trainable))
        seeds = self._seeds(seed, len(requests))

        if policy not in self._schedulers:
            (decoder, slot), chunk = self._policies[policy], blueprint.micro_batch_tokens
            self._schedulers[policy] = Scheduler(decoder, slot, settings.sampling, chunk, settings.rl.routing_replay)
            if self._offloads:
                self._optimizer.place_moments(on_host=True)
        scheduler = self._schedulers[policy]
        try:
            keys = ([key_of(each, place) for place in range(sampling.n or 1)] for each in seeds)
            yield scheduler, [scheduler.submit(*pair) for pair in zip(requests, keys, strict=True)]
        finally:
            if scheduler.busy or not keep_cache:
                self.free_cache()

    def _seeds(self, seed: int | Sequence[int] | None, prompts: int) -> Sequence[int]:
        if seed is None:
            seed = key_of(self._settings.seed, "sample", self._unseeded_calls)
            self._unseeded_calls += 1
        if not np.ndim(seed):
            return [key_of(str(seed), index) for index in range(prompts)]
        if len(seeds := np.asarray(seed).tolist()) != prompts:
            raise UserError(f"There are {len(seeds)} seeds for {prompts} prompts. Give one seed, or one for each.")
        return seeds

    def _check(self, examples: Sequence[Example]) -> None:
        family = self._blueprint.source.family
        for index, example in enumerate(examples):
            if not isinstance(example, Example):
                raise UserError(f"Example {index} is a {type(example).__name__}. Make it with Example or encode.")
            if len(outside := example.tokens[(example.tokens < 0) | (example.tokens >= family.vocab_size)]):
                raise UserError(f"Example {index} has token {outside[0]}; the vocabulary has {family.vocab_size} ids.")
            if len(example.tokens) > family.context:
                raise UserError(f"Example {index} has {len(example.tokens)} tokens; the context is {family.context}.")

    def _check_finite(self) -> None:
        for name, parameter in self._parameters.items():
            if not parameter.isfinite().all():
                raise NotFiniteError(f"{name} is not finite, so nothing was written.")


def _prompt_row(prompt: PromptLike, origin: str) -> Row:
    if isinstance(prompt, Mapping):
        return Row(dict(prompt), origin)
    entries = prompt if isinstance(prompt, str) else prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    is_ids = not isinstance(entries, str) and not any(isinstance(entry, Mapping) for entry in entries)
    return Row({"input_ids" if is_ids else "prompt": entries}, origin)
