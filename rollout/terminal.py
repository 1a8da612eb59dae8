"""Text on its way to the terminal, which must show it and never obey it."""

import textwrap
from typing import Any

from rollout.distributed.ranks import global_rank
from rollout.errors import printable

SHOWN_CHARACTERS = 400
INDENT = " " * 8


def say(text: str) -> None:
    """Print ``text`` once, however many processes there are."""
    if global_rank() == 0:
        print(printable(text), flush=True)


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in prompt)


def labelled(label: str, text: str) -> str:
    """The start of ``text``, wrapped beside ``label``."""
    text = text.strip()
    shown = printable(text[:SHOWN_CHARACTERS])
    if len(text) > SHOWN_CHARACTERS:
        shown += " ..."
    lines = [part for line in shown.split("\n") for part in textwrap.wrap(line, 88)]
    return f"{label}:".ljust(len(INDENT)) + f"\n{INDENT}".join(lines)
