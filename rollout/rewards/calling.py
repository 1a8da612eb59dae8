"""Calls the reward functions on a batch.

Plain functions run one by one on the main thread, because checkers use ``signal.alarm``.
Coroutines run beside them, and beside each other.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from threading import Timer
from typing import Any

from rollout.components import background
from rollout.errors import USER_EXCEPTIONS, InputError, UserCodeError, summarise
from rollout.rewards.function import Reward
from rollout.rewards.results import RewardLog, describe, read_result
from rollout.train.data import Position, Rewards, Sample


def compute_rewards(
    rewards: Sequence[Reward], samples: Sequence[Sample], position: Position
) -> Rewards:
    """Each sample's weighted sum and its parts. A reward of ``None`` adds nothing to the sum."""
    result = Rewards(totals=[0.0] * len(samples))
    if not samples:  # a rank may have none
        return result
    calls = [_Call(reward, samples, position) for reward in rewards]
    with ExitStack() as stack:
        for call in calls:
            stack.callback(call.cancel)
            with call.watched():
                call.start()
        for call in calls:
            with call.watched():
                returned = call.wait()
            _add(result, call, returned)
    result.names = [reward.name for reward in rewards]
    by_sample = zip(*result.by_name.values(), strict=True)
    if any(all(score is None for score in scores) for scores in by_sample):
        _warn("Every reward returned None for some samples. Those count as a reward of 0.")
    return result


class _Call:
    """One call of one reward."""

    def __init__(self, reward: Reward, samples: Sequence[Sample], position: Position) -> None:
        self.reward, self.samples, self._position = reward, samples, position
        self.log = RewardLog()
        self._future: Future[Any] = Future()

    def start(self) -> None:
        """Run a plain function to its end, or set a coroutine going."""
        from_trainer = {
            "trainer_state": self._trainer_state,
            "log_metric": lambda: self.log.log_metric,
            "log_extra": lambda: self.log.log_extra,
        }
        returned = self.reward.call(self.samples, from_trainer)
        if inspect.isawaitable(returned):
            self._future = background.run_in_background(returned)
        else:
            self._future.set_result(returned)

    def wait(self) -> Any:
        return self._future.result()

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


def _add(result: Rewards, call: _Call, returned: Any) -> None:
    reward, samples = call.reward, call.samples
    scores, others = read_result(reward.label, returned, samples)
    for index, score in enumerate(scores):
        result.totals[index] += reward.weight * (score or 0.0)
    result.parts[f"reward/{reward.name}"] = scores
    for name, values in others.items():
        if any(isinstance(value, str) for value in values):
            result.table_columns[f"{reward.name}/{name}"] = values
        else:
            result.parts[f"reward/{reward.name}/{name}"] = values
    for name, values in call.log.metrics.items():
        result.logged.setdefault(name, []).extend(values)
    for name, values in call.log.columns.items():
        if len(values) != len(samples):
            raise InputError(
                f"{reward.label} gave log_extra {len(values)} values for the column {name!r}, and "
                f"there are {len(samples)} samples"
            )
        is_taken = name in result.table_columns
        result.table_columns[f"{reward.name}/{name}" if is_taken else name] = values


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning(message)
