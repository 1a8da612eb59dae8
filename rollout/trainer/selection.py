"""Which groups make a training step. A group is a prompt with all of its samples.

No clock has a say. Time is counted in tokens, as if all the groups in flight decoded side by side:
a group ends when its longest sample does. Every rank makes the same choices from the same reports.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollout.errors import InputError
from rollout.trainer.options import CollectOptions


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """What every rank knows of a group."""

    place: int  # of its prompt, among all that the run has drawn
    seed: int
    first_step: int
    age: int = 0  # how many tokens each of its samples could take in earlier steps


class Report(NamedTuple):
    """How far a group has come."""

    length: int = 1  # of its longest sample, in sampled tokens. A lower bound until it has ended
    # None until it has ended and been judged. False if dynamic sampling drops it.
    is_useful: bool | None = None
    error: str | None = None  # of one of its environments or judges


class Selection:
    """Follows one step's groups, until enough are chosen.

    Args:
        carried: The groups that the step before has left.
        draw: Gives a ticket for the next prompt.
    """

    def __init__(
        self,
        options: CollectOptions,
        step: int,
        carried: Sequence[Ticket],
        draw: Callable[[], Ticket],
    ) -> None:
        self._options, self._step, self._draw = options, step, draw
        self._now = 0
        self._error: str | None = None  # the first of a dropped group
        self._starts = dict.fromkeys(carried, 0)  # when each group joined this step
        self._reports: Mapping[int, Report] = {}  # by place
        self.running = list(carried)
        self._ended: list[Ticket] = []  # useful, but an older group needs the room
        self.chosen: list[Ticket] = []
        self.dropped: list[Ticket] = []
        while len(self.running) < options.groups_at_once:
            self._start_group()

    @property
    def is_complete(self) -> bool:
        return len(self.chosen) == self._options.batch_size

    def advance(self, reports: Mapping[int, Report]) -> None:
        """Choose, drop and replace groups, as far as the reports allow."""
        self._reports = reports
        while not self.is_complete and (ticket := self._next_to_end()) is not None:
            self._now = max(self._now, self._end_of(ticket))
            self.running.remove(ticket)
            if self._report(ticket).is_useful:
                self._ended.append(ticket)
            else:
                self._replace(ticket)
            self._choose_among_ended()

    def sure_lengths(self) -> dict[Ticket, float]:
        """For each running group, how many tokens the step's end is sure to leave each sample."""
        if not self._options.partial_rollouts:
            return dict.fromkeys(self.running, math.inf)
        end = self._now
        if not self.is_complete:
            lacking = self._options.batch_size - len(self.chosen) - len(self._ended)
            end = max(end, sorted(map(self._end_of, self.running))[max(lacking, 1) - 1])
        return {ticket: ticket.age + end - self._starts[ticket] for ticket in self.running}

    def left_over(self) -> dict[Ticket, Ticket]:
        """Once it is complete: each group that goes on, with its ticket for the next step."""
        tickets = sorted([*self._ended, *self.running], key=lambda ticket: ticket.place)
        return {x: replace(x, age=x.age + self._now - self._starts[x]) for x in tickets}

    def _next_to_end(self) -> Ticket | None:
        candidates = self.running
        if self._options.partial_rollouts:  # or the order changes nothing, so none has to wait
            candidates = [min(candidates, key=lambda x: (self._end_of(x), x.place))]
        return next((x for x in candidates if self._report(x).is_useful is not None), None)

    def _choose_among_ended(self) -> None:
        while not self.is_complete:
            ticket = next(filter(self._may_choose, self._ended), None)
            if ticket is None:
                return
            self._ended.remove(ticket)
            self.chosen.append(ticket)

    def _may_choose(self, ticket: Ticket) -> bool:
        """Whether this step and the next ones then still have room for each group in time."""
        size, max_staleness = self._options.batch_size, self._options.max_staleness
        if not self._options.partial_rollouts:
            return True
        room_now = size - len(self.chosen) - 1
        others = [other for other in (*self._ended, *self.running) if other is not ticket]
        steps_left = sorted(other.first_step + max_staleness - self._step for other in others)
        return all(count <= room_now + steps * size for count, steps in enumerate(steps_left, 1))

    def _replace(self, ticket: Ticket) -> None:
        self.dropped.append(ticket)
        size, tries = self._options.batch_size, self._options.dynamic_sampling_tries
        self._error = self._error or self._report(ticket).error
        if len(self.dropped) > (tries - 1) * size:
            failures = f" In some, a sample failed: {self._error}" if self._error else ""
            raise InputError(
                f"dynamic_sampling gives up on step {self._step + 1}: in {len(self.dropped)} "
                f"groups, all the samples got the same reward, and the step needs {size} in which "
                "they differ. The prompts may be too hard or too easy by now. Check the reward, "
                f"or raise dynamic_sampling_tries ({tries}).{failures}"
            )
        self._start_group()

    def _start_group(self) -> None:
        ticket = self._draw()
        self._starts[ticket] = self._now
        self.running.append(ticket)

    def _report(self, ticket: Ticket) -> Report:
        return self._reports.get(ticket.place, Report())

    def _end_of(self, ticket: Ticket) -> int:
        return self._starts[ticket] + self._report(ticket).length - ticket.age
