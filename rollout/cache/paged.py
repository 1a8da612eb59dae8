"""The paged cache, which is ``layout="packed"``.

It computes and stores no padding, and rows come and go at every step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.cache.batching import concatenate
from rollout.cache.branch import Branch, Span
from rollout.cache.prefix_tree import Need, PrefixTree, Reservation
from rollout.kernels.block_table import BlockTable
from rollout.kernels.paged_attention import paged_attention, store
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput


class PagedCache:
    """Each layer's keys and values lie in a pool ``[kv, slots, d]``, which grows up to a limit.

    A branch may reuse a prefix that is computed in the same forward as its own tokens. That works
    because a layer stores all of a forward's keys before any token attends, and because the
    scheduler runs prefills in the order of admission.
    """

    lockstep = False
    spare_slots = 0  # at the end of each pool, for a subclass's own use

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.max_tokens, self.device = max_tokens, device
        self.tree = PrefixTree(capacity=0)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # the pools, made on first use
        self._pool_size = 0
        self._reservations: dict[Branch, Reservation] = {}
        self._slots: dict[Branch, Tensor] = {}  # on the host, one per position that it can reach

    def expect(self, tokens: int) -> None:
        self.tree.capacity = max(self.tree.capacity, min(tokens, self.max_tokens))

    def admit(self, branches: Sequence[Branch], leaders: Sequence[Branch] | None) -> bool:
        needs = [_need(branch, has_leader=leaders is not None) for branch in branches]
        if shortfall := self.tree.shortfall(needs):
            if self.tree.capacity + shortfall > self.max_tokens:
                return False
            self.expect(max(self.tree.capacity + shortfall, 2 * self.tree.capacity))
        for branch, need in zip(branches, needs, strict=True):
            reservation = self._reservations[branch] = self.tree.reserve(need)
            self._slots[branch] = torch.tensor(reservation.slots)
            branch.cached = reservation.reused
        return True

    def release(self, branch: Branch) -> None:
        self.tree.release(self._reservations.pop(branch), computed=branch.cached)
        del self._slots[branch]

    def decode_width(self, branches: int) -> int:
        return branches

    def prepare(self, spans: Sequence[Span]) -> ModelInput:
        self._grow_pools()
        contexts = [self._slots[span.branch][: span.end] for span in spans]
        self._table = BlockTable.build(contexts, list(map(len, spans)), self.device)
        return concatenate(spans, self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._pools(spec, k, v)
        store(keys, values, self._table.own_slots, k, v)
        return paged_attention(spec, q.transpose(0, 1), keys, values, self._table)

    def clear(self) -> None:
        self.tree = PrefixTree(self.tree.capacity)
        for table in (self.layers, self._reservations, self._slots):
            table.clear()

    def _pools(self, spec: AttentionSpec, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if spec.layer not in self.layers:
            self.layers[spec.layer] = self._new_pool(k), self._new_pool(v)
        return self.layers[spec.layer]

    def _new_pool(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self._pool_size, like.shape[2])

    def _grow_pools(self) -> bool:
        """Make the pools as large as the tree has become. Returns whether they had to change."""
        if self._pool_size == self.tree.capacity + self.spare_slots:
            return False
        old_size, self._pool_size = self._pool_size, self.tree.capacity + self.spare_slots
        if not self.layers:
            return True
        # On a CPU, a slot takes memory only once it is written, so the reserved ones are skipped.
        parts = [slots[: branch.length] for branch, slots in self._slots.items()]
        used = torch.cat([torch.tensor(self.tree.slots_in_tree(), dtype=torch.long), *parts])
        used = used[used < old_size].unique().to(self.device)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = (
                self._new_pool(keys).index_copy_(1, used, keys[:, used]),
                self._new_pool(values).index_copy_(1, used, values[:, used]),
            )
        return True


def _need(branch: Branch, *, has_leader: bool) -> Need:
    # The first sample comes from the prompt's last token, which must then run even if it is cached.
    needs_prompt_logits = not (has_leader or branch.completion)
    reusable = len(branch.prompt) - 1 if needs_prompt_logits else len(branch.prompt)
    return Need(branch.prompt, branch.max_cached, reusable)
