"""Prints samples as they are written."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rollout.app.data.prompts import Prompt
from rollout.app.output.terminal import labelled, prompt_text
from rollout.engine.events import Event, EventMaker
from rollout.engine.row import Row
from rollout.errors import printable


class LivePrinter:
    """Shows rows in order from ``first_row`` on. A row's text waits until those before it end."""

    def __init__(self, prompts: Sequence[Prompt], n: int, first_row: int) -> None:
        self._prompts, self._n = prompts, n
        self._current, self._has_begun = first_row, False
        self._event_maker = EventMaker()
        self._unshown: dict[int, list[Event]] = defaultdict(list)  # by row

    def update(self, rows: Iterable[Row]) -> None:
        """Take in the rows that a step has changed."""
        for event in self._event_maker.events(rows):
            if event.index >= self._current:
                self._unshown[event.index].append(event)
        while events := self._unshown.pop(self._current, None):
            if not self._has_begun:
                prompt = prompt_text(self._prompts[self._current // self._n])
                print(f"\n{labelled('Prompt', prompt)}\n{labelled('Reply', '')}", end="")
                self._has_begun = True
            print(printable("".join(event.text or "" for event in events)), end="", flush=True)
            if events[-1].finish_reason is not None:
                print()
                self._current, self._has_begun = self._current + 1, False
