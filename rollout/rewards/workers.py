"""A reward in processes of its own, so that a checker that hangs or crashes costs one sample."""

import asyncio
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import dill

from rollout.errors import USER_EXCEPTIONS, InputError, summarise
from rollout.rewards.worker_process import kill_with_children

_PROGRAM = Path(__file__).with_name("worker_process.py")
_CALLBACKS = ("log_metric", "log_extra")  # a worker records their calls, and they are made here


class NoAnswer(Exception):
    """The worker has timed out or died. The message says which."""


class WorkerError(Exception):
    """The reward has raised in a worker. The message is its traceback."""


class WorkerPool:
    """Stands in for ``function``: a call returns an awaitable of its result."""

    def __init__(self, key: str, function: Callable[..., Any], count: int, seconds: float) -> None:
        try:
            # Unlike pickle, dill also takes lambdas and a script's own code.
            code = dill.dumps(function, recurse=True)
        except USER_EXCEPTIONS as error:
            problem = f"the reward cannot be sent to another process: {summarise(error)}"
            raise InputError(f"{key}.workers: {problem}") from error
        self._workers = [_Worker(code, seconds) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        try:
            list(self._threads.map(_Worker.start, self._workers))
        except (NoAnswer, WorkerError) as error:
            self.close()
            raise InputError(
                f"{key}.workers: a worker could not load the reward: {error}"
            ) from error
        for worker in self._workers:
            self._idle.put(worker)

    async def __call__(self, **arguments: Any) -> Any:
        callbacks = {name: arguments.pop(name) for name in _CALLBACKS if name in arguments}
        job = self._threads.submit(self._run, arguments, list(callbacks))
        result, recorded_calls = await asyncio.wrap_future(job)
        for name, positional, keywords in recorded_calls:
            callbacks[name](*positional, **keywords)
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.is_retired = True
            worker.kill()

    def _run(self, arguments: dict[str, Any], callback_names: list[str]) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(arguments, callback_names)
        finally:
            self._idle.put(worker)


class _Worker:
    """One process. After a failure, the next call starts another."""

    is_retired = False

    def __init__(self, code: bytes, seconds: float) -> None:
        self._code, self._seconds = code, seconds
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """It is run by its path, so that it imports no torch. Loading has no time limit."""
        self._connection, theirs = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)  # it closes when this process dies
        with theirs, their_lifeline:
            descriptors = [theirs.fileno(), their_lifeline.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(_PROGRAM), *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that what it starts can be killed with it
            )
        # In a process that multiprocessing has spawned, dill sends the script's functions by name.
        main = sys.modules["__main__"]
        script = main.__file__ if main.__name__ == "__mp_main__" else None
        self._exchange((sys.path, script, self._code))

    def call(self, arguments: dict[str, Any], callback_names: list[str]) -> Any:
        if self._process is None and not self.is_retired:
            self.start()
        self._exchange((arguments, callback_names))  # loading these may import a large library
        return self._exchange("go", self._seconds)

    def kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            kill_with_children(process.pid)
            process.wait()

    def _exchange(self, message: Any, seconds: float | None = None) -> Any:
        try:
            self._connection.send_bytes(dill.dumps(message))
            if not self._connection.poll(seconds):
                self.kill()
                raise NoAnswer(f"took more than its time_limit of {seconds:g} s")
            has_failed, value = dill.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            self.kill()
            if self.is_retired:
                raise WorkerError("the run has ended") from error
            raise NoAnswer("has crashed its worker") from error
        if has_failed:
            raise WorkerError(value)
        return value
