"""The paged cache's block table for the Triton kernels, which stays on the device.

A forward sends only the slots that branches have gained, and a few numbers per token. The kernels
work on *tiles*: runs of one branch's tokens. ``kernels/cuda/paged_attention.py`` describes them.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.cache.branch import Branch, Demand, Spans, ranges
from rollout.kernels.cuda.graphs import Graphs, bucket
from rollout.kernels.device import to_device
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput, Shadow

# A forward is small, and is replayed, if it has no more tokens than this beside its rows' own. A
# larger one keeps the device busy for as long as the host needs to launch it.
_SMALL_PREFILL = 2048
_MOST_LOGITS = 4096  # in a replayed forward
_MIN_SHARED = 128  # keys. A shorter prompt would not repay the launches that its group takes
SAMPLED_AT_ONCE = 256  # rows, in a replay. That bounds the sampler's copies of the logits


def graph_bytes(model: Shadow, logits: int) -> tuple[int, int]:
    """What the graphs hold for forwards that give so many logits: those, and their workspace."""
    lines, line_bytes = bucket(min(logits, _MOST_LOGITS)), 4 * model.vocab_size
    # A filter holds three copies of the scores and a mask. A layer holds a few of its products.
    sampling = min(lines, SAMPLED_AT_ONCE) * line_bytes * 7 // 2
    forward = bucket(lines + _SMALL_PREFILL) * 32 * model.hidden_size * model.dtype.itemsize
    return lines * line_bytes, max(sampling, forward)


class DeviceTable:
    """Each branch's slots are one line of ``slots``, in position order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.slots = torch.empty(0, 0, dtype=torch.int32, device=device)
        self.graphs = Graphs(device)  # they point into ``slots`` and the cache's pools
        self._shape = (0, 0)  # that ``slots`` will have at the next forward
        self._most_logits = 1
        self._lines: dict[Branch, int] = {}
        self._free_lines: list[int] = []
        # For each line, the position of the first slot that is yet to be sent, and those slots.
        self._unsent: dict[int, tuple[int, list[int]]] = {}
        # [2, lines]: the length of each one's prompt but for its last token, and its last slot.
        # A slot lies on one path of the prefix tree, so lines with the same share all before it.
        self._prompts = np.zeros((2, 0), np.int64)
        self._spans = Spans.of([])
        self.groups: Tensor | None = None  # of the prepared forward, as ``Tiling`` has them
        self._tiles: dict[int, Tensor] = {}  # of the prepared forward, by the most tokens in one
        self._prompt_tile = 2**30  # the most tokens in a tile that suits every layer so far

    def expect(self, demand: Demand) -> None:
        self._make_room(demand.branches, demand.longest)
        self._most_logits = max(self._most_logits, bucket(min(demand.logits, _MOST_LOGITS)))

    def write(self, branch: Branch, position: int, slots: Sequence[int]) -> None:
        """Give a branch the slots for ``position`` and those after it."""
        if branch not in self._lines:
            self._lines[branch] = self._free_lines.pop() if self._free_lines else len(self._lines)
            self._make_room(len(self._lines), branch.max_cached)
            shared = len(branch.prompt) - 1
            self._prompts[:, self._lines[branch]] = shared, slots[shared - 1]
        _, unsent = self._unsent.setdefault(self._lines[branch], (position, []))
        unsent += slots

    def release(self, branch: Branch) -> None:
        line = self._lines.pop(branch)
        self._free_lines.append(line)
        self._unsent.pop(line, None)

    def is_small(self, spans: Spans) -> bool:
        most = self._most_logits
        return spans.logits.sum() <= most and len(spans.tokens) <= most + _SMALL_PREFILL

    def prepare(self, spans: Spans) -> None:
        self._send_slots()
        self._spans, self._tiles = spans, {}
        groups = self._find_groups(len(spans.tokens))
        self.groups = None if groups is None else to_device(groups, self._device)

    def prepare_fixed(self, model: Shadow, spans: Spans) -> ModelInput:
        """A small forward in its bucket's buffer, filled up with idle tokens."""
        self._send_slots()
        self._make_logits(model)
        self._spans = spans
        real, t = len(spans.tokens), bucket(len(spans.tokens))
        size = 1 if spans.is_decode else self._prompt_tile
        tiles, logit_indices = self._cut_into_tiles(size), spans.logit_indices
        on_host, idle = np.zeros((7, t), np.int64), t - real
        # An idle token has a tile of 0 tokens. Any tiles that are left over have -1.
        on_host[0, :idle] = np.arange(real, t)
        on_host[1, idle:] = -1
        on_host[:4, idle : idle + tiles.shape[1]] = tiles
        on_host[4:6, :real] = spans.tokens, spans.positions
        on_host[6, : len(logit_indices)] = logit_indices
        groups = self._find_groups(t)
        buffer = self.graphs.load(on_host if groups is None else np.vstack([on_host, groups]))
        self._tiles, self.groups = {size: buffer[:4]}, None if groups is None else buffer[7:]
        return ModelInput(buffer[4], buffer[5], buffer[6, : self._most_logits])

    def attend(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Store ``k`` and ``v`` in the pools ``keys`` and ``values``, and attend to those."""
        from rollout.kernels.cuda import paged_attention as kernels  # it imports Triton

        self._prompt_tile = min(self._prompt_tile, kernels.tile_tokens(len(q), len(k)))
        tiling = self.store(k, v, keys, values)
        return kernels.attention(spec, q.transpose(0, 1), keys, values, tiling)

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Any:
        """Returns the forward's ``Tiling``."""
        from rollout.kernels.cuda import paged_attention as kernels

        size = 1 if self._spans.is_decode else self._prompt_tile
        if size not in self._tiles:
            self._tiles[size] = to_device(self._cut_into_tiles(size), self._device)
        tiling = kernels.Tiling(self.slots, self._tiles[size], size, self.groups)
        kernels.store(keys, values, tiling, k, v)
        return tiling

    def clear(self) -> None:
        self.slots, self._spans, self.groups = self.slots.new_empty(0, 0), Spans.of([]), None
        for table in (self.graphs, self._lines, self._free_lines, self._unsent, self._tiles):
            table.clear()

    def _make_room(self, branches: int, longest: int) -> None:
        self._shape = max(self._shape[0], bucket(branches)), max(self._shape[1], longest)
        if lacking := self._shape[0] - self._prompts.shape[1]:
            self._prompts = np.pad(self._prompts, ((0, 0), (0, lacking)))

    def _make_logits(self, model: Shadow) -> None:
        graphs, shape = self.graphs, (self._most_logits, model.vocab_size)
        if graphs.logits is None or graphs.logits.shape != shape:
            graphs.clear()
            graphs.logits = torch.empty(shape, dtype=torch.float32, device=self._device)
            _, graphs.workspace_bytes = graph_bytes(model, self._most_logits)

    def _send_slots(self) -> None:
        if self.slots.shape != self._shape:
            old, self.slots = self.slots, self.slots.new_empty(self._shape)
            self.slots[: old.shape[0], : old.shape[1]] = old
            self.graphs.forget()
        if not self._unsent:
            return
        positions, slots = zip(*self._unsent.values(), strict=True)
        firsts = np.array(list(self._unsent)) * self._shape[1] + positions
        places = ranges(firsts, np.array(list(map(len, slots))))
        self._unsent.clear()
        sent = to_device([places, list(chain.from_iterable(slots))], self._device)
        self.slots.view(-1).index_copy_(0, sent[0], sent[1].int())

    def _find_groups(self, t: int) -> np.ndarray | None:
        """``[5, t]``: the runs of a decode step's tokens that have one long prompt, if any do."""
        if not self._spans.is_decode or self._prompts[0].max() < _MIN_SHARED:
            return None
        lines = self._lines_of_spans().repeat(self._spans.counts)
        shared, last_slots = self._prompts[:, lines]
        runs = np.flatnonzero(np.diff(last_slots, prepend=-1))
        per_run = -(-np.diff(runs, append=len(lines)) // self._prompt_tile)
        firsts = runs.repeat(per_run) + self._prompt_tile * ranges(0 * per_run, per_run)
        counts = np.diff(firsts, append=len(lines))
        is_group = (counts > 1) & (shared[firsts] >= _MIN_SHARED)
        if not is_group.any():
            return None
        groups = np.zeros((5, t), np.int64)
        groups[1] = -1
        own = np.array([firsts, counts, lines[firsts], shared[firsts]])[:, is_group]
        groups[:4, : own.shape[1]] = own
        groups[4, : len(lines)] = shared * is_group.repeat(counts)
        return groups

    def _lines_of_spans(self) -> np.ndarray:
        branches = self._spans.branches
        return np.fromiter(map(self._lines.__getitem__, branches), np.int64, len(branches))

    def _cut_into_tiles(self, size: int) -> np.ndarray:
        """``[4, n]``, as ``Tiling`` has them."""
        spans, lines = self._spans, self._lines_of_spans()
        per_span = -(-spans.counts // size)
        tiles = np.array([spans.firsts, spans.counts, lines, spans.starts]).repeat(per_span, axis=1)
        offsets = size * ranges(np.zeros_like(per_span), per_span)
        tiles[0] += offsets
        tiles[1] = np.minimum(tiles[1] - offsets, size)
        tiles[3] += offsets
        return tiles
