"""What a setting is declared with: the types of values, the commands that read it, and its section."""

from os import PathLike
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _names(value: Any) -> Any:
    """Splits a comma-separated string, or a list of them, into names without repeats."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
        return value
    names = [name.strip() for entry in entries for name in entry.split(",")]
    if "" in names:
        raise ValueError("has an empty entry")
    return tuple(dict.fromkeys(names))


def _numbers(value: Any) -> Any:
    """Takes one number, or a comma-separated string of them, as a list."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value


def as_text(value: Any) -> Any:
    """Python callers give paths, and YAML reads a folder such as 2024 as a number."""
    return str(value) if isinstance(value, PathLike) or type(value) is int else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_Number = BeforeValidator(_not_boolean)
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Text = Annotated[str, Field(min_length=1)]
Number = Annotated[float, _Number]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_numbers)]
Count = Annotated[int, Field(ge=0, lt=2**63), _Number]
PositiveCount = Annotated[int, Field(gt=0, lt=2**63), _Number]
Amount = Annotated[float, Field(ge=0), _Number]
PositiveAmount = Annotated[float, Field(gt=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
Rank = Annotated[int, Field(gt=0, le=4096), _Number]
Degree = Annotated[int, Field(gt=0, le=2**14), _Number]
Texts = Annotated[tuple[Text, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]

OnResume = Literal[
    "free",  # may change
    "logged",  # may change, and is logged because it changes the results from there on
    "fixed",  # may not change: the saved state would mean something else
    "adapter_shape",  # fixed, except in a warm start, where the loaded adapter gives the shape
    "same_content",  # names files, which may move but whose content must stay the same
    "same_tokens",  # may change as long as the data gives the same tokens
]

Quantize = Literal["auto", "none", "bfloat16", "mxfp4", "nf4"]
PreferenceAlgorithmName = Literal["dpo", "ipo", "simpo", "orpo", "kto"]  # each has a section and a loss of its name

# `read_by` lists commands. The others of these stand for `train` with only that algorithm, or that kind of algorithm.
TRAINING_READERS = frozenset(("train", "sft", "rl", "distill", *get_args(PreferenceAlgorithmName)))
STEP_COMMANDS = "train plan verify"  # these run a training step, or examine one
MODEL_COMMANDS = f"{STEP_COMMANDS} score generate chat eval serve"
TEXT_COMMANDS = f"{MODEL_COMMANDS} data convert merge"
ALL_COMMANDS = f"{MODEL_COMMANDS} data targets inspect convert merge"
REWARD_COMMANDS = "rl plan verify eval"
SAMPLING_COMMANDS = f"{REWARD_COMMANDS} generate chat data"


def setting(default: Any, description: str, **declaration: Any) -> Any:
    """The keywords are `read_by` and `on_resume`. Each defaults to the one in the section's class statement."""
    return Field(default=default, description=description, json_schema_extra=declaration)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    declaration: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **declaration: Any) -> None:
        super().__init_subclass__()
        cls.declaration = declaration
