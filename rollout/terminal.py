"""Text on its way to the terminal, which must show it and never obey it."""

import textwrap
from typing import Any

from tqdm import tqdm

from rollout.distributed.ranks import global_rank
from rollout.errors import printable
from rollout.models.chat import text_of
from rollout.result import Stats

SHOWN_CHARACTERS = 400
INDENT = " " * 8


def say(text: str) -> None:
    """Print ``text`` once, however many processes there are."""
    if global_rank() == 0:
        print(printable(text), flush=True)


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {text_of(message, '<image>')}" for message in prompt)


def labelled(label: str, text: str) -> str:
    """The start of ``text``, wrapped beside ``label``."""
    text = text.strip()
    shown = printable(text[:SHOWN_CHARACTERS])
    if len(text) > SHOWN_CHARACTERS:
        shown += " ..."
    lines = [part for line in shown.split("\n") for part in textwrap.wrap(line, 88)]
    return f"{label}:".ljust(len(INDENT)) + f"\n{INDENT}".join(lines)


class ProgressBar:
    """Counts finished rows, and shows the tokens of ``stats``. It appears with the first rows."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._bar: tqdm | None = None

    def expect(self, rows: int, *, done: int = 0) -> None:
        """Add ``rows`` to the total. At first, ``done`` of them may have finished earlier."""
        if self._bar is None:
            # With miniters=0, the token count moves even while no row ends.
            self._bar = tqdm(total=rows, initial=done, unit="row", miniters=0)
        else:
            self._bar.total = (self._bar.total or 0) + rows

    def update(self, finished: int) -> None:
        if self._bar is None:
            return
        tokens, seconds = self._stats.generated, self._stats.seconds
        self._bar.set_postfix_str(f"{tokens} tokens, {tokens / seconds:.0f}/s", refresh=False)
        self._bar.update(finished)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
