"""Rows as arrays, so that a step's work on the host is not Python for each row.

A row has one line in each array. Those of shape ``[b, 2]`` have a column for each of its branches.
Without guidance, the second column is empty: ``None`` among objects, and 0 among numbers.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from rollout.cache.branch import Spans, likely_completion, ranges
from rollout.engine.row import Row, SamplingSettings

NO_TOKEN = -1  # what pads drafts

_settings_ids: WeakKeyDictionary[SamplingSettings, int] = WeakKeyDictionary()
_new_ids = count()


@dataclass(slots=True)
class RowTable:
    """What every step needs of its rows. It is read from a row once, when that joins."""

    rows: np.ndarray
    branches: np.ndarray  # [b, 2]
    numbers: np.ndarray  # they rise from line to line, and so find a row in another table
    lengths: np.ndarray  # of the completions, with any token that is still being sampled
    newest: np.ndarray  # the last of those tokens, or its placeholder
    limits: np.ndarray  # on the lengths
    watched_from: np.ndarray  # the length from which each token must be looked at on its own
    noise_keys: np.ndarray
    settings_ids: np.ndarray  # rows with the same one have equal sampling settings
    prompt_lengths: np.ndarray  # [b, 2]
    capacities: np.ndarray  # [b, 2]
    is_decoding: np.ndarray  # false in a prefill, and once the row has stopped

    @classmethod
    def of(cls, rows: Sequence[Row], first_number: int = 0) -> Self:
        b = len(rows)
        branches = np.array([[*row.branches, None][:2] for row in rows], object).reshape(b, 2)
        state = np.array(list(map(_state_of, rows)), np.int64).reshape(b, 10).T.copy()
        sizes = state[6:8].T, state[8:].T
        numbers = np.arange(first_number, first_number + b)
        objects = np.array(rows, object), branches
        return cls(*objects, numbers, *state[:6], *sizes, np.zeros(b, bool))  # type: ignore[call-arg]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, lines: Any) -> "RowTable":
        return RowTable(*(column[lines] for column in _columns(self)))

    def __add__(self, other: "RowTable") -> "RowTable":
        return RowTable(*map(np.concatenate, zip(_columns(self), _columns(other), strict=True)))

    @property
    def has_branch(self) -> np.ndarray:
        """``[b, 2]``."""
        return self.prompt_lengths > 0

    def find(self, other: "RowTable") -> tuple[np.ndarray, np.ndarray]:
        """Which of the other table's rows are here, as a mask, and the lines of those."""
        lines = self.numbers.searchsorted(other.numbers)
        is_here = self.numbers.searchsorted(other.numbers, "right") > lines
        return is_here, lines[is_here]

    def lacking_room(self) -> np.ndarray:
        """The lines of the rows that have more tokens than their caches can take."""
        stored = np.minimum(self.lengths, self.limits - 1)  # a row's very last token never is
        is_short = self.prompt_lengths + stored[:, None] > self.capacities
        return np.flatnonzero((is_short & self.has_branch).any(1))

    def may_stop(self, has_stop_token: np.ndarray) -> list[int]:
        """The lines of the rows that must be looked at once they have gained their next token."""
        return np.flatnonzero(has_stop_token | (self.lengths + 1 >= self.watched_from)).tolist()

    def likely_growth(self) -> int:
        """The tokens by which the rows' caches may soon grow."""
        likely = self.prompt_lengths + likely_completion(self.lengths, self.limits)[:, None]
        return int((likely - self.capacities)[self.has_branch].clip(min=0).sum())

    def decode(self, drafts: np.ndarray) -> tuple[Spans, "NextTokens"]:
        """Each branch's span of its newest token and its draft ``[b, k]``, and what those give."""
        lines, columns = self.has_branch.nonzero()
        counts = 1 + (drafts != NO_TOKEN).sum(1)[lines]
        candidates = np.column_stack([self.newest, drafts])
        tokens = candidates.ravel()[ranges(lines * candidates.shape[1], counts)]
        starts = self.prompt_lengths[lines, columns] + self.lengths[lines] - 1
        spans = Spans(self.branches[lines, columns].tolist(), starts, counts, counts, tokens, True)
        logit_indices = np.zeros_like(self.prompt_lengths)
        logit_indices[lines, columns] = spans.firsts
        return spans, NextTokens(self, logit_indices, drafts)


_columns = attrgetter(*RowTable.__slots__)


def _state_of(row: Row) -> tuple[int, ...]:
    """Its numbers, in the order of the table's fields."""
    settings, (first, *others) = row.settings, row.branches
    is_watched = settings.options.stop_strings or settings.logits_limit
    return (
        len(row.completion),
        row.completion[-1] if row.completion else 0,
        first.max_new_tokens,
        0 if is_watched else first.max_new_tokens,
        row.noise_key,
        _settings_ids.setdefault(settings.sampling, next(_new_ids)),
        len(first.prompt),
        len(others[0].prompt) if others else 0,
        first.capacity,
        others[0].capacity if others else 0,
    )


@dataclass(slots=True)
class NextTokens:
    """For each row, a token that is to be sampled from the logits of a forward."""

    table: RowTable  # a copy, whose lengths are those tokens' positions
    logit_indices: np.ndarray  # [b, 2]: which of the logits each branch has
    drafts: np.ndarray  # [b, k]: guesses at this token and the ones after it

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, lines: Any) -> "NextTokens":
        return NextTokens(self.table[lines], self.logit_indices[lines], self.drafts[lines])

    def __add__(self, other: "NextTokens") -> "NextTokens":
        """The other's rows have no drafts."""
        no_drafts = np.full((len(other), self.drafts.shape[1]), NO_TOKEN)
        return NextTokens(
            self.table + other.table,
            np.concatenate([self.logit_indices, other.logit_indices]),
            np.concatenate([self.drafts, no_drafts]),
        )

    def append_to_rows(self, tokens: np.ndarray, records: Iterable[bytes]) -> None:
        rows = self.table.rows.tolist()
        _call_each(list.append, map(attrgetter("completion"), rows), tokens.tolist())
        _call_each(bytearray.extend, map(attrgetter("packed_records"), rows), records)

    def are_drafted(self, tokens: np.ndarray) -> np.ndarray:
        """``[b]``: whether each row's draft began with its token."""
        return (self.drafts[:, :1] == tokens[:, None]).any(1)

    def following(self, lines: np.ndarray) -> "NextTokens":
        """These rows' tokens after this one. Their logits are right only if the draft was."""
        table = self.table[lines]
        table.lengths += 1
        return NextTokens(table, self.logit_indices[lines] + 1, self.drafts[lines, 1:])


def as_drafts(drafts: Sequence[Sequence[int]]) -> np.ndarray:
    """``[b, k]``, padded with ``NO_TOKEN``."""
    k = max(map(len, drafts), default=0)
    lines = [[*draft, *[NO_TOKEN] * (k - len(draft))] for draft in drafts]
    return np.array(lines, np.int64).reshape(len(drafts), k)


def _call_each(function: Callable[..., None], *arguments: Iterable[Any]) -> None:
    """A loop that runs in C."""
    deque(map(function, *arguments), maxlen=0)
