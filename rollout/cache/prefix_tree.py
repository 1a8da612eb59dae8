"""Which slot of the paged cache holds which token."""

from array import array
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ROOT = -1  # the parent of a prompt's first token


class Need(NamedTuple):
    """What one branch asks for."""

    prompt: Sequence[int]
    slots: int  # in all
    reusable: int  # how many of the prompt's first tokens may come from another branch


@dataclass(frozen=True)
class Reservation:
    slots: "array[int]"  # one per position
    reused: int  # how many of the first slots an earlier branch fills
    in_tree: int  # how many of the first slots later branches can find


class PrefixTree:
    """Hands out slots of one token each, and shares those of equal prompt prefixes.

    Prompt tokens form a tree, in which a slot is found by its parent's slot and its token. A
    prefix that no branch uses stays in the tree until its slots are needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # it may be raised at any time
        self._first_unused = 0  # slots from here on were never used, so their memory is untouched
        self._free: list[int] = []
        self._children: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._edges: dict[int, tuple[int, int]] = {}  # the inverse of that
        self._users: dict[int, int] = {}  # how many branches use each slot of the tree
        self._child_counts: dict[int, int] = {_ROOT: 0}
        # Slots of the tree with no user, in the order of eviction. A slot has no more users than
        # its parent, and a branch frees its last token first, so children come before parents.
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        """How many slots no branch uses."""
        return self.empty + len(self._evictable)

    @property
    def empty(self) -> int:
        """How many of those hold no prefix either."""
        return self.capacity - self._first_unused + len(self._free)

    def cost(self, need: Need) -> int:
        """How many of the available slots a reservation would take."""
        found = self._find(need.prompt[: need.reusable])
        # Reusing a slot costs nothing if it is in use, and else takes it from the evictable.
        return need.slots - sum(slot not in self._evictable for slot in found)

    def evict_last(self, need: Need) -> None:
        """Move the unused slots that ``need`` would reuse to the end of the eviction order."""
        for slot in reversed(self._find(need.prompt[: need.reusable])):
            if slot in self._evictable:
                self._evictable.move_to_end(slot)

    def reserve(self, need: Need) -> Reservation:
        """Reserve a branch's slots, whose ``cost`` must be ``available``."""
        slots = self._find(need.prompt[: need.reusable])
        reused = len(slots)
        for slot in slots:
            self._use(slot)
        slots += self._allocate(need.slots - reused)
        in_tree = reused
        for token in need.prompt[reused:]:
            edge = (slots[in_tree - 1] if in_tree else _ROOT, token)
            if edge in self._children:  # a known last token, computed again for its logits
                break
            self._insert(slots[in_tree], edge)
            in_tree += 1
        return Reservation(array("q", slots), reused, in_tree)

    def extend(self, reservation: Reservation, count: int) -> None:
        """Add ``count`` slots, which must be available, for the positions that follow."""
        reservation.slots.extend(self._allocate(count))

    def release(self, reservation: Reservation, computed: int) -> None:
        """Give the slots back. Only the first ``computed`` hold keys, and may be found again."""
        kept = min(reservation.in_tree, max(computed, reservation.reused))
        for slot in reversed(reservation.slots[kept : reservation.in_tree]):
            self._remove(slot)
        self._free += reversed(reservation.slots[kept:])
        for slot in reversed(reservation.slots[:kept]):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._evictable[slot] = None

    def with_tokens(
        self, reservation: Reservation, tokens: Sequence[int], unfilled: Container[int]
    ) -> Reservation:
        """The reservation with all its computed ``tokens`` in the tree, for it to be released.

        Where the tree has a token already, its slot takes the place of the branch's own. Nothing is
        put under an ``unfilled`` slot, which another branch has yet to compute and may give up.
        """
        slots, in_tree = reservation.slots, reservation.in_tree
        for token in tokens[in_tree:]:
            edge = (slots[in_tree - 1] if in_tree else _ROOT, token)
            if (known := self._children.get(edge)) is None:
                self._insert(slots[in_tree], edge)
            elif known in unfilled:
                break
            else:
                self._use(known)
                self._free.append(slots[in_tree])
                slots[in_tree] = known
            in_tree += 1
        return Reservation(slots, in_tree, in_tree)

    def forget(self, tokens: Sequence[int]) -> None:
        """Empty the slots of ``tokens``, as far back as no branch and no other prefix has them."""
        for slot in reversed(self._find(tokens)):
            if slot not in self._evictable or self._child_counts[slot]:
                return
            del self._evictable[slot]
            self._remove(slot)
            self._free.append(slot)

    def has(self, tokens: Sequence[int]) -> bool:
        return len(self._find(tokens)) == len(tokens)

    def slots_in_tree(self) -> Sequence[int]:
        return array("q", self._edges)

    def _find(self, tokens: Sequence[int]) -> list[int]:
        """The slots of the longest prefix of ``tokens`` that is in the tree."""
        slots, slot = [], _ROOT
        for token in tokens:
            if (slot, token) not in self._children:
                break
            slot = self._children[slot, token]
            slots.append(slot)
        return slots

    def _allocate(self, count: int) -> list[int]:
        """Take freed slots first, then unused ones, and last those of cached prefixes."""
        kept = max(len(self._free) - count, 0)
        slots, self._free[kept:] = self._free[kept:], []
        unused = min(count - len(slots), self.capacity - self._first_unused)
        slots += range(self._first_unused, self._first_unused + unused)
        self._first_unused += unused
        while len(slots) < count:
            slot, _ = self._evictable.popitem(last=False)
            self._remove(slot)
            slots.append(slot)
        return sorted(slots)  # neighbouring positions in neighbouring memory

    def _use(self, slot: int) -> None:
        self._users[slot] += 1
        self._evictable.pop(slot, None)

    def _insert(self, slot: int, edge: tuple[int, int]) -> None:
        self._children[edge], self._edges[slot] = slot, edge
        self._users[slot], self._child_counts[slot] = 1, 0
        self._child_counts[edge[0]] += 1

    def _remove(self, slot: int) -> None:
        edge = self._edges.pop(slot)
        del self._children[edge], self._users[slot], self._child_counts[slot]
        self._child_counts[edge[0]] -= 1
