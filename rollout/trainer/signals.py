"""Ctrl-C and SIGTERM stop a run at once, unless it is in the middle of changing its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.distributed.ranks import Ranks, all_gather


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int, *, on_all_ranks: bool = False) -> None:
        self.status, self.on_all_ranks = 128 + signal_number, on_all_ranks


class Signals:
    """Ranks get a signal at different moments, so several stop only after a ``deferred`` block."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_deferring, self._pending = False, 0

    @contextmanager
    def installed(self) -> Iterator["Signals"]:
        on_main = threading.current_thread() is threading.main_thread()  # no other gets signals
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal takes effect when the block ends. Only a second Ctrl-C cuts it short."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if pending := max(all_gather(self._pending, self._ranks)):
            raise Stopped(pending, on_all_ranks=True)

    def _handle(self, number: int, _: object) -> None:
        is_second_ctrl_c = bool(self._pending) and number == signal.SIGINT
        self._pending = number
        must_wait = self._is_deferring or self._ranks.size > 1
        if is_second_ctrl_c or not must_wait:
            raise Stopped(number)
