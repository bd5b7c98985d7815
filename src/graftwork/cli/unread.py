"""Points out keys on the command line that the command does not read. A recipe's serve every command, and pass."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

_LOOP = ("steps", "epochs", "batch_size", "recompute", "save_every", "eval_every", "keep_checkpoints")
_UPDATE = ("epochs", "minibatches", "clip_", "kl_", "routing_replay", "resample", "overlong_", "mask_", "offload_")
_TRAINING = (
    *("output", "resume", "tuning", "optim.", "lora.", "report.", "moe.aux_loss_coef", "data.shuffle"),
    *(f"train.{key}" for key in _LOOP),
    *(f"rl.{key}" for key in _UPDATE),
)
_UNREAD = {
    "score": (*_TRAINING, "prompt", "seed", "sampling.", "rl.", "dpo.", "data.train", "data.holdout"),
    "generate": (*_TRAINING, "algorithm", "rl.", "dpo.", "data.completion"),
    "plan": (
        "output",
        "resume",
        "prompt",
        "seed",
        "report.",
        "data.train",
        "data.eval",
        "data.holdout",
        "data.shuffle",
    ),
    "serve": (
        *("resume", "prompt", "algorithm", "optim.", "rl.", "dpo.", "report."),
        *(f"train.{key}" for key in _LOOP if key != "recompute"),
        *(f"sampling.{key}" for key in ("n", "max_new_tokens", "temperature", "top_", "stop")),
        *(f"data.{key}" for key in ("train", "eval", "holdout", "max_length", "shuffle", "prompt", "completion")),
    ),
    "evaluate": (*_TRAINING, "prompt"),
    "data": (
        *_TRAINING,
        "prompt",
        "seed",
        "adapter",
        "quantize",
        "moe.",
        "train.",
        "rl.",
        "dpo.",
        "data.holdout",
        "parallel.",
    ),
}
# These commands read so little that it is listed instead.
_READ = {
    "targets": ("model", "lora.targets", "lora.exclude", "lora.experts"),
    "inspect": ("model", "adapter"),
    "convert": ("model", "adapter", "output", "lora.export", "lora.uniform_rank"),
    "merge": ("model", "adapter", "output", "dtype", "quantize"),
}


def warn_of_unread(command: str, arguments: Sequence[str]) -> None:
    keys = [argument.partition("=")[0] for argument in arguments if "=" in argument]
    prefixes = _UNREAD.get(command, ()) + (("data.eval",) if command == "generate" and "prompt" in keys else ())
    prefixes += ("serve.",) * (command != "serve")
    unread = [key for key in keys if key.startswith(prefixes) or key not in _READ.get(command, keys)]
    if unread := [key for key in unread if key != "lora.fused_columns"]:  # it goes with adapter=
        log.warning("This command does not read %s.", ", ".join(unread))
