"""A step's groups in this rank's session. A group is one prompt with its ``n`` episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.agents import Agents, Play
from rollout.data.examples import Example
from rollout.data.mix import Mix
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import all_gather
from rollout.engine.session import Session
from rollout.engine.snapshot import Snapshot
from rollout.environments.pending import Turn
from rollout.environments.per_sample import Environment, with_observation
from rollout.rewards.episodes import Episode


@dataclass(eq=False, kw_only=True)
class Group:
    """Every rank has one for each of a step's groups. Only its owner fills in the rows."""

    task: Task
    example: Example
    seed: int
    owner: int  # the pipeline that decodes it
    number: int  # the ``prompt_index`` that its environments see
    carried: Sequence[Snapshot]  # its rows, as an earlier step left them
    environments: list[Environment]  # one per sample
    has_started: bool = False
    ids: list[int] = field(default_factory=list)  # of its rows, or of its agents' episodes
    ended: dict[int, Episode] = field(default_factory=dict)  # by id, on a pipeline's last stage
    is_useful: bool | None = None  # once it has ended and been judged

    @property
    def has_ended(self) -> bool:
        return 0 < len(self.ids) == len(self.ended)

    @property
    def episodes(self) -> list[Episode]:
        """All but those that failed before the policy was asked anything."""
        return [self.ended[row_id] for row_id in self.ids if self.ended[row_id].has_played]

    def close(self) -> None:
        self.task.environments.close(self.environments)


Ended = list[tuple[Group, Episode]]


