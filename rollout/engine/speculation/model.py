"""Drafts from a smaller model, which samples with the policy's own noise and filters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from rollout.cache.branch import Branch, Span, Spans
from rollout.cache.paged import PagedCache
from rollout.engine.budget import Budget
from rollout.engine.live_model import LiveModel
from rollout.engine.row import Row
from rollout.engine.row_table import NextTokens, RowTable
from rollout.engine.sampling import Sampler
from rollout.engine.speculation import Drafter, step_overhead
from rollout.models.tokenizers import common_prefix_length

# The counts decay at each step, so that a draft model that has been given up is tried again later.
_DECAY = 0.95
_MIN_SPEED_UP = 1.05
# Relative to the policy's. A costlier draft model could never pay, but the user has asked for it.
_MAX_RELATIVE_COST = 0.4
# Until the first miss, a longer draft always looks better, and one miss would waste all of it.
_LONGEST_DRAFT = 32


class ModelDrafter(Drafter):
    """Each row has a mirror, which is a row in the draft model's own cache.

    A mirror catches up with its row only when it is about to draft.
    """

    def __init__(self, model: LiveModel, sampler: Sampler, budget: Budget, max_tokens: int) -> None:
        assert model.draft is not None
        self._model, self._sampler, self._max_tokens = model, sampler, max_tokens
        self._prefill_tokens, self._context = budget.prefill_tokens, model.draft.context
        self._cache = PagedCache(budget.cache_tokens, model.draft.device)
        self.caches = [self._cache]
        self._overhead = step_overhead(model.draft.device)
        relative_size = model.draft.weight_bytes / model.policy.weight_bytes
        self._relative_cost = min(relative_size, _MAX_RELATIVE_COST)
        self._mirrors: dict[Row, Row] = {}
        # The last step's drafts, each with where in the completion it starts.
        self._drafts: dict[Row, tuple[int, list[int]]] = {}
        self._hits = self._tries = 0.0

    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        self._take_back_misses()
        longest = min(self._max_tokens, _LONGEST_DRAFT, max(row.tokens_left for row in rows))
        if length := self._best_length(width, longest):
            growth = RowTable.of(list(self._mirrors.values())).likely_growth()
            self._draft([row for row in rows if self._catch_up(row, length, growth)], length)
        return [self._drafts[row][1] if row in self._drafts else [] for row in rows]

    def clear(self) -> None:
        self._cache.clear()
        self._mirrors, self._drafts = {}, {}

    def _best_length(self, width: int, longest: int) -> int:
        """The length that gives the most tokens for its cost, at the hit rate so far, or 0."""
        hit_rate, plain_cost = (self._hits + 1) / (self._tries + 1), self._overhead + width

        def speed_up(length: int) -> float:
            cost = plain_cost + length * (width + self._relative_cost * plain_cost)
            tokens = sum(hit_rate**depth for depth in range(length + 1))
            return tokens * plain_cost / cost

        best = max(range(1, longest + 1), key=speed_up)
        return best if speed_up(best) > _MIN_SPEED_UP else 0

    def _draft(self, rows: list[Row], length: int) -> None:
        self._drafts = {row: (len(row.completion), []) for row in rows}
        self._prefill([self._mirrors[row].branches[0] for row in rows])
        for _ in range(length):
            if not rows:
                return
            mirrors = [self._mirrors[row] for row in rows]
            branches = [mirror.branches[0] for mirror in mirrors]
            logits = self._forward([x.span(x.cached, x.length, logits=1) for x in branches])
            lines = np.arange(len(rows))[:, None]
            wanted = NextTokens(RowTable.of(mirrors), lines.repeat(2, axis=1), lines[:, :0])
            sampled = self._sampler.start(wanted, logits, self._cache.graphs).wait()
            going_on = []
            for line, token in enumerate(sampled.tokens.tolist()):
                if line in sampled.problems:  # the draft just ends: the policy may have no problem
                    continue
                row, mirror = rows[line], mirrors[line]
                mirror.completion.append(token)
                self._drafts[row][1].append(token)
                if mirror.tokens_left and token not in row.settings.sampling.stop_tokens:
                    going_on.append(row)
            rows = going_on

    def _catch_up(self, row: Row, draft_length: int, growth: int) -> bool:
        """Give the row's mirror its tokens, and room for a draft. Returns whether it can draft."""
        # The row's last token needs no draft, and the draft model's context may be the shorter one.
        limit = min(row.branches[0].max_new_tokens - 1, self._context - len(row.prompt))
        if len(row.completion) >= limit:
            return False
        if row not in self._mirrors:
            branch = Branch(row.prompt, list(row.completion), limit)
            if not self._cache.admit([branch], None, growth):
                return False
            self._mirrors[row] = replace(row, branches=[branch])
        branch = self._mirrors[row].branches[0]
        branch.completion += row.completion[len(branch.completion) :]
        tokens = min(branch.length + draft_length - 1, branch.max_cached)
        if tokens > branch.capacity and not self._cache.grow(branch, tokens):
            self._drop_mirror(row)
        return row in self._mirrors

    def _drop_mirror(self, row: Row) -> None:
        self._cache.release(self._mirrors.pop(row).branches[0])

    def _prefill(self, branches: list[Branch]) -> None:
        """Compute all but the last token of the branches that are far behind, in chunks.

        The first forward of the draft itself takes a branch that lacks only one or two tokens.
        """
        spans, tokens_left = [], self._prefill_tokens
        for branch in branches:
            start, end = branch.cached, branch.length - 1
            is_far_behind = start < len(branch.prompt) or end - start > 1
            while is_far_behind and start < end:
                span = branch.span(start, min(end, start + tokens_left), logits=0)
                spans.append(span)
                start, tokens_left = span.end, tokens_left - len(span)
                if not tokens_left:
                    self._forward(spans)
                    spans, tokens_left = [], self._prefill_tokens
        if spans:
            self._forward(spans)

    def _forward(self, spans: list[Span]) -> Tensor:
        for span in spans:
            span.branch.cached = span.end
        assert self._model.draft is not None
        is_decode = all(span.logits == len(span) for span in spans)
        return self._cache.forward(self._model.draft, Spans.of(spans, is_decode=is_decode))

    def _take_back_misses(self) -> None:
        """Count the last step's hits, cut the mirrors back to them, and free needless mirrors."""
        self._hits, self._tries = self._hits * _DECAY, self._tries * _DECAY
        for row, (start, draft) in self._drafts.items():
            sampled = row.completion[start:]
            hits = common_prefix_length(draft, sampled)
            self._hits += hits
            self._tries += min(len(draft), len(sampled), hits + 1)
            branch = self._mirrors[row].branches[0]
            del branch.completion[start + hits :]
            branch.cached = min(branch.cached, branch.length - 1)  # it may gain no other token
        self._drafts = {}
        for row in list(self._mirrors):
            if not row.branches[0].capacity:  # it has finished, or been set aside
                self._drop_mirror(row)
