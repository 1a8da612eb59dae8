"""Decides which rows are admitted to the cache, and which of their tokens run next.

A row moves through three states::

    waiting ──admit──▶ prefilling ──first token──▶ decoding ──▶ finished
       ▲                    ▲──────── a reply ────────┤
       └───────────────────── a pause ────────────────┘
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rollout.cache import Cache
from rollout.cache.branch import Branch, Span
from rollout.engine.budget import Budget
from rollout.engine.row import NextToken, Row
from rollout.engine.speculation import Drafter
from rollout.result import Stats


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


@dataclass
class _Prefill:
    """A row that is reading its prompt, a reply, or after a pause all of its tokens."""

    row: Row
    # Rows with the same prompt. They compute nothing, and sample from this row's logits.
    followers: list[Row] = field(default_factory=list)
    is_reply: bool = False

    @property
    def rows(self) -> list[Row]:
        return [self.row, *self.followers]


class _WaitingRows:
    """A queue that makes rows only as they reach its front, and skips those that were aborted."""

    def __init__(self) -> None:
        self._front: deque[Row] = deque()
        self._sources: deque[Iterator[Row]] = deque()

    def extend(self, rows: Iterable[Row]) -> None:
        self._sources.append(iter(rows))

    def put_first(self, rows: Sequence[Row]) -> None:
        self._front.extendleft(reversed(rows))

    def peek(self) -> Row | None:
        while self._front or self._sources:
            if not self._front:
                if (row := next(self._sources[0], None)) is None:
                    self._sources.popleft()
                else:
                    self._front.append(row)
            elif self._front[0].finish_reason:
                self._front.popleft()
            else:
                return self._front[0]
        return None

    def pop(self) -> None:
        self._front.popleft()


class Scheduler:
    """Admits rows in order, as the budget allows. Only a pause takes a running row's cache."""

    def __init__(self, cache: Cache, drafter: Drafter | None, budget: Budget, stats: Stats) -> None:
        self._cache, self._drafter, self._budget, self._stats = cache, drafter, budget, stats
        self._waiting = _WaitingRows()
        self._prefilling: deque[_Prefill] = deque()
        self._decoding: list[Row] = []  # with those that wait for their environment

    def add(self, rows: Iterable[Row]) -> None:
        self._waiting.extend(rows)

    def schedule(self) -> Batch:
        """The next forward. It is empty if every unfinished row waits for its environment."""
        self._release_finished_decoding()
        self._admit()
        batch = Batch()
        if not (self._cache.lockstep and self._prefilling):
            self._add_decodes(batch)
        tokens_left = self._budget.prefill_tokens
        while tokens_left and self._prefilling:
            tokens_left = self._add_prefill(batch, tokens_left)
        return batch

    def resume(self, rows: Sequence[Row]) -> None:
        """Let rows go on whose environments have answered."""
        for row in rows:
            if row.finish_reason:
                continue
            if row not in self._decoding:  # it lost its cache in a pause
                self._waiting.put_first([row])
            elif row.replies[-1]:
                for branch in row.branches:
                    branch.cached = _end_of_turn(row, branch)
                self._decoding.remove(row)
                self._prefilling.append(_Prefill(row, is_reply=True))

    def release_finished(self) -> None:
        """Free the cache of the rows that have finished or been aborted, wherever they are."""
        self._release_finished_decoding()
        self._release_aborted_prefills()

    def preempt_all(self) -> None:
        """Send the running rows back to the queue. The caller clears the cache.

        A row that waits for its environment joins the queue when ``resume`` gets it.
        """
        running = self._running_rows()
        self._decoding.clear()
        self._prefilling.clear()
        for row in running:
            for branch in row.branches:
                branch.cached = 0
        self._waiting.put_first([row for row in running if not row.is_waiting])

    def _admit(self) -> None:
        """Move rows from the queue into the cache, until one does not fit."""
        if self._waiting.peek() is None:
            return
        running = self._running_rows()
        rows, branches = len(running), sum(len(row.branches) for row in running)
        while (row := self._waiting.peek()) is not None:
            rows, branches = rows + 1, branches + len(row.branches)
            if rows > self._budget.rows or branches > self._budget.branches:
                return
            leader = self._leader_for(row)
            if not self._cache.admit(row.branches, leader.row.branches if leader else None):
                return
            self._waiting.pop()
            self._stats.reused += sum(branch.cached for branch in row.branches)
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

    def _add_decodes(self, batch: Batch) -> None:
        rows = [row for row in self._decoding if not row.is_waiting]
        drafts: Sequence[Sequence[int]] = [()] * len(rows)
        if rows and self._drafter is not None:
            width = self._cache.decode_width(sum(len(row.branches) for row in rows))
            drafts = self._drafter.propose(rows, width)
        for row, draft in zip(rows, drafts, strict=True):
            count, logit_indices = 1 + len(draft), []
            for branch in row.branches:
                start = branch.length - 1
                span = Span(branch, start, start + count, logits=count, is_decode=True, draft=draft)
                logit_indices.append(batch.add(span))
            batch.next_tokens.append(NextToken(row, logit_indices, draft))
            self._stats.drafted += len(draft)

    def _add_prefill(self, batch: Batch, tokens_left: int) -> int:
        """Add up to ``tokens_left`` tokens of the oldest prefill, and return how many are left."""
        prefill, logit_indices = self._prefilling[0], []
        branches = prefill.row.branches
        is_last_chunk = sum(branch.length - branch.cached for branch in branches) <= tokens_left
        for branch in branches:
            start, end = branch.cached, min(branch.length, branch.cached + tokens_left)
            branch.cached, tokens_left = end, tokens_left - (end - start)
            self._stats.prefilled += end - start
            if prefill.is_reply and start < end and start == _end_of_turn(prefill.row, branch):
                self._stats.prefilled -= 1  # that token was counted as generated
            if is_last_chunk:  # a branch that ended in an earlier chunk runs its last token again
                logit_indices.append(batch.add(Span(branch, min(start, end - 1), end, logits=1)))
            elif start < end:
                batch.add(Span(branch, start, end, logits=0))
        if is_last_chunk:
            self._prefilling.popleft()
            self._decoding += prefill.rows
            batch.next_tokens += [NextToken(row, logit_indices) for row in prefill.rows]
        return tokens_left

    def _release_finished_decoding(self) -> None:
        for row in self._decoding:
            if row.finish_reason:
                self._release(row)
        self._decoding = [row for row in self._decoding if not row.finish_reason]

    def _release_aborted_prefills(self) -> None:
        """Rows admitted after an aborted one may count on prompt tokens that it never computed.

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
            if not row.finish_reason:  # its next admission counts these again
                self._stats.reused -= sum(branch.cached for branch in row.branches)
            self._release(row)
        self._prefilling = kept
        self._waiting.put_first(undone)

    def _release(self, row: Row) -> None:
        for branch in reversed(row.branches):  # the second may reuse tokens of the first
            self._cache.release(branch)
            branch.cached = 0

    def _running_rows(self) -> list[Row]:
        return self._decoding + [row for prefill in self._prefilling for row in prefill.rows]


def _end_of_turn(row: Row, branch: Branch) -> int:
    """The position of the last token before the row's newest reply. It is fed with that reply."""
    return len(branch.prompt) + row.replies[-1].start - 1


def _prompts(row: Row) -> list[list[int]]:
    return [branch.prompt for branch in row.branches]
