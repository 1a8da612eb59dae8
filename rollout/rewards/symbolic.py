"""A reward for answers that only a computer algebra system can compare."""

import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any

from rollout.errors import InputError
from rollout.models.chat import Text
from rollout.rewards.answers import (
    BOX,
    after_last_thinking,
    answer_text,
    last_answer_line,
    last_marked,
)
from rollout.rewards.workers import WorkerPool
from rollout.usercode.background import result_of
from rollout.usercode.columns import cell_at, column_at

_MATH_DELIMITER = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\\(|\\\[", re.DOTALL)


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
        text = answer_text(cell_at(row, self.column), self.column)
        if not _parse_answer(last_marked(text) or text):
            raise InputError(f"math-verify cannot read the answer {text!r:.200}")

    def __call__(
        self, *, completions: Sequence[Text], final_answers: Sequence[str] = (), **columns: Any
    ) -> list[float]:
        texts = final_answers or after_last_thinking(completions, columns)
        answers = [answer_text(cell, self.column) for cell in column_at(columns, self.column)]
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

    expected = [_parse_answer(last_marked(answer) or answer) for answer in answers]
    if [] in expected:
        raise InputError(f"math-verify cannot read the answer {answers[expected.index([])]!r:.200}")
    return [float(verify(a, _parse_completion(b))) for a, b in zip(expected, texts, strict=True)]


def _parse_completion(text: str) -> list[Any]:
    from math_verify import parse

    line = last_answer_line(text)
    return parse(re.sub(BOX, r"\\boxed", text)) if line is None else _parse_answer(line)


@lru_cache(maxsize=2**16)
def _parse_answer(answer: str) -> list[Any]:
    """Parse a bare answer. Outside of delimiters, math-verify would read ``2\\pi`` as 2."""
    from math_verify import parse

    text = answer if _MATH_DELIMITER.search(answer) else f"\\boxed{{{answer.strip()}}}"
    return parse(text) if _is_main_thread() else parse(text, parsing_timeout=0)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
