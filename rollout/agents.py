"""The key ``agent``: the user's program plays each episode, through the server.

A function runs on a thread of its own. Coroutines share the process's event loop, as libraries
keep clients and locks that are tied to one. If that is blocked for long, the episodes on it start
again with a loop each, so that only the one which blocks runs out of time.
"""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from threading import Thread
from typing import Any, cast

import numpy as np
from torch import Tensor

from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.engine.checker import RequestChecker
from rollout.engine.session import Session
from rollout.engine.snapshot import EarlierRow, Snapshot
from rollout.errors import log_fault, log_once, summarise, user_faults
from rollout.models.chat import as_openai_parts
from rollout.models.image_files import ImageFile
from rollout.rewards.episodes import Conversation, Episode, end_to_end
from rollout.server.episode import Limits, ServedEpisode
from rollout.usercode import background

MOST_CALLS = 100  # of an episode, unless max_turns says otherwise
_CALLS_OF_FULL_LENGTH = 16  # whose tokens an episode may take, unless a key says otherwise
_ROUND_SECONDS = 0.05
_LONGEST_BLOCK = 60.0  # of the shared event loop, in seconds
_GRACE_SECONDS = 10.0  # for a cancelled coroutine to clean up


@dataclass(eq=False)
class Play:
    """One episode of the agent."""

    example: Example
    seed: int
    run: "_Run"
    episode: Episode | None = None  # once it is over


class _Run:
    """One call of the agent's function."""

    def __init__(self, served: ServedEpisode, call: Callable[[], Any], has_own_loop: bool) -> None:
        self.served = served
        self.outcome: tuple[Any, BaseException | None] | None = None  # returned, or raised
        self.shared_loop: asyncio.AbstractEventLoop | None = None
        self._cancel: Callable[[], object] | None = None
        self._thread = Thread(target=self._run, args=(call, has_own_loop), daemon=True)
        self._thread.start()

    def interrupt(self) -> None:
        """Cancel a coroutine, and raise in a thread that then goes on."""
        with suppress(RuntimeError):  # its event loop has closed
            if self._cancel is not None:
                self._cancel()
        background.interrupt(self._thread, after=_GRACE_SECONDS if self._cancel else 0)

    def _run(self, call: Callable[[], Any], has_own_loop: bool) -> None:
        with suppress(background.TimedOut):  # which may come at any moment
            try:
                result = call()
                if not inspect.isawaitable(result):
                    self.outcome = result, None
                elif has_own_loop:
                    asyncio.run(self._finish(result))
                else:
                    self.shared_loop = background.event_loop()
                    future = background.run_in_background(result)
                    self._cancel = future.cancel
                    self.outcome = future.result(), None
            except BaseException as error:  # it is any code at all
                self.outcome = self.outcome or (None, error)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(awaitable)
        loop.set_default_executor(background.DaemonThreads())
        self._cancel = partial(loop.call_soon_threadsafe, task.cancel)
        self.outcome = await task, None  # now, as the loop may wait for other tasks to close


