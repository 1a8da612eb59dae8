"""Process groups, and the collectives that we run on them.

A collective takes its group as an argument, and every rank of that group must call it. Values are
pickled on their way. In a group of one process, nothing is sent.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rollout.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """The processes that work together on something. ``Group()`` is this process alone."""

    handle: Any = None  # torch's ProcessGroup
    rank: int = 0  # of this process, within the group
    size: int = 1

    @classmethod
    def of(cls, handle: Any) -> "Group":
        return cls(handle, dist.get_rank(handle), dist.get_world_size(handle))

    @property
    def is_first(self) -> bool:
        return self.rank == 0


ALONE = Group()


def global_rank() -> int:
    """This process's rank in the whole job, or 0 if there is no job. This is no collective."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def all_gather(value: T, group: Group) -> list[T]:
    """Each rank's ``value``, in the order of the ranks."""
    if group.size == 1:
        return [value]
    values: list[Any] = [None] * group.size
    dist.all_gather_object(values, value, group.handle)
    return values


def broadcast(value: T, group: Group) -> T:
    """The first rank's ``value``."""
    values = [value]
    if group.size > 1:
        dist.broadcast_object_list(values, group=group.handle, group_src=0)
    return values[0]


def run_on_first(work: Callable[[], T], group: Group) -> T:
    """The first rank does ``work``, and the others wait for its result."""
    result: Any = work() if group.is_first else None
    return broadcast(result, group)


def barrier(group: Group) -> None:
    all_gather(None, group)


def require_equal(name: str, value: object, group: Group) -> None:
    """Raise on every rank unless they all have the same ``value``."""
    values = all_gather(value, group)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise InputError(f"{name} must be the same on all ranks, and differ on 0 and {rank}")


def background_group(group: Group, timeout: float) -> Group:
    """The same ranks as a new group on gloo, for threads to use beside the main thread."""
    handle = dist.new_group(
        dist.get_process_group_ranks(group.handle),
        timeout=timedelta(seconds=timeout),
        backend="gloo",
        use_local_synchronization=True,  # so that processes outside the group need not call this
    )
    return Group.of(handle)


def send(value: object, rank: int, group: Group) -> None:
    dist.send_object_list([value], group=group.handle, group_dst=rank)


def receive(rank: int, group: Group) -> Any:
    values = [None]
    dist.recv_object_list(values, group=group.handle, group_src=rank)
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
