"""Resolves `distill.*` to a frozen model, and checks it against the student before any weights load."""

import logging
import re
from dataclasses import replace

from graftwork.checkpoint.peft_import import open_base
from graftwork.config.parse import load_settings, with_overrides
from graftwork.config.settings import Settings
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine.model_config import ModelConfig, TeacherConfig
from graftwork.errors import UserError
from graftwork.hub import canonical_model_name
from graftwork.models.backends import AnySpec

log = logging.getLogger(__name__)

# These describe the machine and how models run on it, so the teacher has them too.
_INHERITED = {"backend", "trust_remote_code", "batch_invariant", "parallel"}
_KEYS = {"model": "teacher", "adapter": "teacher_adapter", "quantize": "teacher_quantize"}


def open_teacher(student: ModelConfig) -> None:
    """Sets `student.teacher`, if the settings have one. Call it before reading any data. Every rank must call it."""
    settings = student.settings
    if not settings.has_teacher or student.teacher:
        return
    name = settings.distill.teacher or settings.model
    try:
        config = _frozen_config(student, name)
    except UserError as error:
        raise teacher_error(name, error) from None
    is_same_base = (
        canonical_model_name(name).rstrip("/") == canonical_model_name(settings.model).rstrip("/")
        and config.quantize == settings.quantize
        and config.vocab_size == student.vocab_size
    )
    if student.trainable and is_same_base and not settings.uses_reward:
        _check_something_to_learn(student, config)
    if config.context_length < student.context_length:
        _check_short_context(settings, config.context_length)
    _check_same_tokens(student, config)
    student.teacher = TeacherConfig(config, shares_base=is_same_base and not student.tunes_base)


def _check_same_tokens(student: ModelConfig, teacher: ModelConfig) -> None:
    """Refuses a teacher for which some id stands for another token."""
    ours, theirs = (config.processor.files.tokenizer_files for config in (student, teacher))
    if ours.exists and theirs.exists:
        if difference := ours.first_difference(theirs, max(student.vocab_size, teacher.vocab_size)):
            token, our_text, their_text = (repr(part) if part is not None else "missing" for part in difference)
            raise UserError(
                f"The teacher {teacher.source.name} has another tokenizer than the student: token {token} is "
                f"{their_text} for the teacher, and {our_text} for the student. Choose a teacher with the same "
                "tokenizer, or have this one write answers with `graftwork generate`, and train on them with SFT."
            )
    elif student.vocab_size != teacher.vocab_size:
        raise UserError(
            f"The teacher {teacher.source.name} has {teacher.vocab_size:,} token ids and the student has "
            f"{student.vocab_size:,}. Put their tokenizer in both folders, to show that the difference is only padding."
        )
    elif ours.exists or theirs.exists:
        log.warning("Only one of the teacher and the student has a tokenizer, so their tokens cannot be compared.")


def teacher_error(name: str, error: UserError) -> UserError:
    """Restates an error about `model=` or `adapter=` with the keys by which the teacher was given."""
    message = re.sub(r"(?<![\w./-])(model|adapter|quantize)=", lambda key: f"distill.{_KEYS[key[1]]}=", str(error))
    return UserError(f"The teacher {name} cannot be used: {message}")


def teacher_dims(spec: AnySpec, student: ParallelDims) -> ParallelDims:
    """The student's layout, so that a rank has the same rows and the same pipeline stage of both models."""
    return student if spec.moe else student._replace(ep=1)


def _frozen_config(student: ModelConfig, name: str) -> ModelConfig:
    given, distill = student.settings, student.settings.distill
    settings = load_settings(
        model=name,
        adapter=distill.teacher_adapter,
        quantize=distill.teacher_quantize if distill.teacher else given.quantize,
        **given.model_dump(include=_INHERITED, exclude_unset=True),
    )
    source = open_base(settings)
    dims = teacher_dims(source.family.decoder_spec(), student.parallel_dims)
    # HybridEP has one buffer for a process, which fits the shapes of one model.
    runtime = replace(student.runtime, dispatcher="all_to_all")
    offload = "auto" if source.is_wrapped else given.offload
    settings = with_overrides(settings, {"parallel.ep": dims.ep, "offload": offload})
    return ModelConfig(settings, trainable=False, runtime=runtime, source=source)


def _check_something_to_learn(student: ModelConfig, teacher: ModelConfig) -> None:
    ours, theirs = student.adapter, teacher.adapter
    if bool(ours.folder) == bool(theirs.folder) and (
        not ours.folder or ours.warm_start_fingerprint() == theirs.warm_start_fingerprint()
    ):
        raise UserError(
            "The teacher is the very model that the student starts as, so there is nothing to learn. Give another "
            "model as distill.teacher, or an adapter as distill.teacher_adapter."
        )


def _check_short_context(settings: Settings, context: int) -> None:
    if (asked := settings.data.max_length) and asked > context:
        raise UserError(f"data.max_length={asked} is past the teacher's context. Set it to {context} or less.")
    log.info("The teacher's context of %s tokens is the shorter one, so it bounds every sequence.", f"{context:,}")
