"""The commands that load a model, and the ranks that they run on. Results go to stdout, and all else to stderr."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from rich.console import Console

from graftwork.allocator import keep_freed_memory
from graftwork.cli import next_steps
from graftwork.cli.chat import check_one_process, run_chat
from graftwork.cli.terminal import console, show_logs, status_line
from graftwork.cli.verify import verify
from graftwork.config.seed_sources import SeedSource, eval_sources, train_sources
from graftwork.config.settings import Settings
from graftwork.config.sources import DataSource
from graftwork.config.training import check_preference_options, for_training
from graftwork.data import preview
from graftwork.data.dataset import ExampleDataset, PromptDataset, SeedDataset
from graftwork.data.encoder import EncodedRow, RowEncoder
from graftwork.data.node_sharing import build_on_each_node
from graftwork.data.readers import Row, read_rows
from graftwork.data.row_formats import is_multiple_choice
from graftwork.distributed import parallel_state
from graftwork.distributed.launch import run_on_ranks
from graftwork.distributed.mesh import ParallelDims
from graftwork.engine import BASE_ADAPTER, DEFAULT_ADAPTER, Engine, ModelConfig, RowLengths, Sizer, open_teacher
from graftwork.engine.launch import check_before_launch
from graftwork.errors import RunError, UserError
from graftwork.files import user_path
from graftwork.planning.plan import DEFAULT_ROW_TOKENS
from graftwork.report.callbacks import callbacks_for
from graftwork.rng import derive_key
from graftwork.trainers import evaluation
from graftwork.trainers.by_source import lines_by_source, measure_by_source
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.distillation import DistillTrainer
from graftwork.trainers.mixing import shares_of
from graftwork.trainers.preferences import PreferenceTrainer, preference_metrics
from graftwork.trainers.rl import RlTrainer
from graftwork.trainers.rollouts.collector import RolloutCollector
from graftwork.trainers.rollouts.openings import opened_prompts
from graftwork.trainers.run import Interrupted, TrainingRun
from graftwork.trainers.run_folder import claim_run_folder
from graftwork.trainers.splits import DataSplit, Mixture, Subset, evaluation_rows
from graftwork.trainers.trainer import SftTrainer

log = logging.getLogger(__name__)


class CommandInputs(ExitStack):
    """Opens a command's data sets and reward functions, and closes them all at the end of its `with` block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config, self._settings = config, config.settings
        self.encoder = config.row_encoder()
        self._prompts: list[PromptDataset] = []
        self.row_lengths: list[RowLengths] = []  # of each data set, in the order of opening

    def examples(
        self, source: DataSource, encode: Callable[[RowEncoder, Row], EncodedRow] | None = None
    ) -> ExampleDataset:
        default = RowEncoder.encode
        if preference := self._settings.preference:
            default = RowEncoder.encode_preference if preference.takes_pairs else RowEncoder.encode_feedback
        with status_line(f"Reading {source.path}") as on_progress:
            build = partial(ExampleDataset.build, source, self.encoder, on_progress, encode or default)
            examples = self.enter_context(build_on_each_node(build, self.encoder.processor))
        if len(examples.trainable):
            self.row_lengths.append(RowLengths(examples.length_percentile(50), examples.length_percentile(100)))
        return examples

    def prompts(self, source: DataSource) -> PromptDataset:
        def check(tokens: int, origin: str) -> int:
            return self._config.completion_limit(tokens, self._settings.sampling.max_new_tokens, origin)

        asked = self._settings.data.max_length
        max_length = asked if asked and asked < self._config.context_length else None
        prompts: PromptDataset
        if isinstance(source, SeedSource):
            expected = max_length or min(DEFAULT_ROW_TOKENS, self._config.context_length - 1)
            prompts = SeedDataset.generate(source, self.encoder, self._settings.seed, expected)
        else:
            with status_line(f"Reading {source.path}") as on_progress:
                build = partial(PromptDataset.build, source, self.encoder, on_progress, max_length=max_length)
                prompts = build_on_each_node(partial(build, check=check), self.encoder.processor)
        self._prompts.append(prompts)
        if len(lengths := prompts.lengths[prompts.trainable]):
            self.row_lengths.append(RowLengths(int(np.median(lengths)), int(lengths.max())))
        return self.enter_context(prompts)

    def training_lengths(self, rows: Mixture[Any]) -> RowLengths:
        """Of the sources that were opened first, which `rows` mixes."""
        lengths = self.row_lengths[: len(rows.parts)]
        taken = [len(part) * repeats for part, repeats in zip(rows.parts, rows.repeats, strict=True)]
        return RowLengths(round(fmean((own.typical for own in lengths), taken)), max(own.longest for own in lengths))

    def collector(self) -> RolloutCollector:
        """Call this after `prompts`: the reward functions are checked against the prompts' columns."""
        return RolloutCollector(self._config, self.encoder, self._prompts, self)


