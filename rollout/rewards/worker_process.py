"""The program of a reward's worker. It imports nothing of ours, so that it starts at once."""

import asyncio
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.spawn import import_main_path
from typing import Any

import dill
import psutil


def main(connection: Connection) -> None:
    def answer(work: Callable[[], Any]) -> None:
        try:
            message = dill.dumps((False, work()))
        except (Exception, SystemExit):
            message = dill.dumps((True, traceback.format_exc()))
        connection.send_bytes(message)

    sys.path[:], script, code = dill.loads(connection.recv_bytes())
    if script is not None:
        import_main_path(script)
    functions: list[Any] = []
    answer(lambda: functions.append(dill.loads(code)))
    with asyncio.Runner() as runner:
        while True:
            arguments, callback_names = dill.loads(connection.recv_bytes())
            answer(lambda: None)
            connection.recv_bytes()  # the time limit starts now
            answer(partial(_call, functions[0], arguments, callback_names, runner))


def _call(function: Any, arguments: Any, callback_names: list[str], runner: asyncio.Runner) -> Any:
    recorded: list[Any] = []

    def record(name: str, /, *positional: Any, **keywords: Any) -> None:
        recorded.append((name, positional, keywords))

    result = function(**arguments, **{name: partial(record, name) for name in callback_names})
    return runner.run(result) if inspect.iscoroutine(result) else result, recorded


def kill_with_children(worker: int) -> None:
    """Its process group has its orphans, and its tree has those that left the group."""
    with suppress(psutil.Error):
        for child in psutil.Process(worker).children(recursive=True):
            with suppress(psutil.Error):
                if child.pid != os.getpid():
                    child.kill()
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)


if __name__ == "__main__":
    connection, lifeline = Connection(int(sys.argv[1])), int(sys.argv[2])
    # This child ends all once the trainer has gone. A reward could keep a thread from running.
    if (watcher := os.fork()) == 0:
        connection.close()
        os.read(lifeline, 1)
        kill_with_children(os.getpgrp())
    with suppress(EOFError, BrokenPipeError):
        main(connection)
    os.waitpid(watcher, 0)
