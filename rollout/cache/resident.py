"""The packed layout for CUDA graphs: each row's slots are a line of a table on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rollout.cache.batching import flatten
from rollout.cache.paged import PackedCache
from rollout.engine.row import Row, Span
from rollout.kernels import to_device
from rollout.kernels.cuda import paged_attention as ragged_triton
from rollout.kernels.reference.attention import AttentionSpec
from rollout.models.shadow import Batch


@dataclass
class TokenStep:
    """All that a decode step of ``t`` tokens reads, in fixed buffers. Each token is a block."""

    inputs: Tensor  # [5, t]: each token's id, and its block as ``ragged_triton`` takes it
    cache: "ResidentCache"

    @property
    def positions(self) -> Tensor:
        return self.inputs[4]

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        written = self.cache.table.flatten()[self.inputs[3] + self.positions]
        return self.cache.attend_blocks(spec, q, k, v, written, self.inputs[1:], 1)


class ResidentCache(PackedCache):
    """It holds up to ``sequences`` at once, of up to ``longest`` tokens.

    A decode step is filled up to a bucket's size with idle tokens. They have the table's last line,
    whose slot belongs to no row.
    """

    def __init__(self, capacity: int, device: torch.device, sequences: int, longest: int) -> None:
        super().__init__(capacity, device, spare_slots=1)
        self.table = torch.full((sequences + 1, longest), capacity, device=device)
        self.step: TokenStep | None = None  # the prepared one, unless that has a prompt in it
        self.graphs: dict[tuple[int, ...], Callable[[], Tensor]] = {}
        self._free, self._idle = list(range(sequences)), sequences * longest
        self._lines: dict[Row, int] = {}
        self._steps: dict[int, TokenStep] = {}
        self._blocks: dict[int, Tensor] = {}  # of the prepared prompts, by the most tokens in one

    def admit(self, rows: Sequence[Row], leaders: Sequence[Row | None]) -> bool:
        if not super().admit(rows, leaders):
            return False
        for row in rows:
            slots, self._lines[row] = self.slots(row), self._free.pop()
            self.table[self._lines[row], : len(slots)].copy_(slots, non_blocking=True)
        return True

    def release(self, row: Row) -> None:
        super().release(row)
        self._free.append(self._lines.pop(row))

    def width(self, sequences: int) -> int:
        """Powers of two, and multiples of 64 beyond that."""
        return min(1 << (sequences - 1).bit_length(), sequences + -sequences % 64)

    def prepare(self, spans: Sequence[Span]) -> Batch:
        starts = [self._lines[span.row] * self.table.shape[1] for span in spans]
        if not all(span.is_decoding for span in spans):
            self.step, self._spans, self._blocks = None, list(zip(spans, starts, strict=True)), {}
            places = [start + i for span, start in self._spans for i in range(span.start, span.end)]
            self._written = self.table.flatten()[to_device(places, self.device)]
            return flatten(spans, self.device)
        own = [
            (token, start, position)
            for span, start in zip(spans, starts, strict=True)
            for position, token in enumerate(span.tokens, span.start)
        ]
        t, kept = self.width(len(own)), len(own)
        own += [(0, self._idle, 0)] * (t - kept)
        if t not in self._steps:
            self._steps[t] = TokenStep(self.table.new_empty(5, t), self)
        inputs = [(token, i, 1, start, position) for i, (token, start, position) in enumerate(own)]
        step = self.step = self._steps[t]
        step.inputs.copy_(torch.tensor(inputs).T.contiguous(), non_blocking=True)
        return Batch(step.inputs[0], step.positions, torch.arange(kept, device=self.device))

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Of a step with prompts in it, of any lengths, in one kernel."""
        if (most := ragged_triton.block_tokens(len(q), len(k))) not in self._blocks:
            firsts = accumulate((len(span) for span, _ in self._spans), initial=0)
            blocks = [
                (first + i, min(most, len(span) - i), start, span.start + i)
                for (span, start), first in zip(self._spans, firsts, strict=False)
                for i in range(0, len(span), most)
            ]
            self._blocks[most] = to_device(blocks, self.device).T.contiguous()
        return self.attend_blocks(spec, q, k, v, self._written, self._blocks[most], most)

    def attend_blocks(
        self,
        spec: AttentionSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        written: Tensor,
        blocks: Tensor,
        tokens: int,
    ) -> Tensor:
        keys, values = self.pools(spec, k, v)
        keys.index_copy_(1, written, k)
        values.index_copy_(1, written, v)
        table = self.table.flatten()
        return ragged_triton.attention(spec, q.transpose(0, 1), keys, values, table, blocks, tokens)

    def close(self) -> None:
        super().close()
        self.step = None
        self.graphs.clear()
        self._steps.clear()
