"""Joins an episode's calls into rows. A call that starts with all of a row continues it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from rollout.engine.snapshot import Form, Reply, Snapshot
from rollout.result import RECORDS, SamplingMask


def joined_rows(
    calls: Sequence[tuple[list[int], Snapshot]], form: Form, decode: Callable[[list[int]], str]
) -> tuple[list[Snapshot], int]:
    """The rows of these calls, each a prompt and what was sampled, and the last call's row."""
    kept = [x for x in form.layout.descr if x[0] in RECORDS]  # a call's own may have more
    form = form._replace(layout=np.dtype(kept))
    rows: list[Snapshot] = []
    tokens: list[list[int]] = []  # all those of each row
    index = 0
    for prompt, call in calls:
        extended = (i for i, x in enumerate(tokens) if prompt[: len(x)] == x)
        index = max(extended, key=lambda i: len(tokens[i]), default=len(rows))
        if index == len(rows):
            rows.append(Snapshot(prompt=list(prompt), form=form))
            tokens.append(prompt)
        _append(rows[index], prompt[len(tokens[index]) :], call)
        tokens[index] = prompt + call.completion
    for row in rows:
        earlier = row.completion[: row.replies[-1].place.stop] if row.replies else []
        row.text = decode(earlier) + (row.text or "")
    return rows, index


def _append(row: Snapshot, between: list[int], call: Snapshot) -> None:
    layout, start = row.form.layout, len(row.completion)
    if start:
        row.replies.append(Reply(range(start, start + len(between)), None))
    row.completion += between + call.completion
    records = np.zeros(len(between) + len(call.completion), layout)
    records[len(between) :] = call.records[list(layout.names or ())]
    row.packed_records += records.tobytes()
    row.finish_reason, row.text, row.routing = call.finish_reason, call.text, call.routing
    if (first := row.sampling_mask) and (second := call.sampling_mask):
        gap = (0, len(between))
        row.sampling_mask = SamplingMask(
            first.allowed + first.allowed[-1:] * len(between) + second.allowed,
            torch.cat([F.pad(first.sizes, gap), second.sizes]),
            torch.cat([F.pad(first.is_listed, gap), second.is_listed]),
            torch.cat([first.listed, second.listed]),
        )
    else:
        row.sampling_mask = call.sampling_mask
