"""Detects a row's format from its columns, checks their types and parses them. Nothing here needs a tokenizer.

Each use of a row has a module: `supervised` for SFT, `prompts` for sampling, `preferences` for pairs, `feedback` for
KTO and `choices` for multiple choice. They read `columns`, build on `chats` and `token_ids`, and return the types of
`parsed`.
To add a format for SFT, add an entry to `supervised.FORMATS`.
"""

from graftwork.data.row_formats.choices import is_multiple_choice, parse_multiple_choice_row
from graftwork.data.row_formats.columns import Columns
from graftwork.data.row_formats.feedback import is_paired, parse_feedback_row
from graftwork.data.row_formats.parsed import MaskedTokens
from graftwork.data.row_formats.preferences import parse_preference_row
from graftwork.data.row_formats.prompts import find_answer, parse_prompt_row
from graftwork.data.row_formats.supervised import is_undesirable, known_columns, parse_row

__all__ = [
    "Columns",
    "MaskedTokens",
    "find_answer",
    "is_multiple_choice",
    "is_paired",
    "is_undesirable",
    "known_columns",
    "parse_feedback_row",
    "parse_multiple_choice_row",
    "parse_preference_row",
    "parse_prompt_row",
    "parse_row",
]
