"""The options of RL and of training on preferences."""

from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from graftwork.config.fields import (
    REWARD_COMMANDS,
    Amount,
    Count,
    Names,
    Numbers,
    PositiveAmount,
    PositiveCount,
    Section,
    Text,
    setting,
)
from graftwork.config.sources import gym_task


class LearningRates(NamedTuple):
    """The default of optim.lr under each tuning."""

    lora: float
    full: float


LEARNING_RATES = LearningRates(lora=2e-4, full=1e-5)  # unless the algorithm has its own
_AGENT_TURNS = 32


class RlSettings(Section, read_by="rl plan verify", on_resume="logged"):
    reward: Names = setting(
        (),
        "exact_match, number, regex, math, file.py:function or a reward model; a list is summed",
        read_by=REWARD_COMMANDS,
    )
    reward_weights: Numbers = setting((), "A factor for each entry of rl.reward. Unset: all 1", read_by=REWARD_COMMANDS)
    regex: Text | None = setting(
        None, "What the regex reward searches for. Unset: each row's pattern column", read_by=REWARD_COMMANDS
    )
    environment: Text | None = setting(
        None,
        "What answers each turn of an episode: file.py:Class, reasoning-gym:NAME or openenv:URL",
        read_by=f"{REWARD_COMMANDS} data",
    )
    agent: Text | None = setting(
        None, "file.py:function, which plays an episode through an OpenAI client", read_by=REWARD_COMMANDS
    )
    max_turns: PositiveCount = setting(
        8, f"The model's turns in an episode. For an agent, unset: {_AGENT_TURNS} calls", read_by=REWARD_COMMANDS
    )
    timeout: PositiveAmount = setting(
        120.0,
        "Seconds for one call of a reward or an environment, or between an agent's calls",
        read_by=REWARD_COMMANDS,
    )
    concurrency: Annotated[PositiveCount, Field(le=4096)] = setting(
        64,
        "Episodes in flight at once, and calls of reward functions, over all ranks",
        read_by=REWARD_COMMANDS,
        on_resume="free",
    )
    isolate: bool | None = setting(
        None,
        "Run your code in forked processes, side by side. Unset: unless its import holds what a fork would break",
        read_by=REWARD_COMMANDS,
    )
    spread: bool | None = setting(
        None,
        "Run your code and reward models on all data ranks. Unset: unless the code is seen to need rank 0 or its node",
        read_by=REWARD_COMMANDS,
        on_resume="free",
    )
    max_staleness: Annotated[Count, Field(le=64)] = setting(
        0, "Steps that a sample may lag behind the policy that trains on it"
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

    @model_validator(mode="before")
    @classmethod
    def _default_turns(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if gym_task(str(values.get("environment"))) is not None:
            return {"max_turns": 1} | values
        return {"max_turns": _AGENT_TURNS} | values if values.get("agent") else values

    @model_validator(mode="after")
    def _check_companions(self) -> Self:
        if self.regex and "regex" not in self.reward:
            raise ValueError("rl.regex is the pattern of the regex reward; add regex to rl.reward")
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"rl.reward_weights has {len(self.reward_weights)} entries, and rl.reward has {len(self.reward)} "
                "different ones; give one weight for each"
            )
        if self.environment and self.agent:
            raise ValueError("rl.environment and rl.agent both play the episodes; keep one")
        if not self.has_episodes and self.max_turns != RlSettings.model_fields["max_turns"].default:
            raise ValueError("rl.max_turns bounds episodes, and needs rl.environment or rl.agent")
        if gym_task(self.environment) is not None and self.max_turns > 1:
            raise ValueError("reasoning-gym's tasks have one turn; remove rl.max_turns")
        if self.max_staleness and self.offload_optimizer:
            raise ValueError(
                "rl.offload_optimizer lends the optimizer's memory to the KV cache, which rl.max_staleness keeps "
                "during training too; remove one"
            )
        return self

    @property
    def has_episodes(self) -> bool:
        return bool(self.environment or self.agent)


_BETA = "Scale of the log-ratios; a larger one stays nearer the starting policy"
_SFT_COEF = "Weight of an added SFT loss on the better answers"


class PreferenceSettings(Section):
    """An algorithm that trains on preferences. Its section has its name, and holds the options of its loss."""

    learning_rates: ClassVar[LearningRates]
    scoring_passes: ClassVar[int]  # forward passes in a step besides training's own; 0 if there is no reference policy
    takes_pairs: ClassVar[bool] = True  # or else single answers, each with a label


class DpoSettings(PreferenceSettings, read_by="dpo plan verify eval", on_resume="logged"):
    learning_rates = LEARNING_RATES
    scoring_passes = 1

    beta: PositiveAmount = setting(0.1, _BETA)
    sft_coef: Amount = setting(0.0, _SFT_COEF)


class IpoSettings(PreferenceSettings, read_by="ipo plan verify eval", on_resume="logged"):
    learning_rates = LearningRates(lora=2e-5, full=1e-6)
    scoring_passes = 1

    beta: PositiveAmount = setting(0.1, "The answers' log-ratios per token are pulled 1 / (2 beta) apart")
    sft_coef: Amount = setting(0.0, _SFT_COEF)


class SimpoSettings(PreferenceSettings, read_by="simpo plan verify eval", on_resume="logged"):
    learning_rates = LearningRates(lora=2e-5, full=1e-6)
    scoring_passes = 0

    beta: PositiveAmount = setting(2.0, "Scale of the answers' log-probabilities per token")
    gamma: Amount = setting(1.0, "The margin that the chosen answer should win by")
    sft_coef: Amount = setting(0.0, _SFT_COEF)


class OrpoSettings(PreferenceSettings, read_by="orpo plan verify eval", on_resume="logged"):
    learning_rates = LearningRates(lora=1e-4, full=8e-6)
    scoring_passes = 0

    beta: PositiveAmount = setting(0.1, "Weight of the odds ratio's loss, the paper's lambda")
    sft_coef: Amount = setting(1.0, "Weight of the SFT loss on the chosen answers")


class KtoSettings(PreferenceSettings, read_by="kto plan verify eval", on_resume="logged"):
    learning_rates = LearningRates(lora=2e-5, full=1e-6)
    scoring_passes = 3  # the reference, and both policies for the KL estimate
    takes_pairs = False

    beta: PositiveAmount = setting(0.1, _BETA)
    desirable_weight: PositiveAmount = setting(1.0, "Weight of the loss of an answer that is labelled true")
    undesirable_weight: PositiveAmount = setting(1.0, "Weight of the loss of an answer that is labelled false")
    sft_coef: Amount = setting(0.0, _SFT_COEF)
