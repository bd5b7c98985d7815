"""A run's length, its optimizer and its reports."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from graftwork.config.fields import (
    MODEL_COMMANDS,
    STEP_COMMANDS,
    Amount,
    Count,
    Fraction,
    PositiveAmount,
    PositiveCount,
    Section,
    Text,
    setting,
)

Recompute = Literal["none", "attention", "selective", "full"]


class TrainSettings(Section, read_by=STEP_COMMANDS, on_resume="free"):
    steps: PositiveCount | None = setting(None, "Batches to train on, instead of train.epochs", on_resume="logged")
    epochs: PositiveAmount | None = setting(None, "Passes over the data. Unset: 1", on_resume="logged")
    batch_size: PositiveCount = setting(8, "Rows (prompts in RL) in one step, over all ranks", on_resume="fixed")
    micro_batch_tokens: PositiveCount | None = setting(
        None,
        "Tokens in one forward pass. Changes memory and speed, never results. Unset: chosen to fit memory_gib",
        read_by=MODEL_COMMANDS,
    )
    recompute: Literal["auto", Recompute] = setting(
        "auto",
        "Activation checkpointing; auto recomputes only as much as memory_gib requires",
        read_by=f"{STEP_COMMANDS} serve",
    )
    save_every: Count = setting(100, "Steps between checkpoints; 0 saves only the last step")
    eval_every: Count = setting(100, "Steps between validations; 0 validates only at the start and the end")
    keep_checkpoints: PositiveCount = setting(2, "Newest checkpoints to keep")
    keep_best: bool = setting(
        False,
        "Make the result that of the best validation, by loss or in RL by reward. Its checkpoint is never pruned",
        on_resume="logged",
    )
    patience: PositiveCount | None = setting(
        None, "Stop after this many validations without a new best. Unset: never", on_resume="logged"
    )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give train.steps or train.epochs, not both")
        return self


class OptimSettings(Section, read_by=STEP_COMMANDS, on_resume="logged"):
    name: Literal["adamw", "sgd"] = setting("adamw", "The optimizer; sgd has no momentum", on_resume="fixed")
    lr: Amount | None = setting(
        None, "Peak learning rate. Unset: 2e-4 for LoRA, 1e-5 for full tuning; less for ipo, simpo, orpo and kto"
    )
    token_lr_scale: Amount | None = setting(
        None, "The rate of trained token rows, as a multiple of optim.lr. Unset: 10 for adamw, 1 for sgd"
    )
    schedule: Literal["constant", "cosine", "linear"] = setting("cosine", "How the rate falls after warm-up")
    warmup_steps: Count | None = setting(None, "Steps of linear warm-up. Unset: 5% of the run, at most 100")
    clip: Amount = setting(1.0, "Largest gradient norm; 0 is off")
    weight_decay: Amount = setting(0.0, "Weight decay of matrices; norms and biases have none")
    betas: tuple[Fraction, Fraction] = setting((0.9, 0.999), "AdamW's moment decays")
    eps: PositiveAmount = setting(1e-8, "AdamW's epsilon")

    @model_validator(mode="after")
    def _check_adamw_keys(self) -> Self:
        for key in ("betas", "eps"):
            if self.name == "sgd" and getattr(self, key) != OptimSettings.model_fields[key].default:
                raise ValueError(f"optim.{key} belongs to adamw; remove it for optim.name=sgd")
        return self


class ReportSettings(Section, read_by="train", on_resume="free"):
    tensorboard: bool = setting(False, "Write TensorBoard events to the run's tensorboard/ folder")
    wandb: Text | None = setting(None, "The Weights & Biases project to log to")
    answers: Annotated[Count, Field(le=32)] = setting(
        3, "Held-out prompts that an SFT run answers before and after training, for its report", read_by="sft"
    )
