"""Runs the coroutines of environments and rewards beside the main thread."""

import asyncio
import ctypes
import inspect
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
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


async def call_beside_loop(function: Callable[[], Any]) -> Any:
    """Call ``function`` on a thread of its own, and await what it returns if that is awaitable."""

    def run() -> tuple[Any, BaseException | None]:
        try:
            return function(), None
        except BaseException as error:  # asyncio cannot carry some, such as StopIteration
            return None, error

    result, error = await asyncio.to_thread(run)
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result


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
            interrupt(thread, after=0)


def interrupt(thread: Thread, *, after: float) -> None:
    """If it outlives so many seconds, raise ``TimedOut`` in it as soon as it runs Python."""

    def run() -> None:
        thread.join(after)
        if thread.is_alive():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(TimedOut))

    Thread(target=run, daemon=True).start()