def train(settings: Settings) -> None:
    settings = for_training(settings)
    with claim_run_folder(settings) as folder:
        is_rank0 = parallel_state.get_world_group().rank == 0
        run = TrainingRun(settings, folder, callbacks_for(settings, console) if is_rank0 else [])
        config = run.config
        if run.resumed_from:
            _resume_processor(config, run.resumed_from)
        with CommandInputs(config) as inputs:
            if settings.is_rl:
                prompts = DataSplit.open(settings, inputs.prompts)
                longest = max(lengths.longest for lengths in inputs.row_lengths)  # validation samples too
                run.fit_to_memory(inputs.training_lengths(prompts.train)._replace(longest=longest))
                RlTrainer(settings, run, prompts, inputs.collector()).train()
            else:
                supervised = DistillTrainer if settings.has_teacher else SftTrainer
                trainer = PreferenceTrainer if settings.preference else supervised
                examples = DataSplit.open(settings, inputs.examples)
                run.fit_to_memory(inputs.training_lengths(examples.train))
                trainer(settings, run, examples).train()
    next_steps.after_training(settings, run.result, config.processor)
    print(run.result)


def score(settings: Settings) -> None:
    if settings.data.eval is None:
        raise UserError("data.eval is not set. Give the rows to score.")
    config = _inference_config(settings)
    with CommandInputs(config) as inputs:
        datasets = [inputs.examples(source) for source in settings.data.eval_sources]
        for dataset in datasets:
            if not len(dataset):  # all of its rows were dropped
                dataset.require_trainable()
        rows = _log_summary(Mixture([Subset(dataset, np.arange(len(dataset))) for dataset in datasets]))
        _print_lines(lines_by_source(partial(evaluation.score_lines, Engine(config)), rows))


def generate(settings: Settings) -> None:
    if not (settings.prompt or settings.data.eval or settings.data.holdout):
        raise UserError('There is nothing to answer. Give prompt="..." or data.eval=FILE.')
    sources = () if settings.prompt else eval_sources(settings) or train_sources(settings)
    if any(isinstance(source, SeedSource) for source in sources):
        raise UserError(f'generate takes no prompts from {sources[0].path}. Use eval, or give prompt="...".')
    config = _inference_config(settings)
    sizer = Sizer.for_this_machine(config)  # first, since prompts are checked against the KV cache
    with CommandInputs(config) as inputs:
        if settings.prompt is None:
            rows = _log_summary(evaluation_rows(settings, inputs.prompts))
            _print_lines(lines_by_source(partial(evaluation.sample_lines, Engine(sizer)), rows))
            return
        ids = inputs.encoder.encode_prompt(Row({"prompt": settings.prompt}, "prompt"), use_prompt_setting=False).ids
        config.completion_limit(len(ids), settings.sampling.max_new_tokens, "prompt")
    engine = Engine(sizer)
    for index in range(settings.sampling.n or 1):
        if index:
            print()
        for piece in engine.stream(ids, seed=derive_key(settings.seed, "prompt", index)):
            shown = preview.escape_unprintable(piece, console.encoding) if sys.stdout.isatty() else piece
            print(shown, end="", flush=True)
        print()


def chat(settings: Settings) -> None:
    run_chat(_inference_config(settings))


