"""The processes of a job. With one process, each function here does the obvious thing.

All but ``rank``, ``count`` and ``share_out`` are collectives, which every rank must call.
"""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def count() -> int:
    return dist.get_world_size() if _is_joined() else 1


def everyones(value: T) -> list[T]:
    """Each rank's ``value``, which is pickled, in the order of the ranks."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """The first rank does ``work``, and the others wait for its result."""
    values: list[Any] = [work() if rank() == 0 else None]
    if count() > 1:
        dist.broadcast_object_list(values, 0)
    return values[0]


def require_equal(name: str, value: object) -> None:
    values = everyones(value)
    for other in (index for index, each in enumerate(values) if each != values[0]):
        raise ValueError(f"{name} must be the same on all ranks, and differ on 0 and {other}")


def share_out(costs: Iterable[tuple[int, int]], parts: int) -> list[list[int]]:
    """Deal (item, cost) pairs out in order, each to the part that has the least so far.

    So every stretch of the items is shared evenly, and the parts move through them together.
    """
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for item, cost in costs:
        load, part = loads[0]
        shares[part].append(item)
        heapq.heapreplace(loads, (load + cost, part))
    return shares


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()
