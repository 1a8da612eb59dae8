"""The rows that a step has changed, as one event per sampled token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollout.engine.detokenizer import Detokenizer
from rollout.engine.row import Row
from rollout.models.tokenizers import Tokenizer


@dataclass(frozen=True, slots=True)
class Event:
    index: int  # the row's id
    token: int
    logprob: float
    text: str | None  # the new piece, given a tokenizer
    finish_reason: str | None  # set on the row's last token


class Reporter:
    """Makes one row's events, and knows how much of the row they have covered."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._detokenizer = Detokenizer(tokenizer) if tokenizer else None
        self._tokens = self._characters = 0

    def new_events(self, row: Row) -> Iterator[Event]:
        # A turn's last token is held back until the environment answers, and has the reply's text.
        end = len(row.completion) - 1 if row.is_waiting else len(row.completion)
        reply_ends = {place.start: place.stop for place, *_ in row.replies}
        while self._tokens < end:
            index = self._tokens
            self._tokens = reply_ends.get(index + 1, index + 1)
            reason = row.finish_reason if self._tokens == len(row.completion) else None
            stop_strings = () if index + 1 in reply_ends else row.settings.options.stop_strings
            text = self._new_text(row, stop_strings or (), is_last=reason is not None)
            records = np.frombuffer(row.packed_records, row.form.layout)[index].copy()
            yield Event(row.id, row.completion[index], float(records["logprobs"]), text, reason)

    def _new_text(self, row: Row, stop_strings: Sequence[str], *, is_last: bool) -> str | None:
        if self._detokenizer is None:
            return None
        if is_last:
            return (row.text or "")[self._characters :]
        self._detokenizer.update(row.completion, self._tokens)
        text = self._detokenizer.text[self._characters :]
        text = text[: _start_of_possible_stop(text, stop_strings)]
        self._characters += len(text)
        return text


def _start_of_possible_stop(text: str, stop_strings: Sequence[str]) -> int:
    """Where the longest end of ``text`` starts that may yet grow into a stop string."""
    longest = max(map(len, stop_strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stop_strings):
            return start
    return len(text)
