"""One model in memory, and the verbs that training loops are written in."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graftwork.batch.example import Example
from graftwork.batch.noise import key_of
from graftwork.batch.packing import MicroBatch, Packer
from graftwork.checkpoint.files import atomic_folder
from graftwork.checkpoint.peft_export import write_adapter
from graftwork.checkpoint.state import SavedState, write_state
from graftwork.config.settings import Settings
from graftwork.data.encoder import RowEncoder
from graftwork.data.readers import Row
from graftwork.engine.blueprint import SLOT, Blueprint, row_encoder
from graftwork.errors import RunError, UserError
from graftwork.nn.moe import Routing
from graftwork.train.losses import Loss, cross_entropy, load_balance
from graftwork.train.optimizer import Optimizer

Folder = str | PathLike[str]


@dataclass(frozen=True)
class BatchResult:
    loss: float  # the summed loss over the normalizer
    trained_tokens: int
    aux_loss: float | None  # the router's load-balancing loss, before its coefficient
    expert_load: dict[int, Tensor]  # layer -> tokens that each expert computed


class Engine:
    """Loads `settings.model` with a fresh adapter, with `settings.adapter`, or for full tuning."""

    def __init__(self, settings: Settings | Blueprint) -> None:
        self._blueprint = blueprint = settings if isinstance(settings, Blueprint) else Blueprint(settings)
        self._decoder, self._settings = blueprint.decoder, blueprint.settings
        self._tunes_base = blueprint.trainable and self._settings.tuning == "full"
        self._fingerprint = blueprint.base.load(torch.float32 if self._tunes_base else blueprint.runtime.dtype)
        for parameter in self.trainable_parameters().values():
            parameter.requires_grad_()
        self._steps = 0

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def steps(self) -> int:
        """Optimizer steps taken, those before a `load` too."""
        return self._steps

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """The live fp32 parameters: `NAME.lora_A` and `NAME.lora_B` for each target, or every weight."""
        if self._tunes_base:
            return self._decoder.base_parameters()
        parameters = {}
        for site, factors in self._decoder.adapter(SLOT).items():
            assert isinstance(factors.a, nn.Parameter) and isinstance(factors.b, nn.Parameter)
            parameters[f"{site.name}.lora_A"], parameters[f"{site.name}.lora_B"] = factors.a, factors.b
        return parameters

    def encode(self, row: Mapping[str, Any]) -> list[Example]:
        """A row of any shape that data files take, as one example for each branch of its conversation."""
        return self._encoder.encode(Row(dict(row), "The row")).branches

    def forward_backward(
        self, examples: Sequence[Example], loss: Loss = cross_entropy, normalizer: float | None = None
    ) -> BatchResult:
        """Adds the gradient of `sum(loss of each example) / normalizer` to that of earlier calls.

        `normalizer` defaults to the number of tokens with a weight. After an error no gradient is left.
        """
        self._check(examples)
        trained_tokens = sum(example.trained_tokens for example in examples)
        if not trained_tokens:
            raise UserError("These examples have nothing to train: no token has a weight.")
        if normalizer is not None and not 0 < normalizer < math.inf:
            raise UserError(f"normalizer={normalizer} should be a positive number.")
        try:
            return self._accumulate(examples, loss, normalizer or trained_tokens, trained_tokens)
        except BaseException:
            self._optimizer.clear_gradients()
            raise

    def optim_step(self, lr: float | None = None) -> float:
        """Clips, applies and clears the gradient, at `lr` or at `optim.lr`. Returns its norm before clipping."""
        if all(parameter.grad is None for parameter in self._optimizer.parameters.values()):
            raise UserError("There is no gradient to apply. Call forward_backward first.")
        if lr is not None and not 0 <= lr < math.inf:
            raise UserError(f"lr={lr} should be a number that is not negative.")
        norm = self._optimizer.step(self._settings.learning_rate if lr is None else lr)
        self._steps += 1
        return norm

    def score(self, examples: Sequence[Example], *, adapter: bool = True) -> list[Tensor]:
        """The log-probability of each token after an example's first, whatever its weight."""
        scores = [torch.empty(0) for _ in examples]
        for batch, logprobs in self._infer(examples, adapter, score_all=True):
            for index, values in zip(batch.examples, logprobs.cpu().split(batch.counts), strict=True):
                scores[index] = values
        return scores

    def summed_loss(self, examples: Sequence[Example], *, adapter: bool = True) -> float:
        """Cross-entropy summed over the weighted tokens, which alone go through the head."""
        batches = self._infer(examples, adapter, score_all=False)
        return -math.fsum(float(logprobs.double() @ batch.weights.double()) for batch, logprobs in batches)

    def save(self, folder: Folder, notes: Mapping[str, Any] | None = None, *, overwrite: bool = False) -> None:
        """Writes what `load` needs to go on bit for bit, with any JSON `notes`. Pending gradients are not saved."""
        self._check_finite()
        with atomic_folder(Path(folder), overwrite) as scratch:
            write_state(scratch, self._optimizer.state(), self._identity | {"steps": self._steps}, dict(notes or {}))

    def load(self, folder: Folder) -> dict[str, Any]:
        """Restores what `save` wrote under the same model and adapter settings. Returns its notes."""
        state = SavedState.open(Path(folder))
        if state.engine["model"] != self._fingerprint:
            raise UserError(f"{folder} was trained on another model: the config or weights of model= have changed.")
        for name, alpha in self._identity["alphas"].items():
            if not math.isclose(saved := state.engine["alphas"].get(name, alpha), alpha):
                raise UserError(f"{folder} was saved under other settings: {name} has alpha {saved:g}, not {alpha:g}.")
        state.copy_into(self._optimizer.state())
        self._optimizer.clear_gradients()
        self._steps = state.engine["steps"]
        return state.notes

    def export(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Writes a PEFT adapter, or under full tuning a Hugging Face checkpoint."""
        self._check_finite()
        blueprint, settings = self._blueprint, self._settings
        with atomic_folder(Path(folder), overwrite) as scratch:
            if not self._tunes_base:
                adapter, layout = self._decoder.adapter(SLOT), blueprint.expert_layout
                write_adapter(scratch, self._decoder, adapter, layout, blueprint.base_name, settings.lora.dropout)
                return
            blueprint.base.export(scratch)
            if settings.data.template not in ("auto", "none"):
                shutil.copyfile(Path(settings.data.template).expanduser(), scratch / "chat_template.jinja")

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.trainable_parameters(), self._settings.optim)

    @cached_property
    def _encoder(self) -> RowEncoder:
        return row_encoder(self._blueprint.source, self._settings)

    @property
    def _identity(self) -> dict[str, Any]:
        alphas = {site.name: factors.alpha for site, factors in self._decoder.adapter(SLOT).items()}
        return {"model": self._fingerprint, "alphas": alphas}

    def _accumulate(self, examples: Sequence[Example], loss: Loss, normalizer: float, tokens: int) -> BatchResult:
        settings, moe, aux_coef = self._settings, self._decoder.spec.moe, self._settings.moe.aux_loss_coef
        dropout_key = key_of(settings.seed, "dropout", self._steps) if settings.lora.dropout else None
        # The load-balancing loss counts every token of every example, so under it none is shared or skipped.
        packer = Packer(self._budget, self._device, SLOT, dropout_key, share_prefixes=not aux_coef)
        batches = list(packer.pack(examples))
        batch_counts = self._count_routes(batches) if aux_coef and len(batches) > 1 else None

        totals = torch.zeros(2, dtype=torch.float64, device=self._device)  # the loss and the auxiliary loss
        load: Counter[int] = Counter()
        for batch in batches:
            logprobs, routings = self._forward(batch, every_token=bool(aux_coef))
            terms = zip(logprobs.split(batch.counts), batch.weights.split(batch.counts), batch.examples, strict=True)
            objective = torch.stack([loss(*term) for term in terms]).sum() / normalizer
            totals[0] += objective.detach()
            counts = {layer: routing.counts for layer, routing in routings.items()}
            if aux_coef and moe:
                balance = load_balance(routings, batch_counts or counts, moe.top_k)
                totals[1] += balance.detach()
                objective = objective + aux_coef * balance
            objective.backward()
            load.update(counts)
        mean, aux_loss = totals.tolist()
        if not math.isfinite(mean):
            raise RunError(f"The loss is {mean}.")
        expert_load = {layer: torch.as_tensor(counts).cpu() for layer, counts in load.items()}
        return BatchResult(mean, tokens, aux_loss if aux_coef else None, expert_load)

    def _forward(self, batch: MicroBatch, every_token: bool = False) -> tuple[Tensor, dict[int, Routing]]:
        outputs = None if every_token else batch.outputs
        hidden, routings = self._decoder(batch.tokens, batch.layout, outputs, self._settings.train.recompute)
        if every_token:
            hidden = hidden.index_select(0, batch.outputs)
        return self._decoder.logprobs(hidden, batch.targets, batch.layout.adapter.at(batch.outputs)), routings

    @torch.no_grad()
    def _count_routes(self, batches: Sequence[MicroBatch]) -> dict[int, Tensor]:
        """A pass ahead of the gradient's: each micro-batch's balancing loss needs the whole batch's counts."""
        passes = [self._decoder(batch.tokens, batch.layout)[1] for batch in batches]
        return {layer: torch.stack([routings[layer].counts for routings in passes]).sum(0) for layer in passes[0]}

    @torch.no_grad()
    def _infer(
        self, examples: Sequence[Example], adapter: bool, score_all: bool
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        self._check(examples)
        if self._tunes_base and not adapter:
            raise UserError("adapter=False needs a frozen base, and tuning=full trains it.")
        packer = Packer(self._budget, self._device, SLOT if adapter else None, score_all=score_all)
        for batch in packer.pack(examples):
            yield batch, self._forward(batch)[0]

    @property
    def _budget(self) -> int:
        return self._settings.train.micro_batch_tokens

    @property
    def _device(self) -> torch.device:
        return self._blueprint.runtime.device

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
        for name, parameter in self.trainable_parameters().items():
            if not parameter.isfinite().all():
                raise RunError(f"{name} is no longer finite, so nothing was written.")
