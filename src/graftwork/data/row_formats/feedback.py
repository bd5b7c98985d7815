"""KTO's rows: a prompt and one answer in a format of SFT, with a label that says whether the answer is desirable."""

from contextlib import suppress

from graftwork.config.sections.data import DataSettings
from graftwork.data.messages import Conversation, describe
from graftwork.data.row_formats.chats import as_context
from graftwork.data.row_formats.columns import LABEL_COLUMNS, Columns
from graftwork.data.row_formats.parsed import ParsedRow, PlainText
from graftwork.data.row_formats.preferences import has_two_sides
from graftwork.data.row_formats.supervised import parse_row
from graftwork.errors import UserError

_LABEL_PAIRS = (
    ("true", "false"),
    ("t", "f"),
    ("yes", "no"),
    ("y", "n"),
    ("desirable", "undesirable"),
    ("good", "bad"),
    ("chosen", "rejected"),
    ("positive", "negative"),
    ("up", "down"),
    ("thumbs_up", "thumbs_down"),
    ("like", "dislike"),
    ("\N{THUMBS UP SIGN}", "\N{THUMBS DOWN SIGN}"),
    # A spreadsheet saves a boolean in its user's language.
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
    ("verdadeiro", "falso"),
    ("vero", "falso"),
    ("waar", "onwaar"),
)
_LABELS: dict[str | float, bool] = {1: True, 0: False, -1: False}
_LABELS |= {word: word == pair[0] for pair in _LABEL_PAIRS for word in pair}


def is_paired(row: Columns, settings: DataSettings) -> bool:
    """Tell whether KTO takes both sides of a preference pair from the row, and not one labelled answer."""
    return not (settings.completion or settings.label) and has_two_sides(row)


def parse_feedback_row(row: Columns, settings: DataSettings) -> tuple[ParsedRow, bool]:
    """Parse a row into its prompt and answer, and whether that answer is desirable."""
    is_desirable = _read_label(row, settings.label)
    parsed = parse_row(row, settings)
    if isinstance(parsed, PlainText):
        raise UserError("algorithm=kto needs a prompt and an answer, and text is neither. Split it into those columns.")
    if isinstance(parsed, Conversation):
        parsed = _train_the_judged_answer(parsed)
    return parsed, is_desirable


def _train_the_judged_answer(chat: Conversation) -> Conversation:
    """A label judges what follows the user's last message, tool calls included. Earlier turns are its prompt."""
    messages = chat.messages
    last_answer = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    start = max((index for index, message in enumerate(messages[:last_answer]) if message.role == "user"), default=0)
    return Conversation((*as_context(messages[:start]), *messages[start:]), chat.tools)


def _read_label(row: Columns, setting: str | None) -> bool:
    column = row.find("label", setting, ()) if setting else row.first_with_value(LABEL_COLUMNS)
    if column is None or not row.has_value(column):
        names = {name.lower() for name in row.fields}
        if empty := column or next((name for name in LABEL_COLUMNS if name in names), None):
            raise UserError(f"{empty} is empty. Give true for a desirable answer or false, or remove the row.")
        raise UserError(
            f"algorithm=kto needs a label column of true or false, or chosen and rejected, and the row has "
            f"{row.names()}. Name another column of labels with data.label."
        )
    text = str(row[column]).strip().lower().replace(" ", "_").replace("\N{MINUS SIGN}", "-")
    key: str | float = text
    with suppress(ValueError):
        key = float(text.replace(",", "."))
    if key not in _LABELS:
        raise UserError(
            f"{column} should be true or 1 for a desirable answer, and false or 0 for an undesirable one, but is "
            f"{describe(row[column])}. Turn a rating or a class into one of those."
        )
    if key == -1:
        row.warnings.append(f"a {column} of -1 is read as undesirable, as 0 is. If either means unrated, remove those.")
    return _LABELS[key]
