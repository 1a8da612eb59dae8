"""The one type of reward, and its calls in a step.

Plain functions run one by one on the main thread, because checkers use ``signal.alarm``.
Coroutines and workers run beside them, beside each other, and beside the decode loop.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from threading import Timer
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollout.environments.per_sample import Environments
from rollout.errors import USER_EXCEPTIONS, InputError, UserCodeError, literal, printable, summarise
from rollout.evaluation import Score
from rollout.rewards.conventions import RESULTS, ByName
from rollout.rewards.episodes import Episode
from rollout.rewards.models import is_sharded
from rollout.rewards.results import Answer, RewardLog, describe, read_answers
from rollout.rewards.workers import NoAnswer, WorkerPool
from rollout.usercode import background
from rollout.usercode.deadlines import TimedCall, TimedOut

AGENT = "agent"  # the name of the reward that is the number which an agent returns
NO_RESULT = "the agent was cut off by max_turns, episode_tokens or the context, and raised"
_LATE_SAMPLES_OF_A_DEAD_REWARD = 3  # if a call's first ones are all late alone, no more are tried


@dataclass(eq=False)
class Reward:
    name: str
    adapter: ByName  # which holds the user's function
    weight: float = 1
    workers: WorkerPool | None = None
    seconds: float = math.inf  # the limit of one call in this process. Workers keep their own
    timeout_score: float | None = None  # without one, an episode fails if its call times out
    logs_timeouts: bool = False
    is_per_episode: bool = False  # whether each gets a call of its own, and a limit of its own
    parts: Collection[str] = ("",)  # the keys of the tasks whose episodes it scores


class Position(NamedTuple):
    """How far a run has come."""

    step: int = 0  # the steps done
    steps: int = 0  # in the whole run
    epoch: float = 0  # the passes over the dataset so far


class RewardCalls:
    """The calls of one step. Each reward is called once for an episode, as early as it can be."""

    def __init__(self, rewards: Sequence[Reward], position: Position) -> None:
        self._position = position
        self._calls: dict[Reward, dict[Episode, _Call]] = {reward: {} for reward in rewards}

    def episodes_ended(self, episodes: Sequence[Episode]) -> None:
        for reward in self._calls:
            if reward.workers is not None:
                self._start(reward, episodes)

    def group_ended(self, episodes: Sequence[Episode]) -> None:
        for reward in self._calls:
            if reward.adapter.is_async:
                self._start(reward, episodes)

    def start_the_rest(self, episodes: Sequence[Episode]) -> None:
        """Call each reward that has not seen these. Every rank must do so, if only with none."""
        for reward in self._calls:
            function = reward.adapter.function
            if not self._start(reward, episodes) and is_sharded(function):
                function(**{name: [] for name in reward.adapter.parameters})

    def are_ready(self, episodes: Sequence[Episode]) -> bool:
        """Whether ``finish`` would not have to wait."""
        every = self._calls.values()
        return all(calls[x].timed.is_done for calls in every for x in episodes if x in calls)

    def finish(self, episodes: Sequence[Episode]) -> None:
        """Wait for the calls, and give each episode its ``score``."""
        seen: set[_Call] = set()
        for episode in episodes:
            own = [reward for reward in self._calls if episode.example.part in reward.parts]
            # A reward of weight 0 is only logged, so it does not make an episode scored.
            counting = [reward for reward in own if reward.weight] or own
            score = episode.score = Score(total=0.0, failure=episode.error)
            for reward in own:
                call = self._calls[reward].get(episode)  # none if it failed, or lacks its result
                missing = Answer(failure=NO_RESULT if episode.lacks_result else None)
                _add(score, reward, call.answers[episode] if call else missing)
                if call is not None and call not in seen:
                    seen.add(call)
                    score.logged += call.log.metrics
            is_skipped = all(score.by_name[reward.name] is None for reward in counting)
            if isinstance(episode.result, Real):
                score.by_name[AGENT] = score.parts[f"reward/{AGENT}"] = float(episode.result)
                score.total = (score.total or 0.0) + float(episode.result)
            elif episode.result is not None and not counting:
                found = f"{literal(episode.result):.100}"
                raise InputError(f"the agent returned {found}. With no rewards, return a number.")
            elif counting and is_skipped and score.failure is None:
                score.total = None
            if score.outage and score.failure is None:
                score.total = None

    def close(self) -> None:
        """Cancel the calls that still run."""
        for calls in self._calls.values():
            for call in calls.values():
                call.timed.future.cancel()

    def _start(self, reward: Reward, episodes: Sequence[Episode]) -> bool:
        """Call the reward on those episodes that it has not seen. Returns whether there are any."""
        episodes = [episode for episode in episodes if episode.example.part in reward.parts]
        if RESULTS in reward.adapter.parameters:
            episodes = [episode for episode in episodes if not episode.lacks_result]
        if new := [x for x in episodes if x not in self._calls[reward] and x.error is None]:
            for batch in _batches(reward, new):
                self._calls[reward] |= dict.fromkeys(batch, _Call(reward, batch, self._position))
        return bool(new)


def _batches(reward: Reward, episodes: list[Episode]) -> list[list[Episode]]:
    """Parts may differ in their columns, and in whether a completion is text or messages."""
    if reward.is_per_episode or reward.adapter.takes_one:
        return [[episode] for episode in episodes]
    if is_sharded(reward.adapter.function):  # each rank makes one call
        return [episodes]
    parts = dict.fromkeys(episode.example.part for episode in episodes)
    return [[x for x in episodes if x.example.part == part] for part in parts]


def fail_without_number(episodes: Sequence[Episode], environments: Environments) -> None:
    """Once a part's agent has returned a number, an episode with none must not get off with 0."""
    parts = environments.parts_with_numbers
    if environments.has_agent:
        parts.update(x.example.part for x in episodes if AGENT in x.score.by_name)
    for episode in (x for x in episodes if x.example.part in parts):
        if AGENT not in episode.score.by_name and episode.score.failure is None:
            episode.score.failure = (
                NO_RESULT if episode.lacks_result else "the agent returned no number"
            )


