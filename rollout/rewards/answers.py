"""Rewards that compare a completion's final answer with the dataset's."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from rollout.environments.transcript import Conversation
from rollout.errors import InputError
from rollout.rewards.text import Text, as_plain_text

# A minus sign after a word or a digit is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?\$?"
    r"(?P<numerator>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>0*[1-9]\d*))?"
)
_MARKED = re.compile(r"####(?P<line>.*)|\\boxed\{(?P<box>(?:[^{}]|\{[^{}]*\})*)\}")
_NUMBER_WITH_UNIT = re.compile(_NUMBER.pattern + r"[%$]?(?: +[^\W\d]+)*")
# A comma that cannot be separating thousands.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")
# LaTeX and Unicode, and their plain forms.
_SPELLINGS = {
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\text(?:bf)?\{([^{}]*)\}": r"\1",
    r"\\([$%])": r"\1",
    r"\{,\}": ",",
    r"\\[,!]": "",
    "\N{MINUS SIGN}": "-",
}


class exact_answer:
    """1 if the completion's answer equals that in the dataset's ``column``, and else 0.

    An answer is what follows ``####`` or stands in ``\\boxed{}``. Without either it is the whole
    cell, and the completion's last number. Numbers compare by value, and text ignores case.
    """

    def __init__(self, column: str = "answer") -> None:
        self.column, self.columns = column, [column]

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Refuse a row without a usable answer. A recipe calls this before training starts."""
        if row[self.column] is None or _expected(row[self.column]) == "":
            raise InputError(f"the {self.column!r} cell holds no answer")
        cell = str(row[self.column]).strip()
        if _DECIMAL_COMMA.fullmatch(cell):
            raise InputError(f"the answer {cell} may have a decimal comma. Write it with a point.")

    def __call__(self, *, completions: Sequence[Text], **columns: Any) -> list[float]:
        conversations = columns.get("conversations")
        if conversations and isinstance(conversations[0], Conversation):
            # Only the policy's last turn counts, so that a tool's words earn nothing.
            completions = [conversation[-1:] for conversation in conversations]
        pairs = zip(completions, columns[self.column], strict=True)
        return [float(_is_right(as_plain_text(text), _expected(cell))) for text, cell in pairs]


def _expected(cell: Any) -> Decimal | str:
    """The answer in a dataset's cell, as a number if it is one."""
    text = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)
    answer = _tidy(text.rpartition("####")[2] if "####" in text else _last_marked(text))
    number = _NUMBER.fullmatch(answer.removesuffix("%"))
    return _value(number) if number else answer


def _is_right(text: str, expected: Decimal | str) -> bool:
    if isinstance(expected, str):
        return _tidy(_last_marked(text)) == expected
    for mark in reversed([*_MARKED.finditer(text)]):
        answer = _tidy((mark["line"] or mark["box"] or "").rpartition("=")[2])
        if number := _NUMBER_WITH_UNIT.fullmatch(answer):
            return _value(number) == expected
        if mark["box"] is not None:  # any other "####" line is a Markdown heading
            return False
    numbers = [*_NUMBER.finditer(_tidy(text))]
    return bool(numbers) and _value(numbers[-1]) == expected


def _last_marked(text: str) -> str:
    """What the last ``####`` or box marks as the answer, or else the whole text."""
    marked = [found["line"] or found["box"] or "" for found in _MARKED.finditer(text)]
    return marked[-1] if marked else text


def _tidy(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text.strip().strip("*").removesuffix(".").casefold()


def _value(number: re.Match[str]) -> Decimal:
    value = Decimal((number["sign"] or "") + number["numerator"].replace(",", ""))
    return value / Decimal(number["denominator"]) if number["denominator"] else value
