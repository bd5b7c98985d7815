"""A whole recipe, and the table of all settings with their types, defaults, readers and rules for a resume.

`--help`, the checks on unread keys and on resumed runs, and docs/settings.md all derive from these declarations.
This module imports no torch, so that `--help` is quick.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self, cast, get_args

from pydantic import field_validator, model_validator

from graftwork.config.fields import (
    ALL_COMMANDS,
    MODEL_COMMANDS,
    STEP_COMMANDS,
    TRAINING_READERS,
    Count,
    OnResume,
    PositiveAmount,
    PreferenceAlgorithmName,
    Quantize,
    Section,
    Text,
    setting,
)
from graftwork.config.sections.data import DataSettings
from graftwork.config.sections.distill import DistillSettings
from graftwork.config.sections.lora import LoraSettings
from graftwork.config.sections.objectives import (
    LEARNING_RATES,
    DpoSettings,
    IpoSettings,
    KtoSettings,
    OrpoSettings,
    PreferenceSettings,
    RlSettings,
    SimpoSettings,
)
from graftwork.config.sections.parallel import MoeSettings, ParallelSettings
from graftwork.config.sections.sampling import SamplingSettings
from graftwork.config.sections.serve import ServeSettings
from graftwork.config.sections.training import OptimSettings, ReportSettings, TrainSettings

RlAlgorithmName = Literal["grpo", "gspo", "dapo", "dr_grpo", "cispo"]  # trainers/rl.py defines what each does


class Settings(Section):
    """A whole recipe. Build one with `load_settings`."""

    model: Text = setting(..., "Hub id or folder", read_by=ALL_COMMANDS, on_resume="same_content")
    adapter: Text | None = setting(
        None,
        "A PEFT adapter, a checkpoint or a run's folder: the warm start for train, and what other commands use",
        read_by=f"{MODEL_COMMANDS} data inspect convert merge",
        on_resume="same_content",
    )
    backend: Literal["auto", "native", "transformers"] = setting(
        "auto",
        "What runs the model; auto is graftwork's own decoder where the model has a native family",
        read_by=ALL_COMMANDS,
        on_resume="logged",
    )
    trust_remote_code: bool = setting(
        False, "Let transformers run Python code from the model's folder", read_by=ALL_COMMANDS, on_resume="free"
    )
    algorithm: Literal["sft", RlAlgorithmName, PreferenceAlgorithmName, "distill"] = setting(
        "sft", "The training objective", read_by=f"{STEP_COMMANDS} score eval data", on_resume="fixed"
    )
    tuning: Literal["lora", "full"] = setting(
        "lora", "Train adapters, or every weight", read_by=f"{STEP_COMMANDS} serve", on_resume="fixed"
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Compute type; trained state is always fp32", read_by=f"{MODEL_COMMANDS} data merge", on_resume="logged"
    )
    quantize: Quantize = setting(
        "auto",
        "The frozen base's format; auto keeps the checkpoint's if the kernels can read it, and changes no value",
        read_by=f"{MODEL_COMMANDS} merge",
        on_resume="logged",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where to compute", read_by=f"{MODEL_COMMANDS} data", on_resume="free"
    )
    memory_gib: PositiveAmount | None = setting(
        None,
        "The most memory that a rank may take on its device (on a CPU, its resident size). Unset: what is free",
        read_by=MODEL_COMMANDS,
        on_resume="free",
    )
    offload: Literal["auto", "none", "host", "disk"] = setting(
        "auto",
        "Where frozen weights wait between uses; auto moves only what does not fit, to the host and then to disk",
        read_by=MODEL_COMMANDS,
        on_resume="free",
    )
    kernels: Literal["auto", "compiled", "torch"] = setting(
        "auto",
        "graftwork's own kernels (C++ on a CPU, Triton for bf16 on CUDA), or PyTorch's alone",
        read_by=f"{MODEL_COMMANDS} data",
        on_resume="logged",
    )
    batch_invariant: bool = setting(
        False,
        "Require each token's log-probability to be the same, bit for bit, in any batch and in sampling as in training",
        read_by=MODEL_COMMANDS,
        on_resume="logged",
    )
    seed: Count = setting(
        0,
        "Fixes initialization, data order, dropout and sampling",
        read_by="train generate chat eval serve data",
        on_resume="fixed",
    )
    output: Text | None = setting(
        None,
        "The run's folder, or the server's. Unset: runs/MODEL-DATA or runs/MODEL-serve",
        read_by="train serve convert merge",
        on_resume="free",
    )
    resume: bool = setting(
        False, "Continue the run in output from its last checkpoint", read_by="train", on_resume="free"
    )
    prompt: Text | None = setting(
        None, "The text that generate answers, instead of the rows of data.eval", read_by="generate", on_resume="free"
    )
    system: Text | None = setting(None, "The system prompt that chat begins with", read_by="chat", on_resume="free")
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    lora: LoraSettings = LoraSettings()
    moe: MoeSettings = MoeSettings()
    parallel: ParallelSettings = ParallelSettings()
    sampling: SamplingSettings = SamplingSettings()
    rl: RlSettings = RlSettings()
    dpo: DpoSettings = DpoSettings()
    ipo: IpoSettings = IpoSettings()
    simpo: SimpoSettings = SimpoSettings()
    orpo: OrpoSettings = OrpoSettings()
    kto: KtoSettings = KtoSettings()
    distill: DistillSettings = DistillSettings()
    report: ReportSettings = ReportSettings()
    serve: ServeSettings = ServeSettings()

    @field_validator("algorithm", mode="before")
    @classmethod
    def _refuse_ppo(cls, value: Any) -> Any:
        if value == "ppo":
            raise ValueError("PPO needs a critic, and graftwork has none; grpo uses the same clipped objective")
        return value

    @model_validator(mode="after")
    def _check_tuning(self) -> Self:
        if self.tuning == "lora" and self.moe.aux_loss_coef:
            raise ValueError("moe.aux_loss_coef trains the router, which is frozen under LoRA; set tuning=full")
        if self.lora.fused_columns != "by_rank" and not self.adapter:
            raise ValueError("lora.fused_columns describes adapter=, which is not set")
        if self.tuning == "full" and self.quantize not in ("auto", "none"):
            raise ValueError(f"quantize={self.quantize} is for a frozen base, and tuning=full trains it; remove one")
        if self.tuning == "full" and self.adapter:
            raise ValueError("tuning=full trains no adapter; remove adapter=, or set tuning=lora")
        if self.tuning == "full" and (changed := self.lora.model_dump(exclude_defaults=True)):
            raise ValueError(f"lora.{next(iter(changed))} has no effect under tuning=full; remove it")
        return self

    @model_validator(mode="after")
    def _check_offload(self) -> Self:
        if self.offload not in ("host", "disk"):
            return self
        offload = f"offload={self.offload}"
        if self.tuning == "full":
            raise ValueError(
                f"{offload} streams frozen weights and never writes them back, and tuning=full changes every weight; "
                "use tuning=lora, or shard the weights with parallel.fsdp"
            )
        if self.parallel.fsdp:
            raise ValueError(f"{offload} and parallel.fsdp both bring in a layer's weights as it runs; remove one")
        if self.parallel.pp > 1:
            raise ValueError(
                f"{offload} takes a whole batch through one layer at a time, which would leave all but one pipeline "
                "stage idle; use parallel.dp, tp or ep in place of parallel.pp"
            )
        return self

    @property
    def is_rl(self) -> bool:
        """Whether the run trains on its own samples."""
        return self.distill.on_policy if self.algorithm == "distill" else self.algorithm in get_args(RlAlgorithmName)

    @property
    def uses_reward(self) -> bool:
        """Whether rewards give advantages. In distillation without `rl.reward`, an episode's is only recorded."""
        return self.is_rl and (self.algorithm != "distill" or bool(self.rl.reward))

    @property
    def has_teacher(self) -> bool:
        return self.algorithm == "distill" or bool(self.distill.teacher or self.distill.teacher_adapter)

    @property
    def distills_on_data(self) -> bool:
        return self.has_teacher and not self.distill.on_policy

    @property
    def preference(self) -> PreferenceSettings | None:
        """The algorithm's own section, if it trains on preferences."""
        return getattr(self, self.algorithm) if self.algorithm in get_args(PreferenceAlgorithmName) else None

    @property
    def scoring_passes(self) -> int:
        """The forward passes that a step makes in order to compare the policy with its reference."""
        return self.preference.scoring_passes if self.preference else int(bool(self.rl.kl_coef))

    @property
    def uses_reference(self) -> bool:
        return self.scoring_passes > 0

    @property
    def token_limit(self) -> int:
        """The most tokens that the model writes in one completion, over all its turns."""
        return self.sampling.max_new_tokens * (self.rl.max_turns if self.rl.has_episodes else 1)

    @property
    def learning_rate(self) -> float:
        if self.optim.lr is not None:
            return self.optim.lr
        rates = self.preference.learning_rates if self.preference else LEARNING_RATES
        return rates.lora if self.tuning == "lora" else rates.full


class SettingSpec(NamedTuple):
    """What a setting's field and its section declare."""

    annotation: Any
    default: Any
    description: str | None
    read_by: list[str]
    on_resume: OnResume


def _specs(section: type[Section], prefix: str = "") -> Iterator[tuple[str, SettingSpec]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _specs(type(field.default), f"{prefix}{name}.")
            continue
        declared = section.declaration | cast(dict[str, Any], field.json_schema_extra or {})
        assert declared.keys() == {"read_by", "on_resume"}, f"{prefix}{name} must declare read_by and on_resume"
        read_by, on_resume = declared["read_by"].split(), declared["on_resume"]
        assert {*read_by} <= {*ALL_COMMANDS.split(), *TRAINING_READERS}, f"{prefix}{name} names an unknown reader"
        assert on_resume in get_args(OnResume), f"{prefix}{name} has an unknown on_resume"
        default = None if field.is_required() else field.default
        yield prefix + name, SettingSpec(field.annotation, default, field.description, read_by, on_resume)


SETTINGS = dict(_specs(Settings))  # by dotted key
