"""The packed layout: no padding is computed or stored, and rows come and go at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.cache.batching import flatten
from rollout.cache.prefix_tree import Reservation, SlotPool
from rollout.engine.row import Row, Span
from rollout.kernels.block_table import SlotTable
from rollout.kernels.paged_attention import ragged_attention, store
from rollout.kernels.reference.attention import AttentionSpec
from rollout.models.shadow import Batch


class PackedCache:
    """Each layer's keys and values lie in one pool ``[kv, slots, d]``.

    A row may reuse a prefix that is computed in the same forward as its own tokens. That works
    because a layer stores all of a forward's keys before any token attends, and because the
    scheduler runs prompts in the order of admission.
    """

    lockstep = False

    def __init__(self, capacity: int, device: torch.device, *, spare_slots: int = 0) -> None:
        self.device, self._size = device, capacity + spare_slots
        self.pool = SlotPool(capacity)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._rows: dict[Row, tuple[Reservation, Tensor]] = {}

    def admit(self, rows: Sequence[Row], leaders: Sequence[Row | None]) -> bool:
        # With no leader, the last token must run for its logits, even if its keys are there.
        wishes = [
            (row.prompt, row.most_cached, len(row.prompt) - (leader is None))
            for row, leader in zip(rows, leaders, strict=False)
        ]
        if not self.pool.has_room(wishes):
            return False
        for row, wish in zip(rows, wishes, strict=True):
            reservation = self.pool.reserve(*wish)
            self._rows[row] = reservation, torch.tensor(reservation.slots)
            row.cached = reservation.reused
        return True

    def release(self, row: Row) -> None:
        self.pool.release(self._rows.pop(row)[0])

    def width(self, sequences: int) -> int:
        return sequences

    def prepare(self, spans: Sequence[Span]) -> Batch:
        contexts = [self.slots(span.row)[: span.end] for span in spans]
        self._table = SlotTable.of(contexts, list(map(len, spans)), self.device)
        return flatten(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.pools(spec, k, v)
        store(keys, values, self._table.newest, k, v)
        return ragged_attention(spec, q.transpose(0, 1), keys, values, self._table)

    def slots(self, row: Row) -> Tensor:
        """On the host, one for each position that the row can reach."""
        return self._rows[row][1]

    def pools(self, spec: AttentionSpec, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if spec.layer not in self.layers:
            shape = (len(k), self._size, k.shape[2])
            self.layers[spec.layer] = k.new_empty(shape), v.new_empty(shape)
        return self.layers[spec.layer]

    def close(self) -> None:
        self.layers.clear()
