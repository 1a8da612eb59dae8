"""What a training step leaves to the next: the place in the data, and any groups in flight."""

from array import array
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rollout.distributed.groups import Group, all_gather
from rollout.engine.row import Row
from rollout.environments.life_cycle import Episode
from rollout.train.selection import Ticket

SavedRow = dict[str, Any]  # a row's fields. Without an environment, JSON can hold them

_PER_TOKEN = ("completion", "logprobs", "sampling_logprobs", "entropy", "policy_versions")
_PER_TOP_TOKEN = ("top_tokens", "top_logprobs")
_OF_TURNS = ("replies", "reply_messages", "tool_calls", "tool_errors")
_OF_THE_END = ("finish_reason", "text", "error")


@dataclass(frozen=True)
class CarriedGroup:
    ticket: Ticket
    owner: int | None = None  # the pipeline that has its rows
    rows: list[SavedRow] = field(default_factory=list)  # none if it has yet to start
    episodes: list[Episode] = field(default_factory=list)  # with an environment_factory


@dataclass(frozen=True)
class Backlog:
    place: int = 0  # how many prompts the run has drawn
    groups: list[CarriedGroup] = field(default_factory=list)

    def to_json(self, group: Group, *, with_rows: bool) -> list[dict[str, Any]]:
        """The groups of all ranks. Without their rows, they start again after a resume."""
        own = {x.ticket.place: x.rows for x in self.groups if x.rows and with_rows}
        rows = {place: x for each in all_gather(own, group) for place, x in each.items()}
        return [
            asdict(x.ticket) | {"owner": x.owner, "rows": rows.get(x.ticket.place, [])}
            for x in self.groups
        ]

    @classmethod
    def from_json(cls, place: int, saved: list[dict[str, Any]], *, with_rows: bool) -> "Backlog":
        groups = []
        for each in saved:
            ticket = Ticket(**{key: x for key, x in each.items() if key not in ("owner", "rows")})
            if with_rows and each["rows"]:
                groups.append(CarriedGroup(ticket, each.get("owner"), each["rows"]))
            else:
                groups.append(CarriedGroup(replace(ticket, age=0)))
        return cls(place, groups)


def save_row(row: Row, sampled: int) -> SavedRow:
    """The row as it was when it had sampled so many tokens. No reply may have followed those."""
    surplus = max(row.sampled_count - sampled, 0)
    length, k = len(row.completion) - surplus, row.settings.sampling.top_logprobs
    saved: SavedRow = {name: list(getattr(row, name)[:length]) for name in _PER_TOKEN}
    saved |= {name: list(getattr(row, name)[: length * k]) for name in _PER_TOP_TOKEN}
    if row.replies or row.tool_calls:
        saved |= {name: getattr(row, name) for name in _OF_TURNS}
    if row.finish_reason and not surplus:
        saved |= {name: getattr(row, name) for name in _OF_THE_END}
    return saved


def restore_row(row: Row, saved: SavedRow) -> None:
    """Give a new row what ``save_row`` kept."""
    for name, value in saved.items():
        if isinstance(getattr(row, name), list | array):
            getattr(row, name).extend(value)  # in place, as its branches share the completion
        else:
            setattr(row, name, value)
