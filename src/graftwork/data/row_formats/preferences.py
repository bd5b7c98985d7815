"""Preference rows: a chosen and a rejected answer to one prompt, which has a column or is what both sides share."""

from collections.abc import Sequence
from string import ascii_letters, digits

from graftwork.data.messages import Conversation, Message, as_text, parse_messages
from graftwork.data.row_formats.chats import (
    TextOrMessages,
    as_context,
    build_chat,
    build_pair,
    read_prompt,
    read_text_or_messages,
)
from graftwork.data.row_formats.columns import (
    CHAT_COLUMNS,
    COMPLETION_COLUMNS,
    LABEL_COLUMNS,
    PREFERENCE_COLUMNS,
    PROMPT_COLUMNS,
    Columns,
)
from graftwork.data.row_formats.parsed import ParsedRow, PromptCompletion, WholeText
from graftwork.data.sequences import common_prefix_length
from graftwork.errors import UserError

# ms-swift adds the rejected side to a row for SFT, whose own answer is the chosen one.
_ADDED_SIDE_COLUMNS = (
    *((chat, rejected) for chat in CHAT_COLUMNS for rejected in ("rejected_messages", "rejected_response")),
    *((completion, "rejected_response") for completion in COMPLETION_COLUMNS),
)
_MIN_REPEATED_PROMPT = 20  # characters; two answers may well start with a shorter prompt, such as "Hello"


def parse_preference_row(row: Columns, prompt_setting: str | None) -> list[ParsedRow]:
    """Parse a row into the prompt with the chosen answer, and the prompt with the rejected one."""
    chosen, rejected = _find_sides(row)
    if chosen in CHAT_COLUMNS:
        return _train_after_shared_messages(_parse_added_side(row, chosen, rejected))

    sides = [read_text_or_messages(row, column, training=True) for column in (chosen, rejected)]
    if not prompt_setting and not any(name in row for name in PROMPT_COLUMNS):
        if all(isinstance(side, str) for side in sides):
            return [*split_whole_texts(row, chosen, rejected)]
        return _train_after_shared_messages([build_pair(row, [], side) for side in sides])

    column = row.find_prompt(prompt_setting)
    prompt = read_prompt(row, column, append_input=not prompt_setting and column != "prompt")
    if column.lower() in CHAT_COLUMNS and _ends_in_answer(prompt, sides[0]):
        prompt = prompt[:-1]  # the chat is the chosen side once more, for SFT
    is_long_text = isinstance(prompt, str) and len(prompt) >= _MIN_REPEATED_PROMPT
    if is_long_text and all(isinstance(side, str) and side.startswith(str(prompt)) for side in sides):
        row.warnings.append(
            f"{chosen} and {rejected} both start with the text of {column}, so the model sees it twice. "
            f"If they are whole texts, remove the {column} column."
        )
    return _train_after_shared_messages([build_pair(row, prompt, side) for side in sides])


def split_whole_texts(row: Columns, chosen: str, rejected: str) -> tuple[WholeText, WholeText]:
    """The prompt is what both texts start with, short of the word in which they differ and the space before it."""
    first, second = as_text(row[chosen], chosen), as_text(row[rejected], rejected)
    shared = first[: common_prefix_length(first, second)]
    if not shared.strip():
        raise _no_prompt_error(f"{chosen} and {rejected} do not start with the same text")
    others = [
        name for name, value in row.present.items() if name.lower() not in row.read and value and isinstance(value, str)
    ]
    if others:  # two answers to a prompt in an unknown column may well start with the same words
        row.warnings.append(
            f"{chosen} and {rejected} are read as whole texts, whose prompt is what they start with. "
            f"If the prompt is in {' or '.join(others)}, name that column with data.prompt."
        )
    prompt = shared.rstrip(ascii_letters + digits).removesuffix(" ") or shared
    return WholeText(first, second, prompt), WholeText(second, first, prompt)


def _ends_in_answer(chat: TextOrMessages, answer: TextOrMessages) -> bool:
    if isinstance(chat, str):
        return False
    turn = Message("assistant", answer) if isinstance(answer, str) else answer[0]
    return turn.role == "assistant" and as_context(chat[-1:]) == as_context([turn])


def has_two_sides(row: Columns) -> bool:
    """A row with one side left blank counts too, unless it has a label: a table may mix the two kinds of row."""
    pairs = _side_columns(row)
    return any(all(map(row.has_value, pair)) for pair in pairs) if row.first_with_value(LABEL_COLUMNS) else bool(pairs)


def _side_columns(row: Columns) -> list[tuple[str, str]]:
    return [pair for pair in (*PREFERENCE_COLUMNS, *_ADDED_SIDE_COLUMNS) if all(name in row for name in pair)]


def _find_sides(row: Columns) -> tuple[str, str]:
    pairs = _side_columns(row)
    for pair in pairs:
        if all(map(row.has_value, pair)):
            return pair
    if pairs:
        raise UserError(f"{' or '.join(pairs[0])} is empty. Fill it, or remove the row.")
    problem = f"a preference pair needs the columns chosen and rejected, and the row has {row.names()}."
    if row.first_with_value(LABEL_COLUMNS):
        raise UserError(f"{problem} For answers that are labelled true or false, set algorithm=kto.")
    raise UserError(f"{problem} Put the better answer in chosen, and the worse one in rejected.")


def _parse_added_side(row: Columns, chat_column: str, rejected_column: str) -> list[Conversation]:
    """`rejected_messages` is a whole chat. `rejected_response` replaces all that follows the last user message."""
    chosen = parse_messages(row[chat_column], chat_column, training=True)
    if chosen[-1].role != "assistant":
        raise UserError(f"{chat_column} should end in the chosen answer, since the row has {rejected_column}. Add it.")
    rejected = read_text_or_messages(row, rejected_column, training=True)
    if isinstance(rejected, str):
        rejected = [Message("assistant", rejected, trained=True)]
    if rejected_column == "rejected_response":
        end = max((index + 1 for index, message in enumerate(chosen) if message.role == "user"), default=0)
        rejected = chosen[:end] + rejected
    return [build_chat(row, chosen), build_chat(row, rejected)]


def _train_after_shared_messages(sides: Sequence[PromptCompletion | Conversation]) -> list[ParsedRow]:
    """Keep the messages that two chats start with as context. The last message of each is always an answer."""
    if not any(isinstance(side, Conversation) for side in sides):
        return [*sides]
    chats = [side if isinstance(side, Conversation) else side.as_conversation() for side in sides]
    shared = common_prefix_length(*(as_context(chat.messages[:-1]) for chat in chats))
    if not shared:
        raise _no_prompt_error("the chosen and the rejected side do not start with the same messages")
    return [Conversation((*as_context(chat.messages[:shared]), *chat.messages[shared:]), chat.tools) for chat in chats]


def _no_prompt_error(cause: str) -> UserError:
    return UserError(
        f"{cause}, so they share no prompt. Start both with it, or give answers alone and name the prompt's "
        "column with data.prompt."
    )
