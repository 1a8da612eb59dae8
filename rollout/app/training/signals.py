"""Ctrl-C and SIGTERM stop a run at once, unless it is in the middle of changing its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.distributed import groups as ranks


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int, *, together: bool = False) -> None:
        self.status, self.together = 128 + number, together


class Signals:
    """Ranks get a signal at different moments. So they stop together, after a ``held`` block."""

    def __init__(self) -> None:
        self._holding, self._pending = False, 0

    @contextmanager
    def installed(self) -> Iterator["Signals"]:
        on_main = threading.current_thread() is threading.main_thread()  # signals come to no other
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal takes effect when the block ends. Only a second Ctrl-C cuts it short."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if pending := max(ranks.everyones(self._pending)):
            raise Stopped(pending, together=True)

    def _handle(self, number: int, _: object) -> None:
        insists, self._pending = self._pending and number == signal.SIGINT, number
        if insists or not (self._holding or ranks.count() > 1):
            raise Stopped(number)
