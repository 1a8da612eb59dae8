"""The key ``agent``: the user's program plays each episode, through the server.

A function runs on a thread of its own. Coroutines share the process's event loop, as libraries
keep clients and locks that are tied to one. If that is blocked for long, the episodes on it start
again with a loop each, so that only the one which blocks runs out of time.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np
from torch import Tensor

from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.engine.checker import RequestChecker
from rollout.engine.session import Session
from rollout.engine.snapshot import EarlierRow, Snapshot
from rollout.errors import log_fault, log_once, summarise, user_faults
from rollout.models.chat import Message, as_openai_parts
from rollout.models.image_files import ImageFile
from rollout.models.tokenizers import common_prefix_length
from rollout.rewards.episodes import Episode, end_to_end
from rollout.rewards.results import is_in_range
from rollout.server.episode import Sent, ServedEpisode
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
    served: ServedEpisode
    call: background.Call  # of the agent's function
    seconds: float = 0  # of its own: in ``Agents.run``, and with no call to the policy open
    episode: Episode | None = None  # once it is over


class Agents:
    """A server, and the episodes that are played against it. They outlast any one session.

    The tasks differ at most in their prompts and their agents.
    """

    def __init__(self, checker: RequestChecker, task: Task, *others: Task) -> None:
        from rollout.server.http import Endpoint  # it is slow to import

        self._tasks = {each.key: each for each in (task, *others)}
        limits, calls = task.environments.episode_options, task.sampling.max_turns or MOST_CALLS
        options = replace(task.sampling, max_turns=calls, tool_parser=task.environments.tool_parser)
        tokens = limits.episode_tokens or _CALLS_OF_FULL_LENGTH * cast(int, options.max_new_tokens)
        self._endpoint = Endpoint(checker, options, episode_tokens=tokens)
        self._seconds = limits.episode_timeout
        self.plays: dict[Play, None] = {}  # those that are not over
        self.other_rows: list[int] = []  # the ids of those that ``run`` has ended, and no call made

    def start(self, example: Example, seed: int) -> Play:
        self.plays[play := Play(example, seed, *self._call_agent(example, seed))] = None
        return play

    def run(self, session: Session) -> list[Play]:
        """Serve the calls for a moment, and return the plays that are over."""
        is_blocked, started_at = self._is_a_loop_blocked(), time.monotonic()
        while time.monotonic() < started_at + _ROUND_SECONDS:
            self.other_rows += self._endpoint.dispatcher.step(session)
            if all(play.call.done() for play in self.plays):
                break
        running = [play for play in self.plays if not play.call.done()]
        if not is_blocked:
            for play in running:
                play.seconds += max(time.monotonic() - max(play.served.idle_since, started_at), 0)
        least = min((play.seconds for play in running), default=0)
        if not session.unfinished and least > background.PATIENCE_SECONDS:
            waiting = f"Still waiting for the agent. episode_timeout is {self._seconds:g}."
            log_once(waiting, waiting, user_faults)
        over = [play for play in self.plays if play.call.done() or play.seconds > self._seconds]
        for play in over:
            play.episode = self._end(play)
        return over

    def suspend(self, session: Session) -> None:
        """The session is about to end. Calls wait for the next ``run``, and no time counts."""
        self._endpoint.dispatcher.suspend(session)

    def close(self) -> None:
        for play in self.plays:
            play.call.interrupt(_GRACE_SECONDS)
        self._endpoint.close()

    def _call_agent(
        self, example: Example, seed: int, *, has_own_loop: bool = False
    ) -> tuple[ServedEpisode, background.Call]:
        served = self._endpoint.open(seed, example.template_kwargs)
        tools = {"tools": x} if (x := example.template_kwargs.get("tools")) else {}
        row = {**tools, **example.columns, "prompt": as_openai_parts(example.input)}
        agent = partial(self._tasks[example.part].environments.call_agent, served, row)
        return served, background.Call(agent, _as_number_if_one, has_own_loop)

    def _is_a_loop_blocked(self) -> bool:
        """No episode's time counts while it is. After long, its episodes start again."""
        waiting = [x for x in self.plays if not (x.call.has_own_loop or x.call.done())]
        lags = {loop: background.lag_of(loop) for x in waiting if (loop := x.call.loop)}
        for play in waiting:
            if (loop := play.call.loop) and lags.get(loop, 0) > min(self._seconds, _LONGEST_BLOCK):
                problem = "An agent blocks the event loop, so the episodes on it start again"
                log_once(problem, f"{problem}. Await its slow calls, or drop async.", user_faults)
                background.abandon(loop)
                play.call.interrupt(_GRACE_SECONDS)
                self._endpoint.end(play.served)
                again = self._call_agent(play.example, play.seed, has_own_loop=True)
                (play.served, play.call), play.seconds = again, 0
        return max(lags.values(), default=0) > _ROUND_SECONDS

    def _end(self, play: Play) -> Episode:
        del self.plays[play]
        call, key, prompter = play.call, play.served.api_key, self._endpoint.prompter
        result: Any = None
        raised = error = None
        if not call.done():
            call.interrupt(_GRACE_SECONDS)
            error = f"the agent did not end within episode_timeout ({self._seconds:g} s)"
        elif (raised := call.exception()) is None:
            result = call.result()
        record = self._endpoint.end(play.served)
        if raised is not None and not (record.is_cut_off and record.rows):
            log_fault("The agent raised, which ends its episode", raised, secret=key)
            error = f"the agent raised {summarise(raised)}".replace(key, "KEY")
        elif isinstance(result, Real) and not is_in_range(result):
            result, error = None, f"the agent returned {result}, and a reward must be finite"
        elif not (record.rows or error):
            error = "the agent got no whole answer from episode.base_url"
        rows = record.rows or [Snapshot(form=prompter.form)]
        rows.append(last := rows.pop(record.last_row))
        ending = "error" if error else "length" if record.is_cut_off else last.finish_reason
        for row in rows:
            row.finish_reason, row.error = ending, error
        episode = Episode(play.example, rows, result=result)
        episode.lacks_result = raised is not None and not error
        if earlier := [EarlierRow(row, [], None) for row in rows[:-1]]:
            episode.joined = end_to_end(earlier, last, prompter.decode)
        if record.has_called:
            episode.calls = _without_key(_shown(record.received), key)
        if record.received:
            episode.messages += _without_key(_conversation(record.received), key)
            episode.text = episode.messages[-1]["content"]
            episode.reasoning = episode.messages[-1].get("reasoning_content")
            episode.final_answer = record.received[-1].answers[-1].final_answer
        return episode


