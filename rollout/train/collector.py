"""Generates and rewards a step's samples, with dynamic sampling and partial rollouts if asked.

Each group is decoded by one pipeline. The ranks take a few decode steps, tell each other how far
their groups have come, and let ``Selection`` choose. A plain step needs just one such round.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count

from rollout.distributed.groups import all_gather
from rollout.engine.row import Row
from rollout.kernels.clock import work_clock
from rollout.train.backlog import Backlog, CarriedGroup, save_row
from rollout.train.data import Example, Penalty, Position, RewardCalls
from rollout.train.experience import Experience, gather_experience
from rollout.train.generation import Generator, GeneratorSettings, LiveGroup
from rollout.train.selection import Report, Rules, Selection, Ticket

_STEPS_PER_ROUND = 8  # on several ranks. One rank takes one, since it has nobody to wait for
_PAUSE_SECONDS = 0.005  # while only a reward is awaited


@dataclass(frozen=True, kw_only=True)
class Order:
    """What to collect."""

    example_at: Callable[[int], Example]  # by its place among all that the run draws
    rules: Rules
    n: int
    temperature: float
    seed: int
    position: Position

    @property
    def version(self) -> int:
        """The policy version of new tokens. Without partial rollouts, all have the same."""
        return self.position.step if self.rules.is_partial else 0


@dataclass(frozen=True, kw_only=True)
class Collector:
    settings: GeneratorSettings
    start_rewards: Callable[[Position], RewardCalls]
    penalty: Penalty

    def collect(self, order: Order, backlog: Backlog) -> tuple[Experience, Backlog]:
        """A batch, and what is left for the next. Every rank must call it."""
        started, is_partial = work_clock(), order.rules.is_partial
        generator = Generator(
            self.settings, order.n, order.temperature, order.version, side_by_side=is_partial
        )
        with closing(self.start_rewards(order.position)) as rewards:
            step = _Step(self, order, backlog, generator, rewards)
            with generator:
                step.decode_until_enough_have_ended()
                left = step.carry_over()
            generate_seconds = work_clock() - started - step.reward_seconds
            experience = step.reward_and_gather()
        experience.metrics["generate_seconds"] = generate_seconds
        experience.metrics["reward_seconds"] = work_clock() - started - generate_seconds
        return experience, left


class _Step:
    """The state of one call of ``collect``."""

    def __init__(
        self,
        collector: Collector,
        order: Order,
        backlog: Backlog,
        generator: Generator,
        rewards: RewardCalls,
    ) -> None:
        self._settings, self._penalty = collector.settings, collector.penalty
        self._order, self._generator, self._rewards = order, generator, rewards
        self._carried = {group.ticket: group for group in backlog.groups}
        self._next_place, self._draws = backlog.place, count()
        self._selection = Selection(
            order.rules, order.position.step, list(self._carried), self._draw
        )
        self._owners: dict[Ticket, int] = {}
        self._loads = [0] * generator.pipelines  # in tokens, as if each row ran to its limit
        self._queued: dict[Ticket, LiveGroup | None] = {}  # None for another pipeline's
        self._own: dict[Ticket, LiveGroup] = {}  # those that have started
        self._unrewarded: list[LiveGroup] = []  # they have ended since the last round
        self._verdicts: dict[LiveGroup, bool] = {}
        self.reward_seconds = 0.0
        rules, cap = order.rules, self._settings.max_environments
        self._most_open = max(cap // order.n, 1) if cap and not rules.is_partial else math.inf
        if self._most_open >= rules.batch_size:
            self._most_open = math.inf
        # Whether a group is rewarded when it ends: to drop it, or to close its environments.
        self._rewards_early = rules.is_dynamic or self._most_open < math.inf

    def decode_until_enough_have_ended(self) -> None:
        selection, group = self._selection, self._settings.group
        while not selection.is_complete:
            self._start_new_groups()
            self._hold_unsure_turns()
            self._decode_one_round()
            by_rank = all_gather(self._own_reports(), group)
            selection.advance({place: x for reports in by_rank for place, x in reports.items()})
            self._forget(selection.dropped)
            if self._most_open < math.inf:
                self._close_environments(selection.chosen)

    def carry_over(self) -> Backlog:
        """Bring each row that goes on to the very length that it has when the last group ends."""
        left, loop = self._selection.left_over(), self._generator.loop
        self._start_new_groups()  # a group may have been replaced just before the end
        self._hold_unsure_turns()
        rows = [(row, left[x].age) for x in left if x in self._own for row in self._own[x].rows]
        while any(not row.finish_reason and row.sampled_count < age for row, age in rows):
            self._generator.step()
        loop.finish_messages()
        groups = []
        for old, ticket in left.items():
            group = CarriedGroup(ticket, self._owners.get(old))
            if (own := self._own.get(old)) is not None:
                saved = [save_row(row, ticket.age) for row in own.rows]
                group = replace(group, rows=saved, episodes=own.episodes)
            groups.append(group)
        return Backlog(self._next_place, groups)

    def reward_and_gather(self) -> Experience:
        """Finish rewarding this rank's samples, and gather those of all ranks."""
        generator, order = self._generator, self._order
        chosen = sorted(self._selection.chosen, key=lambda ticket: ticket.place)
        own = {}  # by their index in the batch
        if generator.is_last_stage:
            own = {index: self._own[x] for index, x in enumerate(chosen) if x in self._own}
        samples = [sample for group in own.values() for sample in group.kept_samples]
        self._rewards.start_the_rest(samples)
        rewards = self._rewards.results(samples)
        self._forget(chosen)

        examples = [order.example_at(ticket.place) for ticket in chosen]
        experience = gather_experience(examples, own, rewards, generator, self._settings)
        if order.rules.is_dynamic:
            experience.metrics["dropped_groups"] = len(self._selection.dropped)
        if order.rules.is_partial:
            ages = order.version - experience.out.policy_version[experience.out.response_mask]
            experience.metrics["staleness"] = ages.float().mean().item()
            experience.metrics["max_staleness"] = ages.max().item()
        return experience

    def _draw(self) -> Ticket:
        self._next_place += 1
        seed = self._order.seed * 2**32 + next(self._draws)
        return Ticket(place=self._next_place - 1, seed=seed, first_step=self._order.position.step)

    def _start_new_groups(self) -> None:
        """A new group goes to the pipeline with the least work. One that is carried over stays."""
        tickets = [ticket for ticket in self._selection.running if ticket not in self._owners]
        order, own = self._order, dict[Ticket, LiveGroup]()
        is_plain = not (order.rules.is_partial or order.rules.is_dynamic)
        for ticket in tickets:
            example = order.example_at(ticket.place)
            carried = self._carried.get(ticket, CarriedGroup(ticket))
            owner = self._loads.index(min(self._loads)) if carried.owner is None else carried.owner
            self._owners[ticket] = owner = owner % len(self._loads)  # a resume may have fewer
            self._loads[owner] += len(example.tokens) + order.n * self._settings.max_new_tokens
            if owner == self._generator.pipeline:
                own[ticket] = LiveGroup(
                    example=example,
                    seed=ticket.seed,
                    number=len(own) if is_plain else ticket.place,
                    saved_rows=carried.rows,
                    episodes=carried.episodes,
                )
        self._queued |= {ticket: own.get(ticket) for ticket in tickets}
        if self._queued:
            self._start_queued_groups()

    def _start_queued_groups(self) -> None:
        """As many as ``max_environments`` leaves room for. Every rank counts alike."""
        running = self._selection.running
        open_groups = Counter(self._owners[x] for x in running if x not in self._queued)
        started = {}
        for ticket in list(self._queued):
            if open_groups[self._owners[ticket]] < self._most_open:
                open_groups[self._owners[ticket]] += 1
                started[ticket] = self._queued.pop(ticket)
        if started:
            own = {ticket: group for ticket, group in started.items() if group is not None}
            self._own |= own
            self._start_rewards(self._generator.start(list(own.values())))

    def _hold_unsure_turns(self) -> None:
        """An environment cannot take a turn back, so it sees none that the step's end may cut."""
        for ticket, length in self._selection.sure_lengths().items():
            if ticket in self._own:
                for row in self._own[ticket].rows:
                    row.hold_from = length

    def _decode_one_round(self) -> None:
        rules, loop = self._order.rules, self._generator.loop
        steps: float = 1 if self._settings.group.size == 1 else _STEPS_PER_ROUND
        if not (rules.is_partial or self._rewards_early):
            steps = math.inf
        generated = self._generator.stats.generated
        while steps and loop.unfinished:
            self._start_rewards(self._generator.step())
            steps -= 1
        awaits_reward = any(x.has_ended and x not in self._verdicts for x in self._own.values())
        if self._rewards_early and awaits_reward and self._generator.stats.generated == generated:
            time.sleep(_PAUSE_SECONDS)

    def _start_rewards(self, ended: Sequence[tuple[LiveGroup, Row]]) -> None:
        """Set those rewards going that can run beside the decode loop."""
        self._rewards.samples_ended(
            [group.samples[row] for group, row in ended if row in group.samples]
        )
        for group in dict.fromkeys(group for group, _ in ended):
            if group.has_ended:
                self._rewards.group_ended(group.kept_samples)
                self._unrewarded.append(group)

    def _own_reports(self) -> dict[int, Report]:
        if self._rewards_early:
            with self._rewarding():  # on every rank, as a reward model may be sharded
                self._rewards.start_the_rest(
                    [x for group in self._unrewarded for x in group.kept_samples]
                )
        self._unrewarded.clear()
        if not self._generator.is_last_stage:
            return {}
        running = (ticket for ticket in self._selection.running if ticket in self._own)
        return {ticket.place: self._report(self._own[ticket]) for ticket in running}

    def _report(self, group: LiveGroup) -> Report:
        # Only its environment's answer shows that a turn was a row's last. That counts as a token.
        has_turns = self._settings.interaction.has_turns
        length = max(row.sampled_count + (has_turns or not row.finish_reason) for row in group.rows)
        if group.has_ended and group not in self._verdicts:
            if not self._rewards_early:
                self._verdicts[group] = True
            elif self._rewards.are_ready(group.kept_samples):
                self._verdicts[group] = (
                    self._rewards_differ(group) or not self._order.rules.is_dynamic
                )
        error = next((row.error for row in group.rows if row.error), None)
        return Report(length, self._verdicts.get(group), error)

    def _rewards_differ(self, group: LiveGroup) -> bool:
        rewards = self._rewards.results(group.kept_samples)
        out = self._generator.rollouts(group.kept_rows)
        out.prompt_index.zero_()  # each sample of an environment is a prompt of its own there
        return len(set(self._penalty.apply(rewards, out)) - {None}) > 1

    def _forget(self, tickets: Sequence[Ticket]) -> None:
        self._close_environments(tickets)
        for ticket in tickets:
            self._own.pop(ticket, None)

    def _close_environments(self, tickets: Sequence[Ticket]) -> None:
        if factories := self._settings.interaction.factories:
            groups = [self._own[ticket] for ticket in tickets if ticket in self._own]
            factories.close([episode for group in groups for episode in group.episodes])

    @contextmanager
    def _rewarding(self) -> Iterator[None]:
        started = work_clock()
        yield
        self.reward_seconds += work_clock() - started
