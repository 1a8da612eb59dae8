"""Which slot of the packed cache holds which token."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_ROOT = -1  # the parent of a prompt's first token


@dataclass(frozen=True)
class Reservation:
    slots: list[int]  # one a position
    reused: int  # the leading slots that an earlier row fills
    shared: int  # the leading slots that later rows may find


class SlotPool:
    """Hands out slots of one token each, and shares those of equal prompt prefixes.

    Prompt tokens form a tree, in which a slot is found by its parent's slot and its token. A
    prefix that no row uses stays in the tree until its room is needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._fresh = 0  # slots from here on have never been used, so their memory is untouched
        self._free: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._users: dict[int, int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        # In the order of eviction. A slot has no more users than its parent, and a row leaves
        # last token first, so children always stand before their parents.
        self._idle: OrderedDict[int, None] = OrderedDict()

    def has_room(self, wishes: Iterable[tuple[Sequence[int], int, int]]) -> bool:
        """Whether ``reserve`` can grant all of these, one after the other."""
        room = self.capacity - self._fresh + len(self._free) + len(self._idle)
        for prompt, total, reusable in wishes:
            room -= total - sum(slot not in self._idle for slot in self._find(prompt[:reusable]))
        return room >= 0

    def reserve(self, prompt: Sequence[int], total: int, reusable: int) -> Reservation:
        """``total`` slots for a row, reusing up to ``reusable`` of its prompt. There is room."""
        slots = self._find(prompt[:reusable])
        reused = len(slots)
        for slot in slots:
            self._users[slot] += 1
            self._idle.pop(slot, None)
        slots += self._take(total - reused)
        shared = reused
        for token in prompt[reused:]:
            edge = (slots[shared - 1] if shared else _ROOT, token)
            if edge in self._children:  # a known last token, computed again for its logits
                break
            slot = self._children[edge] = slots[shared]
            self._edges[slot], self._users[slot] = edge, 1
            shared += 1
        return Reservation(slots, reused, shared)

    def release(self, reservation: Reservation) -> None:
        self._free += reversed(reservation.slots[reservation.shared :])
        for slot in reversed(reservation.slots[: reservation.shared]):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None

    def _find(self, tokens: Sequence[int]) -> list[int]:
        slots, slot = [], _ROOT
        for token in tokens:
            if (slot, token) not in self._children:
                break
            slot = self._children[slot, token]
            slots.append(slot)
        return slots

    def _take(self, count: int) -> list[int]:
        slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
        fresh = min(count - len(slots), self.capacity - self._fresh)
        slots += range(self._fresh, self._fresh + fresh)
        self._fresh += fresh
        while len(slots) < count:
            slot, _ = self._idle.popitem(last=False)
            del self._children[self._edges.pop(slot)], self._users[slot]
            slots.append(slot)
        return sorted(slots)  # neighbouring positions in neighbouring memory