def _as_number_if_one(result: Any) -> Any:
    is_one = isinstance(result, Tensor | np.ndarray | np.generic) and math.prod(result.shape) == 1
    return result.item() if is_one else result


def _conversation(received: Sequence[Sent]) -> list[Message]:
    """The messages of the last call that the first lacks, and its answer."""
    first, last = received[0].messages, received[-1].messages
    return [*last[common_prefix_length(first, last) :], received[-1].answers[-1].message]


def _shown(received: Sequence[Sent]) -> list[dict[str, Any]]:
    """Each call, with the messages that it adds to those of the call before and its answer."""
    calls, before = [], list[Message]()
    for sent in received:
        for answer in sent.answers:
            kept = common_prefix_length(before, sent.messages)
            history = {"kept_messages": kept, "messages": sent.messages[kept:]}
            ending = {"tokens": answer.tokens, "finish_reason": answer.ending}
            calls.append({**history, "answer": answer.message, **ending})
            before = [*sent.messages, answer.message]
    return calls


def _without_key(value: Any, key: str) -> Any:
    """A copy of plain data, which may hold images."""
    if isinstance(value, dict):
        return {_without_key(name, key): _without_key(x, key) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_without_key(x, key) for x in value]
    is_kept = isinstance(value, int | float | ImageFile | None)
    return value if is_kept else str(value).replace(key, "KEY")
