"""Samples and rewards a step's episodes, with dynamic sampling and partial rollouts if asked.

Each group is decoded by one pipeline. The ranks take a few decode steps, tell each other how far
their groups have come, and let ``Selection`` choose. A plain step needs just one such round.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import count
from typing import cast

from rollout.agents import Agents
from rollout.api import Engine
from rollout.data.mix import Mix, Order
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import all_gather
from rollout.engine.session import Session
from rollout.errors import InputError, log_once, user_faults
from rollout.kernels.cuda import is_gpu
from rollout.kernels.device import work_clock
from rollout.rewards.calling import Position, Reward, RewardCalls, fail_without_number
from rollout.terminal import say
from rollout.trainer.backlog import Backlog, CarriedGroup
from rollout.trainer.experience import Experience, gather_experience, training_rewards
from rollout.trainer.groups import AgentDecoder, Decoder, Ended, Group
from rollout.trainer.options import CollectOptions
from rollout.trainer.selection import Report, Selection, Ticket

# A round's reports cost a collective, and more than a GPU's step. One CPU alone takes one step.
_STEPS_PER_ROUND = 8
_PAUSE_SECONDS = 0.005  # while only a reward is awaited
_FAILING_STEPS = 5  # of one part, after which the run stops. A step may have few of its samples


class Collector:
    """``mix`` must be encoded. ``link`` has the ranks, all of which must make the same calls."""

    def __init__(
        self,
        engine: Engine,
        mix: Mix,
        rewards: Sequence[Reward],
        options: CollectOptions,
        link: StageLink | None = None,
    ) -> None:
        self.engine, self.rewards, self.options = engine, rewards, options
        self.link = link or StageLink()
        checker = Session(engine.model, engine.tokenizer, engine.options, link=self.link).checker
        self._checker = checker
        self._agents: Agents | None = None
        self._failing_steps: Counter[str] = Counter()  # by part
        keep_routing = options.routing_replay and checker.has_experts
        if keep_routing and checker.routing_problem:
            say(f"Routing is not replayed, as {checker.routing_problem}")
            keep_routing = False
        # Greedy decoding has no distribution to replay. An agent's call may bring a grammar.
        sampling, bans = mix.sampling, checker.never_sampled()
        rules_out = sampling.narrows_by_scores or sampling.min_new_tokens or bans or mix.has_agent
        keep_mask = bool(options.sampling_replay and rules_out and sampling.temperature)
        sampling = replace(sampling, keep_sampling_mask=keep_mask, keep_routing=keep_routing)
        self.mix = replace(mix, parts=[replace(part, sampling=sampling) for part in mix.parts])
        self.seed = cast(int, mix.sampling.seed or 0)
        self.order = Order(mix.parts, self.seed if options.shuffle else None)

    def collect(
        self, backlog: Backlog, seed: int, position: Position
    ) -> tuple[Experience, Backlog]:
        """A batch to train on, and what is left for the next."""
        experience, left = _Collection(self, backlog, seed, position).run()
        for key, error in experience.failing_parts.items():
            self._failing_steps[key] = self._failing_steps[key] + 1 if error else 0
            if self._failing_steps[key] == _FAILING_STEPS:
                raise InputError(f"{key} has failed in {_FAILING_STEPS} steps in a row: {error}")
        return experience, left

    def evaluate(self, task: Task, seed: int, position: Position) -> Experience:
        """Episodes of each of its prompts. Its agents get a server of their own."""
        options = CollectOptions(
            batch_size=len(task.examples),
            shuffle=False,
            max_environments=self.options.max_environments,
            max_failed_share=self.options.max_failed_share,
            sampling_replay=self.options.sampling_replay,
            routing_replay=False,
        )
        own = Collector(self.engine, Mix([task]), self.rewards, options, self.link)
        agents = own.agents()
        with closing(agents) if agents else nullcontext():
            return _Collection(own, Backlog(), seed, position).run()[0]

    def agents(self) -> Agents | None:
        """Their server starts when it is first needed."""
        if self.mix.has_agent and self._agents is None:
            self._agents = Agents(self._checker, *self.mix.parts)
        return self._agents

    def close(self) -> None:
        for task in self.mix.tasks:
            task.environments.close_all()
        if self._agents is not None:
            self._agents.close()
            self._agents = None


class _Collection:
    """The state of one batch, while it is collected."""

    def __init__(
        self, collector: Collector, backlog: Backlog, seed: int, position: Position
    ) -> None:
        mix, options, agents = collector.mix, collector.options, collector.agents()
        self._started_at, self._reward_seconds = work_clock(), 0.0
        self._mix, self._options, self._link = mix, options, collector.link
        self._order, self._seed, self._step = collector.order, seed, position.step
        # Without partial rollouts, all tokens have the same policy version.
        self._version, engine = position.step if options.partial_rollouts else 0, collector.engine
        self._session = Session(
            engine.model,
            engine.tokenizer,
            engine.options,
            is_open_ended=bool(agents),
            keeps_histories=bool(agents),
            side_by_side=options.partial_rollouts and not agents,
            first_version=self._version,
            link=self._link,
            largest_row=mix.largest_row,
        )
        if agents is None:
            self._decoder = Decoder(self._session, mix, self._link)
        else:
            self._decoder = AgentDecoder(self._session, mix, self._link, agents)
        self._rewards = RewardCalls(collector.rewards, position)
        self._carried = {group.ticket: group for group in backlog.groups}
        self._next_place, self._draws = backlog.place, count()
        self._selection = Selection(options, position.step, list(self._carried), self._draw)
        self._groups: dict[Ticket, Group] = {}
        self._loads = [0] * self._link.pipelines  # in tokens, as if each row ran to its limit
        self._numbers = [count() for _ in self._loads]
        self._unrewarded: list[Group] = []  # they have ended since the last round
        self._most_open = math.inf  # groups, on one pipeline
        limit = options.max_environments or engine.options.max_batch_size
        has_objects = agents or any(part.environments.factories for part in mix.parts)
        if limit and has_objects and not options.partial_rollouts:
            groups = max(limit // mix.sampling.n, 1)
            self._most_open = groups if groups < options.batch_size else math.inf
        # Whether a group is rewarded when it ends: to drop it, or to close its environments.
        self._rewards_early = options.dynamic_sampling or self._most_open < math.inf

    def run(self) -> tuple[Experience, Backlog]:
        selection = self._selection
        with closing(self._rewards):
            with self._session:
                while not selection.is_complete:
                    self._start_groups()
                    self._decode_one_round()
                    by_rank = all_gather(self._own_reports(), self._link.ranks)
                    selection.advance({place: x for each in by_rank for place, x in each.items()})
                    done = selection.chosen if self._most_open < math.inf else []
                    for ticket in (*selection.dropped, *done):
                        self._groups[ticket].close()
                left = self._carry_over()
            generate_seconds = work_clock() - self._started_at - self._reward_seconds
            experience = self._reward_and_gather()
        experience.metrics["generate_seconds"] = generate_seconds
        experience.metrics["reward_seconds"] = work_clock() - self._started_at - generate_seconds
        return experience, left

    def _draw(self) -> Ticket:
        self._next_place += 1
        seed = self._seed * 2**32 + next(self._draws)
        return Ticket(place=self._next_place - 1, seed=seed, first_step=self._step)

    def _group(self, ticket: Ticket) -> Group:
        """A new group goes to the pipeline with the least work. One that is carried over stays."""
        if ticket not in self._groups:
            example = self._order.example_at(ticket.place)
            sampling, loads = self._mix.sampling, self._loads
            carried = self._carried.get(ticket, CarriedGroup(ticket))
            owner = loads.index(min(loads)) if carried.owner is None else carried.owner
            owner %= len(loads)  # a resume may have fewer
            loads[owner] += len(example.tokens) + sampling.n * cast(int, sampling.max_new_tokens)
            number = ticket.place
            if not (self._options.partial_rollouts or self._options.dynamic_sampling):
                number = next(self._numbers[owner])
            self._groups[ticket] = Group(
                task=self._mix.part_of(example),
                example=example,
                seed=ticket.seed,
                owner=owner,
                number=number,
                carried=carried.rows,
                environments=carried.environments,
            )
        return self._groups[ticket]

    def _start_groups(self) -> None:
        """As many as ``max_environments`` leaves room for. Every rank counts alike."""
        running, new = list(map(self._group, self._selection.running)), []
        open_groups = Counter(group.owner for group in running if group.has_started)
        for group in running:
            if not group.has_started and open_groups[group.owner] < self._most_open:
                open_groups[group.owner] += 1
                group.has_started = True
                new.append(group)
        if new:
            own = [group for group in new if group.owner == self._link.pipeline]
            self._start_rewards(self._decoder.start(own))
        for ticket, length in self._selection.sure_lengths().items():
            self._decoder.hold(self._groups[ticket], length)

    def _decode_one_round(self) -> None:
        is_one_cpu = self._link.ranks.size == 1 and not is_gpu(self._session.model.policy.device)
        steps: float = 1 if is_one_cpu else _STEPS_PER_ROUND
        if not (self._options.partial_rollouts or self._rewards_early):
            steps = math.inf
        if self._mix.has_agent:  # whose step is a round, so that no rank waits long
            steps = 1
        generated = self._session.stats.generated
        while steps and self._decoder.is_busy:
            self._start_rewards(self._decoder.step())
            steps -= 1
        awaits_reward = any(x.has_ended and x.is_useful is None for x in self._groups.values())
        if self._rewards_early and awaits_reward and self._session.stats.generated == generated:
            time.sleep(_PAUSE_SECONDS)

    def _start_rewards(self, ended: Ended) -> None:
        """Set those rewards going that can run beside the decode loop."""
        self._rewards.episodes_ended([episode for _, episode in ended])
        for group in dict.fromkeys(group for group, _ in ended if group.has_ended):
            self._rewards.group_ended(group.episodes)
            self._unrewarded.append(group)

    def _own_reports(self) -> dict[int, Report]:
        if self._rewards_early:  # on every rank, as a reward model may be sharded
            started = work_clock()
            self._rewards.start_the_rest([x for group in self._unrewarded for x in group.episodes])
            self._reward_seconds += work_clock() - started
        self._unrewarded.clear()
        running = {ticket.place: self._groups[ticket] for ticket in self._selection.running}
        return {k: self._report(x) for k, x in running.items() if x.ids and self._link.is_last}

    def _report(self, group: Group) -> Report:
        if group.has_ended and group.is_useful is None:
            is_ready = not self._rewards_early or self._rewards.are_ready(group.episodes)
            group.is_useful = self._is_useful(group) if is_ready else None
        error = next(filter(None, (x.error or x.score.outage for x in group.ended.values())), None)
        if error and group.is_useful is False:  # no step's count of failures will have it
            log_once(("dropped", group.task.key), f"In a dropped group: {error:.300}", user_faults)
        return Report(self._decoder.length(group), group.is_useful, error)

    def _is_useful(self, group: Group) -> bool:
        if self._rewards_early:
            self._rewards.finish(group.episodes)
        if not self._options.dynamic_sampling:
            return True
        fail_without_number(group.episodes, group.task.environments)
        return len(set(training_rewards(group.episodes, self._options)) - {None}) > 1

    def _carry_over(self) -> Backlog:
        left = self._selection.left_over()
        self._start_groups()  # one may have been replaced just before the end
        tickets = {self._groups[old]: new for old, new in left.items()}
        ages = {group: new.age for group, new in tickets.items()}
        rows = self._decoder.carry_over(ages)
        carried = [
            CarriedGroup(new, x.owner, rows[x], x.environments) for x, new in tickets.items()
        ]
        return Backlog(self._next_place, carried)

    def _reward_and_gather(self) -> Experience:
        """Finish rewarding this rank's episodes, and gather those of all ranks."""
        chosen = [self._groups[x] for x in sorted(self._selection.chosen, key=lambda x: x.place)]
        own = [episode for group in chosen if group.ended for episode in group.episodes]
        self._rewards.start_the_rest(own)
        self._rewards.finish(own)
        for group in chosen:
            group.close()
        experience = gather_experience(
            chosen, self._mix, self._options, self._session, self._link, self._version
        )
        if self._options.dynamic_sampling:
            experience.metrics["dropped_groups"] = len(self._selection.dropped)
        if self._options.partial_rollouts:
            ages = self._version - experience.out.policy_version[experience.out.response_mask]
            experience.metrics["staleness"] = ages.float().mean().item()
            experience.metrics["max_staleness"] = ages.max().item()
        return experience
