"""Prints samples as they are written."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rollout.app.data.prompts import Prompt
from rollout.app.output.terminal import block, printable, prompt_text
from rollout.engine.events import Event, Narrator
from rollout.engine.loop import Call
from rollout.engine.row import Row


def printing(
    steps: Iterable[list[Row]], call: Call, prompts: Sequence[Prompt], first: int
) -> Iterator[list[Row]]:
    """Pass ``steps`` on. Rows are shown in order from ``first``, each once those before it end."""
    narrator, current, is_open = Narrator(call), first, False
    waiting: dict[int, list[Event]] = defaultdict(list)
    for rows in steps:
        for event in narrator.events(rows):
            if event.index >= current:
                waiting[event.index].append(event)
        while events := waiting.pop(current, None):
            if not is_open:
                prompt = prompt_text(prompts[current // call.request.n])
                print(f"\n{block('Prompt', prompt)}\n{'Reply:':8}", end="")
            is_open = events[-1].finish_reason is None
            text = printable("".join(event.text or "" for event in events))
            print(text, end="" if is_open else "\n", flush=True)
            current += not is_open
        yield rows
