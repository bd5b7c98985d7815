"""Every setting: its type, default and help line, who reads it, and whether a resume may change it.

`--help`, the checks on unread keys and on resumed runs, and docs/settings.md all derive from these declarations.
This module imports no torch, so that `--help` is quick.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, cast, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator


def _names(value: Any) -> Any:
    """Splits a comma-separated string, or a list of them, into names without repeats."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
        return value
    names = [name.strip() for entry in entries for name in entry.split(",")]
    if "" in names:
        raise ValueError("has an empty entry")
    return tuple(dict.fromkeys(names))


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_Number = BeforeValidator(_not_boolean)
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**63), _Number]
PositiveCount = Annotated[int, Field(gt=0, lt=2**63), _Number]
Amount = Annotated[float, Field(ge=0), _Number]
PositiveAmount = Annotated[float, Field(gt=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
Rank = Annotated[int, Field(gt=0, le=4096), _Number]
Degree = Annotated[int, Field(gt=0, le=2**14), _Number]
Recompute = Literal["none", "attention", "selective", "full"]
Quantize = Literal["auto", "none", "bfloat16", "mxfp4", "nf4"]
Texts = Annotated[tuple[Text, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]

RlAlgorithmName = Literal["grpo", "gspo", "dapo", "dr_grpo", "cispo"]  # trainers/rl.py defines what each does

OnResume = Literal[
    "free",  # may change
    "logged",  # may change, and is logged because it changes the results from there on
    "fixed",  # may not change: the saved state would mean something else
    "adapter_shape",  # fixed, except in a warm start, where the loaded adapter gives the shape
    "same_content",  # names files, which may move but whose content must stay the same
    "same_tokens",  # may change as long as the data gives the same tokens
]

# `read_by` lists commands. "sft", "dpo" and "rl" stand for `train` with only that kind of algorithm.
_STEP = "train plan verify"  # these run a training step, or examine one
_MODEL = f"{_STEP} score generate eval serve"
_TEXT = f"{_MODEL} data convert merge"
_ALL = f"{_MODEL} data targets inspect convert merge"
_REWARD = "rl plan verify eval"
_SAMPLING = f"{_REWARD} generate data"


def _setting(default: Any, description: str, **declaration: Any) -> Any:
    """The keywords are `read_by` and `on_resume`. Each defaults to the one in the section's class statement."""
    return Field(default=default, description=description, json_schema_extra=declaration)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    declaration: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **declaration: Any) -> None:
        super().__init_subclass__()
        cls.declaration = declaration


class DataSettings(Section, read_by=f"{_STEP} score generate eval data", on_resume="same_tokens"):
    train: Text | None = _setting(
        None,
        "A file, a folder, a glob or a hub data set (owner/name[:config][@split])",
        read_by="train generate eval data",
        on_resume="same_content",
    )
    eval: Text | None = _setting(
        None, "Rows to validate on, score or evaluate, in the same forms", read_by="train score generate eval data"
    )
    holdout: Amount = _setting(
        0,
        "Rows of data.train to validate on instead: a count, or a share below 1",
        read_by="train generate eval",
        on_resume="fixed",
    )
    max_length: Annotated[int, Field(ge=2)] | None = _setting(
        None, "Longer rows are truncated and counted. Unset: 4096, or the model's context if shorter"
    )
    shuffle: bool = _setting(True, "Shuffle the rows anew in each epoch", read_by="train", on_resume="fixed")
    prompt: Text | None = _setting(None, "The column that holds the prompt")
    completion: Text | None = _setting(
        None, "The column that holds the completion", read_by="sft rl plan verify score eval data"
    )
    template: Text = _setting(
        "auto", "auto (the adapter's chat template, or the model's), model, none or a Jinja file", read_by=_TEXT
    )
    template_args: dict[str, Any] = _setting({}, "Chat template variables, such as enable_thinking", read_by=_TEXT)

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        if self.holdout >= 1 and self.holdout != int(self.holdout):
            raise ValueError(f"data.holdout={self.holdout} is neither a whole number of rows nor a share below 1")
        return self


class TrainSettings(Section, read_by=_STEP, on_resume="free"):
    steps: PositiveCount | None = _setting(None, "Batches to train on, instead of train.epochs", on_resume="logged")
    epochs: PositiveAmount | None = _setting(None, "Passes over the data. Unset: 1", on_resume="logged")
    batch_size: PositiveCount = _setting(8, "Rows (prompts in RL) in one step, over all ranks", on_resume="fixed")
    micro_batch_tokens: PositiveCount | None = _setting(
        None,
        "Tokens in one forward pass. Changes memory and speed, never results. Unset: chosen to fit memory_gib",
        read_by=_MODEL,
    )
    recompute: Literal["auto", Recompute] = _setting(
        "auto",
        "Activation checkpointing; auto recomputes only as much as memory_gib requires",
        read_by=f"{_STEP} serve",
    )
    save_every: Count = _setting(100, "Steps between checkpoints; 0 saves only the last step")
    eval_every: Count = _setting(100, "Steps between validations; 0 validates only at the start and the end")
    keep_checkpoints: PositiveCount = _setting(2, "Newest checkpoints to keep")

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give train.steps or train.epochs, not both")
        return self


class OptimSettings(Section, read_by=_STEP, on_resume="logged"):
    name: Literal["adamw", "sgd"] = _setting("adamw", "The optimizer; sgd has no momentum", on_resume="fixed")
    lr: Amount | None = _setting(None, "Peak learning rate. Unset: 2e-4 for LoRA, 1e-5 for full tuning")
    schedule: Literal["constant", "cosine", "linear"] = _setting("cosine", "How the rate falls after warm-up")
    warmup_steps: Count | None = _setting(None, "Steps of linear warm-up. Unset: 5% of the run, at most 100")
    clip: Amount = _setting(1.0, "Largest gradient norm; 0 is off")
    weight_decay: Amount = _setting(0.0, "Weight decay of matrices; norms and biases have none")
    betas: tuple[Fraction, Fraction] = _setting((0.9, 0.999), "AdamW's moment decays")
    eps: PositiveAmount = _setting(1e-8, "AdamW's epsilon")

    @model_validator(mode="after")
    def _check_adamw_keys(self) -> Self:
        for key in ("betas", "eps"):
            if self.name == "sgd" and getattr(self, key) != OptimSettings.model_fields[key].default:
                raise ValueError(f"optim.{key} belongs to adamw; remove it for optim.name=sgd")
        return self


class LoraSettings(Section, read_by=f"{_STEP} serve", on_resume="adapter_shape"):
    rank: Rank = _setting(16, "Rank of each adapter")
    alpha: PositiveAmount = _setting(32.0, "An update is scaled by alpha / rank")
    dropout: Fraction = _setting(0.0, "Dropout on each adapter's input. Unset: a warm start's", on_resume="logged")
    targets: Names = _setting(
        ("all-linear",),
        "Groups (attn, mlp, unembed), names or globs; all-linear is attn,mlp",
        read_by=f"{_STEP} serve targets",
    )
    exclude: Names = _setting((), "Groups, names or globs to leave out", read_by=f"{_STEP} serve targets")
    experts: Literal["fused", "separate", "shared_outer"] = _setting(
        "fused",
        "An expert's gate and up share one A or have one each, or all experts share the hidden-side matrices",
        read_by=f"{_STEP} serve targets",
    )
    moe_rank_scaling: bool = _setting(False, "Routed experts get rank // top-k; alpha stays")
    rslora: bool = _setting(False, "Scale by alpha / sqrt(rank)")
    rank_pattern: dict[str, Rank] = _setting({}, "Other ranks by group, name or glob; the first match wins")
    alpha_pattern: dict[str, PositiveAmount] = _setting({}, "Other alphas, in the same way")
    export: Literal["auto", "per_expert", "fused", "shared_outer", "inkling"] = _setting(
        "auto",
        "Layout of exported expert tensors; auto is the one that PEFT loads exactly",
        read_by=f"{_STEP} serve convert",
        on_resume="free",
    )
    uniform_rank: bool = _setting(
        False,
        "Export with one rank and alpha, for readers that ignore patterns",
        read_by=f"{_STEP} serve convert",
        on_resume="free",
    )
    fused_columns: Literal["by_rank", "by_expert"] = _setting(
        "by_rank",
        "The column order of a fused B in adapter=: PEFT's, or that of older Unsloth versions",
        read_by=_ALL,
        on_resume="free",
    )


class MoeSettings(Section, read_by=_MODEL, on_resume="free"):
    experts: Literal["auto", "torch_mm", "loop", "streamed"] = _setting("auto", "The kernel that runs routed experts")
    dispatcher: Literal["auto", "all_to_all", "hybridep"] = _setting(
        "auto", "How tokens reach other ranks' experts; auto is hybridep where it can run"
    )
    aux_loss_coef: Amount = _setting(
        0.0, "Weight of the router's load-balancing loss, for tuning=full", read_by=f"{_STEP} serve", on_resume="logged"
    )


class ParallelSettings(Section, read_by=_MODEL, on_resume="free"):
    dp: Degree = _setting(1, "Data replicas. A job has dp x tp x pp ranks")
    tp: Degree = _setting(1, "Ranks that split each layer, the embedding and the head")
    pp: Degree = _setting(1, "Pipeline stages")
    ep: Degree = _setting(1, "Ranks that split the routed experts. It reuses ranks, and divides dp x tp")
    fsdp: bool = _setting(False, "Shard the base's weights over the data replicas")
    reshard_after_forward: bool = _setting(True, "Under fsdp, free a layer's weights between forward and backward")
    timeout: Annotated[PositiveAmount, Field(le=10**6)] = _setting(600.0, "Seconds that a rank waits for the others")

    @model_validator(mode="after")
    def _check_fsdp(self) -> Self:
        if self.fsdp and self.dp == 1:
            raise ValueError("parallel.fsdp shards over data replicas; raise parallel.dp, or set parallel.fsdp=false")
        if not self.fsdp and not self.reshard_after_forward:
            raise ValueError("parallel.reshard_after_forward needs parallel.fsdp=true")
        return self


class SamplingSettings(Section, read_by=_SAMPLING, on_resume="logged"):
    n: Annotated[PositiveCount, Field(le=65_536)] | None = _setting(
        None, "Samples per prompt: the group size in RL. Unset: 8 in RL, 1 elsewhere"
    )
    max_new_tokens: PositiveCount = _setting(256, "Tokens in a completion, or in one turn of an episode")
    temperature: Amount = _setting(1.0, "0 is greedy")
    top_p: Annotated[PositiveAmount, Field(le=1)] = _setting(
        1.0, "Sample among the most probable tokens, up to this total probability"
    )
    top_k: Count = _setting(0, "Sample among this many of the most probable tokens; 0 is off")
    stop: Texts = _setting((), "A text, or a list of texts, that ends a completion")
    max_batch: PositiveCount = _setting(256, "Samples decoded together", read_by=f"{_SAMPLING} serve")
    cache_gib: PositiveAmount = _setting(
        4.0,
        "Memory limit of the KV cache, which grows as needed. Unset: what memory_gib leaves; at most 4 on a CPU",
        read_by=f"{_SAMPLING} serve",
        on_resume="free",
    )

    @property
    def cache_limit(self) -> float | None:
        """`cache_gib` if it was given. Otherwise the engine sizes the cache."""
        return self.cache_gib if "cache_gib" in self.model_fields_set else None

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, value: float) -> float:
        if 0 < value < 1e-4:
            raise ValueError("should be 0, for greedy, or at least 1e-4")
        return value


class RlSettings(Section, read_by="rl plan verify", on_resume="logged"):
    reward: Names = _setting(
        (), "exact_match, number, regex, math or file.py:function; a list is summed", read_by=_REWARD
    )
    regex: Text | None = _setting(
        None, "What the regex reward searches for. Unset: each row's pattern column", read_by=_REWARD
    )
    environment: Text | None = _setting(None, "file.py:Class, which answers each turn of an episode", read_by=_REWARD)
    max_turns: PositiveCount = _setting(8, "The model's turns in an episode", read_by=_REWARD)
    timeout: PositiveAmount = _setting(120.0, "Seconds for one call of a reward or an environment", read_by=_REWARD)
    epochs: PositiveCount = _setting(1, "Passes over a rollout batch")
    minibatches: PositiveCount = _setting(1, "Optimizer steps per pass")
    clip_low: Annotated[Amount, Field(le=1)] | None = _setting(
        None, "The ratio's lower bound is 1 - this. Unset: 0.2; GSPO 3e-4"
    )
    clip_high: Amount | None = _setting(None, "Its upper bound is 1 + this. Unset: 0.2; GSPO 4e-4; DAPO 0.28")
    kl_coef: Amount = _setting(0.0, "Weight of the KL divergence from the starting policy")
    routing_replay: bool = _setting(
        True, "Training reuses the sampler's expert choices", read_by="rl plan verify serve"
    )
    resample: Count | None = _setting(
        None, "Extra rollouts per step, to replace groups whose rewards are all equal. Unset: 0; DAPO 3"
    )
    overlong_tokens: Count | None = _setting(
        None, "Last tokens of the limit over which a penalty grows to -1. Unset: 0; DAPO a fifth of the limit"
    )
    mask_truncated: bool = _setting(False, "Do not train on completions that were truncated at the token limit")
    offload_optimizer: bool = _setting(False, "Keep optimizer state on the host during rollout")

    @model_validator(mode="after")
    def _check_companions(self) -> Self:
        if self.regex and "regex" not in self.reward:
            raise ValueError("rl.regex is the pattern of the regex reward; add regex to rl.reward")
        if not self.environment and self.max_turns != RlSettings.model_fields["max_turns"].default:
            raise ValueError("rl.max_turns bounds episodes, and needs rl.environment")
        return self


class DpoSettings(Section, read_by="dpo plan verify eval", on_resume="logged"):
    beta: PositiveAmount = _setting(0.1, "Scale of the log-ratios; a larger one stays nearer the starting policy")


class ReportSettings(Section, read_by="train", on_resume="free"):
    tensorboard: bool = _setting(False, "Write TensorBoard events to the run's tensorboard/ folder")
    wandb: Text | None = _setting(None, "The Weights & Biases project to log to")


class ServeSettings(Section, read_by="serve", on_resume="free"):
    host: Text = _setting("127.0.0.1", "The address to listen on. Any but a loopback one needs an API key")
    port: Annotated[Count, Field(le=65_535)] = _setting(8000, "The port; 0 takes a free one")
    api_key: Text | None = _setting(None, "The key that clients must send. Unset: GRAFTWORK_API_KEY, if that is set")
    adapter_roots: Texts = _setting((), "A folder, or a list of folders, from within which clients may load adapters")
    max_body_mib: PositiveCount = _setting(16, "Size of a request's body")
    max_length: Annotated[PositiveCount, Field(ge=2)] = _setting(
        32_768, "Tokens in a datum, or in a prompt and its answer; never more than the model's context"
    )
    max_new_tokens: PositiveCount = _setting(4096, "Tokens in an answer, and the default where a request gives none")
    max_n: PositiveCount = _setting(128, "Samples in one request")
    max_rank: Rank = _setting(128, "Rank of a client's adapter")
    max_adapters: Annotated[PositiveCount, Field(ge=2)] = _setting(
        32, "Adapters in memory. Samplers beyond these wait on disk"
    )
    max_snapshots: PositiveCount = _setting(64, "Newest unnamed samplers that a training client keeps")
    max_queue: PositiveCount = _setting(1024, "Calls that are waiting or running")
    route_cache_mib: PositiveCount = _setting(
        1024, "Memory for the expert choices of recent Tinker samples, which training on them replays"
    )
    session_timeout: PositiveAmount = _setting(300.0, "Seconds of silence after which a Tinker session is ended")


class Settings(Section):
    """A whole recipe. Build one with `load_settings`."""

    model: Text = _setting(..., "Hub id or folder", read_by=_ALL, on_resume="same_content")
    adapter: Text | None = _setting(
        None,
        "A PEFT adapter, a checkpoint or a run's folder: the warm start for train, and what other commands use",
        read_by=f"{_MODEL} data inspect convert merge",
        on_resume="same_content",
    )
    backend: Literal["auto", "native", "transformers"] = _setting(
        "auto",
        "What runs the model; auto is graftwork's own decoder where the model has a native family",
        read_by=_ALL,
        on_resume="logged",
    )
    trust_remote_code: bool = _setting(
        False, "Let transformers run Python code from the model's folder", read_by=_ALL, on_resume="free"
    )
    algorithm: Literal["sft", RlAlgorithmName, "dpo"] = _setting(
        "sft", "The training objective", read_by=f"{_STEP} score eval data", on_resume="fixed"
    )
    tuning: Literal["lora", "full"] = _setting(
        "lora", "Train adapters, or every weight", read_by=f"{_STEP} serve", on_resume="fixed"
    )
    dtype: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "Compute type; trained state is always fp32", read_by=f"{_MODEL} data merge", on_resume="logged"
    )
    quantize: Quantize = _setting(
        "auto",
        "The frozen base's format; auto keeps the checkpoint's if the kernels can read it, and changes no value",
        read_by=f"{_MODEL} merge",
        on_resume="logged",
    )
    device: Literal["auto", "cpu", "cuda"] = _setting(
        "auto", "Where to compute", read_by=f"{_MODEL} data", on_resume="free"
    )
    memory_gib: PositiveAmount | None = _setting(
        None,
        "The most memory that a rank may take on its device (on a CPU, its resident size). Unset: what is free",
        read_by=_MODEL,
        on_resume="free",
    )
    offload: Literal["auto", "none", "host", "disk"] = _setting(
        "auto",
        "Where frozen weights wait between uses; auto moves only what does not fit, to the host and then to disk",
        read_by=_MODEL,
        on_resume="free",
    )
    kernels: Literal["auto", "compiled", "torch"] = _setting(
        "auto",
        "graftwork's own kernels (C++ on a CPU, Triton for bf16 on CUDA), or PyTorch's alone",
        read_by=f"{_MODEL} data",
        on_resume="logged",
    )
    batch_invariant: bool = _setting(
        False,
        "Require each token's log-probability to be the same, bit for bit, in any batch and in sampling as in training",
        read_by=_MODEL,
        on_resume="logged",
    )
    seed: Count = _setting(
        0,
        "Fixes initialization, data order, dropout and sampling",
        read_by="train generate eval serve",
        on_resume="fixed",
    )
    output: Text | None = _setting(
        None,
        "The run's folder, or the server's. Unset: runs/MODEL-DATA or runs/MODEL-serve",
        read_by="train serve convert merge",
        on_resume="free",
    )
    resume: bool = _setting(
        False, "Continue the run in output from its last checkpoint", read_by="train", on_resume="free"
    )
    prompt: Text | None = _setting(
        None, "The text that generate answers, instead of the rows of data.eval", read_by="generate", on_resume="free"
    )
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    lora: LoraSettings = LoraSettings()
    moe: MoeSettings = MoeSettings()
    parallel: ParallelSettings = ParallelSettings()
    sampling: SamplingSettings = SamplingSettings()
    rl: RlSettings = RlSettings()
    dpo: DpoSettings = DpoSettings()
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
    def _check_pipeline(self) -> Self:
        if self.is_rl and self.parallel.pp > 1:
            raise ValueError(
                f"algorithm={self.algorithm} samples, which parallel.pp above 1 cannot; use tp, ep or fsdp"
            )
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
        return self.algorithm in get_args(RlAlgorithmName)

    @property
    def token_limit(self) -> int:
        """The most tokens that the model writes in one completion, over all its turns."""
        return self.sampling.max_new_tokens * (self.rl.max_turns if self.rl.environment else 1)

    @property
    def learning_rate(self) -> float:
        if self.optim.lr is not None:
            return self.optim.lr
        return 2e-4 if self.tuning == "lora" else 1e-5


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
        assert {*read_by} <= {*_ALL.split(), "sft", "dpo", "rl"}, f"{prefix}{name} names an unknown reader"
        assert on_resume in get_args(OnResume), f"{prefix}{name} has an unknown on_resume"
        default = None if field.is_required() else field.default
        yield prefix + name, SettingSpec(field.annotation, default, field.description, read_by, on_resume)


SETTINGS = dict(_specs(Settings))  # by dotted key
