"""The paged cache's block table for the Triton kernels, which stays on the device.

A forward sends only the slots that branches have gained, and a few numbers per token. The kernels
work on *tiles*: runs of one branch's tokens. ``kernels/cuda/paged_attention.py`` describes them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.cache.branch import Branch, Span
from rollout.kernels.device import to_device
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput


def bucket(tokens: int) -> int:
    """The size to which a decode step is filled up, so that a few graphs serve every step.

    A small step's time goes into reading the weights, so idle tokens cost less than recordings do.
    """
    if tokens <= 32:
        return 8 if tokens <= 8 else 32
    return tokens + -tokens % 64


class DeviceTable:
    """Each branch's slots are one line of ``slots``, in position order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.slots = torch.empty(0, 0, dtype=torch.int32, device=device)
        # Both by bucket. Graphs point into these buffers, ``slots`` and the cache's pools.
        self.graphs: dict[int, Callable[[], Tensor]] = {}
        self._buffers: dict[int, Tensor] = {}
        self._shape = (0, 0)  # that ``slots`` will have at the next forward
        self._lines: dict[Branch, int] = {}
        self._free_lines: list[int] = []
        # For each line, the position of the first slot that is yet to be sent, and those slots.
        self._unsent: dict[int, tuple[int, list[int]]] = {}
        self._spans: Sequence[Span] = ()
        self._tiles: dict[int, Tensor] = {}  # of the prepared forward, by the most tokens in one
        self._is_decode = False

    def expect(self, branches: int, longest: int) -> None:
        self._shape = max(self._shape[0], branches), max(self._shape[1], longest)

    def write(self, branch: Branch, position: int, slots: list[int]) -> None:
        """Give a branch the slots for ``position`` and those after it."""
        if branch not in self._lines:
            self._lines[branch] = self._free_lines.pop() if self._free_lines else len(self._lines)
            self.expect(len(self._lines), branch.max_cached)
        _, unsent = self._unsent.setdefault(self._lines[branch], (position, []))
        unsent += slots

    def release(self, branch: Branch) -> None:
        line = self._lines.pop(branch)
        self._free_lines.append(line)
        self._unsent.pop(line, None)

    def prepare(self, spans: Sequence[Span]) -> None:
        self._send_slots()
        self._spans, self._tiles = spans, {}
        self._is_decode = all(span.is_decode for span in spans)

    def prepare_fixed(self, spans: Sequence[Span]) -> ModelInput:
        """A decode step in its bucket's buffer, with logits for the idle tokens at the end too."""
        self._send_slots()
        tokens = [token for span in spans for token in span.tokens]
        t = bucket(len(tokens))
        on_host = np.zeros((5, t), np.int64)  # the four numbers of each token's tile, and its id
        on_host[0] = np.arange(t)
        on_host[1, : len(tokens)] = 1
        on_host[2:, : len(tokens)] = (*self._lines_and_positions(spans), tokens)
        if t not in self._buffers:
            self._buffers[t] = torch.empty(5, t, dtype=torch.long, device=self._device)
        buffer = self._buffers[t].copy_(to_device(on_host, self._device))
        self._tiles, self._is_decode = {1: buffer[:4]}, True
        return ModelInput(tokens=buffer[4], positions=buffer[3], logit_indices=buffer[0])

    def attend(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Store ``k`` and ``v`` in the pools ``keys`` and ``values``, and attend to those."""
        from rollout.kernels.cuda import paged_attention as kernels  # it imports Triton

        size = 1 if self._is_decode else kernels.tile_tokens(len(q), len(k))
        if size not in self._tiles:
            self._tiles[size] = self._cut_into_tiles(size)
        tiling = kernels.Tiling(self.slots, self._tiles[size], size)
        kernels.store(keys, values, tiling, k, v)
        return kernels.attention(spec, q.transpose(0, 1), keys, values, tiling)

    def clear(self) -> None:
        self.slots, self._spans = self.slots.new_empty(0, 0), ()
        self._free_lines = []
        for table in (self.graphs, self._buffers, self._lines, self._unsent, self._tiles):
            table.clear()

    def _send_slots(self) -> None:
        if self.slots.shape != self._shape:
            old, self.slots = self.slots, self.slots.new_empty(self._shape)
            self.slots[: old.shape[0], : old.shape[1]] = old
            self.graphs.clear()
        if not self._unsent:
            return
        places: list[int] = []
        all_slots: list[int] = []
        for line, (position, slots) in self._unsent.items():
            first = line * self._shape[1] + position
            places += range(first, first + len(slots))
            all_slots += slots
        self._unsent.clear()
        sent = to_device([places, all_slots], self._device)
        self.slots.view(-1).index_copy_(0, sent[0], sent[1].int())

    def _lines_and_positions(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """Those of each token in the spans."""
        counts = np.array([len(span.tokens) for span in spans])
        lines = np.repeat([self._lines[span.branch] for span in spans], counts)
        starts = np.repeat([span.start for span in spans], counts)
        places_in_span = np.arange(len(lines)) - np.repeat(counts.cumsum() - counts, counts)
        return lines, starts + places_in_span

    def _cut_into_tiles(self, size: int) -> Tensor:
        tiles, first = [], 0
        for span in self._spans:
            line = self._lines[span.branch]
            for offset in range(0, len(span), size):
                count = min(size, len(span) - offset)
                tiles.append((first + offset, count, line, span.start + offset))
            first += len(span)
        return to_device(np.array(tiles).T, self._device)
