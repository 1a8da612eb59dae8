"""The loop's steps as one event a token."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from rollout.engine.loop import Call
from rollout.engine.row import Row
from rollout.engine.stopping import GrowingText


@dataclass(frozen=True, slots=True)
class Event:
    index: int  # the row
    token: int
    logprob: float
    text: str | None  # the new piece, given a tokenizer
    finish_reason: str | None  # set on the row's last token


@dataclass
class _Told:
    growing: GrowingText | None
    tokens: int = 0
    characters: int = 0


class Narrator:
    """Turns the rows of each step into events for the tokens that are new in them."""

    def __init__(self, call: Call) -> None:
        self._tokenizer, self._stops = call.tokenizer, call.stopper.strings
        self._told: dict[Row, _Told] = {}

    def events(self, rows: Iterable[Row]) -> Iterator[Event]:
        for row in rows:
            if row not in self._told:
                self._told[row] = _Told(GrowingText(self._tokenizer) if self._tokenizer else None)
            told = self._told.pop(row) if row.finish_reason else self._told[row]
            # A turn's last token waits for the environment, and then brings the reply's text.
            next_turns = {reply.start: reply.stop for reply in row.replies}
            while (at := told.tokens) < len(row.completion) - row.is_waiting:
                told.tokens = next_turns.get(at + 1, at + 1)
                reason = row.finish_reason if told.tokens == len(row.completion) else None
                stops = () if at + 1 in next_turns else self._stops
                piece = _piece(row, told, stops, is_last=reason is not None)
                yield Event(row.index, row.completion[at], row.logprobs[at], piece, reason)


def _piece(row: Row, told: _Told, stops: Sequence[str], *, is_last: bool) -> str | None:
    if told.growing is None:
        return None
    if is_last:
        return (row.text or "")[told.characters :]
    told.growing.update(row.completion, told.tokens)
    piece = told.growing.text[told.characters :]
    piece = piece[: _before_possible_stop(piece, stops)]
    told.characters += len(piece)
    return piece


def events(call: Call, *, progress: bool) -> Generator[Event, None, None]:
    """Every step runs in the modes of the first, because the cache was made in those."""
    narrator, kind = Narrator(call), call.model.device.type
    inference = torch.is_inference_mode_enabled()
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    with closing(call.watched(call.steps(), progress=progress)) as steps:
        while True:
            with torch.inference_mode(inference), torch.autocast(*autocast):
                rows = next(steps, None)
            if rows is None:
                return
            yield from narrator.events(rows)


def _before_possible_stop(text: str, stops: Sequence[str]) -> int:
    """Where the longest end of ``text`` starts that may yet grow into a stop string."""
    first = max(0, len(text) - max(map(len, stops), default=0))
    starts = range(first, len(text))
    return next((i for i in starts if any(x.startswith(text[i:]) for x in stops)), len(text))
