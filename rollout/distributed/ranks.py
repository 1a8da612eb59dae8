"""The processes that work together, and the collectives that we run on them.

A collective takes its ranks as an argument, and each of them must call it. Values are pickled on
their way. With one process, nothing is sent.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """A process group, and this process's place in it. ``Ranks()`` is this process alone."""

    handle: Any = None  # torch's ProcessGroup
    rank: int = 0  # of this process, within the group
    size: int = 1

    @classmethod
    def of(cls, handle: Any) -> "Ranks":
        return cls(handle, dist.get_rank(handle), dist.get_world_size(handle))

    @property
    def is_first(self) -> bool:
        return self.rank == 0


ALONE = Ranks()


def global_rank() -> int:
    """This process's rank in the whole job, or 0 if there is no job. This is no collective."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def all_gather(value: T, ranks: Ranks) -> list[T]:
    """Each rank's ``value``, in the order of the ranks."""
    if ranks.size == 1:
        return [value]
    values: list[Any] = [None] * ranks.size
    dist.all_gather_object(values, value, ranks.handle)
    return values


def broadcast(value: T, ranks: Ranks) -> T:
    """The first rank's ``value``."""
    values = [value]
    if ranks.size > 1:
        dist.broadcast_object_list(values, group=ranks.handle, group_src=0)
    return values[0]


def run_on_first(work: Callable[[], T], ranks: Ranks) -> T:
    """The first rank does ``work``, and the others wait for its result."""
    result: Any = work() if ranks.is_first else None
    return broadcast(result, ranks)


def sum_over_ranks(x: Tensor, ranks: Ranks) -> Tensor:
    return torch.stack(all_gather(x.cpu(), ranks)).sum(0).to(x.device)


def require_equal(name: str, value: object, ranks: Ranks) -> None:
    """Raise on every rank unless they all have the same ``value``."""
    values = all_gather(value, ranks)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise InputError(f"{name} must be the same on all ranks, and differ on 0 and {rank}")


def background_ranks(ranks: Ranks, timeout: float) -> Ranks:
    """The same ranks as a new group on gloo, for threads to use beside the main thread."""
    handle = dist.new_group(
        dist.get_process_group_ranks(ranks.handle),
        timeout=timedelta(seconds=timeout),
        backend="gloo",
        use_local_synchronization=True,  # so that processes outside the group need not call this
    )
    return Ranks.of(handle)


def send(value: object, rank: int, ranks: Ranks) -> None:
    dist.send_object_list([value], group=ranks.handle, group_dst=rank)


def receive(rank: int, ranks: Ranks) -> Any:
    values = [None]
    dist.recv_object_list(values, group=ranks.handle, group_src=rank)
    return values[0]


def split_by_cost(costs: Iterable[tuple[int, int]], parts: int) -> list[list[int]]:
    """Deal (item, cost) pairs out in order, each to the part that has the least cost so far.

    Every stretch of the items is then split evenly, so the parts move through them together.
    """
    items: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for item, cost in costs:
        load, part = loads[0]
        items[part].append(item)
        heapq.heapreplace(loads, (load + cost, part))
    return items