class _Call:
    """One call of one reward. Making it runs a plain function to its end, or starts a coroutine."""

    def __init__(self, reward: Reward, episodes: Sequence[Episode], position: Position) -> None:
        self._reward, self._episodes, self._position = reward, episodes, position
        self.log, self._was_late = RewardLog(), False
        from_trainer = {
            "trainer_state": self._trainer_state,
            "log_metric": lambda: self.log.log_metric,
            "log_extra": lambda: self.log.log_extra,
        }
        function = reward.workers or reward.adapter.function
        with self._watched():
            run = partial(reward.adapter.call, function, episodes, from_trainer)
            self.timed = TimedCall(run, reward.seconds)

    @cached_property
    def answers(self) -> dict[Episode, Answer]:
        """It waits for them. If the call is late, only episodes that are late alone time out."""
        answers, in_time = self._wait(), list[Episode]()
        if len(self._episodes) == 1 or not self._was_late:
            return answers
        for count, episode in enumerate(self._episodes, 1):
            if self._again([episode])[episode].failure is None:
                in_time.append(episode)
            elif not in_time and count == _LATE_SAMPLES_OF_A_DEAD_REWARD:
                break
        # A reward may compare its episodes, so the scores that count come from one call.
        return answers | self._again(in_time) if in_time else answers

    def _again(self, episodes: Sequence[Episode]) -> dict[Episode, Answer]:
        call = _Call(self._reward, episodes, self._position)
        answers = call._wait()
        self.log = call.log
        return answers

    def _wait(self) -> dict[Episode, Answer]:
        reward, label = self._reward, self._reward.adapter.label
        with self._watched():
            try:
                result = self.timed.result()
            except (NoAnswer, TimedOut) as error:
                cause = str(error) or f"took more than its time_limit of {reward.seconds:g} s"
                self.log, self._was_late = RewardLog(), True
                late = Answer(reward.timeout_score, failure=f"{label} {cause}")
                return dict.fromkeys(self._episodes, late)
        return read_answers(label, result, self.log, self._episodes)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Name the reward if the block is slow, and also its episodes if the block raises."""
        label, seconds = self._reward.adapter.label, background.PATIENCE_SECONDS
        message = f"Still waiting for {label}, after {seconds:g} seconds"
        timer = Timer(seconds, logging.getLogger("rollout").warning, [printable(message)])
        timer.daemon = True
        timer.start()
        try:
            yield
        except USER_EXCEPTIONS as error:
            first, count = describe(self._episodes[0]), len(self._episodes)
            which = first if count == 1 else f"{count} samples together. The first is {first}"
            raise UserCodeError(f"{label} raised {summarise(error)}, on {which}") from error
        finally:
            timer.cancel()

    def _trainer_state(self) -> Any:
        from transformers import TrainerState  # it is slow to import

        step, steps, epoch = self._position
        state = TrainerState(global_step=step, max_steps=steps, epoch=epoch)
        # A worker would import torch to unpickle that class.
        return SimpleNamespace(**vars(state)) if self._reward.workers else state


def _add(score: Score, reward: Reward, answer: Answer) -> None:
    """A reward of ``None`` adds nothing."""
    name = reward.name
    score.total = (score.total or 0.0) + reward.weight * (answer.score or 0.0)
    if answer.score is None and reward.weight:
        score.failure, score.outage = score.failure or answer.failure, score.outage or answer.outage
    score.by_name[name] = score.parts[f"reward/{name}"] = answer.score
    if reward.logs_timeouts:
        score.parts[f"reward/{name}/timed_out"] = float(bool(answer.failure))
    for key, value in answer.others.items():
        if isinstance(value, str):
            score.columns[f"{name}/{key}"] = value
        elif value is not None:
            score.parts[f"reward/{name}/{key}"] = value
    for key, value in answer.columns.items():
        score.columns[f"{name}/{key}" if key in score.columns else key] = value