def evaluate(settings: Settings, as_json: bool) -> None:
    config = _inference_config(settings)
    open_teacher(config)
    config.find_reward_models()
    sizer = Sizer.for_this_machine(config)
    with CommandInputs(config) as inputs:
        rows, measure = _choose_evaluation(settings, inputs)
        engine, results = Engine(sizer), {}
        _log_summary(rows)
        per_token, n = measure in (evaluation.mean_loss, evaluation.teacher_kl_and_loss), settings.sampling.n or 1
        adapters = {"base": BASE_ADAPTER, "adapter": DEFAULT_ADAPTER} if settings.adapter else {"base": BASE_ADAPTER}
        for name, adapter in adapters.items():
            with status_line(f"Evaluating the {name}"):
                results[name] = measure_by_source(
                    partial(measure, engine, adapter=adapter), rows, per_token=per_token, samples_per_row=n
                )
    if as_json:
        print(json.dumps({"rows": len(rows), **results}))
    else:
        _print_table(f"{len(rows):,} rows", results)


def _print_table(corner: str, results: dict[str, Metrics]) -> None:
    """A line for each model, and below it one for each named source."""
    lines: list[tuple[str, Metrics]] = []
    for model, metrics in results.items():
        by_source: dict[str, Metrics] = {}
        for key, value in metrics.items():
            metric, _, source = key.partition("/")
            by_source.setdefault(f"  {source}" if source else model, {})[metric] = value
        lines += by_source.items()
    widths = {key: max(len(key), 8) + 2 for key in lines[0][1]}
    indent = max(12, *(len(label) for label, _ in lines))
    print(corner.ljust(indent), *(key.rjust(width) for key, width in widths.items()))
    for label, result in lines:
        cells = {key: f"{value:,}" if isinstance(value, int) else f"{value:.4f}" for key, value in result.items()}
        print(label.ljust(indent), *(cells.get(key, "").rjust(width) for key, width in widths.items()))


def data(settings: Settings, rows: int) -> None:
    given = {"data.train": train_sources(settings), "data.eval": eval_sources(settings)}
    if not any(given.values()):
        raise UserError("data.train is not set. Give the rows to show.")
    if settings.rl.agent and not settings.data.train:
        raise UserError("data.train is not set, and rl.agent writes its prompts only as it plays. Give rows to show.")
    config, out = ModelConfig(settings, trainable=False), Console()
    open_teacher(config)  # its context and vocabulary bound the rows
    with CommandInputs(config) as inputs:
        for key, sources in given.items():
            parts: list[Subset[Any]] = []
            for source in sources:
                is_prompts = settings.is_rl or isinstance(source, SeedSource)
                dataset = inputs.prompts(source) if is_prompts else inputs.examples(source)
                if sum(map(len, given.values())) > 1:
                    preview.print_heading(f"{key}: {dataset.label}", out)
                if isinstance(dataset, PromptDataset):
                    opened = opened_prompts(settings, inputs.encoder, dataset, rows)
                    preview.print_prompts(dataset, inputs.encoder, rows, out, opened)
                else:
                    preview.print_examples(dataset, inputs.encoder, rows, out)
                parts.append(Subset(dataset, dataset.trainable))
            if (shares := shares_of([source.weight for source in sources])) and all(parts):
                print(Mixture(parts, shares).describe_shares())


def serve(settings: Settings) -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "tinker", "prometheus_client") if not find_spec(name)]:
        raise UserError(f"serve needs {missing[0]}. Install it with pip install 'graftwork[serve]'.")
    from graftwork.server.main import run_server

    run_server(settings)


def _resume_processor(config: ModelConfig, checkpoint: Path) -> None:
    """A run goes on with its checkpoint's template, tokenizer and stop tokens, or if that has none, with the model's.

    Those of `adapter=` are never the right ones: runs whose checkpoints have none did not read them.
    """
    processor = config.processor = config.processor_for(checkpoint)
    processor.log_differences()
    # Outside RL, the data's fingerprint covers every token. In RL it covers only the prompts.
    if config.settings.is_rl and processor.files.has_record and processor.chat != processor.files.chat:
        raise UserError(
            "data.template or data.template_args is not what this run was started with. To go on as it began, set "
            "data.template=auto and remove data.template_args. Otherwise choose another output."
        )


