"""A clock that stands still while kernels compile, so that a first run's rates are true."""

import threading
import time


class _Compilation(threading.local):
    seconds = 0.0  # that this thread has spent on it


compilation = _Compilation()


def work_clock() -> float:
    """Seconds since some moment. Only differences within one thread mean anything."""
    return time.perf_counter() - compilation.seconds
