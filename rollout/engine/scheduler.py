"""Which tokens run next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout.cache import Cache
from rollout.engine.budget import Budget
from rollout.engine.row import Row, Span
from rollout.engine.speculation import Drafter
from rollout.result import Stats


class Pick(NamedTuple):
    """A token to sample. If it is the draft's first, the logits for the next one are there too."""

    row: Row
    sources: Sequence[int]  # for each of the row's halves, which of the forward's logits
    draft: Sequence[int] = ()

    def is_accepted(self) -> bool:
        return bool(self.draft) and self.draft[0] == self.row.completion[-1]

    def next(self) -> "Pick":
        return Pick(self.row, [source + 1 for source in self.sources], self.draft[1:])


@dataclass
class Step:
    """The spans of one forward, and the tokens to sample after it."""

    spans: list[Span] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    _kept: int = 0

    def add(self, span: Span) -> int:
        """Returns where its logits start."""
        self.spans.append(span)
        self._kept += span.keep
        return self._kept - span.keep


class Scheduler:
    """Admits rows in order, as room allows. A row that has started is never set aside."""

    def __init__(
        self,
        rows: Iterator[Row],
        cache: Cache,
        drafter: Drafter | None,
        budget: Budget,
        stats: Stats,
    ) -> None:
        self._waiting, self._next = rows, next(rows, None)
        self._cache, self._drafter, self._budget, self._stats = cache, drafter, budget, stats
        # Rows in their prompt or a reply, each with the samples that wait for its first logits.
        self._prefilling: dict[Row, list[Row]] = {}
        self._decoding: list[Row] = []

    def schedule(self) -> Step:
        """The next step. It is empty once every row has finished, or waits for its environment."""
        self._retire()
        self._admit()
        step = Step()
        ready = [row for row in self._decoding if not row.is_waiting]
        if ready and not (self._cache.lockstep and self._prefilling):
            self._decode(step, ready)
        room = self._budget.prefill_tokens
        while room and self._prefilling:
            room = self._prefill(step, next(iter(self._prefilling)), room)
        return step

    def resume(self, rows: Sequence[Row]) -> None:
        """Those that have gained a reply read it as a prompt, on the cache that they kept."""
        for row in rows:
            if not row.finish_reason and (reply := row.replies[-1]):
                for half in row.halves:  # the turn's last token has not been fed yet
                    half.cached = half.length - len(reply) - 1
                    self._stats.prefilled -= 1
                self._decoding.remove(row)
                self._prefilling[row] = []

    def _decode(self, step: Step, rows: list[Row]) -> None:
        drafts: Sequence[Sequence[int]] = [()] * len(rows)
        if self._drafter is not None:
            drafts = self._drafter.propose(rows, self._cache.width(len(rows) * len(rows[0].halves)))
        for row, draft in zip(rows, drafts, strict=True):
            count = 1 + len(draft)
            spans = (Span(x, x.length - 1, x.length - 1 + count, count, draft) for x in row.halves)
            step.picks.append(Pick(row, list(map(step.add, spans)), draft))
            self._stats.drafted += len(draft)

    def _prefill(self, step: Step, row: Row, room: int) -> int:
        """Add as much of the row's prompts as there is ``room`` for, and return what is left."""
        completes, sources = sum(x.length - x.cached for x in row.halves) <= room, []
        for half in row.halves:
            start, half.cached = half.cached, min(half.length, half.cached + room)
            room -= half.cached - start
            self._stats.prefilled += half.cached - start
            if completes:  # a half that ended in an earlier step gives its logits again
                sources.append(step.add(Span(half, min(start, half.length - 1), half.length, 1)))
            elif start < half.cached:
                step.add(Span(half, start, half.cached, 0))
        if completes:
            started = [row, *self._prefilling.pop(row)]
            step.picks += [Pick(each, sources) for each in started]
            self._decoding += started
        return room

    def _retire(self) -> None:
        for row in self._decoding:
            for half in row.halves if row.finish_reason else ():
                self._cache.release(half)
        self._decoding = [row for row in self._decoding if not row.finish_reason]

    def _admit(self) -> None:
        held = len(self._decoding) + sum(1 + len(each) for each in self._prefilling.values())
        while (row := self._next) is not None and held < self._budget.rows:
            last = next(reversed(self._prefilling), None)
            can_lead = last is not None and not last.completion and _prompts(last) == _prompts(row)
            leader = last if can_lead else None
            if not self._cache.admit(row.halves, leader.halves if leader else [None, None]):
                return
            if leader is not None and all(x.cached == x.length for x in row.halves):
                self._prefilling[leader].append(row)
            else:
                self._prefilling[row] = []
            self._stats.reused += sum(half.cached for half in row.halves)
            self._next, held = next(self._waiting, None), held + 1


def _prompts(row: Row) -> list[list[int]]:
    return [half.prompt for half in row.halves]
