"""The options of RL and of training on preferences."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from graftwork.config.fields import (
    REWARD_COMMANDS,
    Amount,
    Count,
    Names,
    PositiveAmount,
    PositiveCount,
    Section,
    Text,
    setting,
)


class RlSettings(Section, read_by="rl plan verify", on_resume="logged"):
    reward: Names = setting(
        (), "exact_match, number, regex, math or file.py:function; a list is summed", read_by=REWARD_COMMANDS
    )
    regex: Text | None = setting(
        None, "What the regex reward searches for. Unset: each row's pattern column", read_by=REWARD_COMMANDS
    )
    environment: Text | None = setting(
        None, "file.py:Class, which answers each turn of an episode", read_by=REWARD_COMMANDS
    )
    max_turns: PositiveCount = setting(8, "The model's turns in an episode", read_by=REWARD_COMMANDS)
    timeout: PositiveAmount = setting(
        120.0, "Seconds for one call of a reward or an environment", read_by=REWARD_COMMANDS
    )
    epochs: PositiveCount = setting(1, "Passes over a rollout batch")
    minibatches: PositiveCount = setting(1, "Optimizer steps per pass")
    clip_low: Annotated[Amount, Field(le=1)] | None = setting(
        None, "The ratio's lower bound is 1 - this. Unset: 0.2; GSPO 3e-4"
    )
    clip_high: Amount | None = setting(None, "Its upper bound is 1 + this. Unset: 0.2; GSPO 4e-4; DAPO 0.28")
    kl_coef: Amount = setting(0.0, "Weight of the KL divergence from the starting policy")
    routing_replay: bool = setting(True, "Training reuses the sampler's expert choices", read_by="rl plan verify serve")
    resample: Count | None = setting(
        None, "Extra rollouts per step, to replace groups whose rewards are all equal. Unset: 0; DAPO 3"
    )
    overlong_tokens: Count | None = setting(
        None, "Last tokens of the limit over which a penalty grows to -1. Unset: 0; DAPO a fifth of the limit"
    )
    mask_truncated: bool = setting(False, "Do not train on completions that were truncated at the token limit")
    offload_optimizer: bool = setting(False, "Keep optimizer state on the host during rollout")

    @model_validator(mode="after")
    def _check_companions(self) -> Self:
        if self.regex and "regex" not in self.reward:
            raise ValueError("rl.regex is the pattern of the regex reward; add regex to rl.reward")
        if not self.environment and self.max_turns != RlSettings.model_fields["max_turns"].default:
            raise ValueError("rl.max_turns bounds episodes, and needs rl.environment")
        return self


class DpoSettings(Section, read_by="dpo plan verify eval", on_resume="logged"):
    beta: PositiveAmount = setting(0.1, "Scale of the log-ratios; a larger one stays nearer the starting policy")
