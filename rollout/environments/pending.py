"""Calls environments on threads of their own, and collects their answers."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, Generic, TypeVar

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


@dataclass(eq=False)
class _Call:
    timeout: float
    started_at: float
    reply: Any = None
    error: BaseException | None = None
    answered_at: float = math.inf
    wanted: Future[None] = field(default_factory=Future)  # cancelled once nobody waits for it

    @property
    def deadline(self) -> float:
        return self.started_at + self.timeout


class PendingCalls(Generic[Key]):
    """The calls whose answers have not been collected yet, each under a key of the caller's."""

    def __init__(self) -> None:
        self._calls: dict[Key, _Call] = {}
        self._answered: SimpleQueue[tuple[Key, _Call]] = SimpleQueue()

    def start(
        self, key: Key, environment: Callable[[Turn], Any], turn: Turn, timeout: float
    ) -> None:
        call = self._calls[key] = _Call(timeout, time.monotonic())
        # A daemon thread of its own, since one that never returns must hold up nothing else.
        Thread(target=self._run, args=(key, call, environment, turn), daemon=True).start()

    def collect(self, wait_seconds: float) -> list[tuple[Key, Answer]]:
        """The calls that have been answered or have timed out. It waits only for the first."""
        if not self._calls:
            return []
        now, done = time.monotonic(), []
        with suppress(Empty):
            done.append(self._answered.get(timeout=wait_seconds))
            while True:
                done.append(self._answered.get_nowait())
        done += [(key, call) for key, call in self._calls.items() if call.deadline < now]
        answers = []
        for key, call in done:
            if self._calls.get(key) is call:  # else it has been cancelled or has timed out
                answers.append((key, self._answer(self._calls.pop(key))))
        oldest, seconds = next(iter(self._calls.values()), None), background.PATIENCE_SECONDS
        if oldest and now - oldest.started_at > seconds:
            waiting = f"Still waiting for the environment, after {seconds:g} seconds"
            log_once(waiting, f"{waiting}. environment_timeout is {oldest.timeout:g}.", user_faults)
        return answers

    def cancel(self, key: Key) -> None:
        """A coroutine is cancelled. A thread cannot be, and its reply goes nowhere."""
        if key in self._calls:
            self._calls.pop(key).wanted.cancel()

    def cancel_all(self) -> None:
        for key in list(self._calls):
            self.cancel(key)

    def _run(self, key: Key, call: _Call, environment: Callable[[Turn], Any], turn: Turn) -> None:
        try:
            reply = environment(turn)
            if inspect.isawaitable(reply):
                task = background.run_in_background(reply)
                call.wanted.add_done_callback(lambda _: task.cancel())
                reply = task.result()
            call.reply = reply
        except BaseException as error:  # it is any code at all
            call.error = error
        call.answered_at = time.monotonic()
        self._answered.put((key, call))

    def _answer(self, call: _Call) -> Answer:
        if call.answered_at > call.deadline:
            call.wanted.cancel()
            return Answer(error=f"no reply within environment_timeout ({call.timeout:g} s)")
        if call.error is not None:
            log_fault("The environment raised, which ends its row", call.error)
            return Answer(error=summarise(call.error))
        return Answer(reply=call.reply)
