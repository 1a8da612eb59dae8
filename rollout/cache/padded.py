"""The padded layout: one left-padded batch at a time, in a preallocated cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.cache.batching import flatten
from rollout.engine.row import Row, Span
from rollout.kernels.reference.attention import AttentionSpec, causal_attention, masked_attention
from rollout.masks import length_mask
from rollout.models.shadow import Batch

Layers = dict[int, tuple[Tensor, Tensor]]  # keys and values, [b, kv, s, d]
# A compiled step would need other code for one lane, and for a mask that is not aligned.
_FEWEST_LANES, _COLUMN_MULTIPLE = 2, 16


@dataclass
class LaneStep:
    """All that a decode step of ``b`` lanes and ``c`` tokens a lane reads, in fixed buffers.

    A lane with fewer tokens repeats its last one.
    """

    inputs: Tensor  # [4, b, c]: each token's id, position and column, and the token that it repeats
    mask: Tensor  # [b, s]
    layers: Layers

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, _, columns, sources = self.inputs
        b, c = columns.shape
        keys, values = self.layers[spec.layer]
        mask = self.mask[:, None]
        if c > 1 or spec.window is not None:  # a row has no gaps, so columns count as positions do
            behind = columns[:, :, None] - torch.arange(mask.shape[2], device=mask.device)
            mask = mask & (behind >= 0) & (spec.window is None or behind < spec.window)
        lanes = torch.arange(b, device=mask.device)[:, None]
        for stored, new in ((keys, k), (values, v)):
            new = new.transpose(0, 1).reshape(b, c, len(new), -1)
            # A repeat writes its original's very bits, so the order of the writes cannot matter.
            stored[lanes, :, columns] = new[lanes, sources] if c > 1 else new
        query = q.reshape(len(q), b, c, -1).transpose(0, 1)
        return masked_attention(spec, query, keys, values, mask).transpose(1, 2).flatten(0, 1)


class PaddedCache:
    """Each sequence has a lane of ``[b, kv, s, d]``, and every prompt ends at column ``p``.

    The mask is allocated once a batch. A decode step sets one column of it in each live lane::

        after prefill    step 1       step 2, the second row has stopped
        1 1 1 0 0        1 1 1 1 0    1 1 1 1 1
        0 0 1 0 0        0 0 1 1 0    0 0 1 1 0

    Every decode step runs all ``b`` lanes over all ``s`` columns, so its shapes are static and
    nothing in it waits for the host. With ``buckets``, live rows move down to the first lanes
    whenever a power of two holds them. The next batch starts when this one's last row ends.
    """

    lockstep = True
    lanes: dict[Row, int]
    mask: Tensor | None  # [b, s], once the batch is under way
    step: LaneStep | None  # the prepared one, unless that is a prefill
    p: int
    r: int

    def __init__(
        self, capacity: int, device: torch.device, *, buckets: bool, compiled: bool
    ) -> None:
        self.capacity, self.device = capacity, device
        self.buckets, self.compiled = buckets or compiled, compiled
        self.layers: Layers = {}
        self._steps: dict[tuple[int, ...], LaneStep] = {}
        # By the shape of a step's inputs. They point into this batch's buffers, so go with them.
        self.graphs: dict[tuple[int, ...], Callable[[], Tensor]] = {}
        self._start_batch()

    def admit(self, rows: Sequence[Row], leaders: Sequence[Row | None]) -> bool:
        p = max(self.p, *(len(row.prompt) for row in rows))
        r = max(self.r, rows[0].max_new_tokens - 1)
        if self.mask is not None or (len(self.lanes) + len(rows)) * (p + r) > self.capacity:
            return False
        self.p, self.r = p, r
        for row, leader in zip(rows, leaders, strict=False):
            self.lanes[row] = len(self.lanes)
            if leader is not None:
                self._copies[row] = self._copies.get(leader, self.lanes[leader])
                row.cached = len(row.prompt)
        return True

    def release(self, row: Row) -> None:
        del self.lanes[row]
        self._copies.pop(row, None)
        if not self.lanes:
            self._start_batch()

    def width(self, sequences: int) -> int:
        assert self.mask is not None  # rows that wait for an environment keep their lanes too
        bucket = max(_FEWEST_LANES * self.compiled, 1 << (len(self.lanes) - 1).bit_length())
        return min(bucket, len(self.mask)) if self.buckets else len(self.mask)

    def prepare(self, spans: Sequence[Span]) -> Batch:
        if self.mask is None:
            self.mask = self._first_mask()
        started = [row for row in self._copies if row.completion]
        self._copy_lanes({self.lanes[row]: self._copies.pop(row) for row in started}, self.mask)
        if all(span.is_decoding for span in spans):
            return self._prepare_decode(spans, self.mask)
        self.step = None
        self._prefill = [(self.lanes[s.row], self._column(s.row, 0), s) for s in spans]
        for lane, first, span in self._prefill:
            if span.row.completion:  # a reply
                self.mask[lane, first + span.start : first + span.end] = True
        return flatten(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.mask is not None
        if spec.layer not in self.layers:  # zeros, since a masked NaN would still spread
            shape = (len(self.mask), len(k), self.mask.shape[1], k.shape[2])
            self.layers[spec.layer] = k.new_zeros(shape), v.new_zeros(shape)
        return (self._attend_prompts if self.step is None else self.step.attend)(spec, q, k, v)

    def close(self) -> None:
        self.step = None
        for held in (self.graphs, self._steps, self.layers):
            held.clear()

    def _start_batch(self) -> None:
        self.close()
        self.lanes, self.mask, self.p, self.r = {}, None, 0, 0
        self._copies: dict[Row, int] = {}  # the lane that computes the row's prompt

    def _first_mask(self) -> Tensor:
        lengths, s = [len(row.prompt) for row in self.lanes], self.p + self.r
        if self.compiled:
            lengths, s = lengths + [1] * (_FEWEST_LANES - len(lengths)), s + -s % _COLUMN_MULTIPLE
        mask = torch.zeros(len(lengths), s, dtype=torch.bool, device=self.device)
        mask[:, : self.p] = length_mask(lengths, self.p, left=True)
        return mask

    def _column(self, row: Row, position: int) -> int:
        return self.p - len(row.prompt) + position

    def _prepare_decode(self, spans: Sequence[Span], mask: Tensor) -> Batch:
        b, c = self.width(len(spans)), max(map(len, spans))
        self._move_below(b, mask)
        # A finished row's lane idles on the last prompt column, which is in every lane's mask.
        inputs = [[(0, 0, self.p - 1, 0)] * c] * b
        for row, lane in self.lanes.items():  # a waiting row's, on the column that it writes next
            if row.room:
                inputs[lane] = [(0, 0, self._column(row, row.length - 1), 0)] * c
        keep: list[int] = []
        for span in spans:
            lane, column = self.lanes[span.row], self._column(span.row, span.start)
            own = [(x, span.start + i, column + i, i) for i, x in enumerate(span.tokens)]
            inputs[lane] = own + own[-1:] * (c - len(own))
            keep += range(lane * c, lane * c + len(own))
        step = self.step = self._step_of(b, c, mask)
        step.inputs.copy_(torch.tensor(inputs).permute(2, 0, 1))
        tokens, positions, columns, _ = step.inputs
        step.mask.scatter_(1, columns, True)
        if self._steps.keys() - {(b, 1)}:  # take back the columns of rejected drafts
            step.mask &= torch.arange(mask.shape[1], device=self.device) <= columns[:, -1:]
        return Batch(tokens.flatten(), positions.flatten(), torch.tensor(keep, device=self.device))

    def _step_of(self, b: int, c: int, mask: Tensor) -> LaneStep:
        if (b, c) not in self._steps:
            inputs = torch.zeros(4, b, c, dtype=torch.long, device=self.device)
            # Detached, so that the compiler does not specialise on the size of the whole cache.
            layers = {i: (k[:b].detach(), v[:b].detach()) for i, (k, v) in self.layers.items()}
            self._steps[b, c] = LaneStep(inputs, mask[:b].detach(), layers)
        return self._steps[b, c]

    def _move_below(self, b: int, mask: Tensor) -> None:
        if high := [row for row, lane in self.lanes.items() if lane >= b]:
            free = dict(zip(high, sorted(set(range(b)) - set(self.lanes.values())), strict=False))
            self._copy_lanes({lane: self.lanes[row] for row, lane in free.items()}, mask)
            self.lanes |= free

    def _copy_lanes(self, copies: dict[int, int], mask: Tensor) -> None:
        """From each value's lane to its key's."""
        if copies:
            targets, sources = torch.tensor(list(copies.items()), device=self.device).T
            for stored in (mask, *(x for pair in self.layers.values() for x in pair)):
                stored[targets] = stored[sources]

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
