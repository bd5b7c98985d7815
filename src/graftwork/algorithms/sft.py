"""Supervised fine-tuning."""

import time

from graftwork.algorithms.evaluate import mean_loss
from graftwork.algorithms.events import Metrics
from graftwork.algorithms.rows import Rows
from graftwork.algorithms.run import Run
from graftwork.config.settings import Settings
from graftwork.errors import RunError
from graftwork.train.schedule import rate_multiplier


def train(settings: Settings, run: Run, rows: Rows, held_out: Rows | None) -> None:
    total_steps, steps_an_epoch = rows.total_steps(settings.train), rows.steps_an_epoch(settings.train.batch_size)
    seed = settings.seed if settings.data.shuffle else None
    batches = rows.batches(settings.train.batch_size, seed, skip=run.steps_done)

    with run.training(total_steps, *_describe(rows, held_out)) as engine:

        def validation(key: str) -> Metrics:
            with run.signals.allowed():
                return {key: mean_loss(engine, held_out)[0]} if held_out else {}

        for step in range(run.steps_done + 1, total_steps + 1):
            before = validation("initial_eval_loss") if step == 1 else {}
            start = time.perf_counter()
            lr = settings.learning_rate * rate_multiplier(settings.optim, step, total_steps)
            try:
                with run.signals.allowed():
                    examples = next(batches)
                    result = engine.forward_backward(examples)
                grad_norm = engine.optim_step(lr)
            except RunError as error:
                raise RunError(f"Step {step} is not finite. {error} Lower optim.lr.") from error
            metrics: Metrics = {
                "step": step,
                "loss": result.loss,
                "grad_norm": grad_norm,
                "lr": lr,
                "tokens": sum(len(example.tokens) for example in examples),
                "trained_tokens": result.trained_tokens,
                "epoch": step / steps_an_epoch,
                "seconds": time.perf_counter() - start,
                **({} if result.aux_loss is None else {"aux_loss": result.aux_loss}),
                **before,
            }
            try:
                if step == total_steps or (settings.train.eval_every and step % settings.train.eval_every == 0):
                    metrics |= validation("eval_loss")
            finally:  # the step was taken, even if its validation is interrupted
                run.record(metrics, result.expert_load)


def _describe(rows: Rows, held_out: Rows | None) -> tuple[dict[str, str], dict[str, str]]:
    """The data's fingerprints, and its lines of the summary."""
    fingerprints = {"data.train": rows.dataset.fingerprint}
    facts = {"Data": f"{rows.dataset.source}: {rows.dataset.summary()}"}
    if held_out and held_out.dataset is rows.dataset:
        facts["Validation"] = f"{len(held_out):,} of those rows, held out"
    elif held_out:
        fingerprints["data.eval"] = held_out.dataset.fingerprint
        facts["Validation"] = f"{held_out.dataset.source}: {held_out.dataset.summary()}"
    return fingerprints, facts