class Agents:
    """A server, and the episodes that are played against it. They outlast any one session.

    The tasks differ at most in their prompts and their agents.
    """

    def __init__(self, checker: RequestChecker, task: Task, *others: Task) -> None:
        from rollout.server.http import Endpoint  # it is slow to import

        sampling, self._tasks = task.sampling, {each.key: each for each in (task, *others)}
        per_call, own = cast(int, sampling.max_new_tokens), task.environments.episode_options
        tokens = own.episode_tokens or _CALLS_OF_FULL_LENGTH * per_call
        self._limits = Limits(per_call, sampling.max_turns or MOST_CALLS, tokens)
        self._seconds = own.episode_timeout
        self._endpoint = Endpoint(
            checker, replace(sampling, tool_parser=task.environments.tool_parser)
        )
        self.plays: dict[Play, None] = {}  # those that are not over
        self.other_rows: list[int] = []  # the ids of those that ``run`` has ended, and no call made

    def start(self, example: Example, seed: int) -> Play:
        self.plays[play := Play(example, seed, self._start_run(example, seed))] = None
        return play

    def run(self, session: Session) -> list[Play]:
        """Serve the calls for a moment, and return the plays that are over."""
        dispatcher, until = self._endpoint.dispatcher, time.monotonic() + _ROUND_SECONDS
        with nullcontext() if self._is_a_loop_blocked() else dispatcher.running():
            while time.monotonic() < until:
                self.other_rows += dispatcher.step(session)
                if all(x.run.outcome for x in self.plays):
                    break
        idle = {x: x.run.served.idle_seconds() for x in self.plays if not x.run.outcome}
        if not session.unfinished and min(idle.values(), default=0) > background.PATIENCE_SECONDS:
            waiting = f"Still waiting for the agent. episode_timeout is {self._seconds:g}."
            log_once(waiting, waiting, user_faults)
        over = [play for play in self.plays if play not in idle or idle[play] > self._seconds]
        for play in over:
            play.episode = self._end(play)
        return over

    def suspend(self, session: Session) -> None:
        """The session is about to end. Calls wait for the next ``run``, and no time counts."""
        self._endpoint.dispatcher.suspend(session)

    def close(self) -> None:
        for play in self.plays:
            play.run.interrupt()
        self._endpoint.close()

    def _start_run(self, example: Example, seed: int, *, has_own_loop: bool = False) -> _Run:
        served = self._endpoint.open(self._limits, seed, example.template_kwargs)
        tools = {"tools": x} if (x := example.template_kwargs.get("tools")) else {}
        row = {**tools, **example.columns, "prompt": as_openai_parts(example.input)}
        call_agent = self._tasks[example.part].environments.call_agent
        return _Run(served, partial(call_agent, served, row), has_own_loop)

    def _is_a_loop_blocked(self) -> bool:
        """No episode's time counts while it is. After long, its episodes start again."""
        waiting = [x for x in self.plays if x.run.shared_loop and not x.run.outcome]
        lags = {loop: background.lag_of(loop) for x in waiting if (loop := x.run.shared_loop)}
        for play in waiting:
            if (loop := play.run.shared_loop) and lags[loop] > min(self._seconds, _LONGEST_BLOCK):
                problem = "An agent blocks the event loop, so the episodes on it start again"
                log_once(problem, f"{problem}. Await its slow calls, or drop async.", user_faults)
                background.abandon(loop)
                play.run.interrupt()
                self._endpoint.end(play.run.served)
                play.run = self._start_run(play.example, play.seed, has_own_loop=True)
        return max(lags.values(), default=0) > _ROUND_SECONDS

    def _end(self, play: Play) -> Episode:
        del self.plays[play]
        outcome, key = play.run.outcome, play.run.served.api_key
        if outcome is None:
            play.run.interrupt()
        record = self._endpoint.end(play.run.served)
        result: Any = outcome and outcome[0]
        raised = outcome and outcome[1]
        if isinstance(result, Tensor | np.ndarray | np.generic) and math.prod(result.shape) == 1:
            result = result.item()
        error = None
        if outcome is None:
            error = f"the agent did not end within episode_timeout ({self._seconds:g} s)"
        elif raised is not None and not (record.is_cut_off and record.rows):
            log_fault("The agent raised, which ends its episode", raised, secret=key)
            error = f"the agent raised {summarise(raised)}".replace(key, "KEY")
        elif isinstance(result, Real) and not abs(float(result)) < 1e18:
            result, error = None, f"the agent returned {result}, and a reward must be finite"
        elif not record.rows:
            error = "the agent got no whole answer from episode.base_url"
        rows = record.rows or [Snapshot(form=self._endpoint.prompter.form)]
        rows.append(last := rows.pop(record.last_row))
        ending = "error" if error else "length" if record.is_cut_off else last.finish_reason
        for row in rows:
            row.finish_reason, row.error = ending, error
        earlier = [EarlierRow(row, [], None) for row in rows[:-1]]
        answer = record.messages[-1] if record.messages else {}
        return Episode(
            play.example,
            rows,
            text=answer.get("content", ""),
            messages=Conversation(copy.deepcopy(record.messages)),
            final_answer=record.final_answer,
            reasoning=answer.get("reasoning_content"),
            result=result,
            lacks_result=raised is not None and not error,
            calls=_without_key(record.calls, key),
            joined=end_to_end(earlier, last, self._endpoint.prompter.decode) if earlier else None,
        )


def _without_key(value: Any, key: str) -> Any:
    """A copy of plain data, which may hold images."""
    if isinstance(value, dict):
        return {_without_key(name, key): _without_key(x, key) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_without_key(x, key) for x in value]
    is_kept = isinstance(value, int | float | ImageFile | None)
    return value if is_kept else str(value).replace(key, "KEY")
