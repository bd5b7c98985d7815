"""The one table of losses, `LOSSES`, which serves the trainers, the Tinker API and the Python API.

A loss maps the log-probabilities of one example's scored targets to a scalar. The batch sums these scalars and divides
once, so packing cannot change a gradient. Shapes: every tensor here is [scored targets], unless it is a scalar.
A leading axis holds several examples, padded with zeros in every input, so a loss reduces over the last axis alone.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from graftwork.batch.example import LossUnit, examples_of
from graftwork.config.sections import objectives
from graftwork.errors import UserError

# What a loss returns: its value, or its value and a tensor of statistics that ends up in `BatchResult.notes`.
LossOutput = Tensor | tuple[Tensor, Tensor]
# A loss of the user's own. It gets the log-probabilities, their weights, and the example's index in the batch.
CustomLoss = Callable[[Tensor, Tensor, int], LossOutput]
Inputs = Mapping[str, Tensor]  # "weights", and the example's `loss_inputs`
Options = Mapping[str, Any]  # numbers, but for those that a `LossSpec` lists as choices
LossFunction = Callable[[Tensor, Inputs, Options], LossOutput]

CLIP_LOW, CLIP_HIGH = "clip_low_threshold", "clip_high_threshold"
REFERENCE, RATIO_MASK, DRAW_SHARES = "reference_logprobs", "sequence_ratio_mask", "draw_shares"


def cross_entropy(logprobs: Tensor, inputs: Inputs, options: Options) -> Tensor:
    return -_weighted(logprobs, inputs).sum(-1)


def importance_sampling(logprobs: Tensor, inputs: Inputs, options: Options) -> Tensor:
    return -_weighted((logprobs - inputs["logprobs"]).exp() * inputs["advantages"], inputs).sum(-1)


def dro(logprobs: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """Direct reward optimization: the policy gradient, with a quadratic penalty on the log-ratio."""
    log_ratio = logprobs - inputs["logprobs"]
    return -_weighted(logprobs * inputs["advantages"] - options["beta"] / 2 * log_ratio.square(), inputs).sum(-1)


def clipped_policy_gradient(
    logprobs: Tensor,
    inputs: Inputs,
    options: Options,
    *,
    ratio_level: Literal["token", "sequence", "gspo_token"] = "token",
    clips: Literal["objective", "weight"] = "objective",
    reduction: Literal["sum", "mean"] = "sum",
) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective and its relatives, with an optional KL penalty.

    The statistics are the largest gap to the sampler's log-probabilities, the number of clipped tokens, and the KL sum.
    """
    advantages, is_trained = inputs["advantages"], _is_trained(inputs)
    num_trained = is_trained.sum(-1).clamp(min=1)
    log_ratio = logprobs - inputs["logprobs"]
    if ratio_level == "sequence":
        log_ratio = ((log_ratio * is_trained).sum(-1) / num_trained)[..., None].expand_as(log_ratio)
    elif ratio_level == "gspo_token":  # the sequence's ratio as the value, with each token's gradient
        mask = inputs.get(RATIO_MASK, (advantages != 0).float())
        mean = (log_ratio * mask).sum(-1) / mask.sum(-1).clamp(min=1e-12)
        log_ratio = mean.detach()[..., None] + (log_ratio - log_ratio.detach())
    ratio = log_ratio.exp()
    bounded = ratio.clamp(*(inputs.get(key, ratio.new_full((), options[key])) for key in (CLIP_LOW, CLIP_HIGH)))
    if clips == "weight":  # CISPO: the importance weight is clipped, and every token keeps its gradient
        gain, is_clipped = bounded.detach() * advantages * logprobs, bounded != ratio
    else:
        unclipped, clipped = ratio * advantages, bounded * advantages
        gain, is_clipped = torch.minimum(unclipped, clipped), clipped < unclipped
    kl = torch.zeros_like(gain)
    if options["kl_coef"]:  # Schulman's k3 estimate, which is never negative
        kl = (inputs[REFERENCE] - logprobs).expm1() - (inputs[REFERENCE] - logprobs)
    loss = _weighted(options["kl_coef"] * kl - gain, inputs).sum(-1)
    statistics = _largest_gap(logprobs, inputs), (is_clipped & is_trained).sum(-1), (kl * is_trained).sum(-1)
    return loss / num_trained if reduction == "mean" else loss, torch.stack(statistics, dim=-1)


