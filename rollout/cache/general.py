"""The cache of the general path, which only keeps track of the model's own caches.

A branch starts with one unpadded forward over all of its tokens, and then decodes in a batch. Where
the model's cache allows it, all branches are merged into one batch whenever one comes or goes.
Otherwise those that started together stay together. Anything but the next token of a batch, such
as an environment's reply, starts its branch again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rollout.cache import Cache, Fill, Leaders
from rollout.cache.branch import PAGE, Branch, Span, Spans
from rollout.kernels.device import to_device

if TYPE_CHECKING:
    from rollout.models.transformers.general import GeneralShadow, OwnBatch


class _Place(NamedTuple):
    batch: "OwnBatch"
    line: int


class GeneralCache(Cache):
    lockstep = True  # so rows that are admitted together are merged once
    can_rewind = False

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._followers: dict[Branch, list[Branch]] = {}  # every admitted branch has an entry
        self._places: dict[Branch, _Place] = {}

    def admit(self, branches: Sequence[Branch], leaders: Leaders, growth: int = 0) -> bool:
        longest = max(branch.likely_cached for branch in branches)
        if self._followers and not self._fits(len(self._followers) + len(branches), longest):
            return False
        for index, branch in enumerate(branches):
            self._followers[branch] = []
            branch.cached, branch.capacity = 0, branch.likely_cached
            if leaders is not None:
                self._followers[leaders[index]].append(branch)
                branch.cached = branch.length
        return True

    def grow(self, branch: Branch, tokens: int) -> bool:
        if not self._fits(len(self._followers), tokens):
            return False
        branch.capacity = min(tokens + PAGE, branch.max_cached)
        return True

    def release(self, branch: Branch) -> None:
        del self._followers[branch]
        self._places.pop(branch, None)
        for followers in self._followers.values():
            if branch in followers:
                followers.remove(branch)

    def clear(self) -> None:
        self._followers.clear()
        self._places.clear()

    def forward(self, model: Any, spans: Spans, fill: Fill | None = None) -> Tensor:
        """A prefill waits for its last span."""
        wanted = [span for span in spans if span.logits]
        continuing = [span for span in wanted if spans.is_decode and self._continues(span)]
        logits = self._decode(model, continuing) if continuing else {}
        by_length: dict[int, list[Branch]] = defaultdict(list)
        for span in wanted:
            if span.branch not in logits:
                by_length[span.end].append(span.branch)
        for length, branches in by_length.items():
            logits |= self._start(model, branches, length)
        if not wanted:
            return torch.empty(0, model.vocab_size, device=model.device)
        return torch.stack([logits[span.branch] for span in wanted])

    def _fits(self, branches: int, tokens: int) -> bool:
        """A merged batch pads every branch to the longest."""
        longest = max([tokens, *(branch.capacity for branch in self._followers)])
        return branches * longest <= self.max_tokens

    def _continues(self, span: Span) -> bool:
        place = self._places.get(span.branch)
        return place is not None and place.batch.lengths[place.line] == span.start

    def _start(
        self, model: "GeneralShadow", branches: Sequence[Branch], length: int
    ) -> dict[Branch, Tensor]:
        """Run these branches' first ``length`` tokens, for them and for their followers."""
        sequences: list[list[int]] = []
        lines: dict[Branch, int] = {}
        for branch in branches:
            lines[branch] = len(sequences)
            sequences.append(branch.tokens(0, length))
            for follower in self._followers[branch]:
                if model.has_cache and not model.can_merge:  # its line could not be copied later
                    sequences.append(sequences[-1])
                lines[follower] = len(sequences) - 1
            self._followers[branch] = []
        logits, batch = model.start(sequences)
        if model.has_cache:
            self._places |= {branch: _Place(batch, line) for branch, line in lines.items()}
        return {branch: logits[lines[branch]] for branch in branches}

    def _decode(self, model: "GeneralShadow", spans: Sequence[Span]) -> dict[Branch, Tensor]:
        tokens = {span.branch: span.tokens[0] for span in spans}
        # A branch that misses a step waits for a reply, after which it starts again.
        self._places = {branch: self._places[branch] for branch in tokens}
        if model.can_merge:
            self._merge(model)
        logits: dict[Branch, Tensor] = {}
        for batch, members in self._batches().items():
            batch_tokens = [0] * len(batch.lengths)  # a line whose branch has left runs on zeros
            for branch, line in members:
                batch_tokens[line] = tokens[branch]
            batch_logits = model.step(batch, to_device(batch_tokens, model.device))
            logits |= {branch: batch_logits[line] for branch, line in members}
        return logits

    def _merge(self, model: "GeneralShadow") -> None:
        """Put all branches into one batch, which has one line for each and no other."""
        batches = self._batches()
        parts = [(batch, [line for _, line in members]) for batch, members in batches.items()]
        first, lines = parts[0]
        if len(parts) == 1 and sorted(lines) == list(range(len(first.lengths))):
            return
        merged = model.merge(parts)
        branches = [branch for members in batches.values() for branch, _ in members]
        self._places = {branch: _Place(merged, line) for line, branch in enumerate(branches)}

    def _batches(self) -> dict["OwnBatch", list[tuple[Branch, int]]]:
        batches = defaultdict(list)
        for branch, place in self._places.items():
            batches[place.batch].append((branch, place.line))
        return batches
