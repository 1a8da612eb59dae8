"""The rows that wait to be admitted."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from rollout.engine.row import Row


class WaitingRows:
    """A queue that makes rows only as they reach its front.

    It drops those that have finished, and those that wait for an environment.
    """

    def __init__(self) -> None:
        self._front: deque[Row] = deque()
        self._sources: deque[Iterator[Row]] = deque()

    def extend(self, rows: Iterable[Row]) -> None:
        self._sources.append(iter(rows))

    def put_first(self, rows: Sequence[Row]) -> None:
        self._front.extendleft(reversed([row for row in rows if row not in self._front]))

    def peek(self) -> Row | None:
        while self._front or self._sources:
            if not self._front:
                if (row := next(self._sources[0], None)) is None:
                    self._sources.popleft()
                else:
                    self._front.append(row)
            elif self._front[0].finish_reason or self._front[0].is_waiting:
                self._front.popleft()
            else:
                return self._front[0]
        return None

    def pop(self) -> None:
        self._front.popleft()
