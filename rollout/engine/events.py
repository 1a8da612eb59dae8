"""The rows that a step has changed, as one event per sampled token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollout.engine.row import Row
from rollout.engine.stopping import Detokenizer


@dataclass(frozen=True, slots=True)
class Event:
    index: int  # the row's id
    token: int
    logprob: float
    text: str | None  # the new piece, given a tokenizer
    finish_reason: str | None  # set on the row's last token


@dataclass
class _Reported:
    """How much of one row the events so far have covered."""

    detokenizer: Detokenizer | None
    tokens: int = 0
    characters: int = 0


class EventMaker:
    def __init__(self) -> None:
        self._reported: dict[Row, _Reported] = {}

    def events(self, rows: Iterable[Row]) -> Iterator[Event]:
        """An event for each sampled token of these rows that has had none yet."""
        for row in dict.fromkeys(rows):
            if row not in self._reported:
                tokenizer = row.settings.tokenizer
                self._reported[row] = _Reported(Detokenizer(tokenizer) if tokenizer else None)
            reported = self._reported.pop(row) if row.finish_reason else self._reported[row]
            yield from _new_events(row, reported)

    def forget(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._reported.pop(row, None)


def _new_events(row: Row, reported: _Reported) -> Iterator[Event]:
    # A turn's last token is held back until the environment answers, and brings the reply's text.
    end = len(row.completion) - 1 if row.is_waiting else len(row.completion)
    reply_ends = {place.start: place.stop for place, *_ in row.replies}
    while reported.tokens < end:
        index = reported.tokens
        ends_turn = index + 1 in reply_ends
        reported.tokens = reply_ends[index + 1] if ends_turn else index + 1
        reason = row.finish_reason if reported.tokens == len(row.completion) else None
        stop_strings = () if ends_turn else row.settings.options.stop_strings or ()
        text = _new_text(row, reported, stop_strings, is_last=reason is not None)
        records = np.frombuffer(row.packed_records, row.form.layout)[index].copy()
        yield Event(row.id, row.completion[index], float(records["logprobs"]), text, reason)


def _new_text(
    row: Row, reported: _Reported, stop_strings: Sequence[str], *, is_last: bool
) -> str | None:
    if reported.detokenizer is None:
        return None
    if is_last:
        return (row.text or "")[reported.characters :]
    reported.detokenizer.update(row.completion, reported.tokens)
    text = reported.detokenizer.text[reported.characters :]
    text = text[: _start_of_possible_stop(text, stop_strings)]
    reported.characters += len(text)
    return text


def _start_of_possible_stop(text: str, stop_strings: Sequence[str]) -> int:
    """Where the longest end of ``text`` starts that may yet grow into a stop string."""
    longest = max(map(len, stop_strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stop_strings):
            return start
    return len(text)
