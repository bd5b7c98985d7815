"""The built-in reward functions. Each compares a completion's text with an answer, or gives None if it cannot."""

import re
import sys
from collections.abc import Callable
from fractions import Fraction
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

from graftwork.config.reward_specs import BUILTIN_REWARDS
from graftwork.errors import UserError

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A minus sign counts unless it follows a word or a bracket, as in 10-3.
_NUMBER = re.compile(rf"((?<![\w)])[-\u2212]\$?)?({_DIGITS})(?:/({_DIGITS}))?")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_PLAIN_FOR_LATEX = (
    (re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"), r"\1/\2"),
    (re.compile(r"\\[dt]?frac(\d)(\d)"), r"\1/\2"),
    (re.compile(r"(?<=\d)(?:\{,\}|,\\!\s?|\\,)(?=\d{3})"), ","),
    (re.compile(r"\\([$%])"), r"\1"),
)
# In a box, these do not change the number: a unit, a degree sign, a font and spacing.
_DECORATION = re.compile(
    r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?|\\(?:text|math)\w*|\\[ ,;!]"
    r"|\\(?:displaystyle|q?quad|left|right|bf|rm)(?![a-z])"
)
_BOX = re.compile(r"\\boxed\s*\{(?!\s*\})")
# Markdown's "#### Step 2" and "#### 2. Add" open a section, and do not mark the answer.
_HEADING = re.compile(r"^#{4,}(?=[ *]*(?:\d+[.)][ *]+)?[^\W\d_].*\n\s*\S)(?!.*answer)", re.MULTILINE | re.IGNORECASE)
_LAST_LINE_MARK = re.compile(r"####(.*)\s*\Z")
_PROSE = re.compile(r"####|\\boxed|[^\W\d_]{2,}\s|\s[^\W\d_]{2,}")
_LONGEST_NUMBER = 1000  # characters; Python refuses to convert far longer ones
_FLOAT_PRECISION = Fraction(1, 10**15)
_MAX_WARNINGS = 5  # about answers that cannot be read


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def last_box(text: str) -> str | None:
    """What the last \\boxed{} holds, or None if there is none or it is never closed."""
    *before, rest = _BOX.split(text)
    depths = accumulate((character == "{") - (character == "}") for character in rest)
    return next((rest[:index] for index, depth in enumerate(depths) if depth < 0), None) if before else None


def _marked_answer(text: str) -> str | None:
    marked = _LAST_LINE_MARK.search(text)
    return marked[1] if marked else last_box(text)


def exact_match(completion: str, answer: str) -> float | None:
    """Of a worked solution that marks its final answer, only that answer has to match."""
    completion, answer = without_reasoning(completion), without_reasoning(answer)
    final = (_marked_answer(answer) or "").strip()
    if final and not answer.lstrip("$").startswith(("####", "\\boxed")):
        return float((_marked_answer(completion) or completion).strip() == final)
    return float(completion == answer) if answer else None


def _plain_numbers(text: str) -> str:
    text = without_reasoning(text)
    text = _MIXED_NUMBER.sub(lambda found: f"{int(found[1]) * int(found[3]) + int(found[2])}/{found[3]}", text)
    for latex, plain in _PLAIN_FOR_LATEX:
        text = latex.sub(plain, text)
    return text


def _final_number(text: str) -> Fraction | None:
    """The number in the last box, or else the first number after the last ####, or else the last number."""
    _, marked, tail = _HEADING.sub("", text).rpartition("####")
    if (box := last_box(tail)) is not None:
        tail = _DECORATION.sub(" ", box.rpartition("=")[2])
        if "\\" in tail or len(_NUMBER.findall(tail)) > 1:  # a formula, such as 2\sqrt{3}
            return None
    found = _NUMBER.findall(tail)
    sign, digits, divisor = found[0 if marked else -1] if found else ("", "", "")
    if not 0 < len(digits + divisor) <= _LONGEST_NUMBER:
        return None
    numerator, denominator = (Fraction(part.replace(",", "") or 1) for part in (digits, divisor))
    return numerator / denominator * (-1 if sign else 1) if denominator else None


def number(completion: str, answer: str) -> float | None:
    """An answer without words must be one clear number. An ambiguous one, such as 1 234,5 or (3), gives None."""
    answer = _plain_numbers(answer)
    bare = answer.lstrip("$€£+").rstrip(".%$")
    wanted = _final_number(answer) if _PROSE.search(answer) or _NUMBER.fullmatch(bare) else None
    if wanted is None:
        return None
    given = _final_number(_plain_numbers(completion))
    # A float column holds 1/3 as 0.3333333333333333. Whole numbers must be equal however long they are.
    tolerance = 0 if wanted.denominator == 1 else abs(wanted) * _FLOAT_PRECISION
    return float(given is not None and abs(given - wanted) <= tolerance)


def regex(completion: str, pattern: str) -> float | None:
    try:
        return float(re.search(pattern, completion) is not None) if pattern else None
    except re.error:
        return None


def math(completion: str, answer: str) -> float | None:
    from math_verify import parse, verify

    answer = _HEADING.sub("", without_reasoning(answer)).rpartition("####")[2].replace("\\$", "").strip()
    # A bare answer such as \frac{1}{2} or 2x is read as a formula only between dollar signs.
    wanted = parse(answer if re.search(r"\$|\\boxed|[A-Za-z]{2,} [A-Za-z]{2,}", answer) else f"${answer}$")
    return float(verify(wanted, parse(without_reasoning(completion)))) if wanted else None


BUILTINS = {function.__name__: function for function in (exact_match, number, regex, math)}
assert tuple(BUILTINS) == BUILTIN_REWARDS, "a name that is not listed there could be taken for a folder"


def is_readable(name: str, answer: str) -> bool:
    """Whether the built-in can grade against `answer`. Formulas parse slowly, so `math` finds out later."""
    return bool(answer.strip()) if name == "math" else BUILTINS[name]("", answer) is not None


def as_reward(name: str, pattern: str | None) -> Callable[..., Any]:
    """Gives a built-in TRL's signature. Its `answers` hold a list for each completion, of which any entry is right."""
    if name == "math" and find_spec("math_verify") is None:
        raise UserError("rl.reward=math needs math-verify. Install graftwork with its `math` extra.")
    if name == "regex" and pattern:
        try:
            re.compile(pattern)
        except re.error as error:
            raise UserError(f"rl.regex={pattern} is not a regular expression: {error}.") from None
    unreadable: set[str] = set()

    def best(completion: str | list[dict[str, str]], answers: list[str]) -> float | None:
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        scores = [score for answer in answers if (score := BUILTINS[name](text, answer)) is not None]
        if answers and not scores and len(unreadable) < _MAX_WARNINGS and answers[0] not in unreadable:
            unreadable.add(answers[0])
            print(f"warning: rl.reward={name} cannot read {answers[0]!r:.60}; its row is left out.", file=sys.stderr)
        return max(scores, default=None)

    return lambda completions, answers: list(map(best, completions, answers))
