"""The `verify` command, which prints a table for each of its two comparisons."""

import logging
from collections.abc import Mapping

from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.distributed.mesh import ParallelDims
from graftwork.errors import RunError, UserError
from graftwork.models.source import ModelSource
from graftwork.planning import verify as layout
from graftwork.planning import verify_family as family
from graftwork.planning.toy_model import NoToyError

log = logging.getLogger(__name__)


def verify(settings: Settings, transformers: bool | None = None) -> None:
    if parallel_state.launched_world_size() is not None:
        raise UserError("verify starts its own ranks. Run it without torchrun.")
    failures = [_check_layout(settings)]
    if transformers or (transformers is None and ParallelDims.from_settings(settings.parallel).world_size == 1):
        failures.append(_check_family(settings, is_required=bool(transformers)))
    elif transformers is None:
        log.info("Add --transformers to compare this model with transformers too.")
    if any(failures):
        raise RunError(" ".join(filter(None, failures)))


def _check_layout(settings: Settings) -> str | None:
    """Returns what failed, if anything did. So does `_check_family`."""
    try:
        (result,) = layout.verify(settings)
    except NoToyError as reason:
        print(f"The layout is not checked, since {reason}.")
        return None
    if failed := _print_table(f"{result.toy}. Relative error against one process:", result.errors, layout.TOLERANCE):
        return f"This layout differs from one process in {failed} of these, by more than {layout.TOLERANCE:g}."
    return None


def _check_family(settings: Settings, is_required: bool) -> str | None:
    try:
        result = family.verify_family(settings)
    except NoToyError as reason:
        message = f"This model is not compared with transformers, since {reason}."
        if is_required:
            raise UserError(f"{message} Remove --transformers to check the layout alone.") from None
        print(f"\n{message}")
        return None
    failed = _print_table(f"\n{result.toy}. Relative error against transformers:", result.errors, family.TOLERANCE)
    if result.unread:
        verdict = "" if failed else " They made no difference."
        print(f"The family does not read these fields of config.json: {', '.join(result.unread)}.{verdict}")
    if not failed:
        return None
    print(*result.findings, sep="\n", end="\n" * bool(result.findings))
    is_wrapped = ModelSource.open(settings).is_wrapped
    advice = "Do not train it with graftwork" if is_wrapped else "Set backend=transformers to run it"
    return f"This model differs from transformers by more than {family.TOLERANCE:g}. {advice} until that is fixed."


def _print_table(heading: str, errors: Mapping[str, float], tolerance: float) -> int:
    """Returns the number of errors above the tolerance."""
    width = max(map(len, errors))
    print(heading)
    for kind, error in errors.items():
        print(f"{kind:{width}}  {error:.1e}{'  FAILED' if error > tolerance else ''}", flush=True)
    return sum(error > tolerance for error in errors.values())
