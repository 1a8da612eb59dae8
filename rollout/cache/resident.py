"""The paged cache for CUDA graphs, whose block table stays on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import next_power_of_2

from rollout.cache.batching import concatenate
from rollout.cache.branch import Branch, Span
from rollout.cache.paged import PagedCache
from rollout.kernels import to_device
from rollout.kernels.cuda import paged_attention as triton_kernel
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput


@dataclass
class ResidentStep:
    """All that a decode step of ``t`` tokens reads, in fixed buffers."""

    inputs: Tensor  # [5, t]: each token's id, and then the four numbers of its one-token tile
    cache: "ResidentCache"

    @property
    def tokens(self) -> Tensor:
        return self.inputs[0]

    @property
    def positions(self) -> Tensor:
        return self.inputs[4]

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        table_starts = self.inputs[3]
        own_slots = self.cache.table.flatten()[table_starts + self.positions]
        return self.cache.attend_tiles(spec, q, k, v, own_slots, self.inputs[1:], 1)


class ResidentCache(PagedCache):
    """Each branch's slots are one line of ``table``.

    A decode step is filled up to a bucket's size with idle tokens. They use the table's last line,
    whose slot belongs to no branch. Graphs point into the table and the pools, so they are recorded
    again when either has to grow.
    """

    spare_slots = 1

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        super().__init__(max_tokens, device)
        self.table = torch.empty(0, 0)
        self.step: ResidentStep | None = None  # the prepared one, unless that has a prefill in it
        self.graphs: dict[tuple[int, ...], Callable[[], Tensor]] = {}
        self._steps: dict[int, ResidentStep] = {}  # by their number of tokens
        self._lines: dict[Branch, int] = {}
        self._free_lines: list[int] = []
        self._prefill_spans: Sequence[Span] = ()
        self._prefill_tiles: dict[int, Tensor] = {}  # by the most tokens in a tile

    def release(self, branch: Branch) -> None:
        super().release(branch)
        if branch in self._lines:
            self._free_lines.append(self._lines.pop(branch))

    def decode_width(self, branches: int) -> int:
        """The buckets are powers of two, and multiples of 64 beyond that."""
        return min(next_power_of_2(branches), branches + -branches % 64)

    def prepare(self, spans: Sequence[Span]) -> ModelInput:
        self._update_table()
        if all(span.is_decode for span in spans):
            return self._prepare_decode(spans)
        self.step, self._prefill_spans, self._prefill_tiles = None, spans, {}
        entries: list[int] = []
        for span in spans:
            start = self._table_start(span.branch)
            entries += range(start + span.start, start + span.end)
        self._prefill_slots = self.table.flatten()[to_device(entries, self.device)]
        return concatenate(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend for a step with prefills in it, of any lengths, in one kernel."""
        size = triton_kernel.tile_tokens(len(q), len(k))
        if size not in self._prefill_tiles:
            self._prefill_tiles[size] = self._cut_into_tiles(self._prefill_spans, size)
        tiles = self._prefill_tiles[size]
        return self.attend_tiles(spec, q, k, v, self._prefill_slots, tiles, size)

    def attend_tiles(
        self,
        spec: AttentionSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        own_slots: Tensor,
        tiles: Tensor,
        tile_tokens: int,
    ) -> Tensor:
        keys, values = self._pools(spec, k, v)
        keys.index_copy_(1, own_slots, k)
        values.index_copy_(1, own_slots, v)
        q, slots = q.transpose(0, 1), self.table.flatten()
        return triton_kernel.attention(spec, q, keys, values, slots, tiles, tile_tokens)

    def clear(self) -> None:
        super().clear()
        self._replace_table(torch.empty(0, 0))

    def _update_table(self) -> None:
        """Give each new branch a line, in a larger table if need be."""
        pools_have_moved = self._grow_pools()
        new = [branch for branch in self._slots if branch not in self._lines]
        fits = all(branch.max_cached <= self.table.shape[1] for branch in new)
        if pools_have_moved or not fits or len(new) > len(self._free_lines):
            new = list(self._slots)
            lines = next_power_of_2(len(new))
            width = next_power_of_2(max(branch.max_cached for branch in new))
            idle_slot = self.tree.capacity
            self._replace_table(torch.full((lines + 1, width), idle_slot, device=self.device))
        for branch in new:
            line = self._lines[branch] = self._free_lines.pop()
            self.table[line, : branch.max_cached].copy_(self._slots[branch], non_blocking=True)

    def _replace_table(self, table: Tensor) -> None:
        self.table, self.step, self._free_lines = table, None, list(range(len(table) - 1))
        for dependent in (self.graphs, self._steps, self._lines):
            dependent.clear()

    def _table_start(self, branch: Branch) -> int:
        """Where the branch's line starts in the flattened table."""
        return self._lines[branch] * self.table.shape[1]

    def _prepare_decode(self, spans: Sequence[Span]) -> ModelInput:
        inputs: list[tuple[int, ...]] = []
        for span in spans:
            start = self._table_start(span.branch)
            for position, token in enumerate(span.tokens, span.start):
                inputs.append((token, len(inputs), 1, start, position))
        real, t = len(inputs), self.decode_width(len(inputs))
        idle_start = (len(self.table) - 1) * self.table.shape[1]
        inputs += [(0, index, 1, idle_start, 0) for index in range(real, t)]
        if t not in self._steps:
            self._steps[t] = ResidentStep(self.table.new_empty(5, t), self)
        step = self.step = self._steps[t]
        step.inputs.copy_(torch.tensor(inputs).T.contiguous(), non_blocking=True)
        return ModelInput(step.tokens, step.positions, torch.arange(real, device=self.device))

    def _cut_into_tiles(self, spans: Sequence[Span], size: int) -> Tensor:
        tiles, first = [], 0
        for span in spans:
            start = self._table_start(span.branch)
            for offset in range(0, len(span), size):
                count = min(size, len(span) - offset)
                tiles.append((first + offset, count, start, span.start + offset))
            first += len(span)
        return to_device(tiles, self.device).T.contiguous()
