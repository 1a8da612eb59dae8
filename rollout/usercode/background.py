"""Runs the user's functions and coroutines beside the main thread."""

import asyncio
import ctypes
import inspect
import math
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from threading import Lock, Thread
from typing import Any

# How long the user's code may be silent before a line says what the run is waiting for.
PATIENCE_SECONDS = 60.0

_EVENT_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}  # by process, as a fork has no threads
_EVENT_LOOPS_LOCK = Lock()
_THREADS: dict[asyncio.AbstractEventLoop, Thread] = {}  # of the loops that are not abandoned
_ASKED_AT: dict[asyncio.AbstractEventLoop, float] = {}  # until the loop answers


class TimedOut(BaseException):
    """It is raised inside the user's code, whose ``except Exception`` must not swallow it."""


class Call(Future[Any]):
    """A call of an environment, a tool or an agent. Its daemon thread holds up nothing else.

    Cancelling it cancels a coroutine. A thread cannot be, and its result goes nowhere.

    Args:
        convert: It is applied to the result at once, on that thread.
        has_own_loop: Await what ``function`` returns on that thread, and not on the shared loop.
    """

    def __init__(
        self, function: Callable[[], Any], convert: Callable[[Any], Any], has_own_loop: bool = False
    ) -> None:
        super().__init__()
        self.started_at, self.ended_at = time.monotonic(), math.inf
        self.loop: asyncio.AbstractEventLoop | None = None  # that of its coroutine
        self.has_own_loop, self._convert = has_own_loop, convert
        self._thread = Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def interrupt(self, grace_seconds: float) -> None:
        """Cancel it, and raise in its thread. A coroutine first gets time to clean up."""
        self.cancel()
        _interrupt(self._thread, after=grace_seconds if self.loop else 0)

    async def wait(self) -> None:
        """Until it has ended. ``asyncio.wrap_future`` cannot carry a ``StopIteration``."""
        loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
        self.add_done_callback(lambda _: loop.call_soon_threadsafe(has_ended.set))
        try:
            await has_ended.wait()
        finally:
            self.cancel()

    def _run(self, function: Callable[[], Any]) -> None:
        # The first may come at any moment. The second comes if it has been cancelled, or has ended.
        with suppress(TimedOut, InvalidStateError):
            try:
                result = function()
                if not inspect.isawaitable(result):
                    self._return(result)
                elif self.has_own_loop:
                    asyncio.run(self._await(result))
                else:
                    self.loop, task = event_loop(), run_in_background(result)
                    self.add_done_callback(lambda _: task.cancel())
                    self._return(task.result())
            except BaseException as error:  # it is any code at all
                self.ended_at = time.monotonic()
                self.set_exception(error)

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(awaitable)
        self.loop = loop
        loop.set_default_executor(DaemonThreads())
        self.add_done_callback(lambda _: task.done() or loop.call_soon_threadsafe(task.cancel))
        self._return(await task)  # now, as the loop may wait for other tasks to close

    def _return(self, result: Any) -> None:
        self.ended_at = time.monotonic()
        self.set_result(self._convert(result))


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. One that never returns holds up no later call, and not the exit."""

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        Thread(target=run, daemon=True).start()
        return future


def run_in_background(awaitable: Awaitable[Any]) -> Future[Any]:
    async def run() -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # which would stop the event loop
            raise RuntimeError(repr(error)) from error

    return asyncio.run_coroutine_threadsafe(run(), event_loop())


def future_of(value: Any) -> Future[Any]:
    """A future of ``value``, or of what it gives if it is awaitable."""
    if inspect.isawaitable(value):
        return run_in_background(value)
    done: Future[Any] = Future()
    done.set_result(value)
    return done


def result_of(value: Any) -> Any:
    """``value``, or what it gives if it is awaitable."""
    return future_of(value).result()


def event_loop() -> asyncio.AbstractEventLoop:
    """The process's one event loop. Clients and locks are tied to the loop that they began on."""
    with _EVENT_LOOPS_LOCK:
        if os.getpid() not in _EVENT_LOOPS:
            loop = _EVENT_LOOPS[os.getpid()] = asyncio.new_event_loop()
            loop.set_default_executor(DaemonThreads())
            _THREADS[loop] = Thread(target=loop.run_forever, daemon=True)
            _THREADS[loop].start()
        return _EVENT_LOOPS[os.getpid()]


def lag_of(loop: asyncio.AbstractEventLoop) -> float:
    """For how long the loop has not answered the last time that this was asked."""
    if (asked_at := _ASKED_AT.get(loop)) is not None:
        return time.monotonic() - asked_at
    _ASKED_AT[loop] = time.monotonic()
    loop.call_soon_threadsafe(_ASKED_AT.pop, loop)
    return 0


def abandon(loop: asyncio.AbstractEventLoop) -> None:
    """Interrupt what blocks the process's loop, and let later coroutines have a new one."""
    with _EVENT_LOOPS_LOCK:
        if thread := _THREADS.pop(loop, None):
            del _EVENT_LOOPS[os.getpid()]
            _interrupt(thread, after=0)


def _interrupt(thread: Thread, *, after: float) -> None:
    """If it outlives so many seconds, raise ``TimedOut`` in it as soon as it runs Python."""

    def run() -> None:
        thread.join(after)
        if thread.is_alive():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(TimedOut))

    Thread(target=run, daemon=True).start()
