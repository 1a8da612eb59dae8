"""Text on its way to the terminal, which must show it and never obey it."""

import textwrap
from typing import Any

from rollout.distributed import groups as ranks

SHOWN_CHARACTERS = 400


def printable(text: str) -> str:
    """``text`` with its control codes spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Print ``text`` once, however many processes there are."""
    if ranks.rank() == 0:
        print(printable(text), flush=True)


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{m['role']}: {m.get('content', '')}" for m in prompt)


def block(label: str, text: str) -> str:
    """The start of ``text``, wrapped beside ``label``."""
    text = text.strip()
    text = printable(text[:SHOWN_CHARACTERS]) + " ..." * (len(text) > SHOWN_CHARACTERS)
    lines = [part for line in text.split("\n") for part in textwrap.wrap(line, 88)]
    return f"{label + ':':8}" + f"\n{'':8}".join(lines)
