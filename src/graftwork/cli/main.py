"""The commands' arguments and exit codes. What they do is in `commands`, which is slow to import."""

from typing import Annotated, Any, Literal

import typer

from graftwork.cli.allocator import keep_freed_memory
from graftwork.cli.help import settings_help
from graftwork.cli.terminal import show_logs
from graftwork.cli.unread import warn_of_unread
from graftwork.config.parse import parse_arguments
from graftwork.errors import RunError, UserError

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE.yaml] [key=value ...]", help="Dotted keys override the recipe.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Names = Literal["hf", "checkpoint", "megatron", "megatron-canonical", "tinker"]

app = typer.Typer(
    help="Fine-tune dense and Mixture-of-Experts language models, with LoRA or in full.",
    epilog=settings_help(),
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


@app.command(epilog=settings_help())
def train(arguments: Arguments = None) -> None:
    """Train on data.train, and print where the result is."""
    _run("train", arguments)


@app.command(epilog=settings_help())
def score(arguments: Arguments = None) -> None:
    """Print each token's log-probability for the rows of data.eval."""
    _run("score", arguments)


@app.command(epilog=settings_help())
def generate(arguments: Arguments = None) -> None:
    """Stream an answer to prompt=, or sample for each row of data.eval."""
    _run("generate", arguments)


@app.command("eval", epilog=settings_help())
def evaluate(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Print loss, reward or accuracy on data.eval, base beside adapter."""
    _run("evaluate", arguments, as_json=as_json)


@app.command(epilog=settings_help())
def serve(arguments: Arguments = None) -> None:
    """Serve the model and its adapters through the OpenAI and Tinker APIs."""
    _run("serve", arguments)


@app.command(epilog=settings_help())
def data(arguments: Arguments = None, rows: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 3) -> None:
    """Show rows as the model will see them, with length statistics."""
    _run("data", arguments, rows=rows)


@app.command(epilog=settings_help())
def verify(arguments: Arguments = None) -> None:
    """Compare the layout's gradients with one process's, on a toy of the model."""
    _run("verify", arguments)


@app.command(epilog=settings_help())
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


@app.command(epilog=settings_help())
def targets(
    arguments: Arguments = None, names: Annotated[Names, typer.Option(help="Whose names to print.")] = "hf"
) -> None:
    """Print what lora.targets and lora.exclude select, from config.json alone."""
    _run("targets", arguments, names=names)


@adapter.command(epilog=settings_help())
def inspect(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Print an adapter's layout and sizes, and which tools will load it rightly."""
    _run("inspect", arguments, as_json=as_json)


@adapter.command(epilog=settings_help())
def convert(arguments: Arguments = None) -> None:
    """Write the same update to output, in the layout lora.export."""
    _run("convert", arguments)


@adapter.command(epilog=settings_help())
def merge(arguments: Arguments = None) -> None:
    """Write the model to output, with the adapter added into its weights."""
    _run("merge", arguments)


def _run(name: str, arguments: list[str] | None, **options: Any) -> None:
    show_logs()
    try:
        settings = parse_arguments(arguments or [])
        warn_of_unread(name, arguments or [])
        if name in ("targets", "inspect", "convert", "merge"):
            from graftwork.cli import adapters

            getattr(adapters, name)(settings, **options)
            return
        if name == "plan":
            from graftwork.cli import plan

            plan.plan(settings, **options)
            return
        from graftwork.cli.ranks import run_command

        raise typer.Exit(run_command(name, settings, options))
    except (UserError, RunError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None


def main() -> None:
    keep_freed_memory()
    app(prog_name="graftwork")
