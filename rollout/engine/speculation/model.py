"""Drafts from a smaller model, which samples with the policy's own noise and filters."""

from collections.abc import Sequence
from itertools import starmap, takewhile
from operator import eq

import torch

from rollout.cache.paged import PackedCache
from rollout.engine.budget import Budget
from rollout.engine.row import Row, Span
from rollout.engine.sampling import Sampler
from rollout.engine.speculation import step_overhead
from rollout.models.shadow import Adapter

# Counts fade at each step, so a draft that has been given up is tried again later.
_MEMORY = 0.95
_MARGIN = 1.05  # the least speed-up worth drafting for
_LARGEST_SHARE = 0.4  # of the policy's cost. A larger draft could never pay, and was asked for


class ModelDrafter:
    """Each row has a mirror in the draft's own cache, which catches up only when it is to draft."""

    def __init__(
        self,
        model: Adapter,
        policy: Adapter,
        sampler: Sampler,
        budget: Budget,
        capacity: int,
        most: int,
    ) -> None:
        self.model, self.sampler, self.budget, self.most = model, sampler, budget, most
        self.cache = PackedCache(capacity, model.device)
        self.overhead = step_overhead(model.device)
        self.share = min(model.weight_bytes / policy.weight_bytes, _LARGEST_SHARE)
        self._stop_tokens = set(sampler.stop_tokens.tolist())
        self._mirrors: dict[Row, Row] = {}
        self._drafts: dict[Row, tuple[int, list[int]]] = {}  # where each starts, and its tokens
        self._hits = self._tries = 0.0

    @torch.no_grad()
    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        self._learn()
        if count := self._best_count(width):
            self._draft([row for row in rows if self._catch_up(row)], count)
        return [self._drafts[row][1] if row in self._drafts else [] for row in rows]

    def close(self) -> None:
        self.cache.close()

    def _best_count(self, width: int) -> int:
        """The length that gives the most tokens for its cost, at the rate of acceptance so far."""
        rate, plain = (self._hits + 1) / (self._tries + 1), self.overhead + width

        def gain(count: int) -> float:
            cost = plain + count * (width + self.share * plain)
            return sum(rate**depth for depth in range(count + 1)) * plain / cost

        best = max(range(1, self.most + 1), key=gain)
        return best if gain(best) > _MARGIN else 0

    def _draft(self, rows: list[Row], count: int) -> None:
        self._drafts = {row: (len(row.completion), []) for row in rows}
        self._prefill([self._mirrors[row] for row in rows])
        for _ in range(count):
            if not rows:
                return
            mirrors = [self._mirrors[row] for row in rows]
            logits = self._forward([Span(x, x.cached, x.length, keep=1) for x in mirrors])
            samples, going = self.sampler(mirrors, logits), []
            for row, mirror, sample in zip(rows, mirrors, samples, strict=True):
                if sample.problem:  # the policy may well have none
                    continue
                mirror.completion.append(sample.token)
                self._drafts[row][1].append(sample.token)
                if mirror.room and sample.token not in self._stop_tokens:
                    going.append(row)
            rows = going

    def _catch_up(self, row: Row) -> bool:
        """Give the row's mirror its tokens, if there is room in the cache and to draft."""
        # The row's last token needs no draft, and the draft's context may be the shorter one.
        most = min(row.max_new_tokens - 1, self.model.context - len(row.prompt))
        if len(row.completion) >= most:
            return False
        if row not in self._mirrors:
            mirror = Row(row.index, row.prompt_index, row.prompt, most, row.noise_key)
            if not self.cache.admit([mirror], [None]):
                return False
            self._mirrors[row] = mirror
        completion = self._mirrors[row].completion
        completion += row.completion[len(completion) :]
        return True

    def _prefill(self, mirrors: list[Row]) -> None:
        """All but the last token of those that are far behind, in the order of admission."""
        spans, room = [], self.budget.prefill_tokens
        for mirror in mirrors:
            start, end = mirror.cached, mirror.length - 1
            while start < end and (start < len(mirror.prompt) or end - mirror.cached > 1):
                spans.append(span := Span(mirror, start, min(end, start + room), keep=0))
                start, room = span.end, room - len(span)
                if not room:
                    self._forward(spans)
                    spans, room = [], self.budget.prefill_tokens
        if spans:
            self._forward(spans)

    def _forward(self, spans: list[Span]) -> torch.Tensor:
        for span in spans:
            span.row.cached = span.end
        return self.model.logits(self.cache.prepare(spans), self.cache.attend)

    def _learn(self) -> None:
        """Count what was accepted, take the rest back, and let finished rows go."""
        self._hits, self._tries = self._hits * _MEMORY, self._tries * _MEMORY
        for row, (start, draft) in self._drafts.items():
            pairs = list(zip(draft, row.completion[start:], strict=False))
            hits = sum(takewhile(bool, starmap(eq, pairs)))  # a reply may follow the first miss
            mirror, tries = self._mirrors[row], min(len(pairs), hits + 1)
            self._hits, self._tries = self._hits + hits, self._tries + tries
            del mirror.completion[start + hits :]
            mirror.cached = min(mirror.cached, mirror.length - 1)  # it may gain no other token
        self._drafts = {}
        for row in [row for row in self._mirrors if row.finish_reason]:
            self.cache.release(self._mirrors.pop(row))
