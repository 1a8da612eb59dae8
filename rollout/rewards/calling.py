"""Calls the reward functions on a batch.

Plain functions run one by one on the main thread, because checkers use ``signal.alarm``.
Coroutines and workers run beside them, beside each other, and beside the decode loop.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import cached_property, partial
from threading import Timer
from typing import Any, NamedTuple

from rollout.components import background
from rollout.components.deadlines import Deadline, TimedOut
from rollout.errors import USER_EXCEPTIONS, InputError, UserCodeError, summarise
from rollout.rewards.function import Reward, as_columns
from rollout.rewards.models import is_sharded
from rollout.rewards.results import RewardLog, describe, read_result
from rollout.rewards.workers import NoAnswer
from rollout.train.data import Position, Rewards, Sample

_LATE_SAMPLES_OF_A_DEAD_REWARD = 3  # if a call's first ones are all late alone, no more are tried


def compute_rewards(
    rewards: Sequence[Reward], samples: Sequence[Sample], position: Position
) -> Rewards:
    with closing(StepRewards(rewards, position)) as calls:
        calls.start_the_rest(samples)
        return calls.results(samples)


class StepRewards:
    """The calls of all the rewards in one step. ``RewardCalls`` describes its methods."""

    def __init__(self, rewards: Sequence[Reward], position: Position) -> None:
        self._position = position
        self._calls: dict[Reward, dict[Sample, _Call]] = {reward: {} for reward in rewards}

    def samples_ended(self, samples: Sequence[Sample]) -> None:
        for reward in self._calls:
            if reward.workers is not None:
                self._start(reward, samples)

    def group_ended(self, samples: Sequence[Sample]) -> None:
        for reward in self._calls:
            if reward.is_async:
                self._start(reward, samples)

    def start_the_rest(self, samples: Sequence[Sample]) -> None:
        for reward in self._calls:
            if not self._start(reward, samples) and is_sharded(reward.function):
                reward.function(**{name: [] for name in reward.parameters})

    def are_ready(self, samples: Sequence[Sample]) -> bool:
        return all(
            calls[x].is_done for calls in self._calls.values() for x in samples if x in calls
        )

    def results(self, samples: Sequence[Sample]) -> Rewards:
        """Each sample's weighted sum and its parts. A reward of ``None`` adds nothing."""
        result = Rewards(totals=[0.0] * len(samples), failures=[x.error for x in samples])
        if not samples:  # a rank may have none
            return result
        for reward, calls in self._calls.items():
            _add(result, reward, calls, samples)
        result.names = [reward.name for reward in self._calls]
        # A reward of weight 0 is only logged, so it does not make a sample scored.
        counting = [reward.name for reward in self._calls if reward.weight] or result.names
        for row, scores in enumerate(zip(*(result.by_name[x] for x in counting), strict=True)):
            if all(score is None for score in scores) and result.failures[row] is None:
                result.totals[row] = None
        return result

    def close(self) -> None:
        for calls in self._calls.values():
            for call in calls.values():
                call.cancel()

    def _start(self, reward: Reward, samples: Sequence[Sample]) -> bool:
        """Call the reward on those samples that it has not seen. Returns whether there are any."""
        new = [x for x in samples if x not in self._calls[reward] and x.error is None]
        if not new:
            return False
        for batch in [[sample] for sample in new] if reward.is_per_sample else [new]:
            call = _Call(reward, batch, self._position)
            self._calls[reward] |= dict.fromkeys(batch, call)
            with call.watched():
                call.start()
        return True


class _Answer(NamedTuple):
    """What a reward says of one sample."""

    score: float | None
    others: dict[str, Any]  # the other entries of a dict that it returned
    columns: dict[str, Any]  # from ``log_extra``
    timeout: str | None = None  # why the call gave no answer


