"""The padded layout: one left-padded batch at a time, in a preallocated cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.cache.batching import flatten
from rollout.kernels.attention import AttentionSpec, causal_attention, masked_attention
from rollout.masks import length_mask
from rollout.models.base import Batch
from rollout.row import Row, Span


class PaddedCache:
    """Each row has a lane of ``[b, kv, s, d]``, and every prompt ends at column ``p``.

    The mask is allocated once a batch. A decode step sets one column of it in each live lane::

        after prefill    step 1       step 2, the second row has stopped
        1 1 1 0 0        1 1 1 1 0    1 1 1 1 1
        0 0 1 0 0        0 0 1 1 0    0 0 1 1 0

    Every decode step runs all ``b`` lanes over all ``s`` columns, so its shapes are static and
    nothing in it waits for the host. The next batch starts when this one's last row ends.
    """

    lockstep = True
    lanes: dict[Row, int]
    mask: Tensor | None  # [b, s], once the batch is under way
    p: int
    r: int

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._start_batch()

    def admit(self, row: Row, leader: Row | None) -> bool:
        p, r = max(self.p, len(row.prompt)), max(self.r, row.most_cached - len(row.prompt))
        if self.mask is not None or (len(self.lanes) + 1) * (p + r) > self.capacity:
            return False
        self.p, self.r, self.lanes[row] = p, r, len(self.lanes)
        if leader is not None:
            self._copies[self.lanes[row]] = self._copies.get(self.lanes[leader], self.lanes[leader])
            row.cached = len(row.prompt)
        return True

    def release(self, row: Row) -> None:
        del self.lanes[row]
        if not self.lanes:
            self._start_batch()

    def prepare(self, spans: Sequence[Span]) -> Batch:
        if self.mask is None:
            lengths = [len(row.prompt) for row in self.lanes]
            self.mask = torch.zeros(
                len(lengths), self.p + self.r, dtype=torch.bool, device=self.device
            )
            self.mask[:, : self.p] = length_mask(lengths, self.p, left=True)
        if spans[0].row.completion:
            self._prefill = []
            return self._prepare_decode(spans, self.mask)
        self._prefill = [(self.lanes[s.row], self._column(s.row, 0), s) for s in spans]
        return flatten(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.mask is not None
        if spec.layer not in self.layers:  # zeros, since a masked NaN would still spread
            shape = (len(self.mask), len(k), self.mask.shape[1], k.shape[2])
            self.layers[spec.layer] = k.new_zeros(shape), v.new_zeros(shape)
        if self._prefill:
            return self._attend_prompts(spec, q, k, v)
        keys, values = self.layers[spec.layer]
        keys[self._all_lanes, :, self._columns] = k.transpose(0, 1)
        values[self._all_lanes, :, self._columns] = v.transpose(0, 1)
        mask = self.mask
        if spec.window is not None:  # a row has no gaps, so its columns count as its positions do
            columns = torch.arange(mask.shape[1], device=self.device)
            mask = mask & (columns > self._columns[:, None] - spec.window)
        query = q.transpose(0, 1)[:, :, None]
        return masked_attention(spec, query, keys, values, mask[:, None])[:, :, 0]

    def close(self) -> None:
        self.layers.clear()

    def _start_batch(self) -> None:
        self.layers.clear()
        self.lanes, self.mask, self.p, self.r = {}, None, 0, 0
        self._copies: dict[int, int] = {}  # lane: the lane that computes its prompt

    def _column(self, row: Row, position: int) -> int:
        return self.p - len(row.prompt) + position

    def _prepare_decode(self, spans: Sequence[Span], mask: Tensor) -> Batch:
        if self._copies:
            for stored in (x for pair in self.layers.values() for x in pair):
                stored[list(self._copies)] = stored[list(self._copies.values())]
            self._copies = {}
        # A finished row's lane idles on the last prompt column, which is in every lane's mask.
        inputs = [(0, 0, self.p - 1)] * len(mask)
        for span in spans:
            column = self._column(span.row, span.start)
            inputs[self.lanes[span.row]] = (span.tokens[0], span.start, column)
        tokens, positions, self._columns = torch.tensor(inputs, device=self.device).T.contiguous()
        self._all_lanes = torch.arange(len(mask), device=self.device)
        mask.scatter_(1, self._columns[:, None], True)
        keep = torch.tensor([self.lanes[span.row] for span in spans], device=self.device)
        return Batch(tokens, positions, keep)

    def _attend_prompts(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Prompts run unpadded, each in its lane, so prefill needs no ``[b, p, p]`` mask."""
        keys, values = self.layers[spec.layer]
        parts, done = [], 0
        for lane, first, span in self._prefill:
            new = slice(done, done := done + len(span))
            own = slice(first, first + span.end)
            own_keys, own_values = keys[lane, :, own], values[lane, :, own]
            own_keys[:, span.start :], own_values[:, span.start :] = k[:, new], v[:, new]
            parts.append(causal_attention(spec, q[:, new], own_keys, own_values))
        return torch.cat(parts)
