"""Makes Ctrl-C quiet while a recipe's imports run, which takes seconds. ``app.cli`` undoes it.

In any other program, importing this changes nothing.
"""

import os
import re
import signal
import sys
import threading
from itertools import pairwise

_RECIPE = re.compile(r"rollout[./]recipes[./]\w+(\.py)?")


def restore_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_at_once(number: int, _: object) -> None:
    """An exception would not do: libraries catch it during an import, and raise another."""
    os.write(2, b"Interrupted.\n")
    os._exit(128 + number)


def _is_starting_a_recipe() -> bool:
    """Whether the command is ``rollout run``, ``tune run RECIPE`` or ``python -m RECIPE``."""
    if sys.argv[1:2] == ["run"] and os.path.basename(sys.argv[0]) == "rollout":
        return True
    pairs = pairwise(sys.orig_argv)
    return any(before in ("run", "-m") and _RECIPE.fullmatch(word) for before, word in pairs)


if (
    _is_starting_a_recipe()
    and threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
):
    signal.signal(signal.SIGINT, _exit_at_once)
