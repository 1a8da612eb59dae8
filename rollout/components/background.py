"""Runs the coroutines of environments and rewards beside the main thread."""

import asyncio
import os
from collections.abc import Awaitable
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Any

# How long the user's code may be silent before a line says what the run is waiting for.
PATIENCE_SECONDS = 60.0

_EVENT_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}  # by process, as a fork has no threads
_EVENT_LOOPS_LOCK = Lock()


def run_in_background(awaitable: Awaitable[Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(without_exit(awaitable), event_loop())


async def without_exit(awaitable: Awaitable[Any]) -> Any:
    """Await it, and turn the exceptions that would stop the event loop into ordinary ones."""
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)) from error


def event_loop() -> asyncio.AbstractEventLoop:
    """The process's one event loop. Clients and locks are tied to the loop that they began on."""
    with _EVENT_LOOPS_LOCK:
        if os.getpid() not in _EVENT_LOOPS:
            _EVENT_LOOPS[os.getpid()] = asyncio.new_event_loop()
            Thread(target=_EVENT_LOOPS[os.getpid()].run_forever, daemon=True).start()
        return _EVENT_LOOPS[os.getpid()]
