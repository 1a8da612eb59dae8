"""Multi-turn rollouts: a row that stops waits for its environment, while the others go on."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any

import torch

from rollout.engine.options import Options
from rollout.engine.prompts import encode_reply, is_surely_longer
from rollout.engine.row import Row
from rollout.engine.stopping import whole_text
from rollout.errors import located
from rollout.models.tokenizers import Tokenizer

_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}  # by process, as a fork has no threads
_LOOPS_LOCK = Lock()


@dataclass(frozen=True)
class Turn:
    """What the policy wrote, up to a stop token or a stop string."""

    index: int  # the row
    prompt_index: int
    number: int  # from 0
    tokens: list[int]  # with the one that stopped it
    text: str | None  # given a tokenizer: without special tokens, and cut before a stop string


@dataclass(eq=False)
class _Question:
    row: Row
    deadline: float
    reply: Any = None
    error: BaseException | None = None
    answered_at: float = math.inf
    dropped: Future[None] = field(default_factory=Future)  # cancelled once nobody waits for it


class Turns:
    """The open questions of one call. Only the loop's thread ever changes a row."""

    def __init__(self, options: Options, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._options, self._tokenizer, self._vocab_size = options, tokenizer, vocab_size
        self._open: dict[Row, _Question] = {}  # the oldest first
        self._answers: SimpleQueue[_Question] = SimpleQueue()

    def __bool__(self) -> bool:
        return bool(self._open)

    def ask(self, row: Row) -> None:
        """If the row has just stopped and there is an environment, it waits and is not finished."""
        if self._options.environment is None or row.finish_reason != "stop":
            return
        text = None
        if self._tokenizer is not None and row.text is not None:
            text = row.text[len(whole_text(self._tokenizer, row.completion[: row.turn_start])) :]
        tokens = row.completion[row.turn_start :]
        turn = Turn(row.index, row.prompt_index, len(row.replies), tokens, text)
        row.finish_reason, row.is_waiting = None, True
        timeout = self._options.environment_timeout or math.inf
        question = self._open[row] = _Question(row, time.monotonic() + timeout)
        # A thread of its own, since one that never returns must hold up no other, nor the exit.
        Thread(target=self._consult, args=(question, turn), daemon=True).start()

    def answered(self, *, wait: bool) -> list[Row]:
        """The rows that have now gained a reply or finished. With ``wait``, at least one."""
        rows: list[Row] = []
        while self._open:
            oldest = next(iter(self._open.values()))
            left = oldest.deadline - time.monotonic()
            try:
                question = self._answers.get(timeout=min(max(left, 0), 60) * (wait and not rows))
            except Empty:
                if left > 0 and (rows or not wait):
                    break
                if left > 0:
                    continue
                question = oldest
            if self._open.get(question.row) is question:  # else it came after its time
                self._settle(self._open.pop(question.row))
                rows.append(question.row)
        return rows

    def close(self) -> None:
        """Coroutines are cancelled. Threads cannot be, and their replies go nowhere."""
        while self._open:
            self._open.popitem()[1].dropped.cancel()

    def _consult(self, question: _Question, turn: Turn) -> None:
        assert self._options.environment is not None
        try:
            reply = self._options.environment(turn)
            if inspect.isawaitable(reply):
                task = asyncio.run_coroutine_threadsafe(_awaited(reply), _event_loop())
                question.dropped.add_done_callback(lambda _: task.cancel())
                reply = task.result()
            question.reply = reply
        except BaseException as error:  # it is any code at all
            question.error = error
        question.answered_at = time.monotonic()
        self._answers.put(question)

    def _settle(self, question: _Question) -> None:
        row, options, reply = question.row, self._options, None
        row.is_waiting = False
        if question.answered_at > question.deadline:
            question.dropped.cancel()
            row.error = f"no reply within environment_timeout ({options.environment_timeout:g} s)"
        elif question.error is not None:
            row.error = located(question.error)
        elif question.reply is not None:
            given = [question.reply] if isinstance(question.reply, Mapping) else question.reply
            if is_surely_longer(given, self._tokenizer, row.length + row.room):
                row.finish_reason = "length"
                return
            try:
                turn = row.completion[row.turn_start :]
                reply = encode_reply(given, turn, self._tokenizer, self._vocab_size)
            except (ValueError, TypeError) as error:
                row.error = str(error)
        if reply is None:
            row.finish_reason = "stop" if row.error is None else "error"
        elif len(reply) >= row.room or len(row.replies) + 1 == options.max_turns:
            row.finish_reason = "length"
        else:
            _append(row, reply)


def _append(row: Row, reply: list[int]) -> None:
    row.replies.append(range(len(row.completion), len(row.completion) + len(reply)))
    row.completion += reply
    for floats in (row.logprobs, row.sampling_logprobs, row.entropy):
        floats.extend([0.0] * len(reply))
    if row.logits:
        row.logits += [torch.zeros_like(row.logits[-1])] * len(reply)
    row.text = None


async def _awaited(reply: Awaitable[Any]) -> Any:
    try:
        return await reply
    except (SystemExit, KeyboardInterrupt) as error:  # they would stop the event loop itself
        raise RuntimeError(repr(error)) from error


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because clients and locks are tied to the loop that made them."""
    with _LOOPS_LOCK:
        if os.getpid() not in _LOOPS:
            _LOOPS[os.getpid()] = asyncio.new_event_loop()
            Thread(target=_LOOPS[os.getpid()].run_forever, daemon=True).start()
        return _LOOPS[os.getpid()]