class _Call:
    """One call of one reward."""

    def __init__(self, reward: Reward, samples: Sequence[Sample], position: Position) -> None:
        self.reward, self.samples, self._position = reward, samples, position
        self.log = RewardLog()
        self._future: Future[Any] = Future()
        self._deadline = Deadline(reward.seconds)
        self._timeout: str | None = None

    def start(self) -> None:
        """Run a plain function to its end, or set a coroutine going."""
        from_trainer = {
            "trainer_state": self._trainer_state,
            "log_metric": lambda: self.log.log_metric,
            "log_extra": lambda: self.log.log_extra,
        }
        try:
            result = self._deadline.call(partial(self.reward.call, self.samples, from_trainer))
            self._future = background.future_of(result)
        except TimedOut as error:
            self._future.set_exception(error)

    @property
    def is_done(self) -> bool:
        return self._future.done() or not self._deadline.seconds_left

    def wait(self) -> Any:
        try:
            return self._deadline.result(self._future)
        except (NoAnswer, TimedOut) as error:
            late = f"took more than its time_limit of {self.reward.seconds:g} s"
            self._timeout, self.log = f"{self.reward.label} {str(error) or late}", RewardLog()
            return [self.reward.timeout_score] * len(self.samples)

    @cached_property
    def answers(self) -> dict[Sample, _Answer]:
        """It waits for them. If the call is late, only samples that are late alone time out."""
        answers, in_time = self._checked_answers(), list[Sample]()
        if self._timeout is None or len(self.samples) == 1:
            return answers
        for index, sample in enumerate(self.samples):
            if self._again([sample])[sample].timeout is None:
                in_time.append(sample)
            elif not in_time and index + 1 == _LATE_SAMPLES_OF_A_DEAD_REWARD:
                break
        # A reward may compare its samples, so the scores that count come from one call.
        return answers | self._again(in_time) if in_time else answers

    def _again(self, samples: Sequence[Sample]) -> dict[Sample, _Answer]:
        call = _Call(self.reward, samples, self._position)
        with call.watched():
            call.start()
        answers = call._checked_answers()
        self.log = call.log
        return answers

    def _checked_answers(self) -> dict[Sample, _Answer]:
        with self.watched():
            returned = self.wait()
        scores, others = read_result(self.reward.label, returned, self.samples)
        for name, values in self.log.columns.items():
            if len(values) != len(self.samples):
                raise InputError(
                    f"{self.reward.label} gave log_extra {len(values)} values for the column "
                    f"{name!r}, and there are {len(self.samples)} samples"
                )
        return {
            sample: _Answer(
                scores[index],
                {name: values[index] for name, values in others.items()},
                {name: values[index] for name, values in self.log.columns.items()},
                self._timeout,
            )
            for index, sample in enumerate(self.samples)
        }

    def cancel(self) -> None:
        self._future.cancel()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Name the reward if the block is slow, and also its sample if the block raises."""
        label, seconds = self.reward.label, background.PATIENCE_SECONDS
        timer = Timer(seconds, _warn, [f"Still waiting for {label}, after {seconds:g} seconds"])
        timer.daemon = True
        timer.start()
        try:
            yield
        except USER_EXCEPTIONS as error:
            culprit = self._find_culprit(error)
            raise UserCodeError(f"{label} raised {summarise(error)}, on {culprit}") from error
        finally:
            timer.cancel()

    def _trainer_state(self) -> Any:
        from transformers import TrainerState  # it is slow to import

        position = self._position
        return TrainerState(
            global_step=position.step, max_steps=position.steps, epoch=position.epoch
        )

    def _find_culprit(self, error: BaseException) -> str:
        """Bisect the batch for as long as one part fails in the same way."""
        samples = self.samples
        if is_sharded(self.reward.function):  # the other ranks would not join the further calls
            return f"{len(samples)} samples together"
        while len(samples) > 1:
            parts = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            failing = next((part for part in parts if self._fails_alike(part, error)), None)
            if failing is None:
                return f"{len(samples)} samples together. The first is {describe(samples[0])}"
            samples = failing
        return describe(samples[0])

    def _fails_alike(self, samples: Sequence[Sample], error: BaseException) -> bool:
        call = _Call(self.reward, samples, self._position)
        try:
            call.start()
            call.wait()
        except USER_EXCEPTIONS as again:
            return type(again) is type(error)
        return False


def _add(
    result: Rewards, reward: Reward, calls: Mapping[Sample, _Call], samples: Sequence[Sample]
) -> None:
    """Add one reward to ``result``. A sample whose environment failed has no call."""
    answers = [calls[x].answers[x] if x in calls else _Answer(None, {}, {}) for x in samples]
    for row, answer in enumerate(answers):
        result.totals[row] = (result.totals[row] or 0.0) + reward.weight * (answer.score or 0.0)
        if answer.score is None and reward.weight:
            result.failures[row] = result.failures[row] or answer.timeout
    result.parts[f"reward/{reward.name}"] = [answer.score for answer in answers]
    if reward.logs_timeouts:
        result.parts[f"reward/{reward.name}/timed_out"] = [float(bool(x.timeout)) for x in answers]
    for name, values in as_columns([answer.others for answer in answers]).items():
        if any(isinstance(value, str) for value in values):
            result.table_columns[f"{reward.name}/{name}"] = values
        else:
            result.parts[f"reward/{reward.name}/{name}"] = values
    for call in dict.fromkeys(calls[x] for x in samples if x in calls):
        for name, values in call.log.metrics.items():
            result.logged.setdefault(name, []).extend(values)
    for name, values in as_columns([answer.columns for answer in answers]).items():
        is_taken = name in result.table_columns
        result.table_columns[f"{reward.name}/{name}" if is_taken else name] = values


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning(message)
