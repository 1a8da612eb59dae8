"""Drafts from text already seen: the row's own, and that of its prompt's other samples."""

from collections.abc import Sequence
from itertools import zip_longest

from rollout.engine.row import Row

# For each length of match, longest first: a first guess at how often its next token is right.
_PRIORS = {8: 0.9, 5: 0.8, 3: 0.65, 2: 0.45, 1: 0.2}
_PRIOR_WEIGHT, _MEMORY = 4, 0.99
_LONGEST = max(_PRIORS)
# A step's overhead is saved only if the slowest row gains too, so a draft must more than pay.
_MARGIN = 1.5


class _Index:
    """What last followed each short run of tokens, in one prompt and its samples."""

    def __init__(self) -> None:
        self.next: dict[int, int] = {}  # by hash, as a collision costs only a wrong guess
        self.read: dict[Row, int] = {}  # how far into each row

    def update(self) -> None:
        for row, start in self.read.items():
            if start == row.length:
                continue
            if not start and self.next:  # the prompt is here already
                start = len(row.prompt)
            first = max(start - _LONGEST, 0)
            tokens = tuple(row.tokens(first, row.length))
            for at in range(start - first, len(tokens)):
                for size in _PRIORS:
                    if size <= at:
                        self.next[hash(tokens[at - size : at])] = tokens[at]
            self.read[row] = row.length

    def guess(self, tail: tuple[int, ...]) -> tuple[int, int] | None:
        """The next token, and the length of the match."""
        for size in _PRIORS:
            if size <= len(tail) and (token := self.next.get(hash(tail[-size:]))) is not None:
                return token, size
        return None


class LookupDrafter:
    """In a ``lockstep`` layout, the longest draft makes every row's span as long."""

    def __init__(self, most: int, overhead: int, lockstep: bool) -> None:
        self.most, self.overhead, self.lockstep = most, overhead, lockstep
        self._indexes: dict[int, _Index] = {}  # by prompt
        self._hits, self._tries = dict.fromkeys(_PRIORS, 0.0), dict.fromkeys(_PRIORS, 0.0)
        self._guesses: list[tuple[Row, int, list[tuple[int, int]]]] = []

    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        self._learn()
        self._follow(rows)
        # A drafted token costs 1, and if it is right it saves its row's share of a step.
        needed = _MARGIN * width / (self.overhead + width)
        if needed >= 1:
            return [[] for _ in rows]
        for index in self._indexes.values():
            index.update()
        drafts, chances = zip(*(self._draft(row, needed) for row in rows), strict=True)
        if not self.lockstep:
            return list(drafts)
        depth = sum(sum(each) >= needed * len(rows) for each in zip_longest(*chances, fillvalue=0))
        return [draft[:depth] for draft in drafts]

    def close(self) -> None:
        self._indexes.clear()
        self._guesses.clear()

    def _draft(self, row: Row, needed: float) -> tuple[list[int], list[float]]:
        """The tokens, and for each the chance that all up to it are right."""
        index, chance = self._indexes[row.prompt_index], 1.0
        tail = tuple(row.tokens(max(row.length - _LONGEST, 0), row.length))
        draft: list[int] = []
        chances = []
        guesses: list[tuple[int, int]] = []  # with the one that was too unlikely, to learn from
        while len(draft) < min(self.most, row.room - 1) and (guess := index.guess(tail)):
            guesses.append(guess)
            token, size = guess
            hits = self._hits[size] + _PRIOR_WEIGHT * _PRIORS[size]
            chance *= hits / (self._tries[size] + _PRIOR_WEIGHT)
            if chance < needed:
                break
            draft.append(token)
            chances.append(chance)
            tail += (token,)
        self._guesses.append((row, len(row.completion), guesses))
        return draft, chances

    def _learn(self) -> None:
        for row, start, guesses in self._guesses:
            for (token, size), sampled in zip(guesses, row.completion[start:], strict=False):
                self._hits[size] = self._hits[size] * _MEMORY + (token == sampled)
                self._tries[size] = self._tries[size] * _MEMORY + 1
        self._guesses.clear()

    def _follow(self, rows: Sequence[Row]) -> None:
        """Keep the prompts that have live rows, and the newest, which may have rows to come."""
        for row in rows:
            if row.prompt_index not in self._indexes:
                self._indexes[row.prompt_index] = _Index()
            self._indexes[row.prompt_index].read.setdefault(row, 0)
        live = {row.prompt_index for row in rows} | {max(self._indexes)}
        self._indexes = {key: index for key, index in self._indexes.items() if key in live}