def _inference_config(settings: Settings) -> ModelConfig:
    for key in ("adapter", "model"):
        result = user_path(settings.output or "") / key
        if settings.output and result.is_dir() and not settings.adapter and user_path(settings.model) != result:
            log.info("This is the model before training. Add %s=%s for what the recipe trained.", key, result)
    return ModelConfig(settings, trainable=False)


def _choose_evaluation(settings: Settings, inputs: CommandInputs) -> tuple[Mixture[Any], Callable[..., Metrics]]:
    """Chooses the rows and the metrics of `eval`, from the settings and each source's first row."""
    if settings.distills_on_data:
        if settings.preference:
            raise UserError("The KL to a teacher is measured on SFT's rows, not on preferences. Set algorithm=distill.")
        return evaluation_rows(settings, inputs.examples), evaluation.teacher_kl_and_loss
    if settings.has_teacher:
        sampling = settings.sampling
        if obstacle := sampling.replay_obstacle if sampling.temperature else "sampling.temperature is 0":
            raise UserError(f"The KL to the teacher cannot be estimated from these samples. {obstacle}.")
    if settings.rl.reward or settings.rl.has_episodes or settings.has_teacher:
        prompts = evaluation_rows(settings, inputs.prompts)
        return prompts, partial(evaluation.measure_samples, collector=inputs.collector(), n=settings.sampling.n or 1)
    if settings.is_rl:
        raise UserError(f"algorithm={settings.algorithm} is evaluated by its reward. Give rl.reward.")
    if settings.preference:
        check_preference_options(settings)
        return evaluation_rows(settings, inputs.examples), partial(preference_metrics, reference="base")
    has_choices = {}
    for source in settings.data.eval_sources or settings.data.train_sources:
        first = next(read_rows(source.path, inputs.encoder.for_source(source).columns, source.max_rows))
        has_choices[is_multiple_choice(first.fields)] = source.path
    if len(has_choices) > 1:
        raise UserError(
            f"{has_choices[True]} is multiple choice and {has_choices[False]} is not, so no metric suits both. "
            "Evaluate one kind at a time, with data.eval."
        )
    if True in has_choices:
        choices = partial(inputs.examples, encode=RowEncoder.encode_choices)
        return evaluation_rows(settings, choices), evaluation.choice_accuracy
    return evaluation_rows(settings, inputs.examples), evaluation.mean_loss


def _log_summary(rows: Mixture[Any]) -> Mixture[Any]:
    log.info("%s", rows.summary())
    return rows


def _print_lines(lines: Iterable[dict[str, Any]]) -> None:
    for line in lines:
        print(json.dumps(line), flush=True)


_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "score": score,
    "generate": generate,
    "chat": chat,
    "eval": evaluate,
    "data": data,
    "serve": serve,
    "verify": verify,
}


def run_command(name: str, settings: Settings, options: dict[str, Any]) -> int:
    """Runs a command on as many ranks as it needs, and returns the exit code. Only rank 0 prints."""
    if name == "chat":
        check_one_process(settings)
    dims, launched = ParallelDims.from_settings(settings.parallel), parallel_state.launched_world_size()
    if name in ("data", "verify") or (dims.world_size == 1 and launched in (None, 1)):  # verify starts its own ranks
        return _execute(name, options, settings)
    check_before_launch(settings)
    if launched is None:
        return run_on_ranks(partial(_on_rank, name, options), settings)
    parallel_state.init_distributed(settings)
    try:
        return _on_rank(name, options, settings)
    except Exception as error:
        parallel_state.exit_with(parallel_state.report_failure(error))


def _on_rank(name: str, options: dict[str, Any], settings: Settings) -> int:
    keep_freed_memory(mmap_large_blocks=settings.parallel.fsdp)
    show_logs()
    if parallel_state.get_world_group().rank == 0:
        return _execute(name, options, settings)
    console.quiet = True
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        return _execute(name, options, settings)


def _execute(name: str, options: dict[str, Any], settings: Settings) -> int:
    try:
        _COMMANDS[name](settings, **options)
    except Interrupted as stop:
        return stop.exit_code
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device is out of memory. Set memory_gib below what it has, which makes the micro-batches and the KV "
            "cache smaller. If one row is too long, lower data.max_length."
        ) from error
    return 0
