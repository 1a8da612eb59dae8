"""What a training step leaves to the next: the place in the data, and any groups in flight.

It is also what a checkpoint's ``unfinished.json`` holds, whose names are all spelled out here.
"""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rollout.distributed.ranks import Ranks, all_gather
from rollout.engine.snapshot import Form, Snapshot
from rollout.environments.per_sample import Environment
from rollout.result import RECORDS
from rollout.trainer.selection import Ticket

_STORED_AS = {"policy_version": "policy_versions"}  # any other record is stored under its name


@dataclass(frozen=True)
class CarriedGroup:
    ticket: Ticket
    owner: int | None = None  # the pipeline that has its rows
    rows: list[Snapshot] = field(default_factory=list)  # none if it has yet to start
    environments: list[Environment] = field(default_factory=list)


@dataclass(frozen=True)
class Backlog:
    place: int = 0  # how many prompts the run has drawn
    groups: list[CarriedGroup] = field(default_factory=list)

    def to_json(self, ranks: Ranks, *, with_rows: bool) -> list[dict[str, Any]]:
        """The groups of all ranks. Without their rows, they start again after a resume."""
        own = {x.ticket: list(map(_stored, x.rows)) for x in self.groups if x.rows and with_rows}
        rows = {ticket: x for each in all_gather(own, ranks) for ticket, x in each.items()}
        return [
            {"place": x.place, "seed": x.seed, "first_step": x.first_step, "age": x.age}
            | {"owner": owner, "rows": rows.get(x, [])}
            for x, owner in ((group.ticket, group.owner) for group in self.groups)
        ]

    @classmethod
    def from_json(cls, place: int, saved: list[Any], form: Form, *, with_rows: bool) -> "Backlog":
        groups = []
        for x in saved:
            rows = [_restored(row, form) for row in x["rows"]] if with_rows else []
            age, owner = (x["age"], x.get("owner")) if rows else (0, None)
            ticket = Ticket(place=x["place"], seed=x["seed"], first_step=x["first_step"], age=age)
            groups.append(CarriedGroup(ticket, owner, rows))
        return cls(place, groups)


def _stored(row: Snapshot) -> dict[str, Any]:
    records = row.records
    names = records.dtype.names or ()
    return {
        "completion": row.completion,
        **{_STORED_AS.get(x, x): records[x].flatten().tolist() for x in names if x in RECORDS},
        # What a replay needs is many numbers for each token.
        **{x: _as_text(records[x]) for x in names if x not in RECORDS},
        **({} if row.routing is None else {"routing": _as_text(row.routing.numpy())}),
        "finish_reason": row.finish_reason,
        "text": row.text,
    }


def _restored(stored: dict[str, Any], form: Form) -> Snapshot:
    """A record that the checkpoint's release did not keep is 0."""
    records = np.zeros(len(stored["completion"]), form.layout)
    for name in form.layout.names or ():
        values = stored.get(_STORED_AS.get(name, name), 0)
        records[name].flat[:] = _from_text(values) if isinstance(values, str) else values
    return Snapshot(
        form=form,
        completion=stored["completion"],
        packed_records=bytearray(records.tobytes()),
        routing=torch.from_numpy(_from_text(stored["routing"])) if "routing" in stored else None,
        finish_reason=stored.get("finish_reason"),
        text=stored.get("text"),
    )


def _as_text(array: np.ndarray) -> str:
    """A compressed ``.npz`` file, in base64."""
    np.savez_compressed(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))["arr_0"]