class Decoder:
    """Runs groups in a session. A pipeline's last stage has the environments and the episodes."""

    def __init__(self, session: Session, mix: Mix, link: StageLink) -> None:
        self._session, self._link, self._n = session, link, mix.sampling.n
        self._tasks = [task for task in mix.parts if not task.environments.has_agent]
        self._unfinished: dict[int, Group] = {}  # by the ids of their rows

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def start(self, groups: Sequence[Group]) -> Ended:
        """Queue the groups' rows, and return those that have ended. Every rank must call it."""
        ended = []
        for task in self._tasks:
            ended += self._start(task, [group for group in groups if group.task is task])
        return ended

    def _start(self, task: Task, groups: Sequence[Group]) -> Ended:
        self._start_environments(task, [group for group in groups if not group.environments])
        if not groups:
            return []
        n, examples, seeds = self._n, [x.example for x in groups], [x.seed for x in groups]
        environments = [each for group in groups for each in group.environments]

        def answer(turn: Turn) -> Any:
            """A group's rows get new ids in each step, but its environments see no change."""
            answerer, number = environments[turn.index].answer, groups[turn.index // n].number
            turn = replace(turn, index=number * n + turn.index % n, prompt_index=number)
            return answerer and answerer(turn)

        changes: dict[str, Any] = {}
        if task.environments.has_turns:
            changes["environment"] = answer
        if task.environments.factories:  # each sample has a prompt of its own
            examples = [_observed(x.example, each) for x in groups for each in x.environments]
            seeds, changes["n"] = [seed * n + j for seed in seeds for j in range(n)], 1
        request = task.request(self._session.checker, examples, seed=seeds, **changes)
        # A sample whose environment failed to start joins as a row that has ended.
        resumed = [row for x in groups for row in x.carried or map(_failure, x.environments)]
        ids = self._session.submit(request, resumed)
        for index, group in enumerate(groups):
            group.ids = ids[index * n : (index + 1) * n]
            self._unfinished |= dict.fromkeys(group.ids, group)
        pairs = zip(ids, resumed, strict=True)
        return self._end([row_id for row_id, row in pairs if row and row.finish_reason])

    def step(self) -> Ended:
        """Run one forward, and return the episodes that it has ended."""
        return self._end(self._session.advance())

    def length(self, group: Group) -> int:
        """For ``Selection``: that of its longest row."""
        # Only its environment's answer shows that a turn was a row's last. That counts as a token.
        has_turns, sampled = group.task.environments.has_turns, self._session.sampled_count
        return max(sampled(x) + (has_turns or x not in group.ended) for x in group.ids)

    def hold(self, group: Group, length: float) -> None:
        """An environment cannot take a turn back, so it sees none that the step's end may cut."""
        for row_id in group.ids:
            self._session.hold(row_id, length)

    def carry_over(self, ages: Mapping[Group, int]) -> dict[Group, list[Snapshot]]:
        """Bring each row that goes on to the very length that it has when the last group ends."""
        session, wanted = self._session, {x: age for group, age in ages.items() for x in group.ids}
        while any(x in self._unfinished and session.sampled_count(x) < wanted[x] for x in wanted):
            self.step()
        return {group: [session.snapshot(x, wanted[x]) for x in group.ids] for group in ages}

    def _end(self, ids: Sequence[int]) -> Ended:
        """The episodes of these rows, which have ended."""
        groups = {row_id: self._unfinished.pop(row_id) for row_id in ids}
        if not self._link.is_last:
            return []
        for row_id, group in groups.items():
            row, own = self._session.snapshot(row_id), group.environments[group.ids.index(row_id)]
            episode = Episode.of(row, _observed(group.example, own), group.task.environments.parser)
            group.ended[row_id] = replace(episode, environment=own.value)
        return [(group, group.ended[row_id]) for row_id, group in groups.items()]

    def _start_environments(self, task: Task, groups: Sequence[Group]) -> None:
        """The stages before the last get only what those first said."""
        link, n = self._link, self._n
        rows = [(x.prompt, x.columns, x.where) for x in (group.example for group in groups)]
        started = []
        if link.is_last:
            started = task.environments.start([row for row in rows for _ in range(n)])
        if link.stages > 1:
            firsts = [Environment(observation=x.observation, error=x.error) for x in started]
            by_rank = all_gather(firsts, link.ranks)
            started = started if link.is_last else by_rank[(link.pipeline + 1) * link.stages - 1]
        for index, group in enumerate(groups):
            group.environments = started[index * n : (index + 1) * n]


class AgentDecoder(Decoder):
    """It also runs the groups of the key ``agent``, in the same forwards as those of other parts.

    An answer cannot be taken back, so the clock decides for them.
    """

    def __init__(self, session: Session, mix: Mix, link: StageLink, agents: Agents) -> None:
        super().__init__(session, mix, link)
        self._agents = agents
        self._plays: dict[Play, tuple[Group, int]] = {}  # those that are not over

    @property
    def is_busy(self) -> bool:
        return super().is_busy or bool(self._plays)

    def start(self, groups: Sequence[Group]) -> Ended:
        ended = super().start(groups)
        for group in (group for group in groups if group.task.environments.has_agent):
            group.ids = list(range(self._n))
            seeds = range(group.seed * self._n, (group.seed + 1) * self._n)
            group.environments = group.environments or [
                Environment(value=self._agents.start(group.example, seed)) for seed in seeds
            ]
            self._plays |= {x.value: (group, j) for j, x in enumerate(group.environments)}
        return ended + self._end_plays([play for play in self._plays if play.episode])

    def step(self) -> Ended:
        ended = self._end_plays(self._agents.run(self._session))
        others, self._agents.other_rows = self._agents.other_rows, []
        return ended + self._end(others)

    def length(self, group: Group) -> int:
        if not group.task.environments.has_agent:
            return super().length(group)
        return int(group.is_useful is None)  # the groups that have ended come first

    def hold(self, group: Group, length: float) -> None:
        if not group.task.environments.has_agent:
            super().hold(group, length)

    def carry_over(self, ages: Mapping[Group, int]) -> dict[Group, list[Snapshot]]:
        """A mix with other parts carries nothing over."""
        self._agents.suspend(self._session)
        return {group: [] for group in ages}

    def _end_plays(self, plays: Sequence[Play]) -> Ended:
        ended = []
        for play in plays:
            group, number = self._plays.pop(play)
            assert play.episode is not None
            group.ended[number] = replace(play.episode, group=group.number)
            ended.append((group, group.ended[number]))
        return ended


def _observed(example: Example, environment: Environment) -> Example:
    """The example with what the environment's ``reset`` returned."""
    if (observation := environment.observation) is None:
        return example
    prompt, formatted = (with_observation(x, observation) for x in (example.prompt, example.input))
    return replace(example, prompt=prompt, formatted=formatted, tokens=[])


def _failure(environment: Environment) -> Snapshot | None:
    return Snapshot(finish_reason="error", error=environment.error) if environment.error else None
