"""Prints samples as they are written."""

from collections import defaultdict
from collections.abc import Sequence

from rollout.data.examples import Example
from rollout.engine.session import Update
from rollout.errors import printable
from rollout.terminal import labelled, prompt_text


class LivePrinter:
    """Shows rows in order from ``first_row`` on. A row's text waits until those before it end."""

    def __init__(self, examples: Sequence[Example], n: int, first_row: int) -> None:
        self._examples, self._n, self._current = examples, n, first_row
        self._shown: int | None = None  # characters of the current row, once it has begun
        self._texts: dict[int, str] = defaultdict(str)  # by row
        self._finished: set[int] = set()

    def update(self, update: Update) -> None:
        for event in update.events:
            self._texts[event.index] += event.text or ""
        for row in update.finished:  # one from another rank has had no events
            self._texts[row.id] = row.text or ""
            self._finished.add(row.id)
        while self._current in self._texts:
            if self._shown is None:
                prompt = prompt_text(self._examples[self._current // self._n].prompt)
                print(f"\n{labelled('Prompt', prompt)}\n{labelled('Reply', '')}", end="")
            text = self._texts[self._current]
            print(printable(text[self._shown :]), end="", flush=True)
            self._shown = len(text)
            if self._current not in self._finished:
                return
            print()
            self._finished.remove(self._current)
            del self._texts[self._current]
            self._current, self._shown = self._current + 1, None
