"""The commands' arguments and exit codes. What they do is in `commands`, which is slow to import."""

import atexit
import gc
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from graftwork.allocator import keep_freed_memory
from graftwork.cli.terminal import show_logs
from graftwork.config.fields import TRAINING_READERS
from graftwork.config.parse import parse_arguments
from graftwork.config.settings import SETTINGS
from graftwork.errors import RunError, UserError

log = logging.getLogger(__name__)

Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE.yaml] [key=value ...]", help="Dotted keys override the recipe.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NameStyle = Literal["hf", "checkpoint", "megatron", "megatron-canonical", "tinker"]


def settings_table() -> list[tuple[str, str, str]]:
    """Each setting's key, its default as it would be typed after `key=`, and its meaning."""
    table = []
    for key, spec in SETTINGS.items():
        default = "" if spec.default is None else spec.default
        if isinstance(default, tuple) and all(isinstance(entry, str) for entry in default):
            default = ",".join(default)
        text = default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
        choices = f" ({', '.join(get_args(spec.annotation))})" if get_origin(spec.annotation) is Literal else ""
        table.append((key, text, f"{spec.description}{choices}"))
    return table


def _settings_help() -> str:
    rows = {f"{key}={default}": meaning for key, default, meaning in settings_table()}
    width = max(map(len, rows))
    lines = [f"{setting:{width}}  {meaning}" for setting, meaning in rows.items()]
    return "\n".join(["\b", "Settings and their defaults:", *lines])  # \b keeps Click from wrapping the lines


_EPILOG = _settings_help()
app = typer.Typer(
    help="Fine-tune dense and Mixture-of-Experts language models, with LoRA or in full.",
    epilog=_EPILOG,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
adapter = typer.Typer(
    help="Inspect, convert or merge the adapter= of a model=.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(adapter, name="adapter")


@app.command(epilog=_EPILOG)
def train(arguments: Arguments = None) -> None:
    """Train on data.train, and print where the result is."""
    _run("train", arguments)


@app.command(epilog=_EPILOG)
def score(arguments: Arguments = None) -> None:
    """Print each token's log-probability for the rows of data.eval."""
    _run("score", arguments)


@app.command(epilog=_EPILOG)
def generate(arguments: Arguments = None) -> None:
    """Stream an answer to prompt=, or sample for each row of data.eval."""
    _run("generate", arguments)


@app.command(epilog=_EPILOG)
def chat(arguments: Arguments = None) -> None:
    """Talk to the model and its adapter= in the terminal."""
    _run("chat", arguments)


@app.command("eval", epilog=_EPILOG)
def evaluate(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Print loss, reward or accuracy on data.eval, base beside adapter."""
    _run("eval", arguments, as_json=as_json)


@app.command(epilog=_EPILOG)
def serve(arguments: Arguments = None) -> None:
    """Serve the model and its adapters through the OpenAI and Tinker APIs."""
    _run("serve", arguments)


@app.command(epilog=_EPILOG)
def data(arguments: Arguments = None, rows: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3) -> None:
    """Show rows as the model will see them, with length statistics."""
    _run("data", arguments, rows=rows)


@app.command(epilog=_EPILOG)
def verify(
    arguments: Arguments = None,
    transformers: Annotated[
        bool | None, typer.Option(help="Compare with transformers too. Unset: only if the recipe has one rank.")
    ] = None,
) -> None:
    """Compare a toy of the model with transformers, and its layout with one process."""
    _run("verify", arguments, transformers=transformers)


@app.command(epilog=_EPILOG)
def plan(
    arguments: Arguments = None,
    as_json: AsJson = False,
    card: Annotated[str | None, typer.Option(help="a100, h100, h200, b200, gb200, or a card's memory in GiB.")] = None,
    row_tokens: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a row, or in RL a prompt. Unset: data.max_length, or 512.")
    ] = None,
) -> None:
    """Print a recipe's stages, parameters, memory and traffic, from config.json alone."""
    _run("plan", arguments, as_json=as_json, card=card, row_tokens=row_tokens)


@app.command(epilog=_EPILOG)
def targets(
    arguments: Arguments = None, names: Annotated[NameStyle, typer.Option(help="Whose names to print.")] = "hf"
) -> None:
    """Print what lora.targets and lora.exclude select, from config.json alone."""
    _run("targets", arguments, names=names)


@app.command()
def compare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN... [output=FILE.html]", help="Runs' folders. The page is compare.html by default."),
    ] = None,
) -> None:
    """Print the differing settings and the results of runs, and write their curves to one page."""
    _run("compare", arguments)


@adapter.command(epilog=_EPILOG)
def inspect(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Print an adapter's layout and sizes, and which tools will load it correctly."""
    _run("inspect", arguments, as_json=as_json)


@adapter.command(epilog=_EPILOG)
def convert(arguments: Arguments = None) -> None:
    """Write the same update to output, in the layout lora.export, or for llama.cpp."""
    _run("convert", arguments)


@adapter.command(epilog=_EPILOG)
def merge(arguments: Arguments = None) -> None:
    """Write the model to output, with the adapter added into its weights."""
    _run("merge", arguments)


def _warn_of_unread_keys(command: str, arguments: list[str]) -> None:
    """Checks only the command line, since one recipe serves every command."""
    keys = [argument.partition("=")[0] for argument in arguments if "=" in argument]
    readers = TRAINING_READERS if command == "train" else {command}
    unread = [name for name, spec in SETTINGS.items() if readers.isdisjoint(spec.read_by)]
    if command == "generate" and "prompt" in keys:
        unread.append("data.eval")
    # A key may name one entry of a mapping, as lora.rank_pattern.q_proj does.
    if ignored := [key for key in keys if ".".join(key.split(".")[:2]) in unread]:
        log.warning("This command does not read %s.", ", ".join(ignored))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch makes objects that last as long as the process. The garbage collector need never visit them."""
    if "torch" in sys.modules or not gc.isenabled():  # the process, and so the collector, is some caller's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings would report their types as leaked
        gc.enable()


def _run(name: str, arguments: list[str] | None, **options: Any) -> None:
    show_logs()
    try:
        if name == "compare":  # it takes no settings
            from graftwork.cli.compare import compare

            compare(arguments or [])
            return
        settings = parse_arguments(arguments or [])
        _warn_of_unread_keys(name, arguments or [])
        if name in ("targets", "inspect", "convert", "merge"):
            with _collector_paused():
                from graftwork.cli import adapters

            getattr(adapters, name)(settings, **options)
        elif name == "plan":
            with _collector_paused():
                from graftwork.cli import plan

            plan.plan(settings, **options)
        else:
            with _collector_paused():
                from graftwork.cli.commands import run_command

            raise typer.Exit(run_command(name, settings, options))
    except (UserError, RunError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None


def main() -> None:
    keep_freed_memory()
    app(prog_name="graftwork")
