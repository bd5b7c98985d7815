"""Which rows are read, and how they become tokens."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from graftwork.config.fields import STEP_COMMANDS, TEXT_COMMANDS, Amount, PositiveCount, Section, Text, Texts, setting
from graftwork.config.sources import DataSource, Sources, resolve_sources


class DataSettings(Section, read_by=f"{STEP_COMMANDS} score generate eval data", on_resume="same_tokens"):
    train: Sources = setting(
        None,
        "A file, a folder, a glob or a hub data set (owner/name[:config][@split]), or a list of them. An entry may be "
        "a map of path, weight, max_rows, name, prompt and completion. Unset: the tasks of rl.environment or rl.agent",
        read_by="train generate eval data",
        on_resume="same_content",
    )
    eval: Sources = setting(
        None, "Rows to validate on, score or evaluate, in the same forms", read_by="train score generate eval data"
    )
    max_rows: PositiveCount | None = setting(
        None, "Read only the first so many rows of each source", read_by="train score generate eval data"
    )
    holdout: Amount = setting(
        0,
        "Rows of data.train to validate on instead: a count, or a share below 1",
        read_by="train generate eval",
        on_resume="fixed",
    )
    max_length: Annotated[int, Field(ge=2)] | None = setting(
        None, "The most tokens in a row. Unset: 4096, or the model's context if shorter"
    )
    overflow: Literal["truncate", "drop", "split"] = setting(
        "truncate",
        "What becomes of a row past data.max_length; split makes further rows of a document, and truncates the others",
        read_by="train score eval data",
    )
    shuffle: bool = setting(True, "Shuffle the rows anew in each epoch", read_by="train", on_resume="fixed")
    prompt: Text | None = setting(None, "The column that holds the prompt")
    completion: Text | None = setting(
        None, "The column that holds the completion", read_by="sft kto rl plan verify score eval data"
    )
    label: Text | None = setting(
        None, "The column that holds KTO's true or false. Unset: kto_tag or label", read_by="kto score eval data"
    )
    template: Text = setting(
        "auto",
        "auto (the adapter's chat template, or the model's), model, none, chatml, llama3, plain or a Jinja file",
        read_by=TEXT_COMMANDS,
    )
    new_tokens: Texts = setting(
        (),
        "Special tokens to add to the tokenizer. Their rows of the embedding and the head are trained",
        read_by=f"{STEP_COMMANDS} score generate eval data chat",
        on_resume="fixed",
    )
    template_args: dict[str, Any] = setting(
        {}, "Chat template variables, such as enable_thinking", read_by=TEXT_COMMANDS
    )

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        if self.holdout >= 1 and self.holdout != int(self.holdout):
            raise ValueError(f"data.holdout={self.holdout} is neither a whole number of rows nor a share below 1")
        return self

    @property
    def train_sources(self) -> list[DataSource]:
        return resolve_sources(self.train, self.max_rows)

    @property
    def eval_sources(self) -> list[DataSource]:
        return resolve_sources(self.eval, self.max_rows)
