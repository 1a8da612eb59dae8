"""Notices that a model's weights have changed, which makes a session's cache stale.

PyTorch counts most writes to a tensor, but not a fused optimizer's, and not one through ``.data``.
A global hook sees the first kind. For the second, a few of each weight's numbers are read, unless
that would wait for a GPU.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rollout.distributed.fsdp import Sharding
from rollout.internals.torch import parameter_table, write_count

_NUMBERS_READ = 8  # of each weight
_watches: WeakSet["WeightWatch"] = WeakSet()


class WeightWatch:
    def __init__(self, model: nn.Module) -> None:
        # FSDP2 itself swaps what its modules hold.
        modules = () if Sharding(model).is_sharded else model.modules()
        self._tables = [table for module in modules if (table := parameter_table(module))]
        self._weights, self._was_stepped = set(model.parameters()), False
        plain = [x.detach() for x in self._weights if type(x) is nn.Parameter]
        readable = [x.view(-1) for x in plain if x.is_cpu and x.is_contiguous()]
        self._numbers = [x[:: len(x) // _NUMBERS_READ + 1] for x in readable]
        self._first = self._state()
        _watches.add(self)

    @property
    def has_changed(self) -> bool:
        return self._was_stepped or self._state() != self._first

    def note_step(self, optimizer: Any) -> None:
        stepped = (weight for group in optimizer.param_groups for weight in group["params"])
        self._was_stepped |= any(x.grad is not None and x in self._weights for x in stepped)

    def _state(self) -> tuple[Any, ...]:
        held = [id(weight) for table in self._tables for weight in table.values()]
        counts = [(write_count(weight), _address(weight)) for weight in self._weights]
        numbers = torch.cat(self._numbers).float().numpy().tobytes() if self._numbers else b""
        return held, counts, numbers


def _address(weight: Tensor) -> int:
    return weight.data_ptr() if type(weight) is nn.Parameter else 0


def _note_step(optimizer: Any, *_: Any) -> None:
    for watch in list(_watches):
        watch.note_step(optimizer)


register_optimizer_step_post_hook(_note_step)
