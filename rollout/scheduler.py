"""Which tokens run next."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from rollout.budget import Budget
from rollout.cache import Cache
from rollout.result import Stats
from rollout.row import Row, Span


@dataclass
class Step:
    """The spans of one forward, and the rows that sample after it."""

    spans: list[Span] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # for each row, which of the kept logits

    def add(self, span: Span, followers: list[Row]) -> None:
        self.spans.append(span)
        span.row.cached = span.end
        if span.samples:
            self.sources += [self.sources[-1] + 1 if self.sources else 0] * (1 + len(followers))
            self.rows += [span.row, *followers]

    def spread(self, logits: Tensor) -> Tensor:
        """One row of logits for each of ``rows``: a prompt's samples share their first."""
        return logits if len(logits) == len(self.rows) else logits[self.sources]


class Scheduler:
    """Admits rows in order, as room allows. A row that has started is never set aside."""

    def __init__(self, rows: Iterator[Row], cache: Cache, budget: Budget, stats: Stats) -> None:
        self._waiting, self._next = rows, next(rows, None)
        self._cache, self._budget, self._stats = cache, budget, stats
        # Rows in their prompt, each with the samples that wait for its first logits.
        self._prefilling: dict[Row, list[Row]] = {}
        self._decoding: list[Row] = []

    def schedule(self) -> Step | None:
        """The next step, or ``None`` once every row has finished."""
        self._retire()
        self._admit()
        step = Step()
        if not (self._cache.lockstep and self._prefilling):
            for row in self._decoding:
                step.add(Span(row, row.cached, row.length), [])
        room = self._budget.prefill_tokens
        while room and self._prefilling:
            row, followers = next(iter(self._prefilling.items()))
            span = Span(row, row.cached, min(row.length, row.cached + room))
            step.add(span, followers)
            room -= len(span)
            self._stats.prefilled += len(span)
            if span.samples:
                self._decoding += [row, *self._prefilling.pop(row)]
        return step if step.spans else None

    def _retire(self) -> None:
        for row in self._decoding:
            if row.finish_reason:
                self._cache.release(row)
        self._decoding = [row for row in self._decoding if not row.finish_reason]

    def _admit(self) -> None:
        held = len(self._decoding) + sum(1 + len(each) for each in self._prefilling.values())
        while (row := self._next) is not None and held < self._budget.rows:
            last = next(reversed(self._prefilling), None)
            leader = last if last is not None and last.prompt == row.prompt else None
            if not self._cache.admit(row, leader):
                return
            if leader is not None and row.cached == len(row.prompt):
                self._prefilling[leader].append(row)
            else:
                self._prefilling[row] = []
            self._stats.reused += row.cached
            self._next, held = next(self._waiting, None), held + 1
