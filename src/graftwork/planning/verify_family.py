"""Checks graftwork against transformers, on a toy that has the user's own config.json with smaller sizes."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.batch.example import Example
from graftwork.config.parse import with_overrides
from graftwork.config.settings import Settings
from graftwork.engine.engine import Engine
from graftwork.engine.model_config import ModelConfig
from graftwork.errors import UserError, error_summary
from graftwork.lora.projections import split_layer_index
from graftwork.models.decoder_layer import DecoderLayer, HyperConnectionLayer
from graftwork.models.source import ModelSource
from graftwork.planning.toy_config import CONTEXT
from graftwork.planning.toy_model import NoToyError, ToyModel, in_transformers

TOLERANCE = 1e-3
LOADING, LOGPROBS, DECODING = "loading the weights", "log-probabilities", "decoding from the KV cache"
_DRAWS = 4
_SHORT_ROW, _NEW_TOKENS = 12, 16
_LEARNING_RATE = 2.0**16  # so large that a weight's own rounding is lost in its update


@dataclass(frozen=True)
class FamilyResult:
    toy: str  # what was run
    errors: dict[str, float]  # relative errors of the log-probabilities, and of each kind of parameter's gradient
    unread: list[str]  # the config's fields that the family does not read
    findings: list[str]  # sentences on where a mismatch starts, and on what causes it


def verify_family(settings: Settings) -> FamilyResult:
    """Raises `NoToyError` if transformers cannot run a toy of this model."""
    source = ModelSource.open(settings)
    with tempfile.TemporaryDirectory(prefix="graftwork-") as folder:
        comparison = _Comparison(ToyModel(source, Path(folder, "toy")), settings)
        errors, findings = comparison.run()
    backend = "through graftwork's wrapper" if source.is_wrapped else f"as the family {type(source.family).__name__}"
    toy = f"{source.family.model_type} {backend}, with {comparison.num_layers} narrow layers in fp32 on cpu"
    return FamilyResult(toy, errors, comparison.toy.unread, findings)


def _best_draw(measure: Callable[[int], dict[str, float]]) -> dict[str, float]:
    """Rounding can tip a near tie between experts or keys, or at a clamp. Unlike a mistake, it spares other rows."""
    draws = []
    for seed in range(_DRAWS):
        draws.append({kind: math.inf if math.isnan(error) else error for kind, error in measure(seed).items()})
        if max(draws[-1].values()) <= TOLERANCE:
            break
    return min(draws, key=lambda errors: max(errors.values()))


class _Comparison:
    def __init__(self, toy: ToyModel, settings: Settings) -> None:
        self.toy, self._reference = toy, toy.load()
        keys = {"dtype": "float32", "device": "cpu", "tuning": "full", "optim": {"name": "sgd", "clip": 0}}
        keys |= {key: getattr(settings, key) for key in ("backend", "trust_remote_code", "kernels")}
        self._settings = with_overrides(Settings(model=str(toy.folder)), keys | {"offload": "none"})
        try:
            config = ModelConfig(self._settings)
        except UserError as error:
            raise NoToyError(f"graftwork refuses its toy: {self._without_folder(error)}") from error
        self.num_layers, self._vocab_size = config.decoder.spec.num_layers, config.vocab_size
        self._length = min(CONTEXT, config.context_length)
        if self._length < _SHORT_ROW + _NEW_TOKENS:
            raise NoToyError(f"its context of {self._length} tokens is too short to sample in")
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """One that has the toy's own weights."""
        self._engine = self._engine or Engine(self._settings)
        return self._engine

    def run(self) -> tuple[dict[str, float], list[str]]:
        """Returns the errors and the findings. After a forward pass that differs, all else would differ too."""
        try:
            self._engine = Engine(self._settings)
        except UserError as error:  # a new field may add a weight, or remove one
            finding = f"graftwork cannot load what transformers has saved. {self._without_folder(error)}."
            return {LOADING: math.inf}, [finding, *self._find_fields()]
        errors = _best_draw(self._logprob_errors)
        if errors[LOGPROBS] > TOLERANCE:
            return errors, [*self._find_layer(), *self._find_fields()]
        return errors | _best_draw(self._decoding_errors) | _best_draw(self._gradient_errors), []

    def _logprob_errors(self, seed: int, reference: Any = None) -> dict[str, float]:
        rows = self._rows(seed)
        with torch.no_grad():
            expected = [_logprobs(reference or self._reference, row) for row in rows]
        return {LOGPROBS: _largest_gap(self.engine.score(map(Example, rows)), expected)}

    def _decoding_errors(self, seed: int) -> dict[str, float]:
        """One completion starts past the toy's windows, and the other grows through the first of them."""
        prompts = [row[: self._length - _NEW_TOKENS] for row in self._rows(seed)]
        samples = [group[0] for group in self.engine.sample(prompts, seed=seed, max_new_tokens=_NEW_TOKENS)]
        with torch.no_grad():
            expected = [
                _logprobs(self._reference, sample.prompt_ids + sample.completion_ids)[len(sample.prompt_ids) - 1 :]
                for sample in samples
            ]
        return {DECODING: _largest_gap([torch.tensor(sample.logprobs) for sample in samples], expected)}

    def _gradient_errors(self, seed: int) -> dict[str, float]:
        """graftwork takes an SGD step and exports the model, so transformers itself maps its names and layouts."""
        rows, stepped = self._rows(seed), self.toy.folder.with_name("stepped")
        self.engine.forward_backward(map(Example, rows), normalizer=1)
        self.engine.optim_step(_LEARNING_RATE)
        self.engine.export(stepped, overwrite=True)
        self._engine = None
        after = dict(self.toy.load(stepped).named_parameters())
        self._reference.zero_grad()
        for row in rows:
            loss = -_logprobs(self._reference, row).sum()
            with in_transformers("differentiate the toy"):
                loss.backward()
        squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))  # of the error, and of the gradient
        with torch.no_grad():
            for name, before in self._reference.named_parameters():
                found = (before - after[name]) / _LEARNING_RATE
                if before.grad is not None or found.any():  # towers and indexers have none
                    expected = torch.zeros_like(found) if before.grad is None else before.grad
                    squares[split_layer_index(name)[1]] += (
                        torch.stack([found - expected, expected]).flatten(1).square().sum(1)
                    )
        # A gradient that cancels to zero, as that of the keys' bias can, is all rounding.
        floor = 1e-4 * torch.stack(list(squares.values()))[:, 1].median()
        return {kind: float((error / size.maximum(floor)).sqrt()) for kind, (error, size) in squares.items()}

    def _find_layer(self) -> Iterator[str]:
        """The first block whose output differs. A native family's modules have the names that transformers' have."""
        row = self._rows(0)[0]
        with _recorded_outputs() as outputs, torch.no_grad():
            self.engine.score([Example(row)])
            _logprobs(self._reference, row)
        theirs, prefix = dict(self._reference.named_modules()), self.engine.config.schema.layer_prefix
        layers = [module for module in outputs if isinstance(module, DecoderLayer | HyperConnectionLayer)]
        for layer in layers:
            name, mixer = f"{prefix}{layer.index}", layer.spec.mixer.name
            for ours, path in ((layer.get_submodule(mixer), f"{name}.{mixer}"), (layer, name)):
                if ours not in outputs or theirs.get(path) not in outputs:
                    continue  # a mixer that shares its keys is not called as a module
                found = outputs[ours].flatten(1)
                expected = outputs[theirs[path]][0, : len(found)].flatten(1)
                is_wrong = ~((found - expected).norm(dim=1) <= TOLERANCE / 10 * expected.norm(dim=1))
                if is_wrong.any():
                    place = path if ours is not layer else f"{name}, after its {mixer}"
                    yield f"The first difference is in {place}, from position {int(is_wrong.nonzero()[0])} of the toy."
                    return
        if layers:
            yield "Every layer agrees, so the difference is in the final norm, the head or what is done to the logits."

    def _find_fields(self) -> Iterator[str]:
        """Removes each unread field in turn, to see whether transformers then computes something else."""
        row = self._rows(0)[0]
        with torch.no_grad():
            expected = _logprobs(self._reference, row)
        for name in self.toy.unread:
            with suppress(NoToyError), torch.no_grad():
                variant = self.toy.load(without=name)
                if _largest_gap([_logprobs(variant, row)], [expected]) > TOLERANCE / 10:
                    agrees = bool(self._engine) and self._logprob_errors(0, variant)[LOGPROBS] <= TOLERANCE
                    yield (
                        f"transformers obeys {name}, which the family does not read."
                        + " Without it, they agree." * agrees
                    )

    def _rows(self, seed: int) -> list[list[int]]:
        """A row that fills the toy's context, and a short one that is packed with it. Neither has special tokens."""
        rng = np.random.default_rng(seed)
        return [rng.integers(3, self._vocab_size, size).tolist() for size in (self._length, _SHORT_ROW)]

    def _without_folder(self, error: UserError) -> str:
        return error_summary(error).replace(str(self.toy.folder), "the toy")


def _logprobs(reference: Any, row: Sequence[int]) -> Tensor:
    tokens = torch.tensor(row)
    with in_transformers("run the toy"):
        logits = reference(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return -nn.functional.cross_entropy(logits, tokens[1:], reduction="none")


def _largest_gap(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Relative to the log-probabilities' spread, since some models scale their logits far down."""
    ours, theirs = torch.cat(list(found)), torch.cat(list(expected))
    return float((ours - theirs).abs().max() / theirs.std())


@contextmanager
def _recorded_outputs() -> Iterator[Mapping[nn.Module, Tensor]]:
    """The first output of every module that runs, in the order in which they finish."""
    outputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.ndim > 1:
            outputs[module] = first.clone()

    with nn.modules.module.register_module_forward_hook(record):
        yield outputs
