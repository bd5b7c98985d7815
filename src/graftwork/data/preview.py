"""Prints rows as the model sees them, for `graftwork data`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from graftwork.data.dataset import ExampleDataset, PromptDataset, SeedDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.data.printable import escape_unprintable
from graftwork.data.tokenizer import Tokenizer

_PERCENTILES = {0: "shortest", 50: "median", 90: "90% within", 99: "99% within", 100: "longest"}


def print_examples(dataset: ExampleDataset, encoder: RowEncoder, rows: int, console: Console) -> None:
    """Print the first `rows` rows with their trained tokens marked, and then the statistics of all rows."""
    tokenizer = encoder.processor.optional_tokenizer
    left, right = ("⟦", "⟧") if console.encoding.startswith("utf") else ("[[", "]]")
    _print(console, f"Trained tokens are between {left} and {right}.\n")
    for row in range(min(rows, len(dataset))):
        examples, source_row = dataset[row], dataset.source_row(row)
        pieces = dataset.rows_from(source_row)
        piece = f", piece {row - pieces.start + 1} of {len(pieces)}" if len(pieces) > 1 else ""
        for number, example in enumerate(examples, 1):
            branch = f", branch {number} of {len(examples)}" if len(examples) > 1 else ""
            branch += ", undesirable" if (example.weights < 0).any() else ""
            sizes = f"{example.tokens.size:,} tokens, {example.trained_tokens:,} trained"
            _print(console, (f"Row {source_row + 1}{piece}{branch}: {sizes}", "bold"))
            loss_mask = [False, *(example.weights != 0).tolist()]
            spans = _decode_spans(example.tokens.tolist(), loss_mask, tokenizer, console.encoding)
            _print(console, *((left + text + right, "green") if trained else text for text, trained in spans), "\n")

    lengths = [f"{label} {dataset.stats.percentile(percent):,}" for percent, label in _PERCENTILES.items()]
    _print(console, dataset.summary())
    _print(console, f"Lengths{dataset.stats.qualifier}: " + ", ".join(lengths))


def print_prompts(
    prompts: PromptDataset, encoder: RowEncoder, rows: int, console: Console, opened: Sequence[EncodedPrompt] = ()
) -> None:
    """`opened` has the first rows as an environment's opening leaves them, if it has one."""
    for row in range(min(rows, len(prompts))):
        ids = (opened or prompts)[row].ids
        text, _ = next(_decode_spans(ids, [False] * len(ids), encoder.processor.optional_tokenizer, console.encoding))
        _print(console, (f"Row {row + 1}: {len(ids):,} tokens\n", "bold"), text, "\n")
    lacks_openings = opened and not isinstance(prompts, SeedDataset)  # only a file's summary has lengths
    _print(console, prompts.summary(), ", before the environment's opening and tools" if lacks_openings else "")


def print_heading(text: str, console: Console) -> None:
    _print(console, (f"== {escape_unprintable(text, console.encoding)} ==", "bold"))


def _print(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print texts and (text, style) pairs, without reading a user's text as rich's markup."""
    console.print(Text.assemble(*parts), soft_wrap=True)


def _decode_spans(
    tokens: list[int], loss_mask: list[bool], tokenizer: Tokenizer | None, encoding: str
) -> Iterator[tuple[str, bool]]:
    """Yield each run of trained or untrained tokens as printable text, or as ids if the tokenizer lacks any token."""
    if tokenizer and not all(map(tokenizer.has_token, tokens)):
        tokenizer = None
    end, shown = 0, ""
    for trained, run in groupby(loss_mask):
        end += len(list(run))
        # Decoded alone, a run would lose a leading space, or a character that it shares with the run before.
        text = tokenizer.decode(tokens[:end]) if tokenizer else " ".join(map(str, tokens[:end]))
        if end < len(tokens) and tokenizer:
            text = text.rstrip("\ufffd")
        elif end < len(tokens) and not trained:
            text += " "  # the space between two ids goes outside the brackets
        yield escape_unprintable(text[len(shown) :], encoding), trained
        shown = text
