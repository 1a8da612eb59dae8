"""Drafts from text already seen: the row's own, and that of its prompt's other samples."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from rollout.engine.row import Row
from rollout.engine.speculation import Drafter
from rollout.models.images import ImageToken

# For each length of match, longest first: a first estimate of how often its guess is right.
_PRIOR_HIT_RATES = {8: 0.9, 5: 0.8, 3: 0.65, 2: 0.45, 1: 0.2}
_PRIOR_WEIGHT = 4  # as if so many guesses had been seen
_DECAY = 0.99  # of the counts, with each guess
_LONGEST_MATCH = max(_PRIOR_HIT_RATES)
# A step's overhead is saved only if the slowest row gains too, so a draft must more than pay.
_MARGIN = 1.5


class _Guess(NamedTuple):
    token: int
    match_length: int


class _NgramIndex:
    """The token that last followed each short run of tokens, in one prompt and its samples."""

    def __init__(self) -> None:
        self._following: dict[int, int] = {}  # by hash, as a collision costs only a wrong guess
        self._read: dict[Row, int] = {}  # how many tokens of each row it has read

    def follow(self, row: Row) -> None:
        self._read.setdefault(row, 0)

    def update(self) -> None:
        for row, start in self._read.items():
            branch = row.branches[0]
            if start == branch.length:
                continue
            if start == 0 and self._following:  # another sample has brought the prompt already
                start = len(branch.prompt)
            first = max(start - _LONGEST_MATCH, 0)
            tokens = tuple(branch.tokens(first, branch.length))
            for end in range(start - first, len(tokens)):
                for length in _PRIOR_HIT_RATES:
                    if length <= end:
                        self._following[hash(tokens[end - length : end])] = tokens[end]
            self._read[row] = branch.length

    def guess(self, recent: tuple[int, ...]) -> _Guess | None:
        """What followed the longest known end of ``recent``."""
        for length in _PRIOR_HIT_RATES:
            token = self._following.get(hash(recent[-length:])) if length <= len(recent) else None
            if token is not None and not isinstance(token, ImageToken):
                return _Guess(token, length)
        return None


class LookupDrafter(Drafter):
    """Drafts for as long as the chance of being right repays the cost.

    Args:
        lockstep: Whether the cache pads every row to the longest draft.
    """

    caches = ()

    def __init__(self, max_tokens: int, overhead: int, lockstep: bool) -> None:
        self._max_tokens, self._overhead, self._lockstep = max_tokens, overhead, lockstep
        self._indexes: dict[int, _NgramIndex] = {}  # by prompt
        self._hits = dict.fromkeys(_PRIOR_HIT_RATES, 0.0)
        self._tries = dict.fromkeys(_PRIOR_HIT_RATES, 0.0)
        # The last step's guesses, each with its row and where in the completion they start.
        self._unchecked: list[tuple[Row, int, list[_Guess]]] = []

    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        self._count_hits()
        self._follow(rows)
        # A drafted token costs 1, and if it is right it saves its row's share of a step.
        break_even = _MARGIN * width / (self._overhead + width)
        if break_even >= 1:
            return [[] for _ in rows]
        for index in self._indexes.values():
            index.update()
        proposals = [self._draft(row, break_even) for row in rows]
        drafts = [draft for draft, _ in proposals]
        if not self._lockstep:
            return drafts
        # Every row pays for each position, so a position must repay on average.
        by_position = zip_longest(*(chances for _, chances in proposals), fillvalue=0)
        depth = sum(sum(each) >= break_even * len(rows) for each in by_position)
        return [draft[:depth] for draft in drafts]

    def clear(self) -> None:
        self._indexes.clear()
        self._unchecked.clear()

    def _draft(self, row: Row, break_even: float) -> tuple[list[int], list[float]]:
        """The tokens, and for each the chance that it and all before it are right."""
        index, branch, chance = self._indexes[row.prompt_id], row.branches[0], 1.0
        recent = tuple(branch.tokens(max(branch.length - _LONGEST_MATCH, 0), branch.length))
        draft: list[int] = []
        chances = []
        guesses: list[_Guess] = []  # with the one that was too unlikely, to learn from
        longest = min(self._max_tokens, row.tokens_left - 1)
        while len(draft) < longest and (guess := index.guess(recent)):
            guesses.append(guess)
            chance *= self._hit_rate(guess.match_length)
            if chance < break_even:
                break
            draft.append(guess.token)
            chances.append(chance)
            recent += (guess.token,)
        self._unchecked.append((row, len(row.completion), guesses))
        return draft, chances

    def _hit_rate(self, match_length: int) -> float:
        hits = self._hits[match_length] + _PRIOR_WEIGHT * _PRIOR_HIT_RATES[match_length]
        return hits / (self._tries[match_length] + _PRIOR_WEIGHT)

    def _count_hits(self) -> None:
        for row, start, guesses in self._unchecked:
            for (token, length), sampled in zip(guesses, row.completion[start:], strict=False):
                self._hits[length] = self._hits[length] * _DECAY + (token == sampled)
                self._tries[length] = self._tries[length] * _DECAY + 1
        self._unchecked.clear()

    def _follow(self, rows: Sequence[Row]) -> None:
        """Keep the prompts that have live rows, and the newest, which may have rows to come."""
        for row in rows:
            if row.prompt_id not in self._indexes:
                self._indexes[row.prompt_id] = _NgramIndex()
            self._indexes[row.prompt_id].follow(row)
        live = {row.prompt_id for row in rows} | {max(self._indexes)}
        self._indexes = {key: index for key, index in self._indexes.items() if key in live}
