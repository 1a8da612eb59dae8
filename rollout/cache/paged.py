"""The paged cache, which is ``layout="packed"``.

It computes and stores no padding, rows come and go at every step, and each takes pages as it grows.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout.cache import Cache, Fill
from rollout.cache.branch import PAGE, Branch, Demand, Span, concatenate
from rollout.cache.device_table import DeviceTable
from rollout.cache.prefix_tree import Need, PrefixTree, Reservation
from rollout.kernels import cuda
from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import checks, graphs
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
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # the pools, made on first use
        self.device_table = DeviceTable(device) if cuda.runs_triton(device) else None
        self.replays_graphs = self.device_table is not None
        self._pool_size = 0
        self._reservations: dict[Branch, Reservation] = {}
        self._slots: dict[Branch, Tensor] = {}  # the same slots, as a tensor on the host
        self._likely_growth: int | None = None  # of the running branches, once it is worked out
        self._spans: Sequence[Span] = ()
        self._block_table: BlockTable | None = None

    def expect(self, demand: Demand) -> None:
        self._raise_capacity(demand.tokens)
        if self.device_table is not None:
            self.device_table.expect(demand.branches, demand.longest)

    def admit(self, branches: Sequence[Branch], leaders: Sequence[Branch] | None) -> bool:
        has_leader = leaders is not None
        return self._reserve(branches, [_need(each, has_leader=has_leader) for each in branches])

    def _reserve(self, branches: Sequence[Branch], needs: Sequence[Need]) -> bool:
        """Reserve the slots of one row's branches, or return false.

        It leaves room for the running rows to grow, or the new row would soon be set aside.
        """
        cost = sum(map(self.tree.cost, needs))
        if self._likely_growth is None:
            self._likely_growth = sum(max(x.likely_cached - x.capacity, 0) for x in self._slots)
        if cost + self._likely_growth > self._room():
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
        del self._slots[branch]
        self._likely_growth = None
        if self.device_table is not None:
            self.device_table.release(branch)

    def forward(self, model: Shadow, spans: Sequence[Span], fill: Fill | None = None) -> Tensor:
        """On a GPU, decode steps are replayed as CUDA graphs."""
        table = self.device_table
        # The first forward makes the pools and checks the kernels, so it is never recorded.
        is_ready = table is not None and model.can_be_replayed and bool(self.layers)
        is_replayed = is_ready and all(span.is_decode for span in spans)
        inputs = self.prepare_fixed(spans) if is_replayed else self.prepare(spans)
        if fill is not None:
            fill(inputs.tokens)
        run = partial(model.logits, inputs, self.attend)
        if table is None or not is_replayed:
            return run()
        size = len(inputs.tokens)
        if size not in table.graphs:
            try:
                table.graphs[size] = graphs.record(run, model.device, list(table.graphs.values()))
            except RuntimeError as error:
                _give_up_recording(model, run, error)
        wanted = sum(span.logits for span in spans)  # the rest are of the bucket's idle tokens
        return table.graphs.get(size, run)()[:wanted]

    def prepare(self, spans: Sequence[Span]) -> ModelInput:
        """The next forward's input. Its logits are those that the spans ask for, in order."""
        self._start_forward(spans)
        if self.device_table is not None:
            self.device_table.prepare(spans)
        return concatenate(spans, self.device)

    def prepare_fixed(self, spans: Sequence[Span]) -> ModelInput:
        """``prepare`` for a decode step that a graph replays. It needs a ``device_table``."""
        assert self.device_table is not None
        self._start_forward(spans)
        return self.device_table.prepare_fixed(spans)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the prepared forward's keys and values, and attend. ``Attend`` has the shapes."""
        if spec.layer not in self.layers:
            self.layers[spec.layer] = self._new_pool(k), self._new_pool(v)
            if self.device_table is not None and not _triton_can_attend(spec, q, k):
                self.device_table, self.replays_graphs = None, False
        keys, values = self.layers[spec.layer]
        if self.device_table is not None:
            return self.device_table.attend(spec, q, k, v, keys, values)
        if self._block_table is None:
            self._block_table = self._build_block_table()
        return paged_attention(spec, q, keys, values, self._block_table, k, v)

    def clear(self) -> None:
        self.tree = PrefixTree(self.tree.capacity)
        self._spans, self._block_table, self._likely_growth = (), None, None
        for table in (self.layers, self._reservations, self._slots):
            table.clear()
        if self.device_table is not None:
            self.device_table.clear()

    def limit(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.tree.capacity = min(self.tree.capacity, max_tokens)

    def _room(self) -> int:
        """How many more slots branches can take, if the pools grow to their limit."""
        return self.tree.available + self.max_tokens - self.tree.capacity

    def _make_available(self, slots: int) -> None:
        if (shortfall := slots - self.tree.available) > 0:
            self._raise_capacity(max(self.tree.capacity + shortfall, 2 * self.tree.capacity))

    def _raise_capacity(self, tokens: int) -> None:
        self.tree.capacity = max(self.tree.capacity, min(tokens, self.max_tokens))

    def _take_up_new_slots(self, branch: Branch) -> None:
        """Record the slots that the branch's reservation has gained."""
        new = self._reservations[branch].slots[branch.capacity :]
        earlier = [self._slots[branch]] if branch.capacity else []
        self._slots[branch] = torch.cat([*earlier, torch.tensor(new)])
        if self.device_table is not None:
            self.device_table.write(branch, branch.capacity, new)
        branch.capacity += len(new)

    def _start_forward(self, spans: Sequence[Span]) -> None:
        self._spans, self._block_table, self._likely_growth = spans, None, None
        if self._pool_size != self.tree.capacity:
            self._resize_pools()

    def _build_block_table(self) -> BlockTable:
        contexts = [self._slots[span.branch][: span.end] for span in self._spans]
        return BlockTable.build(contexts, list(map(len, self._spans)), self.device)

    def _new_pool(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self._pool_size, like.shape[2])

    def _resize_pools(self) -> None:
        """Make the pools as large as the tree has become."""
        old_size, self._pool_size = self._pool_size, self.tree.capacity
        if not self.layers:
            return
        if self.device_table is not None:
            self.device_table.graphs.clear()  # they point into the old pools
        # On a CPU, a slot takes memory only once it is written, so only the used ones are copied.
        in_tree = torch.tensor(self.tree.slots_in_tree(), dtype=torch.long)
        used = torch.cat([in_tree, *self._slots.values()])
        used = used[used < old_size].unique().to(self.device)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = (
                self._new_pool(keys).index_copy_(1, used, keys[:, used]),
                self._new_pool(values).index_copy_(1, used, values[:, used]),
            )


def _give_up_recording(model: Shadow, run: Callable[[], Tensor], error: RuntimeError) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    run()  # if this fails too, the fault is not the recording's
    model.can_be_replayed = False
    checks.warn_once(f"A decode step of {model.name} cannot be recorded as a CUDA graph", error)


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
