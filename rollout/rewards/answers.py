"""Rewards that compare a completion's final answer with the dataset's."""

import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from rollout.errors import InputError
from rollout.models.chat import Text, as_plain_text
from rollout.models.parsing import after_thinking
from rollout.rewards.episodes import Conversation
from rollout.rewards.workers import WorkerPool
from rollout.usercode.background import result_of
from rollout.usercode.columns import as_structure, cell_at, column_at, paths_in

# A minus sign after a word or a digit is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?\$?"
    r"(?P<numerator>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<denominator>0*[1-9]\d*))?"
)
_BOX = r"\\(?:boxed|fbox|framebox)"
# A line with a box in it is not itself a mark.
_MARK_OR_BRACE = re.compile(
    rf"(?<!#)####++(?P<line>(?:(?!{_BOX}|####).)*+)$|{_BOX}\s*\{{|[{{}}]", re.MULTILINE
)
_LABEL = re.compile(r"^[\s*]*(?:the )?(?:final )?answer(?: is\b:?|\**:)[\s*]*", re.IGNORECASE)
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
_MATH_DELIMITER = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\\(|\\\[", re.DOTALL)


class _Mark(NamedTuple):
    text: str
    is_box: bool  # or else it is the rest of a line after ####
    may_be_heading: bool = False  # a #### line with no label such as "Answer:", and text below it


class exact_answer:
    """1 if the completion's answer equals that in the dataset's ``column``, and else 0.

    An answer is what follows ``####`` or stands in ``\\boxed{}``. Without either it is the whole
    cell, and the completion's last number. Numbers compare by value, and text ignores case.
    """

    def __init__(self, column: str = "answer") -> None:
        self.column, self.columns = column, [column]

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Refuse a row without a usable answer. A recipe calls this before training starts."""
        cell = _answer_text(cell_at(row, self.column), self.column).strip()
        if _expected(cell) == "":
            raise InputError(f"the {self.column!r} cell holds no answer")
        if _DECIMAL_COMMA.fullmatch(cell):
            raise InputError(f"the answer {cell} may have a decimal comma. Write it with a point.")

    def __call__(
        self, *, completions: Sequence[Text], final_answers: Sequence[str] = (), **columns: Any
    ) -> list[float]:
        answers = [_answer_text(cell, self.column) for cell in column_at(columns, self.column)]
        texts = final_answers or _after_last_thinking(completions, columns)
        pairs = zip(texts, answers, strict=True)
        return [float(_is_right(text, _expected(answer))) for text, answer in pairs]


def _after_last_thinking(completions: Sequence[Text], columns: Mapping[str, Any]) -> list[str]:
    """What a run gives as ``final_answers``, for a reward that the user's own code calls."""
    conversations = columns.get("conversations")
    if conversations and isinstance(conversations[0], Conversation):
        completions = [conversation[-1:] for conversation in conversations]
    return [
        after_thinking(as_plain_text(each[-1:] if isinstance(each, list) else each))
        for each in completions
    ]


def _answer_text(cell: Any, column: str) -> str:
    """A cell as text. It refuses one with several values, whose text no completion would match."""
    if cell is None or not str(cell).strip():
        raise InputError(f"the {column!r} cell holds no answer")
    if isinstance(entries := as_structure(cell), Mapping):
        paths = list(paths_in(entries, f"{column}.")) or [f"{column}.NAME"]
        likely = [x for x in paths if re.search("truth|answer|solution|target", x[len(column) :])]
        if isinstance(cell, str) and not likely:
            return cell  # the policy is to write this JSON
        raise InputError(
            f"the {column!r} cell holds {entries!r:.200}, which is no single answer. Name the "
            f"entry, as in column: {(likely or paths)[0]}"
        )
    if isinstance(cell, list | tuple):
        is_vector = len(cell) > 1 and all(isinstance(item, int | float) for item in cell)
        if not is_vector:
            raise InputError(
                f"the {column!r} cell holds the list {cell!r:.200}, which is no single answer. To "
                f"take its first entry, use column: {column}.0"
            )
    return format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)


def _last_marked(text: str) -> str | None:
    """What the last ``####`` or box marks as the answer. A heading counts only if none does."""
    marks = list(_marks(text))
    marks = [mark for mark in marks if not mark.may_be_heading] or marks
    return marks[-1].text if marks else None


def _last_answer_line(text: str) -> str | None:
    """What follows ``####`` in the last mark that is no heading, unless that mark is a box."""
    for mark in reversed(list(_marks(text))):
        if mark.is_box:
            return None
        has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", mark.text) or not mark.text.strip()
        if not (mark.may_be_heading and has_words) or _NUMBER_WITH_UNIT.fullmatch(_tidy(mark.text)):
            return mark.text
    return None


def _marks(text: str) -> Iterator[_Mark]:
    """Each ``####`` line and each box, whose braces may be nested, in the order of their ends."""
    box_starts: list[int | None] = []  # one for each open brace
    end_of_text = len(text.rstrip())
    for found in _MARK_OR_BRACE.finditer(text):
        if found["line"] is not None:
            answer = _LABEL.sub("", found["line"])
            may_be_heading = answer == found["line"] and found.end() < end_of_text
            yield _Mark(answer, is_box=False, may_be_heading=may_be_heading)
        elif found[0] != "}":
            box_starts.append(None if found[0] == "{" else found.end())
        elif box_starts and (start := box_starts.pop()) is not None:
            yield _Mark(text[start : found.start()], is_box=True)


def _expected(cell: str) -> Decimal | str:
    """The answer in a dataset's cell, as a number if it is one."""
    cell = cell.rpartition("####")[2]
    marked = _last_marked(cell)
    answer = _tidy(cell if marked is None else marked)
    number = _NUMBER.fullmatch(answer.removesuffix("%"))
    return _value(number) if number else answer


def _is_right(text: str, expected: Decimal | str) -> bool:
    if isinstance(expected, str):
        marked = _last_marked(text)
        return _tidy(text if marked is None else marked) == expected
    for mark in reversed(list(_marks(text))):
        answer = _tidy(mark.text.rpartition("=")[2])
        if number := _NUMBER_WITH_UNIT.fullmatch(answer):
            return _value(number) == expected
        if mark.is_box:  # any other "####" line is a Markdown heading
            return False
    numbers = [*_NUMBER.finditer(_tidy(text))]
    return bool(numbers) and _value(numbers[-1]) == expected


def _tidy(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text.strip().strip("*").removesuffix(".").casefold()


def _value(number: re.Match[str]) -> Decimal:
    value = Decimal((number["sign"] or "") + number["numerator"].replace(",", ""))
    return value / Decimal(number["denominator"]) if number["denominator"] else value


class math_answer:
    """1 if the completion's answer is mathematically equal to that in ``column``, and else 0.

    It is for fractions, sets, intervals and expressions, and uses the ``math-verify`` package. A
    cell holds the answer alone, or a solution that marks it with ``####`` or ``\\boxed{}``.
    """

    def __init__(self, column: str = "answer") -> None:
        if find_spec("math_verify") is None:
            raise InputError("it needs the math-verify package: pip install 'rollout[math]'")
        self.column, self.columns = column, [column]

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Refuse a row without a usable answer. A recipe calls this before training starts."""
        _parse_cell(_answer_text(cell_at(row, self.column), self.column))

    def __call__(
        self, *, completions: Sequence[Text], final_answers: Sequence[str] = (), **columns: Any
    ) -> list[float]:
        texts = final_answers or _after_last_thinking(completions, columns)
        answers = [_answer_text(cell, self.column) for cell in column_at(columns, self.column)]
        if _is_main_thread():
            return _are_equal(texts, answers)
        return result_of(self._worker(texts=texts, answers=answers))

    @cached_property
    def _worker(self) -> WorkerPool:
        """math-verify ends an endless sum by an alarm, which only a main thread can take."""
        worker = WorkerPool("math_answer", _are_equal, 1, seconds=1e6)
        weakref.finalize(self, worker.close)
        return worker


def _are_equal(texts: Sequence[str], answers: Sequence[str]) -> list[float]:
    from math_verify import verify

    pairs = zip(answers, texts, strict=True)
    return [float(verify(_parse_cell(cell), _parse_completion(text))) for cell, text in pairs]


def _parse_cell(cell: str) -> list[Any]:
    if not (parsed := _parse_answer(_last_marked(cell) or cell)):
        raise InputError(f"math-verify cannot read the answer {cell!r:.200}")
    return parsed


def _parse_completion(text: str) -> list[Any]:
    from math_verify import parse

    line = _last_answer_line(text)
    return parse(re.sub(_BOX, r"\\boxed", text)) if line is None else _parse_answer(line)


@lru_cache(maxsize=2**16)
def _parse_answer(answer: str) -> list[Any]:
    """Parse a bare answer. Outside of delimiters, math-verify would read ``2\\pi`` as 2."""
    from math_verify import parse

    text = answer if _MATH_DELIMITER.search(answer) else f"\\boxed{{{answer.strip()}}}"
    return parse(text) if _is_main_thread() else parse(text, parsing_timeout=0)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
