"""A reward for answers that only a computer algebra system can compare."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from rollout.components.paths import cell_at, column_at
from rollout.errors import InputError
from rollout.rewards.answers import answer_text, last_marked, last_turns
from rollout.rewards.text import Text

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
        self._expected(cell_at(row, self.column))

    def __call__(self, *, completions: Sequence[Text], **columns: Any) -> list[float]:
        from math_verify import verify

        pairs = zip(last_turns(completions, columns), column_at(columns, self.column), strict=True)
        return [
            float(verify(self._expected(cell), _parse_completion(text))) for text, cell in pairs
        ]

    def _expected(self, cell: Any) -> list[Any]:
        text = answer_text(cell, self.column)
        if not (parsed := _parse_answer(last_marked(text) or text)):
            raise InputError(f"math-verify cannot read the answer {text!r:.200}")
        return parsed


def _parse_completion(text: str) -> list[Any]:
    from math_verify import parse

    after_hashes = text.rpartition("####")[2].strip()
    is_marked_as_in_gsm8k = "####" in text and "\n" not in after_hashes
    return _parse_answer(last_marked(text) or "") if is_marked_as_in_gsm8k else parse(text)


@lru_cache(maxsize=2**16)
def _parse_answer(answer: str) -> list[Any]:
    """Parse a bare answer. Outside of delimiters, math-verify would read ``2\\pi`` as 2."""
    from math_verify import parse

    return parse(answer if _MATH_DELIMITER.search(answer) else f"\\boxed{{{answer.strip()}}}")
