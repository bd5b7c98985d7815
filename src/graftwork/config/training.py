"""Settings as `train` needs them: checked against the algorithm, and with its defaults filled in.

These checks are not part of `Settings`, since other commands read the same recipe with other needs.
"""

import logging
from typing import Any, get_args

from graftwork.config.fields import PreferenceAlgorithmName
from graftwork.config.parse import flatten, with_overrides
from graftwork.config.seed_sources import check_run_length
from graftwork.config.settings import SETTINGS, Settings
from graftwork.errors import UserError

log = logging.getLogger(__name__)

_CLIP_RANGES = {"gspo": (3e-4, 4e-4), "dapo": (0.2, 0.28)}


def training_reads(settings: Settings, key: str) -> bool:
    if settings.tuning == "full" and key.startswith("lora."):
        return False
    kind = "rl" if settings.is_rl else settings.algorithm if settings.preference else "sft"
    return bool({"train", kind, settings.algorithm} & set(SETTINGS[key].read_by))


def training_values(settings: Settings) -> dict[str, Any]:
    """The settings that a run reads, as a recipe gives them. Written out, the KV cache's default would be a limit."""
    left_out = None if settings.sampling.cache_limit else "sampling.cache_gib"
    return {key: value for key, value in flatten(settings).items() if training_reads(settings, key) and key != left_out}


def undoes_failed_steps(settings: Settings) -> bool:
    """Whether a step keeps a copy of the trained state on the host, to undo its first updates if a later one fails.

    Under full tuning the host may have no room for that copy.
    """
    return settings.is_rl and settings.rl.minibatches * settings.rl.epochs > 1 and settings.tuning == "lora"


def check_preference_options(settings: Settings) -> None:
    """Refuses an option under another algorithm's name, even at that one's default, unless the algorithm agrees."""
    if not settings.preference:
        return
    name, own = settings.algorithm, settings.preference.model_dump()
    for other in get_args(PreferenceAlgorithmName):
        for option, value in getattr(settings, other).model_dump(exclude_unset=True).items():
            if option in own and value != own[option]:
                raise UserError(f"{other}.{option} has no effect with algorithm={name}. Set {name}.{option} instead.")


def _check_signals(settings: Settings) -> None:
    """Refuses a run on samples that has nothing to learn from, or that has options for what it lacks."""
    algorithm, rl = f"algorithm={settings.algorithm}", settings.rl
    if settings.distill.coef != 1 and not settings.has_teacher:
        raise UserError("distill.coef weighs a teacher. Give distill.teacher or distill.teacher_adapter, or remove it.")
    if not settings.uses_reward:
        if given := [key for key in ("resample", "overlong_tokens") if getattr(rl, key)]:
            raise UserError(f"rl.{given[0]} goes by rewards, and {algorithm} has none without rl.reward. Remove it.")
        return
    if not (rl.reward or rl.has_episodes):
        raise UserError(
            f"{algorithm} needs rl.reward: exact_match, number, regex, math, file.py:function or a reward model. "
            "An rl.environment or an rl.agent can give the reward instead."
        )
    if settings.sampling.n == 1:
        what = "rl.reward" if settings.algorithm == "distill" else algorithm
        raise UserError(f"sampling.n=1: {what} compares the samples of a group. Set a group size of 2 or more.")


def for_training(settings: Settings) -> Settings:
    check_preference_options(settings)
    algorithm, rl, is_dapo = f"algorithm={settings.algorithm}", settings.rl, settings.algorithm == "dapo"
    algorithm += " distill.on_policy=false" * (settings.algorithm == "distill" and not settings.is_rl)
    given, defaults = flatten(settings), flatten(Settings(model=settings.model))
    for key, value in given.items():
        if value != defaults[key] and not training_reads(settings, key):
            raise UserError(f"{key} has no effect in training with {algorithm}. Remove it, or change that.")
    data = settings.data
    names_answer = data.completion or any(source.completion for source in (*data.train_sources, *data.eval_sources))
    if names_answer and not training_reads(settings, "data.completion"):
        raise UserError(f"A source's completion has no effect with {algorithm}, which reads pairs. Remove it.")
    if data.overflow == "split" and (settings.is_rl or settings.preference):
        raise UserError(f"data.overflow=split is for documents, which {algorithm} does not train on. Set it to drop.")
    if settings.algorithm == "kto" and settings.train.batch_size == 1:
        raise UserError(
            f"train.batch_size=1: {algorithm} estimates its baseline from the other rows of a batch. Set 4 or more; "
            "train.micro_batch_tokens bounds the memory."
        )
    if not settings.is_rl:
        return settings

    _check_signals(settings)
    check_run_length(settings)
    if settings.sampling.temperature == 0 or settings.sampling.top_k == 1:
        key = "sampling.top_k=1" if settings.sampling.temperature else "sampling.temperature=0"
        raise UserError(f"{key} makes a group's samples all alike, and {algorithm} would learn nothing. Raise it.")
    if settings.sampling.min_p == 1:
        raise UserError(f"sampling.min_p=1 makes a group's samples all alike, and {algorithm} would learn nothing.")
    if obstacle := settings.sampling.replay_obstacle:
        raise UserError(f"{algorithm} cannot use these samples. {obstacle}.")
    if settings.lora.dropout:
        raise UserError(f"lora.dropout would make the trainer disagree with the sampler. Remove it for {algorithm}.")
    if rl.max_staleness and settings.tuning == "full":
        raise UserError("rl.max_staleness samples from snapshots of an adapter, and tuning=full has none. Remove one.")
    if rl.minibatches > settings.train.batch_size:
        raise UserError(f"rl.minibatches={rl.minibatches} is more than train.batch_size, and each needs a prompt.")
    if (rl.overlong_tokens or 0) > settings.token_limit:
        raise UserError(
            f"rl.overlong_tokens={rl.overlong_tokens} is more than a completion's {settings.token_limit} tokens."
        )
    if names_answer and not {"exact_match", "number", "math"} & set(rl.reward):
        raise UserError("data.completion names the answer for a built-in reward, and rl.reward has none. Remove it.")

    low, high = _CLIP_RANGES.get(settings.algorithm, (0.2, 0.2))
    if rl.clip_high and not high / 30 < rl.clip_high < high * 30:  # as when another algorithm's recipe is reused
        log.warning("rl.clip_high=%g is far from the %g that is usual for %s.", rl.clip_high, high, algorithm)
    defaults = {
        "sampling.n": 8,
        **({} if settings.algorithm == "distill" else {"rl.clip_low": low, "rl.clip_high": high}),
        "rl.resample": 3 if is_dapo else 0,
        "rl.overlong_tokens": settings.token_limit // 5 if is_dapo else 0,
    }
    return with_overrides(settings, {key: default for key, default in defaults.items() if given[key] is None})
