"""The teacher of a distillation."""

from typing import Self

from pydantic import model_validator

from graftwork.config.fields import PositiveAmount, Quantize, Section, Text, setting


class DistillSettings(Section, read_by="distill rl plan eval data", on_resume="same_content"):
    teacher: Text | None = setting(
        None, "The hub id or folder of a model with the same tokenizer. Unset: the base itself, with no second copy"
    )
    teacher_adapter: Text | None = setting(None, "A PEFT adapter, a checkpoint or a run's folder, on the teacher")
    teacher_quantize: Quantize = setting("auto", "As quantize, for the weights of distill.teacher", on_resume="logged")
    on_policy: bool = setting(
        True,
        "Learn on the student's own samples. If false, on the data's trained tokens, over the whole vocabulary",
        read_by="distill plan verify score eval data",
        on_resume="fixed",
    )
    coef: PositiveAmount = setting(
        1.0, "Weight of the teacher's advantages, beside those of a reward", read_by="rl plan", on_resume="logged"
    )

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.teacher_quantize != "auto" and not self.teacher:
            raise ValueError("distill.teacher_quantize is for the weights of distill.teacher, which is not set")
        return self
