"""Time limits on the user's code: a reward, or an environment's ``reset`` and ``close``."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rollout.usercode import background
from rollout.usercode.background import TimedOut

GRACE_SECONDS = 30.0  # for a call to give way, once it has been interrupted
_last_resort: ContextVar[Callable[[], object] | None] = ContextVar("last resort", default=None)


class TimedCall:
    """Making one runs a plain function to its end, and starts any coroutine that it returns.

    What the function raises comes at once, and a ``TimedOut`` only from ``result``.
    """

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.future: Future[Any] = Future()
        try:
            self.future = background.future_of(self._call(function))
        except TimedOut as error:
            self.future.set_exception(error)

    @property
    def seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    @property
    def is_done(self) -> bool:
        return self.future.done() or not self.seconds_left

    def result(self) -> Any:
        return self._wait_for(self.future)

    def _call(self, function: Callable[[], Any]) -> Any:
        """It stays on the main thread, because checkers use ``signal.alarm``."""
        if self._end == math.inf:
            return function()
        if threading.current_thread() is threading.main_thread():
            return self._call_with_interrupt(function)
        return self._wait_for(background.DaemonThreads().submit(function))

    def _wait_for(self, future: Future[Any]) -> Any:
        """A late coroutine is cancelled, and a late thread is left behind."""
        if wait([future], None if self._end == math.inf else self.seconds_left).not_done:
            future.cancel()
            raise TimedOut
        return future.result()

    def _call_with_interrupt(self, function: Callable[[], Any]) -> Any:
        """A thread sends the signal. So does a timer of CPU time, for code that holds the GIL."""
        is_running, has_ended, give_up = True, threading.Event(), _last_resort.get()
        main_thread, was_interrupted = threading.get_ident(), False

        def interrupt(*_: Any) -> None:
            nonlocal was_interrupted
            if is_running and not self.seconds_left:
                was_interrupted = True
                raise TimedOut

        def watch() -> None:
            while not has_ended.wait(self.seconds_left or 0.5):
                signal.pthread_kill(main_thread, signal.SIGVTALRM)
                if give_up is not None and time.monotonic() > self._end + GRACE_SECONDS:
                    give_up()

        watcher = threading.Thread(target=watch, daemon=True)
        handler = signal.signal(signal.SIGVTALRM, interrupt)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, self.seconds_left + 0.01, 0.5)
        watcher.start()
        try:
            result = function()
        finally:
            is_running = False
            has_ended.set()
            watcher.join()
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            signal.signal(signal.SIGVTALRM, handler)
        if was_interrupted:  # and a bare ``except`` has made up a result
            raise TimedOut
        return result


@contextmanager
def with_last_resort(give_up: Callable[[], object]) -> Iterator[None]:
    """If a call in the block cannot be interrupted, another thread calls ``give_up``."""
    token = _last_resort.set(give_up)
    try:
        yield
    finally:
        _last_resort.reset(token)
