"""Decides which rows are admitted to the cache, and which of their tokens run next.

A row moves through three states::

    waiting ──admit──▶ prefilling ──first token──▶ decoding ──▶ finished
       ▲                    ▲──────── a reply ────────┤
       └──── a pause, or set aside in a full cache ───┘
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout.cache.branch import Branch, Span, Spans
from rollout.engine.budget import Budget
from rollout.engine.row import Row
from rollout.engine.row_table import NextTokens, RowTable, as_drafts
from rollout.engine.runner import ModelRunner
from rollout.result import Stats


class Batch(NamedTuple):
    """The spans of one forward, and the tokens to sample from its logits."""

    spans: Spans
    next_tokens: NextTokens


@dataclass(eq=False)
class _Prefill:
    """A row that is reading its prompt, a reply, or all of its tokens again."""

    row: Row
    # Rows with the same prompt. They compute nothing, and sample from this row's logits.
    followers: list[Row] = field(default_factory=list)
    is_reply: bool = False

    @property
    def rows(self) -> list[Row]:
        return [self.row, *self.followers]


class Scheduler:
    """Admits rows in order, as the budget allows.

    When the cache is full, the rows that were admitted last are set aside: they lose their cache,
    keep their tokens, and go back to the front of the queue.
    """

    def __init__(self, runner: ModelRunner, budget: Budget, stats: Stats) -> None:
        self._cache, self._drafter, self._lay_out = runner.cache, runner.drafter, runner.lay_out
        self._budget, self._stats = budget, stats
        self._waiting = WaitingRows()
        self._running: dict[Row, int] = {}  # in the order of admission, with their numbers
        self._table, self._admitted = RowTable.of([]), 0  # the same rows
        self._prefilling: deque[_Prefill] = deque()
        self._finished: list[Row] = []  # since the last forward was scheduled

    def add(self, rows: Iterable[Row]) -> None:
        self._waiting.extend(rows)

    def schedule(self, *, is_ahead: bool = False) -> Batch:
        """The next forward. It is empty if every unfinished row waits for its environment.

        Args:
            is_ahead: Whether some rows' newest tokens are still being sampled.
        """
        self._release_finished_decoding()
        if self._make_room(is_ahead):
            self._admit()
        prefills_first = self._cache.lockstep or self._budget.prefills_first
        batch = self._decodes(may_decode=not (prefills_first and self._prefilling))
        if self._prefilling:
            return self._with_prefill(batch)
        if not batch.spans and self._waiting.peek() is not None:
            self._set_held_aside()
        return batch

    def still_wanted(self, next_tokens: NextTokens) -> NextTokens:
        """Without the rows that have stopped, or gained a reply, since they were scheduled."""
        is_wanted, lines = self._table.find(next_tokens.table)
        is_next = self._table.lengths[lines] == next_tokens.table.lengths[is_wanted]
        is_wanted[is_wanted] = is_next & self._table.is_decoding[lines]
        return next_tokens if is_wanted.all() else next_tokens[is_wanted]

    def advance(self, wanted: NextTokens, tokens: np.ndarray, stopped: Sequence[Row] = ()) -> None:
        """Note the rows' next tokens, or placeholders for them, and which rows those stop."""
        is_running, lines = self._table.find(wanted.table)
        self._table.lengths[lines] = wanted.table.lengths[is_running] + 1
        self._table.newest[lines] = tokens[is_running]
        for row in stopped:
            if row in self._running:
                self.save_routing([row])
                self._table.is_decoding[self._line(row)] = False
            if row.finish_reason:
                self._finished.append(row)

    def resume(self, rows: Sequence[Row]) -> None:
        """Let rows go on whose environments have answered."""
        for row in rows:
            if row.finish_reason:
                self._finished.append(row)
                self._waiting.put_first([row.successor] if row.successor else [])
            elif row not in self._running:  # it has lost its cache meanwhile
                self._waiting.put_first([row])
            elif row.replies[-1].place:
                for branch in row.branches:  # the turn's last token is fed with the reply
                    branch.cached = len(branch.prompt) + row.replies[-1].place.start - 1
                    self._lay_out(branch)
                self._table.lengths[self._line(row)] = len(row.completion)
                self._prefilling.append(_Prefill(row, is_reply=True))
            else:
                self._table.is_decoding[self._line(row)] = True

    def release_finished(self) -> None:
        """Free the cache of the rows that have finished or been aborted, wherever they are."""
        in_prefill = {row for prefill in self._prefilling for row in prefill.rows}
        self._finished = [x for x in self._running if x.finish_reason and x not in in_prefill]
        self._release_finished_decoding()
        self._release_aborted_prefills()

    def set_all_aside(self) -> None:
        """Send the running rows back to the queue. The caller clears the cache."""
        for row in self._running:
            for branch in row.branches:
                branch.cached = branch.capacity = 0
        self._waiting.put_first(list(self._running))
        self._table = self._table[:0]
        for rows in (self._running, self._prefilling, self._finished):
            rows.clear()

    def save_routing(self, rows: Iterable[Row] | None = None) -> None:
        """Give those of these rows, or of all, that decode what the cache has of their routing."""
        for row in self._running if rows is None else rows:
            if not (row.settings.options.keep_routing and row in self._running):
                continue
            if self._table.is_decoding[line := self._line(row)]:
                computed = len(row.prompt) + self._table.lengths.item(line) - 1
                row.routing = self._cache.routing_of(row.branches[0], computed)

    def _line(self, row: Row) -> int:
        return int(self._table.numbers.searchsorted(self._running[row]))

    def _make_room(self, is_ahead: bool) -> bool:
        """Grow the running rows' caches, oldest first. Returns whether to admit more rows now."""
        before = len(self._running)
        for line in self._table.lacking_room().tolist():
            while line < len(self._table) and not self._grow(line):
                self._set_youngest_aside()
        has_set_rows_aside = len(self._running) < before
        would_be_idle = not (self._running or is_ahead)
        return would_be_idle or not has_set_rows_aside

    def _grow(self, line: int, more: int = 0) -> bool:
        """Make room for a row's tokens and ``more``, or return false."""
        table = self._table
        length = table.lengths.item(line) + more
        for column, branch in enumerate(table.rows[line].branches):
            tokens = min(len(branch.prompt) + length, branch.max_cached)
            if tokens > branch.capacity and not self._cache.grow(branch, tokens):
                return False
            table.capacities[line, column] = branch.capacity
        return True

    def _set_youngest_aside(self) -> None:
        """Set aside the row that was admitted last, as no other can depend on its tokens."""
        row = next(reversed(self._running))
        self.save_routing([row])  # its token in flight may be its last
        for prefill in [each for each in self._prefilling if row in each.rows]:
            if row is prefill.row:
                self._prefilling.remove(prefill)
            else:
                prefill.followers.remove(row)
        self._release([row])
        self._waiting.put_first([row])

    def _set_held_aside(self) -> None:
        """Free the cache of held rows, which may be waiting for the rows that they keep out."""
        self._release([row for row in self._running if row.is_held])

    def _admit(self) -> None:
        """Move rows from the queue into the cache, until one does not fit."""
        if len(self._running) >= self._budget.rows or self._waiting.peek() is None:
            return
        branches, new = int(self._table.has_branch.sum()), list[Row]()
        growth = self._table.likely_growth()
        while (row := self._waiting.peek()) is not None:
            branches += len(row.branches)
            if len(self._running) >= self._budget.rows or branches > self._budget.branches:
                break
            leader = self._leader_for(row)
            if not self._cache.admit(row.branches, leader.row.branches if leader else None, growth):
                break
            self._waiting.pop()
            self._running[row] = self._admitted + len(new)
            new.append(row)
            for branch in row.branches:
                self._lay_out(branch)
            reused = sum(_count_new(row, branch, branch.cached) for branch in row.branches)
            self._stats.reused, row.reused = self._stats.reused + reused, row.reused + reused
            if leader and all(branch.cached == branch.length for branch in row.branches):
                leader.followers.append(row)
            else:
                self._prefilling.append(_Prefill(row))
        if new:
            self._table += RowTable.of(new, self._admitted)
            self._admitted += len(new)

    def _leader_for(self, row: Row) -> _Prefill | None:
        """The newest prefill, if it will give the very logits that ``row`` starts from."""
        if not self._prefilling:
            return None
        newest = self._prefilling[-1]
        both_are_new = not (row.completion or newest.row.completion)
        return newest if both_are_new and _prompts(row) == _prompts(newest.row) else None

    def _decodes(self, *, may_decode: bool) -> Batch:
        table = self._table
        # A token in flight may be its row's last.
        lines = np.flatnonzero(table.is_decoding & (table.lengths < table.limits) & may_decode)
        drafts = self._drafts(lines)
        return Batch(*table[lines].decode(drafts))

    def _drafts(self, lines: np.ndarray) -> np.ndarray:
        """``[b, k]``. No row is set aside to make room for a draft."""
        if not len(lines) or self._drafter is None:
            return np.empty((len(lines), 0), np.int64)
        width = self._cache.decode_width(int(self._table.has_branch[lines].sum()))
        proposed = self._drafter.propose(self._table.rows[lines].tolist(), width)
        pairs = zip(lines.tolist(), proposed, strict=True)
        drafts = [draft if self._grow(line, len(draft)) else [] for line, draft in pairs]
        self._stats.drafted += sum(map(len, drafts))
        return as_drafts(drafts)

    def _with_prefill(self, batch: Batch) -> Batch:
        """The batch with as much of the oldest prefills as one forward takes."""
        spans: list[Span] = []
        logit_indices: dict[Row, list[int]] = {}  # of the rows whose prefill ends
        next_logits = len(batch.spans.tokens)
        # Without rewinding, the last tokens of a guided row's two branches must run together.
        tokens_left = max(self._budget.prefill_tokens, 1 if self._cache.can_rewind else 2)
        while tokens_left and self._prefilling:
            row = self._prefilling[0].row
            unread = sum(branch.length - branch.cached for branch in row.branches)
            spans += self._next_chunk(row, tokens_left, is_last=unread <= tokens_left)
            if unread > tokens_left:
                break
            own = [next_logits, next_logits + 1 if len(row.branches) > 1 else 0]
            logit_indices |= dict.fromkeys(self._prefilling.popleft().rows, own)
            next_logits, tokens_left = next_logits + len(row.branches), tokens_left - unread
        lines = list(map(self._line, logit_indices))
        self._table.is_decoding[lines] = True
        indices = np.array(list(logit_indices.values()), np.int64).reshape(-1, 2)
        first = NextTokens(self._table[lines], indices, as_drafts([]))
        return Batch(batch.spans + Spans.of(spans), batch.next_tokens + first)

    def _next_chunk(self, row: Row, tokens_left: int, *, is_last: bool) -> Iterator[Span]:
        """Spans with the next ``tokens_left`` tokens of a row's prefill, or with all the rest."""
        # The logits come from each branch's last token. If that cannot run twice, it has to wait.
        held_back = 0 if is_last or self._cache.can_rewind else 1
        for branch in row.branches:
            start = branch.cached
            end = min(branch.length - held_back, start + tokens_left)
            if branch.layout and start < end:
                end = branch.layout.end_of_chunk(end)
            branch.cached, tokens_left = end, max(tokens_left - (end - start), 0)
            self._count_prefill(row, branch, start, end)
            if is_last:  # a branch that ended in an earlier chunk runs its last token again
                yield branch.span(min(start, end - 1), end, logits=1)
            elif start < end:
                yield branch.span(start, end, logits=0)

    def _count_prefill(self, row: Row, branch: Branch, start: int, end: int) -> None:
        """Add the positions from ``start`` to ``end`` to the stats, as recomputed or prefilled."""
        computed_before = max(branch.counted, _end_of_sampled(row, branch) - 1)
        self._stats.recomputed += max(min(end, computed_before) - start, 0)
        self._stats.prefilled += _count_new(row, branch, end)

    def _release_finished_decoding(self) -> None:
        self._release([row for row in self._finished if row in self._running])
        self._finished = []

    def _release_aborted_prefills(self) -> None:
        """Free the rows that were aborted in their prefill.

        Rows admitted after an aborted one may count on prompt tokens that it never computed.
        They have not started yet, so they go back to the queue and are admitted afresh.
        """
        kept: deque[_Prefill] = deque()
        undone: list[Row] = []
        for prefill in self._prefilling:
            follows_an_aborted_one = bool(undone)
            if not prefill.is_reply and (follows_an_aborted_one or prefill.row.finish_reason):
                undone += prefill.rows
                continue
            self._release([row for row in prefill.rows if row.finish_reason])
            if not prefill.row.finish_reason:
                prefill.followers = [row for row in prefill.followers if not row.finish_reason]
                kept.append(prefill)
        self._release(undone[::-1])  # a row is released before those whose tokens it reuses
        self._prefilling = kept
        self._waiting.put_first(undone)

    def _release(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        self._table = self._table[np.delete(np.arange(len(self._table)), [*map(self._line, rows)])]
        for row in rows:
            del self._running[row]
            if row.successor or (self._cache.histories and row.finish_reason in ("stop", "length")):
                self._cache.keep(row.branches[0])
            for branch in reversed(row.branches):  # the second may reuse tokens of the first
                self._cache.release(branch)
                branch.cached = branch.capacity = 0


def _count_new(row: Row, branch: Branch, end: int) -> int:
    """Mark the branch's first ``end`` tokens as counted, and return how many were not yet."""
    new = max(end - max(branch.counted, _end_of_sampled(row, branch)), 0)
    branch.counted = max(branch.counted, end)
    return new


def _end_of_sampled(row: Row, branch: Branch) -> int:
    """The branch's length up to and including the row's last sampled token, or 0 if it has none."""
    if not row.completion:
        return 0
    ends_with_reply = row.turn_start == len(row.completion)
    return len(branch.prompt) + row.replies[-1].place.start if ends_with_reply else branch.length


def _prompts(row: Row) -> list[list[int]]:
    return [branch.prompt for branch in row.branches]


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
