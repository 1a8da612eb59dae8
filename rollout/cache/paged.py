"""The paged cache, which is ``layout="packed"``.

It computes and stores no padding, rows come and go at every step, and each takes pages as it grows.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout.cache import ROUTING, Cache, Fill, Leaders
from rollout.cache.branch import PAGE, Branch, Demand, Spans
from rollout.cache.device_table import DeviceTable
from rollout.cache.prefix_tree import Need, PrefixTree, Reservation
from rollout.kernels import cuda
from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import checks
from rollout.kernels.device import to_device
from rollout.kernels.paged_attention import paged_attention
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput, Shadow


class PagedCache(Cache):
    """Each layer's keys and values lie in a pool ``[kv, slots, d]``, which grows up to a limit.

    A branch may reuse a prefix that is computed in the same forward as its own tokens. That works
    because a layer stores all of a forward's keys before any token attends, and because the
    scheduler runs prefills in the order of admission.

    The Triton kernels read ``device_table``. Without one, each forward builds a ``BlockTable``.
    """

    lockstep = False
    can_rewind = True
    can_run_ahead = True  # a token that is wasted so is computed again if a reply follows it

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.max_tokens, self.device = max_tokens, device
        self.tree = PrefixTree(capacity=0)
        self.layers = {}  # the pools, made on first use
        self.device_table = DeviceTable(device) if cuda.runs_triton(device) else None
        self.graphs = self.device_table.graphs if self.device_table else None
        self._pool_size = 0
        self._reservations: dict[Branch, Reservation] = {}
        self._spans = Spans.of([])
        self._block_table: BlockTable | None = None

    def expect(self, demand: Demand) -> None:
        self._raise_capacity(demand.tokens)
        if self.device_table is not None:
            self.device_table.expect(demand)

    def admit(self, branches: Sequence[Branch], leaders: Leaders, growth: int = 0) -> bool:
        needs = [_need(each, has_leader=leaders is not None) for each in branches]
        return self._reserve(branches, needs, growth)

    def _reserve(self, branches: Sequence[Branch], needs: Sequence[Need], growth: int) -> bool:
        """Reserve the slots of one row's branches, or return false.

        It leaves room for the running rows to grow, or the new row would soon be set aside.
        """
        cost = sum(map(self.tree.cost, needs))
        if cost + growth > self._room():
            return False
        self._make_available(cost)
        # A guided row's first branch must not evict the prefix that its second is about to reuse.
        for need in needs[1:]:
            self.tree.evict_last(need)
        for branch, need in zip(branches, needs, strict=True):
            reservation = self._reservations[branch] = self.tree.reserve(need)
            branch.cached, branch.capacity = reservation.reused, 0
            self._take_up_new_slots(branch)
        return True

    def grow(self, branch: Branch, tokens: int) -> bool:
        """Give the branch at least a whole page, or as much of one as is left."""
        lacking, room = tokens - branch.capacity, self._room()
        if lacking > room:
            return False
        count = min(max(lacking, PAGE), branch.max_cached - branch.capacity, room)
        self._make_available(count)
        self.tree.extend(self._reservations[branch], count)
        self._take_up_new_slots(branch)
        return True

    def release(self, branch: Branch) -> None:
        self.tree.release(self._reservations.pop(branch), computed=branch.cached)
        if self.device_table is not None:
            self.device_table.release(branch)

    def keep(self, branch: Branch) -> None:
        self._keep_as(branch, branch.tokens(0, branch.length - 1))

    def _keep_as(self, branch: Branch, tokens: Sequence[int]) -> None:
        filled = ((x, max(each.cached, x.reused)) for each, x in self._reservations.items())
        unfilled = {x.slots[count] for x, count in filled if count < x.in_tree}
        reservation = self._reservations[branch]
        self._reservations[branch] = self.tree.with_tokens(reservation, tokens, unfilled)

    def forget(self, tokens: Sequence[int]) -> None:
        self.tree.forget(tokens)

    def forward(self, model: Shadow, spans: Spans, fill: Fill | None = None) -> Tensor:
        """On a GPU, a small forward is replayed as a CUDA graph, and gives ``graphs.logits``."""
        table = self.device_table
        # The first forward makes the pools and checks the kernels, so it is never recorded.
        can_replay = self.layers and model.can_be_replayed and spans.images is None
        if table and can_replay and table.is_small(spans):
            return self._replay(model, spans, fill, table)
        inputs = self.prepare(spans)
        if fill is not None:
            fill(inputs.tokens)
        return self._logits(model, spans, inputs, self.attend)

    def prepare(self, spans: Spans) -> ModelInput:
        """The next forward's input. Its logits are those that the spans ask for, in order."""
        self._start_forward(spans)
        if self.device_table is not None:
            self.device_table.prepare(spans)
        return spans.as_input(self.device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the prepared forward's keys and values, and attend. ``Attend`` has the shapes."""
        if spec.layer not in self.layers:
            self.layers[spec.layer] = self._new_pool(k), self._new_pool(v)
            if self.device_table is not None and not _triton_can_attend(spec, q, k):
                self.device_table = self.graphs = None
        keys, values = self.layers[spec.layer]
        if self.device_table is not None:
            return self.device_table.attend(spec, q, k, v, keys, values)
        return paged_attention(spec, q, keys, values, self._own_block_table(), k, v)

    def context(self, branch: Branch, end: int, layer: int) -> Sequence[Tensor]:
        slots = to_device(self._reservations[branch].slots[:end], self.device)
        return [pool.index_select(1, slots) for pool in self.layers[layer]]

    def store_routing(self, routing: Tensor) -> None:
        k = routing.flatten(1)[None]
        if ROUTING not in self.layers:
            self.layers[ROUTING], self._routing_shape = (self._new_pool(k),) * 2, routing.shape[1:]
        if self.device_table is not None:
            self.device_table.store(k, k, *self.layers[ROUTING])
        else:
            self.layers[ROUTING][0][:, self._own_block_table().own_slots] = k

    def clear(self) -> None:
        self.tree = PrefixTree(self.tree.capacity)
        self._spans, self._block_table = Spans.of([]), None
        for table in (self.layers, self._reservations):
            table.clear()
        if self.device_table is not None:
            self.device_table.clear()

    def limit(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.tree.capacity = min(self.tree.capacity, max_tokens)

    def _replay(self, model: Shadow, spans: Spans, fill: Fill | None, table: DeviceTable) -> Tensor:
        self._start_forward(spans)
        inputs, logits = table.prepare_fixed(model, spans), table.graphs.logits
        assert logits is not None
        if fill is not None:
            fill(inputs.tokens)
        key = len(inputs.tokens), spans.is_decode, table.groups is None
        forward = partial(model.write_logits, attend=self.attend, buffer=logits)
        table.graphs.run(key, partial(self._run, model, inputs, forward))
        return logits

    def _room(self) -> int:
        """How many more slots branches can take, if the pools grow to their limit."""
        return self.tree.available + self.max_tokens - self.tree.capacity

    def _make_available(self, slots: int) -> None:
        """Histories give way only once the pools have reached their limit."""
        if (shortfall := slots - (self.tree.empty if self.histories else self.tree.available)) > 0:
            self._raise_capacity(max(self.tree.capacity + shortfall, 2 * self.tree.capacity))

    def _raise_capacity(self, tokens: int) -> None:
        self.tree.capacity = max(self.tree.capacity, min(tokens, self.max_tokens))

    def _take_up_new_slots(self, branch: Branch) -> None:
        """Record the slots that the branch's reservation has gained."""
        new = self._reservations[branch].slots[branch.capacity :]
        if self.device_table is not None:
            self.device_table.write(branch, branch.capacity, new)
        branch.capacity += len(new)

    def _start_forward(self, spans: Spans) -> None:
        self._spans, self._block_table = spans, None
        if self._pool_size != self.tree.capacity:
            self._resize_pools()

    def _own_block_table(self) -> BlockTable:
        if self._block_table is None:
            spans = self._spans
            ends = zip(spans.branches, (spans.starts + spans.counts).tolist(), strict=True)
            contexts = [self._reservations[branch].slots[:end] for branch, end in ends]
            self._block_table = BlockTable.build(contexts, spans.counts.tolist(), self.device)
        return self._block_table

    def _new_pool(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self._pool_size, like.shape[2])

    def _resize_pools(self) -> None:
        """Make the pools as large as the tree has become."""
        old_size, self._pool_size = self._pool_size, self.tree.capacity
        if not self.layers:
            return
        if self.graphs is not None:
            self.graphs.forget()  # they point into the old pools
        # On a CPU, a slot takes memory only once it is written, so only the used ones are copied.
        held = [reservation.slots for reservation in self._reservations.values()]
        used = torch.from_numpy(np.concatenate([self.tree.slots_in_tree(), *held]))
        used = used[used < old_size].unique().to(self.device)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = (
                self._new_pool(keys).index_copy_(1, used, keys[:, used]),
                self._new_pool(values).index_copy_(1, used, values[:, used]),
            )


def _triton_can_attend(spec: AttentionSpec, q: Tensor, k: Tensor) -> bool:
    if spec.sinks is not None:  # only the reference kernel takes them
        return False
    h, kv, d = len(q), len(k), q.shape[2]
    return checks.attention_works(q.device, q.dtype, h, kv, d, spec.softcap)


def _need(branch: Branch, *, has_leader: bool) -> Need:
    # The first sample comes from the prompt's last token, which must then run even if it is cached.
    needs_prompt_logits = not (has_leader or branch.completion)
    reusable = len(branch.prompt) - 1 if needs_prompt_logits else len(branch.prompt)
    return Need(branch.prompt, branch.likely_cached, reusable)