def score_centering(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """REINFORCE less the sampler's expected score (arXiv 2609.20807), plus a KL term from the sampler to the learner.

    The expectation is taken over further draws of the sampler. They are extra targets of a position, with its
    advantage, and with shares that sum to 1. The sampled token's share is 0. The statistics are those of PPO.
    """
    shares, advantages = inputs[DRAW_SHARES], inputs["advantages"]
    is_sampled = (shares == 0) & _is_trained(inputs)
    log_ratio = (logprobs - inputs["logprobs"]).where(is_sampled, 0)
    kl = -log_ratio
    if options["kl_estimator"] == "k3" and options["kl_coeff"]:  # a term that is turned off must not overflow
        kl = kl + log_ratio.expm1()
    loss = _weighted((shares - is_sampled.float()) * advantages * logprobs + options["kl_coeff"] * kl, inputs).sum(-1)
    return loss, torch.stack([log_ratio.abs().amax(-1), torch.zeros_like(loss), kl.sum(-1)], dim=-1)


def dpo(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The statistic of this and the other preference losses is the margin, which is above 0 where the policy agrees."""
    margin = options["beta"] * _signed_log_ratio(logprobs, inputs)
    return -F.logsigmoid(margin), margin


def ipo(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """Regresses the gap between the answers' log-ratios on 1 / (2 beta). As in TRL, a log-ratio is taken per token."""
    chosen, rejected = _answer_means(logprobs.double() - inputs[REFERENCE], inputs)
    return (chosen - rejected - 1 / (2 * options["beta"])).square(), options["beta"] * (chosen - rejected)


def simpo(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    chosen, rejected = _answer_means(logprobs, inputs)
    margin = options["beta"] * (chosen - rejected)
    return -F.logsigmoid(margin - options["gamma"]), margin


def orpo(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The term of the odds ratio. ORPO's other term is the SFT loss that any preference loss can add."""
    # An answer that is certain in fp32 would have infinite odds.
    chosen, rejected = (mean.clamp(max=-1e-12) for mean in _answer_means(logprobs, inputs))
    log_odds_ratio = chosen - rejected - (chosen.expm1() / rejected.expm1()).log()
    return -options["beta"] * F.logsigmoid(log_odds_ratio), log_odds_ratio


def kto(logprobs: Tensor, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """For one answer, whose weights are negative if it is undesirable."""
    sign = inputs["weights"].sum(-1).sign().double()
    margin = options["beta"] * (_signed_log_ratio(logprobs, inputs) - sign * options["kl_baseline"])
    weight = sign.clamp(min=0) * options["desirable_weight"] - sign.clamp(max=0) * options["undesirable_weight"]
    return weight * torch.sigmoid(-margin), margin


def _signed_weights(inputs: Inputs) -> Tensor:
    return _weighted(torch.ones_like(inputs["weights"]), inputs).double()


def _signed_log_ratio(logprobs: Tensor, inputs: Inputs) -> Tensor:
    """The better answer's log-ratio to the reference, minus the worse one's. A unit may lack either."""
    signs = _signed_weights(inputs)
    live, reference = (torch.linalg.vecdot(scores.double(), signs) for scores in (logprobs, inputs[REFERENCE]))
    return live - reference


def _answer_means(values: Tensor, inputs: Inputs) -> list[Tensor]:
    """The mean over the chosen answer's tokens, and the mean over the rejected one's."""
    signs = _signed_weights(inputs)
    sides = signs.clamp(min=0), -signs.clamp(max=0)
    return [torch.linalg.vecdot(values.double(), side) / side.sum(-1).clamp(min=1e-12) for side in sides]


def _chosen_cross_entropy(logprobs: Tensor, inputs: Inputs, mean_tokens: float | None) -> Tensor:
    """Divided by the batch's `mean_tokens` for each unit, so that the mean over units is the mean over all tokens."""
    weights = _signed_weights(inputs).clamp(min=0)
    return -torch.linalg.vecdot(logprobs.double(), weights) / (mean_tokens or weights.sum(-1).clamp(min=1e-12))


def _weighted(terms: Tensor, inputs: Inputs) -> Tensor:
    terms = terms * inputs["weights"]
    return terms * inputs["mask"] if "mask" in inputs else terms


def _is_trained(inputs: Inputs) -> Tensor:
    return inputs["weights"] * inputs.get("mask", 1) != 0


def _largest_gap(logprobs: Tensor, inputs: Inputs) -> Tensor:
    return ((logprobs - inputs["logprobs"]).abs() * _is_trained(inputs)).amax(-1)


@dataclass(frozen=True)
class LossSpec:
    function: LossFunction
    required_inputs: tuple[str, ...] = ()
    optional_inputs: tuple[str, ...] = ()  # besides "mask", which every loss takes
    options: Options = field(default_factory=dict)  # with their defaults
    takes_pairs: bool = False  # of a chosen example, and a rejected one whose weights are negative
    takes_labels: bool = False  # as the sign of an example's weights
    divides_by: str | None = None  # an option that therefore cannot be 0
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the values of options that are words


_SAMPLED = ("logprobs", "advantages")


def _clipped(low: float, high: float, *extra_inputs: str, **variant: object) -> LossSpec:
    function = partial(clipped_policy_gradient, **variant)  # type: ignore[arg-type]
    options = {CLIP_LOW: low, CLIP_HIGH: high, "kl_coef": 0.0}
    return LossSpec(function, _SAMPLED, (CLIP_LOW, CLIP_HIGH, *extra_inputs), options)


def _preference(function: LossFunction, section: objectives.PreferenceSettings, **more_options: float) -> LossSpec:
    """The options and their defaults are those of the algorithm's settings."""
    inputs, options = (REFERENCE,) if section.scoring_passes else (), section.model_dump() | more_options
    return LossSpec(function, inputs, (), options, section.takes_pairs, takes_labels=not section.takes_pairs)


LOSSES: dict[str, LossSpec] = {
    "cross_entropy": LossSpec(cross_entropy),
    "importance_sampling": LossSpec(importance_sampling, _SAMPLED),
    "ppo": _clipped(0.8, 1.2),
    "grpo": _clipped(0.8, 1.2, reduction="mean"),
    "gspo": _clipped(1 - 3e-4, 1 + 4e-4, ratio_level="sequence", reduction="mean"),
    "gspo_token": _clipped(0.8, 1.2, RATIO_MASK, ratio_level="gspo_token"),
    "cispo": _clipped(0.0, 4.0, clips="weight"),
    "dro": LossSpec(dro, _SAMPLED, options={"beta": 0.05}),
    "score_centering": LossSpec(
        score_centering,
        (*_SAMPLED, DRAW_SHARES),
        options={"kl_coeff": 0.01, "kl_estimator": "k1"},
        choices={"kl_estimator": ("k1", "k3")},
    ),
    "dpo": _preference(dpo, objectives.DpoSettings()),
    "ipo": replace(_preference(ipo, objectives.IpoSettings()), divides_by="beta"),
    "simpo": _preference(simpo, objectives.SimpoSettings()),
    "orpo": _preference(orpo, objectives.OrpoSettings()),
    "kto": _preference(kto, objectives.KtoSettings(), kl_baseline=0.0),
}


class Loss:
    """A loss from the table, with values for its options: `Loss("ppo", clip_high_threshold=1.28)`."""

    def __init__(self, name: str, /, **options: float | str) -> None:
        if name not in LOSSES:
            raise UserError(f"The loss {name!r:.80} is not one of {', '.join(LOSSES)}.")
        defaults = LOSSES[name].options
        for key, value in options.items():
            if key not in defaults:
                raise UserError(f"{name} has no option {key!r:.80}. It takes {', '.join(defaults) or 'none'}.")
            if choices := LOSSES[name].choices.get(key):
                if value not in choices:
                    raise UserError(f"The loss option {key} should be {' or '.join(choices)}, not {value!r:.80}.")
            elif not isinstance(value, Real) or not 0 <= value < math.inf:
                raise UserError(f"The loss option {key} should be a finite number that is not negative.")
            if key == LOSSES[name].divides_by and not value:
                raise UserError(f"{name} divides by its option {key}, which should be above 0.")
        self.name = name
        self.options: dict[str, Any] = {**defaults, **options}
        self._mean_chosen_tokens: float | None = None
        if self.options.get(CLIP_LOW, 0) > self.options.get(CLIP_HIGH, 0):
            raise UserError(f"{CLIP_LOW} is above {CLIP_HIGH}. They bound the ratio itself, as 0.8 and 1.2 do.")

    def check_inputs(self, names: Collection[str]) -> None:
        """Refuses a missing input, and one that the loss would ignore."""
        spec = LOSSES[self.name]
        required = [*spec.required_inputs, REFERENCE] if self.options.get("kl_coef") else spec.required_inputs
        known = {*required, *spec.optional_inputs, "mask"}
        if missing := [name for name in required if name not in names]:
            raise UserError(f"{self.name} needs {missing[0]} among its loss inputs.")
        if REFERENCE in names and REFERENCE not in known and "kl_coef" in self.options:
            raise UserError(f"{self.name} does not read {REFERENCE!r} unless its option kl_coef is above 0.")
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{self.name} does not read {unknown[0]!r:.80}. It takes {', '.join(sorted(known))}.")

    def chosen_tokens(self, units: Sequence[LossUnit]) -> float:
        """An SFT term is a mean over the chosen tokens of the whole batch, so they are counted before it is split."""
        if not self.options.get("sft_coef"):
            return 0
        weights = (one.weights * one.loss_inputs.get("mask", 1) for unit in units for one in examples_of(unit))
        return sum(float(values.clip(min=0).sum()) for values in weights)

    def for_batch(self, mean_chosen_tokens: float) -> "Loss":
        if not mean_chosen_tokens:
            return self
        bound = copy(self)
        bound._mean_chosen_tokens = mean_chosen_tokens
        return bound

    def __call__(self, logprobs: Tensor, weights: Tensor, unit: LossUnit) -> LossOutput:
        inputs = {name: torch.from_numpy(values).to(logprobs.device) for name, values in scored_inputs(unit).items()}
        return self.evaluate(logprobs, {"weights": weights, **inputs})

    def evaluate(self, logprobs: Tensor, inputs: Inputs) -> LossOutput:
        output = LOSSES[self.name].function(logprobs, inputs, self.options)
        if isinstance(output, Tensor) and "logprobs" in inputs:  # RL's statistics, for a loss with no clip and no KL
            return output, F.pad(_largest_gap(logprobs, inputs)[..., None], (0, 2))
        if sft_coef := self.options.get("sft_coef"):
            value, margin = output
            return value + sft_coef * _chosen_cross_entropy(logprobs, inputs, self._mean_chosen_tokens), margin
        return output


CROSS_ENTROPY = Loss("cross_entropy")


@dataclass(frozen=True)
class TableLosses:
    """A loss from the table for each unit of a batch. It can be called as a custom loss is."""

    losses: Sequence[Loss]
    units: Sequence[LossUnit]
    # For a batch that clients share: a unit adds only its gradient, so that the total stays finite whatever its loss,
    # and its note is its log-probabilities.
    isolated: bool = False

    def __call__(self, logprobs: Tensor, weights: Tensor, index: int) -> LossOutput:
        output = self.losses[index](logprobs, weights, self.units[index])
        return (gradient_only(value_and_note(output)[0]), logprobs) if self.isolated else output


def check_loss(loss: Loss | CustomLoss, units: Sequence[LossUnit]) -> None:
    """Refuses examples that do not suit a loss from the table."""
    if not callable(loss):
        raise UserError(f"The loss {loss!r} should be a function, or a built-in such as Loss('cross_entropy').")
    if not isinstance(loss, Loss):
        return
    for first, *others in map(examples_of, units):
        loss.check_inputs(first.loss_inputs)
        if any(other.loss_inputs.keys() != first.loss_inputs.keys() for other in others):
            raise UserError("The examples of a tuple must all have the same loss inputs.")
        is_pair = len(others) == 1 and (first.weights >= 0).all() and (others[0].weights <= 0).all()
        if LOSSES[loss.name].takes_pairs and not is_pair:
            raise UserError(f"{loss.name} takes tuples (chosen, rejected), with negative weights on the rejected one.")
        if LOSSES[loss.name].takes_labels and (others or first.weights.min(initial=0) < 0 < first.weights.max()):
            raise UserError(f"{loss.name} takes single examples, with all weights negative on an undesirable one.")


def bind_loss(loss: Loss | CustomLoss, units: Sequence[LossUnit], mean_chosen_tokens: float) -> CustomLoss:
    """Gives a loss from the table the signature of a custom one."""
    return TableLosses([loss.for_batch(mean_chosen_tokens)] * len(units), units) if isinstance(loss, Loss) else loss


def value_and_note(output: LossOutput) -> tuple[Tensor, Tensor | None]:
    return (output[0], output[1]) if isinstance(output, tuple) else (output, None)


def gradient_only(loss: Tensor) -> Tensor:
    return (loss - loss.detach()).nan_to_num()


def scored_inputs(unit: LossUnit) -> dict[str, NDArray[np.float32]]:
    """The values of each loss input at the unit's scored targets."""
    examples = examples_of(unit)
    scored = [(example.loss_inputs, example.scored_indices()) for example in examples if example.loss_inputs]
    return {
        name: np.concatenate([arrays[name].ravel()[indices] for arrays, indices in scored])
        for name in examples[0].loss_inputs
    }
