"""What each command does with its settings. Results go to stdout, and all else to stderr."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import typer
from rich.console import Console

from graftwork.algorithms import sft
from graftwork.algorithms.evaluate import mean_loss, score_lines
from graftwork.algorithms.rows import OpenDataset, Rows, split
from graftwork.algorithms.run import Run, output_path
from graftwork.algorithms.run_folder import RunFolder
from graftwork.algorithms.signals import Interrupted
from graftwork.cli.terminal import console, counting
from graftwork.config.settings import Settings
from graftwork.data import preview
from graftwork.data.dataset import Dataset
from graftwork.data.encoder import RowEncoder
from graftwork.engine.blueprint import Blueprint, row_encoder
from graftwork.engine.engine import Engine
from graftwork.errors import RunError, UserError
from graftwork.models.source import ModelSource
from graftwork.report.observers import observers_for

log = logging.getLogger(__name__)


@contextmanager
def _explaining_stops() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        raise typer.Exit(stop.exit_code) from None
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device is out of memory. Lower train.micro_batch_tokens or data.max_length, or set train.recompute."
        ) from error


@_explaining_stops()
def train(settings: Settings) -> None:
    with RunFolder.claim(output_path(settings), settings.resume) as folder:
        blueprint = Blueprint(settings)
        run = Run(blueprint, folder, observers_for(settings, console))
        with _datasets(row_encoder(blueprint.source, settings, run.clock)) as open_dataset:
            sft.train(settings, run, *split(settings, open_dataset))
    print(run.result)


@_explaining_stops()
def score(settings: Settings) -> None:
    if settings.data.eval is None:
        raise UserError("data.eval is not set. Give the rows to score.")
    blueprint = Blueprint(settings, trainable=False)
    with _datasets(row_encoder(blueprint.source, settings)) as open_dataset:
        dataset = open_dataset(settings.data.eval)
        log.info("%s: %s", dataset.source, dataset.summary())
        for line in score_lines(Engine(blueprint), dataset):
            print(json.dumps(line), flush=True)


@_explaining_stops()
def evaluate(settings: Settings, as_json: bool) -> None:
    blueprint = Blueprint(settings, trainable=False)
    with _datasets(row_encoder(blueprint.source, settings)) as open_dataset:
        if settings.data.eval:
            rows: Rows | None = Rows.trainable(open_dataset(settings.data.eval))
        else:
            rows = split(settings, open_dataset)[1] if settings.data.holdout else None
        if rows is None:
            raise UserError("data.eval is not set. Give the rows to evaluate on.")
        log.info("%s: %s", rows.dataset.source, rows.dataset.summary())
        engine, losses = Engine(blueprint), {}
        for name in ("base", "adapter") if settings.adapter else ("base",):
            with counting(f"Evaluating the {name}"):
                losses[name], tokens = mean_loss(engine, rows, adapter=name == "adapter")
    results = {name: {"loss": loss, "perplexity": float(torch.tensor(loss).exp())} for name, loss in losses.items()}
    if as_json:
        print(json.dumps({"rows": len(rows), "trained_tokens": tokens, **results}))
        return
    print(f"{len(rows):,} rows, {tokens:,} trained tokens\n{'':8}{'loss':>9}{'perplexity':>13}")
    for name, result in results.items():
        print(f"{name:8}{result['loss']:9.4f}{result['perplexity']:13.3f}")


def data(settings: Settings, rows: int) -> None:
    if not (sources := [source for source in (settings.data.train, settings.data.eval) if source]):
        raise UserError("data.train is not set. Give the rows to show.")
    encoder = row_encoder(ModelSource.open(settings.model), settings)
    with _datasets(encoder) as open_dataset:
        for source in sources:
            preview.show(open_dataset(source), encoder, rows, Console())


@contextmanager
def _datasets(encoder: RowEncoder) -> Iterator[OpenDataset]:
    def open_dataset(source: str) -> Dataset:
        with counting(f"Reading {source}") as on_progress:
            return stack.enter_context(Dataset.build(source, encoder, on_progress))

    with ExitStack() as stack:
        yield open_dataset
