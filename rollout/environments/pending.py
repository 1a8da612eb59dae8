"""Calls environments on threads of their own, and collects their answers."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from rollout.environments.frames import with_frames_as_images
from rollout.errors import log_fault, log_once, summarise, user_faults
from rollout.usercode import background

Key = TypeVar("Key")


@dataclass(frozen=True)
class Turn:
    """What the policy wrote, up to a stop token or a stop string."""

    index: int  # the row, among those of its ``generate`` or ``add`` call
    prompt_index: int
    number: int  # from 0
    tokens: list[int]  # with the one that stopped it
    text: str | None  # given a tokenizer: without special tokens, and cut before a stop string
    before: Sequence[int] = field(default=(), repr=False, compare=False)  # the prompt or a reply
    is_last: bool = False  # whether the row has no turn or no token left for what follows a reply
    was_thinking: bool = False  # with tools: whether the turn before ended in unfinished thinking
    # Given a tokenizer: the assistant's message, with any reasoning and tool calls set apart.
    message: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Answer:
    """What an environment returned, or else why it failed."""

    reply: Any = None
    error: str | None = None


class _Pending(NamedTuple):
    call: background.Call
    timeout: float
    deadline: float

    def answer(self) -> Answer:
        if self.call.ended_at > self.deadline:
            self.call.cancel()
            return Answer(error=f"no reply within environment_timeout ({self.timeout:g} s)")
        if (error := self.call.exception()) is not None:
            log_fault("The environment raised, which ends its row", error)
            return Answer(error=summarise(error))
        return Answer(reply=self.call.result())


class PendingCalls(Generic[Key]):
    """The calls whose answers have not been collected yet, each under a key of the caller's."""

    def __init__(self) -> None:
        self._calls: dict[Key, _Pending] = {}
        self._answered: SimpleQueue[tuple[Key, object]] = SimpleQueue()

    def start(
        self, key: Key, environment: Callable[[Turn], Any], turn: Turn, timeout: float
    ) -> None:
        deadline = time.monotonic() + timeout
        call = background.Call(partial(environment, turn), with_frames_as_images)
        self._calls[key] = _Pending(call, timeout, deadline)
        call.add_done_callback(lambda ended: self._answered.put((key, ended)))

    def collect(self, wait_seconds: float) -> list[tuple[Key, Answer]]:
        """The calls that have been answered or have timed out. It waits only for the first."""
        if not self._calls:
            return []
        now, done = time.monotonic(), []
        with suppress(Empty):
            done.append(self._answered.get(timeout=wait_seconds))
            while True:
                done.append(self._answered.get_nowait())
        done += [(key, x.call) for key, x in self._calls.items() if x.deadline < now]
        answers = []
        for key, call in done:
            if key in self._calls and self._calls[key].call is call:  # else nobody waits for it
                answers.append((key, self._calls.pop(key).answer()))
        oldest, seconds = next(iter(self._calls.values()), None), background.PATIENCE_SECONDS
        if oldest and now - oldest.call.started_at > seconds:
            waiting = f"Still waiting for the environment, after {seconds:g} seconds"
            log_once(waiting, f"{waiting}. environment_timeout is {oldest.timeout:g}.", user_faults)
        return answers

    def cancel(self, key: Key) -> None:
        if key in self._calls:
            self._calls.pop(key).call.cancel()

    def cancel_all(self) -> None:
        for key in list(self._calls):
            self.cancel(key)
        self._answered = SimpleQueue()  # whose keys would else live until a garbage collection
