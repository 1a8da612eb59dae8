"""The packed layout: no padding is computed or stored, and rows come and go at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.cache.batching import flatten
from rollout.cache.slots import Reservation, SlotPool
from rollout.kernels.attention import AttentionSpec, causal_attention
from rollout.kernels.ragged import SlotTable, ragged_attention
from rollout.models.base import Batch
from rollout.row import Row, Span


class PackedCache:
    """Each layer's keys and values lie in one pool ``[kv, slots, d]``.

    A row may reuse a prefix that is computed in the same forward as its own tokens. That works
    because a layer stores all of a forward's keys before any token attends, and because the
    scheduler runs prompts in the order of admission.
    """

    lockstep = False

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.device = device
        self.pool = SlotPool(capacity)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._rows: dict[Row, tuple[Reservation, Tensor]] = {}

    def admit(self, row: Row, leader: Row | None) -> bool:
        # With no leader, the last token must run for its logits, even if its keys are there.
        reusable = len(row.prompt) - (leader is None)
        reservation = self.pool.reserve(row.prompt, row.most_cached, reusable)
        if reservation is None:
            return False
        self._rows[row] = reservation, torch.tensor(reservation.slots)
        row.cached = reservation.reused
        return True

    def release(self, row: Row) -> None:
        self.pool.release(self._rows.pop(row)[0])

    def prepare(self, spans: Sequence[Span]) -> Batch:
        contexts = [self._rows[span.row][1][: span.end] for span in spans]
        written = [slots[span.start :] for span, slots in zip(spans, contexts, strict=True)]
        self._written = torch.cat(written).to(self.device)
        # Decoding rows come first, and attend in one kernel call. Prompts attend one by one.
        singles = next((i for i, span in enumerate(spans) if len(span) > 1), len(spans))
        self._table = _table(contexts[:singles], self.device) if singles else None
        self._prompts = [slots.to(self.device) for slots in contexts[singles:]]
        self._sizes = [singles, *map(len, spans[singles:])]
        return flatten(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if spec.layer not in self.layers:
            shape = (len(k), self.pool.capacity, k.shape[2])
            self.layers[spec.layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.layers[spec.layer]
        keys[:, self._written], values[:, self._written] = k, v
        singles, *prompts = q.split_with_sizes(self._sizes, dim=1)
        parts = [
            causal_attention(
                spec, query, keys.index_select(1, slots), values.index_select(1, slots)
            )
            for query, slots in zip(prompts, self._prompts, strict=True)
        ]
        if self._table is not None:
            decoded = ragged_attention(spec, singles.transpose(0, 1), keys, values, self._table)
            parts.insert(0, decoded)
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def close(self) -> None:
        self.layers.clear()


def _table(contexts: list[Tensor], device: torch.device) -> SlotTable:
    lengths = torch.tensor([len(slots) for slots in contexts])
    ends = lengths.cumsum(0)
    slots, starts, ends = (x.to(device) for x in (torch.cat(contexts), ends - lengths, ends))
    return SlotTable(slots, starts, ends, longest=int(lengths.max()))
