"""The key ``agent``: the user's program plays each episode, through the server.

Each runs on a thread of its own, and a coroutine on an event loop of its own too. So one that
blocks holds up no other.
"""

import asyncio
import copy
import ctypes
import inspect
import json
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from threading import Thread
from typing import Any, cast

from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.engine.checker import RequestChecker
from rollout.engine.session import Session
from rollout.engine.snapshot import EarlierRow, Snapshot
from rollout.errors import format_traceback, log_once, summarise, user_faults
from rollout.rewards.episodes import Conversation, Episode, end_to_end
from rollout.schema import as_python
from rollout.server.episode import Limits, ServedEpisode
from rollout.usercode import background
from rollout.usercode.deadlines import TimedOut

MOST_CALLS = 100  # of an episode, unless max_turns says otherwise
_CALLS_OF_FULL_LENGTH = 16  # whose tokens an episode may take, unless a key says otherwise
_ROUND_SECONDS = 0.05
_GRACE_SECONDS = 10.0  # for a cancelled coroutine to clean up


@dataclass(eq=False)
class Play:
    """One run of the agent."""

    example: Example
    served: ServedEpisode
    thread: Thread | None = None
    cancel: Callable[[], object] | None = None  # of a coroutine
    outcome: tuple[Any, BaseException | None] | None = None  # what it returned, or what it raised
    episode: Episode | None = None  # once it is over


class Agents:
    """A server, and the episodes that are played against it. They outlast any one session."""

    def __init__(self, checker: RequestChecker, task: Task) -> None:
        from rollout.server.http import Endpoint  # it is slow to import

        sampling, self._environments = task.sampling, task.environments
        per_call, own = cast(int, sampling.max_new_tokens), task.environments.episode_options
        tokens = own.max_episode_tokens or _CALLS_OF_FULL_LENGTH * per_call
        self._limits = Limits(per_call, sampling.max_turns or MOST_CALLS, tokens)
        self._seconds = own.episode_timeout
        self._endpoint = Endpoint(
            checker, replace(sampling, tool_parser=task.environments.tool_parser)
        )
        self.plays: dict[Play, None] = {}  # those that are not over

    def start(self, example: Example, seed: int) -> Play:
        play = Play(example, self._endpoint.open(self._limits, seed, example.template_kwargs))
        self.plays[play] = None
        play.thread = Thread(target=self._play, args=(play,), daemon=True)
        play.thread.start()
        return play

    def run(self, session: Session) -> list[Play]:
        """Serve the calls for a moment, and return the plays that are over."""
        dispatcher, until = self._endpoint.dispatcher, time.monotonic() + _ROUND_SECONDS
        with dispatcher.running():
            while time.monotonic() < until and not all(play.outcome for play in self.plays):
                dispatcher.step(session)
        idle = {play: play.served.idle_seconds() for play in self.plays if not play.outcome}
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
            _interrupt(play)
        self._endpoint.close()

    def _play(self, play: Play) -> None:
        async def finish(awaitable: Awaitable[Any]) -> None:
            loop, task = asyncio.get_running_loop(), asyncio.ensure_future(awaitable)
            loop.set_default_executor(background.DaemonThreads())
            play.cancel = partial(loop.call_soon_threadsafe, task.cancel)
            play.outcome = await task, None  # now, as the loop may wait for other tasks to close

        example = play.example
        tools = {"tools": x} if (x := example.template_kwargs.get("tools")) else {}
        with suppress(TimedOut):  # which may come at any moment
            try:
                row = {**tools, **example.columns, "prompt": example.input}
                result = self._environments.call_agent(play.served, row)
                if inspect.isawaitable(result):
                    asyncio.run(finish(result))
                play.outcome = play.outcome or (result, None)
            except BaseException as error:  # it is any code at all
                play.outcome = play.outcome or (None, error)

    def _end(self, play: Play) -> Episode:
        del self.plays[play]
        outcome, key = play.outcome, play.served.api_key
        if outcome is None:
            _interrupt(play)
        record = self._endpoint.end(play.served)
        result, raised = outcome or (None, None)
        result, error = as_python(result) if getattr(result, "ndim", 1) == 0 else result, None
        if outcome is None:
            error = f"the agent did not end within episode_timeout ({self._seconds:g} s)"
        elif raised is not None and not (record.is_cut_off and record.rows):
            frame = traceback.extract_tb(raised.__traceback__)[-1]
            message = f"The agent raised, which ends its episode:\n{format_traceback(raised)}"
            log_once(
                (type(raised), frame.filename, frame.lineno),
                message.replace(key, "KEY"),
                user_faults,
            )
            error = f"the agent raised {summarise(raised)}".replace(key, "KEY")
        elif not record.rows:
            error = "the agent got no answer from episode.base_url"
        elif isinstance(result, Real) and not abs(float(result)) < 1e18:
            error = f"the agent returned {result}, and a reward must be finite"
        play.outcome = play.thread = play.cancel = None
        rows = record.rows or [Snapshot(form=self._endpoint.prompter.form)]
        rows.append(last := rows.pop(record.last_row))
        ending = "error" if error else "length" if record.is_cut_off else last.finish_reason
        for row in rows:
            row.finish_reason, row.error = ending, error
        earlier, answer = (
            [EarlierRow(row, [], None) for row in rows[:-1]],
            [{}, *record.messages][-1],
        )
        return Episode(
            play.example,
            rows,
            text=answer.get("content", ""),
            messages=Conversation(copy.deepcopy(record.messages)),
            final_answer=record.final_answer,
            reasoning=answer.get("reasoning_content"),
            result=None if error else result,
            lacks_result=record.is_cut_off and result is None and not error,
            calls=json.loads(json.dumps(record.calls, default=str).replace(key, "KEY")),
            joined=end_to_end(earlier, last, self._endpoint.prompter.decode) if earlier else None,
        )


def _interrupt(play: Play) -> None:
    """Cancel a coroutine. If the thread then goes on, raise in it as soon as it runs Python."""
    thread = play.thread
    assert thread is not None

    def raise_in_thread() -> None:
        thread.join(_GRACE_SECONDS if is_cancelled else 0)
        if thread.is_alive():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(TimedOut))

    with suppress(RuntimeError):  # its event loop has closed
        if is_cancelled := play.cancel is not None:
            play.cancel()
    Thread(target=raise_in_thread, daemon=True).start()
