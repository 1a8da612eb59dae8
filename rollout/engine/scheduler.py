"""Decides which rows are admitted to the cache, and which of their tokens run next.

A row moves through three states::

    waiting ──admit──▶ prefilling ──first token──▶ decoding ──▶ finished
       ▲                    ▲──────── a reply ────────┤
       └──── a pause, or set aside in a full cache ───┘
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.cache import Cache
from rollout.cache.branch import Branch, Span
from rollout.engine.budget import Budget
from rollout.engine.row import NextToken, Row
from rollout.engine.speculation import Drafter
from rollout.result import Stats

# The rows whose next token the device is still sampling, each with a placeholder for that token.
InFlight = Mapping[Row, int]


@dataclass
class Batch:
    """The spans of one forward, and the tokens to sample from its logits."""

    spans: list[Span] = field(default_factory=list)
    next_tokens: list[NextToken] = field(default_factory=list)
    _logit_count: int = 0

    def add(self, span: Span) -> int:
        """Add a span, and return the index of its first logits among the forward's."""
        self.spans.append(span)
        self._logit_count += span.logits
        return self._logit_count - span.logits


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

    def __init__(self, cache: Cache, drafter: Drafter | None, budget: Budget, stats: Stats) -> None:
        self._cache, self._drafter, self._budget, self._stats = cache, drafter, budget, stats
        self._waiting = WaitingRows()
        self._running: dict[Row, None] = {}  # in the order of admission
        # Each running row is in one of these.
        self._prefilling: deque[_Prefill] = deque()
        self._decoding: list[Row] = []  # with those that wait for their environment

    def add(self, rows: Iterable[Row]) -> None:
        self._waiting.extend(rows)

    def schedule(self, in_flight: InFlight | None = None) -> Batch:
        """The next forward. It is empty if every unfinished row waits for its environment."""
        in_flight = in_flight or {}
        self._release_finished_decoding()
        if self._make_room(in_flight):
            self._admit()
        batch = Batch()
        prefills_first = self._cache.lockstep or self._budget.prefills_first
        if not (prefills_first and self._prefilling):
            self._add_decodes(batch, in_flight)
        # Without rewinding, the last tokens of a guided row's two branches must run together.
        tokens_left = max(self._budget.prefill_tokens, 1 if self._cache.can_rewind else 2)
        while tokens_left and self._prefilling:
            tokens_left = self._add_prefill(batch, tokens_left)
        if not batch.spans and self._waiting.peek() is not None:
            self._set_held_aside()
        return batch

    def resume(self, rows: Sequence[Row]) -> None:
        """Let rows go on whose environments have answered."""
        for row in rows:
            if row.finish_reason:
                continue
            if row not in self._running:  # it has lost its cache meanwhile
                self._waiting.put_first([row])
            elif row.replies[-1].place:
                for branch in row.branches:  # the turn's last token is fed with the reply
                    branch.cached = len(branch.prompt) + row.replies[-1].place.start - 1
                self._decoding.remove(row)
                self._prefilling.append(_Prefill(row, is_reply=True))

    def release_finished(self) -> None:
        """Free the cache of the rows that have finished or been aborted, wherever they are."""
        self._release_finished_decoding()
        self._release_aborted_prefills()

    def set_all_aside(self) -> None:
        """Send the running rows back to the queue. The caller clears the cache."""
        for row in self._running:
            for branch in row.branches:
                branch.cached = branch.capacity = 0
        self._waiting.put_first(list(self._running))
        for rows in (self._running, self._decoding, self._prefilling):
            rows.clear()

    def _make_room(self, in_flight: InFlight) -> bool:
        """Grow the running rows' caches, oldest first. Returns whether to admit more rows now."""
        before = len(self._running)
        nearly_full = [
            row
            for row in self._running
            for branch in row.branches
            if len(branch.prompt) + len(branch.completion) >= branch.capacity
        ]
        for row in nearly_full:
            more = 1 if row in in_flight else 0
            while row in self._running and not self._grow(row, more):
                self._set_youngest_aside()
        has_set_rows_aside = len(self._running) < before
        would_be_idle = not (self._running or in_flight)
        return would_be_idle or not has_set_rows_aside

    def _grow(self, row: Row, more: int) -> bool:
        """Make room for the row's tokens and ``more``, or return false."""
        for branch in row.branches:
            tokens = branch.length + more
            # A row's very last token is never stored.
            is_short = tokens > branch.capacity and branch.capacity < branch.max_cached
            if is_short and not self._cache.grow(branch, min(tokens, branch.max_cached)):
                return False
        return True

    def _set_youngest_aside(self) -> None:
        """Set aside the row that was admitted last, as no other can depend on its tokens."""
        row = next(reversed(self._running))
        prefill = next((each for each in self._prefilling if row in each.rows), None)
        if prefill is None:
            self._decoding.remove(row)
        elif row is prefill.row:
            self._prefilling.remove(prefill)
        else:
            prefill.followers.remove(row)
        self._release(row)
        self._waiting.put_first([row])

    def _set_held_aside(self) -> None:
        """Free the cache of held rows, which may be waiting for the rows that they keep out."""
        for row in [row for row in self._decoding if row.is_held]:
            self._decoding.remove(row)
            self._release(row)

    def _admit(self) -> None:
        """Move rows from the queue into the cache, until one does not fit."""
        if len(self._running) >= self._budget.rows or self._waiting.peek() is None:
            return
        branches = sum(len(row.branches) for row in self._running)
        while (row := self._waiting.peek()) is not None:
            branches += len(row.branches)
            if len(self._running) >= self._budget.rows or branches > self._budget.branches:
                return
            leader = self._leader_for(row)
            if not self._cache.admit(row.branches, leader.row.branches if leader else None):
                return
            self._waiting.pop()
            self._running[row] = None
            for branch in row.branches:
                self._stats.reused += _count_new(row, branch, branch.cached)
            if leader and all(branch.cached == branch.length for branch in row.branches):
                leader.followers.append(row)
            else:
                self._prefilling.append(_Prefill(row))

    def _leader_for(self, row: Row) -> _Prefill | None:
        """The newest prefill, if it will give the very logits that ``row`` starts from."""
        if not self._prefilling:
            return None
        newest = self._prefilling[-1]
        both_are_new = not (row.completion or newest.row.completion)
        return newest if both_are_new and _prompts(row) == _prompts(newest.row) else None

    def _add_decodes(self, batch: Batch, in_flight: InFlight) -> None:
        rows = [row for row in self._decoding if not row.is_waiting]
        for row, draft in zip(rows, self._drafts(rows), strict=True):
            position, newest = len(row.completion), row.completion[-1:]
            if row in in_flight:
                position, newest = position + 1, [in_flight[row]]
                if position == row.branches[0].max_new_tokens:  # the token in flight is its last
                    continue
            tokens, logit_indices = [*newest, *draft], []
            for branch in row.branches:
                start = len(branch.prompt) + position - 1
                span = Span(branch, start, tokens, logits=len(tokens), is_decode=True)
                logit_indices.append(batch.add(span))
            batch.next_tokens.append(NextToken(row, logit_indices, position, draft))

    def _drafts(self, rows: Sequence[Row]) -> Sequence[Sequence[int]]:
        """A draft for each row. No row is set aside to make room for one."""
        if not rows or self._drafter is None:
            return [()] * len(rows)
        width = self._cache.decode_width(sum(len(row.branches) for row in rows))
        proposals = zip(rows, self._drafter.propose(rows, width), strict=True)
        drafts = [draft if self._grow(row, len(draft)) else [] for row, draft in proposals]
        self._stats.drafted += sum(map(len, drafts))
        return drafts

    def _add_prefill(self, batch: Batch, tokens_left: int) -> int:
        """Add up to ``tokens_left`` tokens of the oldest prefill, and return how many are left."""
        prefill, logit_indices = self._prefilling[0], []
        branches = prefill.row.branches
        is_last_chunk = sum(branch.length - branch.cached for branch in branches) <= tokens_left
        # The logits come from each branch's last token. If that cannot run twice, it has to wait.
        held_back = 0 if is_last_chunk or self._cache.can_rewind else 1
        for branch in branches:
            start = branch.cached
            end = min(branch.length - held_back, start + tokens_left)
            branch.cached = end
            tokens_left -= end - start
            self._count_prefill(prefill.row, branch, start, end)
            if is_last_chunk:  # a branch that ended in an earlier chunk runs its last token again
                logit_indices.append(batch.add(branch.span(min(start, end - 1), end, logits=1)))
            elif start < end:
                batch.add(branch.span(start, end, logits=0))
        if is_last_chunk:
            self._prefilling.popleft()
            self._decoding += prefill.rows
            position = len(prefill.row.completion)
            batch.next_tokens += [NextToken(row, logit_indices, position) for row in prefill.rows]
        return tokens_left if is_last_chunk else 0

    def _count_prefill(self, row: Row, branch: Branch, start: int, end: int) -> None:
        """Add the positions from ``start`` to ``end`` to the stats, as recomputed or prefilled."""
        computed_before = max(branch.counted, _end_of_sampled(row, branch) - 1)
        self._stats.recomputed += max(min(end, computed_before) - start, 0)
        self._stats.prefilled += _count_new(row, branch, end)

    def _release_finished_decoding(self) -> None:
        if finished := [row for row in self._decoding if row.finish_reason]:
            self._decoding = [row for row in self._decoding if not row.finish_reason]
            for row in finished:
                self._release(row)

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
            for row in prefill.rows:
                if row.finish_reason:
                    self._release(row)
            if not prefill.row.finish_reason:
                prefill.followers = [row for row in prefill.followers if not row.finish_reason]
                kept.append(prefill)
        for row in reversed(undone):  # a row is released before those whose tokens it reuses
            self._release(row)
        self._prefilling = kept
        self._waiting.put_first(undone)

    def _release(self, row: Row) -> None:
        del self._running[row]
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
